# Each test_*.py is a unittest module that drives the built command from outside, as a user would.
if(NOT WARPLINE_TOOL)
  return()
endif()
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB modules CONFIGURE_DEPENDS test_*.py)
foreach(module IN LISTS modules)
  cmake_path(GET module STEM stem)
  string(REGEX REPLACE "^test_" "tool." name ${stem})
  add_test(NAME ${name} COMMAND Python3::Interpreter -B -m unittest -v ${stem}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT TOOL_UNDER_TEST=$<TARGET_FILE:warpline_tool>
    TIMEOUT 300)
endforeach()
