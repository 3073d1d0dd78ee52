cmake_minimum_required(VERSION 3.22)
project(Warpline VERSION 0.1.0 LANGUAGES C CXX)

set(WARPLINE_CUDA AUTO CACHE STRING "Build CUDA support: AUTO (if nvcc is found), ON or OFF")
set(WARPLINE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(WARPLINE_TOOL "Build the warpline command" ON)
option(WARPLINE_TESTS "Build the tests and examples" OFF)
option(WARPLINE_INSTALL "Define the rules for installing and packaging" ${PROJECT_IS_TOP_LEVEL})
option(WARPLINE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${WARPLINE_WERROR}>:-Werror>)
if(WARPLINE_SANITIZE)
  add_compile_options(-fsanitize=${WARPLINE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${WARPLINE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13
   AND fmt_VERSION VERSION_LESS 10)
  add_compile_options(-Wno-array-bounds -Wno-stringop-overflow)  # False alarms inside fmt's bigint.
endif()
# What is shipped has fmt inside it. That costs seconds in every unit, which other builds can save.
if(WARPLINE_SANITIZE)
  set(WARPLINE_FMT fmt::fmt)
else()
  set(WARPLINE_FMT fmt::fmt-header-only)
endif()
include(cmake/cuda.cmake)

add_subdirectory(src)
if(WARPLINE_TOOL)
  add_subdirectory(tools)
endif()
if(WARPLINE_INSTALL AND NOT SKBUILD)  # A wheel has a layout of its own.
  include(cmake/install.cmake)
endif()
if(WARPLINE_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
