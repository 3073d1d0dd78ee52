# libmp's interface. The library calls no MPI function itself, so only its users and tests need MPI.
add_library(warpline_mp SHARED
  src/api.cpp src/proxy.cpp src/queues.cpp src/registrations.cpp src/session.cpp)
add_library(warpline::mp ALIAS warpline_mp)
target_include_directories(warpline_mp PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(warpline_mp PRIVATE WPL_MP_LIBRARY)
target_link_libraries(warpline_mp PUBLIC warpline::warpline PRIVATE Threads::Threads)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map)
target_link_options(warpline_mp PRIVATE LINKER:--version-script=${exports})
set_target_properties(warpline_mp PROPERTIES
  EXPORT_NAME mp
  VERSION ${PROJECT_VERSION}
  SOVERSION 0
  LINK_DEPENDS ${exports}
  UNITY_BUILD ${WARPLINE_UNITY}
  INSTALL_RPATH $ORIGIN
  BUILD_WITH_INSTALL_RPATH ON)

# Compiles `source` with nvcc into `target`, which gets a CUDA runtime of its own. Further arguments
# are nvcc's. CMake links it, so that it gets the same sanitizers and run path as the rest.
function(warpline_mp_add_kernels target source)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels.o)
  set(includes $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -c -std=c++17 -Xcompiler=-fPIC ${ARGN}
            -I$<JOIN:${includes},$<SEMICOLON>-I> -MD -MF ${object}.d
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(${target} PRIVATE ${object})
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()

if(WARPLINE_HAS_CUDA)
  target_compile_definitions(warpline_mp PRIVATE WARPLINE_HAS_CUDA)
  warpline_mp_add_kernels(warpline_mp src/gpu.cu -O1 -DWPL_MP_LIBRARY ${WARPLINE_PROGRAM_GENCODE})
endif()

if(WARPLINE_TESTS)
  add_subdirectory(tests)
endif()
