# Builds the contents of the wheel. pip runs it, through scikit-build-core.
cmake_minimum_required(VERSION 3.22)
project(WarplinePython LANGUAGES C CXX)

set(WARPLINE_PREBUILT "" CACHE STRING
    "A build folder, absolute or from the repository's root, to take the library and command from")

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH root)
if(WARPLINE_PREBUILT)
  cmake_path(ABSOLUTE_PATH WARPLINE_PREBUILT BASE_DIRECTORY ${root} OUTPUT_VARIABLE prebuilt)
  if(NOT EXISTS ${prebuilt}/lib/libwarpline.so.0 OR NOT EXISTS ${prebuilt}/bin/warpline)
    message(FATAL_ERROR "${prebuilt} lacks lib/libwarpline.so.0 or bin/warpline; run make first")
  endif()
  file(REAL_PATH ${prebuilt}/lib/libwarpline.so.0 library)
  add_library(warpline SHARED IMPORTED)
  set_target_properties(warpline PROPERTIES
    IMPORTED_LOCATION ${library}
    IMPORTED_SONAME libwarpline.so.0
    INTERFACE_INCLUDE_DIRECTORIES ${root}/include)
  install(PROGRAMS ${prebuilt}/bin/warpline DESTINATION warpline/bin COMPONENT python)
  install(FILES ${prebuilt}/lib/warpline/libnccl.so.2 DESTINATION warpline/lib/warpline
          COMPONENT python OPTIONAL)
else()
  add_subdirectory(${root} warpline EXCLUDE_FROM_ALL)
  set_target_properties(warpline_tool PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  add_custom_target(command ALL DEPENDS warpline_tool)
  install(TARGETS warpline_tool DESTINATION warpline/bin COMPONENT python)
  if(TARGET warpline_nccl)
    add_dependencies(command warpline_nccl)
    install(FILES $<TARGET_FILE:warpline_nccl> DESTINATION warpline/lib/warpline COMPONENT python)
  endif()
endif()
# A wheel cannot hold links, so the library goes in under the one name that is looked for.
install(FILES $<TARGET_FILE:warpline> RENAME libwarpline.so.0 DESTINATION warpline/lib
        COMPONENT python)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE warpline Threads::Threads ${CMAKE_DL_LIBS})
# The C structs are written to have zero in the members that are left out.
target_compile_options(_core PRIVATE -O2 -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                       $<$<BOOL:${WARPLINE_WERROR}>:-Werror>)
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      INSTALL_RPATH $ORIGIN/lib)
# A RUNPATH would hide the interpreter's own search path. Under conda the system's libstdc++ would
# then be loaded, and a PyTorch that is imported afterwards needs conda's newer one.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
install(TARGETS _core DESTINATION warpline COMPONENT python)
