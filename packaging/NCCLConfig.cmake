# find_package(NCCL CONFIG) gives the target NCCL::nccl, and the variables of a FindNCCL module.

get_filename_component(NCCL_INCLUDE_DIRS "${CMAKE_CURRENT_LIST_DIR}/../../../include" ABSOLUTE)
get_filename_component(NCCL_LIBRARIES "${CMAKE_CURRENT_LIST_DIR}/../../libnccl.so.2" ABSOLUTE)

if(NOT TARGET NCCL::nccl)
  add_library(NCCL::nccl SHARED IMPORTED)
  set_target_properties(NCCL::nccl PROPERTIES
    IMPORTED_LOCATION "${NCCL_LIBRARIES}"
    IMPORTED_SONAME libnccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${NCCL_INCLUDE_DIRS}")
endif()
