cmake_minimum_required(VERSION 3.16)
project(sum C)

find_package(NCCL 2.18 CONFIG REQUIRED)
add_executable(through_nccl sum.c)
target_link_libraries(through_nccl NCCL::nccl)

find_package(ccl 0.1 REQUIRED)
add_executable(through_ccl sum.c)
target_link_libraries(through_ccl ccl::ccl)
