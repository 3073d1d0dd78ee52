# Sets WARPLINE_HAS_CUDA, and defines warpline::cuda_headers and warpline_embed_kernels().
# Nothing links a CUDA library: the driver is loaded at run time and kernels are fat binaries.
set(WARPLINE_HAS_CUDA OFF)
string(TOUPPER "${WARPLINE_CUDA}" cuda_choice)
if(cuda_choice STREQUAL "AUTO")
  find_package(CUDAToolkit 12.0 QUIET)
elseif(WARPLINE_CUDA)
  find_package(CUDAToolkit 12.0 REQUIRED)
endif()
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "Warpline: building without CUDA")
  return()
endif()
message(STATUS "Warpline: building with CUDA ${CUDAToolkit_VERSION}")
set(WARPLINE_HAS_CUDA ON)

add_library(warpline::cuda_headers INTERFACE IMPORTED)
target_include_directories(warpline::cuda_headers INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(warpline::cuda_headers INTERFACE WARPLINE_HAS_CUDA)

# Turing and later, with PTX for the GPUs that come after these.
set(cuda_architectures 75 80 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND cuda_architectures 100 120)
endif()
set(WARPLINE_CUDA_ARCHITECTURES "" CACHE STRING "The GPUs to build for, such as 80;90. Default: all")
if(WARPLINE_CUDA_ARCHITECTURES)
  set(cuda_architectures ${WARPLINE_CUDA_ARCHITECTURES})
endif()
set(WARPLINE_GENCODE -gencode=arch=compute_90,code=compute_90)
foreach(architecture IN LISTS cuda_architectures)
  list(APPEND WARPLINE_GENCODE -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()

# The tool, the examples and libmp have machine code for the same GPUs, since a driver that is older
# than the toolkit cannot compile its PTX. Their kernels use nothing that Turing lacks, so one pass
# of the compiler's front end serves for all.
list(TRANSFORM cuda_architectures PREPEND sm_ OUTPUT_VARIABLE machine_codes)
list(JOIN machine_codes , machine_codes)
set(WARPLINE_PROGRAM_GENCODE -gencode=arch=compute_75,code=[compute_75,${machine_codes}])

# The tests' kernels are long and are never shipped. GPUs other than Hopper compile them on loading.
set(WARPLINE_TEST_GENCODE -gencode=arch=compute_75,code=[compute_75,sm_90])

# Optimising is most of nvcc's time, and is wasted on a kernel that no GPU will run.
option(WARPLINE_QUICK_KERNELS "Leave all kernels but the library's unoptimised" OFF)
if(WARPLINE_QUICK_KERNELS AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13.0)
  list(APPEND WARPLINE_PROGRAM_GENCODE --Ofast-compile=max)
  list(APPEND WARPLINE_TEST_GENCODE --Ofast-compile=max)
endif()

file(GLOB WARPLINE_DEVICE_HEADERS ${PROJECT_SOURCE_DIR}/include/warpline/detail/*
     ${PROJECT_SOURCE_DIR}/include/warpline/device.cuh ${PROJECT_SOURCE_DIR}/include/warpline/*.h)

# Compiles `source` to a fat binary and adds it to `target` as
#   extern "C" const unsigned char <symbol>[];
# Further arguments are the headers that `source` includes.
function(warpline_embed_kernels target source symbol)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.fatbin)
  set(embedded ${CMAKE_CURRENT_BINARY_DIR}/${symbol}.c)
  add_custom_command(
    OUTPUT ${embedded}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -O3 -std=c++17 ${WARPLINE_GENCODE}
            --threads 0 -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_SOURCE_DIR}
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${fatbin} -MD -MT ${embedded} -MF ${fatbin}.d
    COMMAND ${CMAKE_COMMAND} -Dinput=${fatbin} -Doutput=${embedded} -Dsymbol=${symbol}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${source} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPFILE ${fatbin}.d
    VERBATIM)
  target_sources(${target} PRIVATE ${embedded})
endfunction()
