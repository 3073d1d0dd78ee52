# NCCL's interface. The tests link these objects too, with a GPU of their own for cuda_gpu.cpp's.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/cuda_gpu\\.cpp$")
add_library(warpline_nccl_objects OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(warpline_nccl_objects PRIVATE src ${PROJECT_SOURCE_DIR}/include)
set_target_properties(warpline_nccl_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  UNITY_BUILD ${WARPLINE_UNITY}
  UNITY_BUILD_BATCH_SIZE 0)

if(NOT WARPLINE_HAS_CUDA)
  return()
endif()

add_library(warpline_nccl SHARED src/cuda_gpu.cpp)
target_link_libraries(warpline_nccl PRIVATE
  warpline_nccl_objects warpline::warpline warpline::cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map)
# Its threads outlive a dlclose. A RUNPATH would hide the program's own search path, and under conda
# the system's libstdc++ would then be preloaded where PyTorch needs conda's.
target_link_options(warpline_nccl PRIVATE
  LINKER:--version-script=${exports} LINKER:-z,nodelete LINKER:--disable-new-dtags)
# It has NCCL's own name, so it lies in a folder that the loader never searches.
set_target_properties(warpline_nccl PROPERTIES
  OUTPUT_NAME nccl
  SOVERSION 2
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/warpline
  CXX_VISIBILITY_PRESET hidden
  LINK_DEPENDS ${exports}
  INSTALL_RPATH $ORIGIN/..
  BUILD_WITH_INSTALL_RPATH ON)
