find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
# Only the header: the launcher loads hwloc when it needs it, so that the ranks of `warpline bench`
# do not carry it.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)

# The library hides its parsers and its loader, so the command compiles them again.
add_library(warpline_support STATIC ../src/base/error.cpp ../src/base/parse.cpp)
set_target_properties(warpline_support PROPERTIES UNITY_BUILD ${WARPLINE_UNITY})
target_include_directories(warpline_support PUBLIC ../include ../src)
target_link_libraries(warpline_support PUBLIC ${WARPLINE_FMT})

set(launcher
  run/blame.cpp
  run/cores.cpp
  run/descendants.cpp
  run/keeper.cpp
  run/labeller.cpp
  run/launcher.cpp
  run/loss_reports.cpp
  run/rank_output.cpp
  run/rank_starter.cpp
  run/topology.cpp)
add_executable(warpline_tool main.cpp preload.cpp run/command.cpp ${launcher})
set_target_properties(warpline_tool PROPERTIES OUTPUT_NAME warpline)
target_include_directories(warpline_tool PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(warpline_tool SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_link_libraries(warpline_tool PRIVATE
  warpline::warpline warpline_support CLI11::CLI11 nlohmann_json::nlohmann_json ${WARPLINE_FMT}
  Threads::Threads ${CMAKE_DL_LIBS})

# Nothing in these is timed. As one unit that is not optimised, they compile several times faster.
file(GLOB untimed CONFIGURE_DEPENDS doctor/*.cpp selftest/*.cpp)
add_library(warpline_untimed STATIC ${untimed} bench/chart.cpp bench/report.cpp)
set_target_properties(warpline_untimed PROPERTIES
  UNITY_BUILD ${WARPLINE_UNITY}
  UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(warpline_untimed PRIVATE -O0)
target_include_directories(warpline_untimed PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(warpline_untimed SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_link_libraries(warpline_untimed PRIVATE
  warpline::warpline warpline_support nlohmann_json::nlohmann_json ${WARPLINE_FMT} ${CMAKE_DL_LIBS}
  $<TARGET_NAME_IF_EXISTS:warpline::cuda_headers>)
target_link_libraries(warpline_tool PRIVATE warpline_untimed)

add_subdirectory(bench)
if(WARPLINE_HAS_CUDA)
  # A generated source must come from the folder that defines its target.
  set(WARPLINE_GENCODE ${WARPLINE_PROGRAM_GENCODE})
  warpline_embed_kernels(warpline_tool bench/kernels.cu warpline_bench_kernels)
endif()
set(reports bench/output.cpp bench/quantities.cpp bench/settings.cpp bench/startup.cpp)
set(on_gpu bench/cuda_arena.cpp bench/cuda_driver.cpp bench/gpu_collectives.cpp
           bench/gpu_started.cpp bench/gpu_stream.cpp)

# CLI11 and fmt take seconds to compile in every unit that uses them.
set_target_properties(warpline_tool PROPERTIES UNITY_BUILD ${WARPLINE_UNITY} UNITY_BUILD_MODE GROUP)
set_source_files_properties(${launcher} PROPERTIES UNITY_GROUP launcher)
set_source_files_properties(${reports} PROPERTIES UNITY_GROUP reports)
set_source_files_properties(${on_gpu} PROPERTIES UNITY_GROUP on_gpu)
set_source_files_properties(main.cpp preload.cpp run/command.cpp bench/command.cpp
                            PROPERTIES UNITY_GROUP command_line)
