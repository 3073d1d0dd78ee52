file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
if(NOT WARPLINE_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "^accel/cuda/")
endif()

# Only the header is needed, from rdma-core 34 or later: the library is loaded at run time.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#include <infiniband/verbs.h>
  decltype(ibv_reg_dmabuf_mr)* function; int main() {}" WARPLINE_HAS_VERBS)
if(NOT WARPLINE_HAS_VERBS)
  message(STATUS "Warpline: building without verbs")
  list(FILTER sources EXCLUDE REGEX "^transport/verbs/")
endif()

# Likewise libfabric. Looking for its NICs needs no header, so that a build without it can say why.
option(WARPLINE_OFI "Build the libfabric transport, if its headers are found" ON)
find_path(OFI_INCLUDE_DIR rdma/fabric.h)
if(OFI_INCLUDE_DIR)
  set(CMAKE_REQUIRED_INCLUDES ${OFI_INCLUDE_DIR})
  check_cxx_source_compiles("#include <rdma/fi_endpoint.h>
    int main() { return FI_OPT_FI_HMEM_P2P; }" WARPLINE_HAS_FABRIC_H)
  unset(CMAKE_REQUIRED_INCLUDES)
endif()
set(WARPLINE_HAS_OFI OFF CACHE INTERNAL "")
if(WARPLINE_OFI AND WARPLINE_HAS_FABRIC_H)
  set(WARPLINE_HAS_OFI ON CACHE INTERNAL "")
else()
  message(STATUS "Warpline: building without libfabric")
  list(FILTER sources EXCLUDE REGEX "^transport/ofi/")
  list(APPEND sources transport/ofi/hardware.cpp)
endif()

option(WARPLINE_MLX5 "Build the direct mlx5 path, if mlx5dv.h is found" ON)
check_cxx_source_compiles("#include <infiniband/mlx5dv.h>
  int main() {}" WARPLINE_HAS_MLX5DV)
set(WARPLINE_HAS_MLX5 OFF CACHE INTERNAL "")
if(WARPLINE_MLX5 AND WARPLINE_HAS_VERBS AND WARPLINE_HAS_MLX5DV)
  set(WARPLINE_HAS_MLX5 ON CACHE INTERNAL "")
else()
  message(STATUS "Warpline: building without mlx5")
  list(FILTER sources EXCLUDE REGEX "^transport/verbs/mlx5/")
endif()

# NVTX is only headers, which come with the CUDA toolkit.
option(WARPLINE_NVTX "Build NVTX ranges, if the CUDA toolkit has their headers" ON)
find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
set(WARPLINE_HAS_NVTX OFF CACHE INTERNAL "")
if(WARPLINE_NVTX AND WARPLINE_HAS_CUDA AND NVTX_INCLUDE_DIR)
  set(WARPLINE_HAS_NVTX ON CACHE INTERNAL "")
else()
  message(STATUS "Warpline: building without NVTX")
  list(REMOVE_ITEM sources base/trace.cpp)
endif()

# The tests link these objects, to reach the seams that the shared library hides.
add_library(warpline_objects OBJECT ${sources})
target_include_directories(warpline_objects PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_link_libraries(warpline_objects PUBLIC ${WARPLINE_FMT} Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(warpline_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  C_VISIBILITY_PRESET hidden
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)

# Each layer compiles as one unit: fmt's headers cost seconds in every unit that formats text, and
# the layer's calls can be inlined.
option(WARPLINE_UNITY "Compile each layer of the library as one unit" ON)
set_target_properties(warpline_objects PROPERTIES UNITY_BUILD ${WARPLINE_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[a-z]+" layer ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${layer})
endforeach()

if(WARPLINE_HAS_CUDA)
  target_link_libraries(warpline_objects PRIVATE warpline::cuda_headers)
  warpline_embed_kernels(warpline_objects accel/cuda/copy_kernel.cu warpline_copy_kernels)
  warpline_embed_kernels(warpline_objects accel/cuda/burst_kernel.cu warpline_burst_kernel)
  warpline_embed_kernels(warpline_objects accel/cuda/drain_kernel.cu warpline_drain_kernel)
  warpline_embed_kernels(warpline_objects gpu/kernels/op_kernels.cu warpline_op_kernels)
  warpline_embed_kernels(warpline_objects gpu/kernels/message_kernels.cu warpline_message_kernels)
  warpline_embed_kernels(warpline_objects coll/device/collective_kernel.cu warpline_collective_kernel)
endif()

if(WARPLINE_HAS_VERBS)
  target_compile_definitions(warpline_objects PUBLIC WARPLINE_HAS_VERBS)
endif()
if(WARPLINE_HAS_OFI)
  target_include_directories(warpline_objects SYSTEM PUBLIC ${OFI_INCLUDE_DIR})
  target_compile_definitions(warpline_objects PUBLIC WARPLINE_HAS_OFI)
endif()
if(WARPLINE_HAS_MLX5)
  target_compile_definitions(warpline_objects PUBLIC WARPLINE_HAS_MLX5)
endif()
if(WARPLINE_HAS_NVTX)
  target_include_directories(warpline_objects SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
  target_compile_definitions(warpline_objects PUBLIC WARPLINE_HAS_NVTX)
endif()

# Only its header is needed: the library is loaded at run time.
find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(PMIX QUIET pmix)
endif()
if(PMIX_FOUND)
  target_include_directories(warpline_objects SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
  target_compile_definitions(warpline_objects PRIVATE WARPLINE_HAS_PMIX)
else()
  message(STATUS "Warpline: building without PMIx")
endif()

add_library(warpline SHARED)
add_library(warpline::warpline ALIAS warpline)
target_link_libraries(warpline PRIVATE warpline_objects)
target_include_directories(warpline PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
target_link_options(warpline PRIVATE LINKER:--version-script=${exports})
# Its threads and its exit handler outlive a dlclose.
target_link_options(warpline PRIVATE LINKER:-z,nodelete)
set_target_properties(warpline PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION 0
  LINK_DEPENDS ${exports})
