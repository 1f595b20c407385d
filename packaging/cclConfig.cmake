# find_package(ccl) gives the target ccl::ccl. Unlike NCCL::nccl, it is never NVIDIA's library.

if(NOT TARGET ccl::ccl)
  get_filename_component(_ccl_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(ccl::ccl SHARED IMPORTED)
  set_target_properties(ccl::ccl PROPERTIES
    IMPORTED_LOCATION "${_ccl_prefix}/lib/libnccl.so.2"
    IMPORTED_SONAME libnccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${_ccl_prefix}/include")
  unset(_ccl_prefix)
endif()
