set(targets
  bootstraps.cpp duel.cpp frames.cpp handshakes.cpp keys.cpp shm_records.cpp tcp_reader.cpp
  texts.cpp)

# Every build tries seeded mutations, among the other tests.
target_sources(warpline_tests PRIVATE ${targets} mutation_test.cpp regression_test.cpp)
set_source_files_properties(${targets} mutation_test.cpp regression_test.cpp
  TARGET_DIRECTORY warpline_tests PROPERTIES UNITY_GROUP fuzz)

if(WARPLINE_SANITIZE MATCHES fuzzer)
  set(doubles
    ../doubles/test_accelerator.cpp ../doubles/test_chunks.cpp ../doubles/test_streams.cpp)
  add_executable(warpline_fuzz libfuzzer.cpp ${targets} ${doubles})
  target_include_directories(warpline_fuzz PRIVATE ..)
  target_link_libraries(warpline_fuzz PRIVATE warpline_objects)
  target_link_options(warpline_fuzz PRIVATE -fsanitize=fuzzer)
  # Only the library's coverage is to guide it.
  target_compile_options(warpline_fuzz PRIVATE -fno-sanitize=fuzzer-no-link -O0)
  set_target_properties(warpline_fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${targets} PROPERTIES UNITY_GROUP targets)
  set_source_files_properties(libfuzzer.cpp ${doubles} PROPERTIES UNITY_GROUP driver)
endif()
