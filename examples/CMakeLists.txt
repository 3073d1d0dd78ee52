# Each example checks its own answer, so running it is its test.
function(warpline_example source ranks)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE warpline::warpline)
  if(WARPLINE_TOOL)
    add_test(NAME example.${name} COMMAND warpline_tool run -n ${ranks} $<TARGET_FILE:${name}>)
    set_tests_properties(example.${name} PROPERTIES TIMEOUT 60)
  endif()
endfunction()

warpline_example(hello.c 4)
warpline_example(ping.cpp 2)
warpline_example(event_loop.cpp 4)
warpline_example(kv_transfer.cpp 1)

# The C header is for any compiler from C99 on.
set_target_properties(hello PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(hello PRIVATE -Wpedantic)
