# A user's project. check.sh copies it out of the checkout, with examples/ping.cpp.
cmake_minimum_required(VERSION 3.22)
project(User LANGUAGES CXX)

find_package(warpline ${WANTED_VERSION} REQUIRED)

add_executable(ping ping.cpp)
target_compile_features(ping PRIVATE cxx_std_20)
target_link_libraries(ping PRIVATE warpline::warpline)

enable_testing()
add_test(NAME ping COMMAND warpline::tool run -n 2 $<TARGET_FILE:ping>)

if(WITH_KERNEL)
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
  enable_language(CUDA)
  add_library(kernel OBJECT kernel.cu)
  target_compile_features(kernel PRIVATE cuda_std_17)
  target_link_libraries(kernel PRIVATE warpline::warpline)
endif()
