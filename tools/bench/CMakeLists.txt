target_sources(warpline_tool PRIVATE
  command.cpp
  output.cpp
  quantities.cpp
  rank.cpp
  settings.cpp
  startup.cpp
  work/first_message.cpp
  work/host_arena.cpp
  work/pattern.cpp
  work/probe.cpp)

if(WARPLINE_HAS_CUDA)
  target_sources(warpline_tool PRIVATE
    cuda_arena.cpp cuda_driver.cpp gpu_collectives.cpp gpu_halo.cpp gpu_started.cpp gpu_stream.cpp)
  target_link_libraries(warpline_tool PRIVATE warpline::cuda_headers ${CMAKE_DL_LIBS})
endif()

# shm_open is in librt before glibc 2.34.
target_link_libraries(warpline_tool PRIVATE rt)
