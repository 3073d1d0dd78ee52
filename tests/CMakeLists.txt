find_package(GTest REQUIRED)

file(GLOB_RECURSE unit_tests CONFIGURE_DEPENDS unit/*.cpp)
add_executable(warpline_tests harness/payload.cpp ${unit_tests})
target_include_directories(warpline_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(warpline_tests PRIVATE warpline_objects fmt::fmt GTest::gtest_main)

# The tests spend their time in the library and on payloads. Optimising the rest further would cost
# more time than it saves, and so would compiling fmt.
target_compile_options(warpline_tests PRIVATE -Og -UFMT_HEADER_ONLY)
set_source_files_properties(harness/payload.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

# None of our own, since warnings are off in a precompiled header.
set(common_headers
  algorithm array atomic chrono condition_variable deque filesystem fstream functional list map
  memory_resource mutex numeric optional random set span thread unordered_map vector
  fmt/format.h gtest/gtest.h)
list(TRANSFORM common_headers REPLACE .+ "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
target_precompile_headers(warpline_tests PRIVATE ${common_headers})

# Most of a file's compile time goes on headers, so each group of files is compiled as one. Their
# private names must differ.
set_target_properties(warpline_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(warpline_suite_group name)
  target_sources(warpline_tests PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${name})
endfunction()
warpline_suite_group(harness
  doubles/cuda_memory.cpp doubles/test_accelerator.cpp doubles/test_chunks.cpp
  harness/checks.cpp harness/harness_test.cpp harness/job.cpp harness/quick_memmove.cpp
  harness/rank.cpp)
warpline_suite_group(units
  unit/base/containers_test.cpp unit/base/settings_test.cpp unit/core/frames_test.cpp
  unit/sys/biased_lock_test.cpp unit/sys/exit_status_test.cpp unit/sys/handshake_test.cpp
  unit/sys/siphash_test.cpp
  unit/transport/chunks_test.cpp unit/transport/copy_style_test.cpp)
warpline_suite_group(seeded
  unit/core/matching_property_test.cpp unit/core/races_test.cpp
  unit/transport/ring_property_test.cpp)
warpline_suite_group(messages
  conformance/buffer_test.cpp conformance/ending_early_test.cpp conformance/gpu_test.cpp
  conformance/matching_test.cpp conformance/matrix_test.cpp)
warpline_suite_group(allocators
  conformance/allocator_test.cpp unit/memory/permit_test.cpp unit/transport/fd_server_test.cpp
  unit/transport/sharing_test.cpp)
warpline_suite_group(comms
  conformance/argument_test.cpp conformance/comm_test.cpp conformance/destructor_test.cpp
  conformance/progress_test.cpp conformance/request_test.cpp conformance/scale_test.cpp)
warpline_suite_group(finishing
  collective/step_test.cpp conformance/background_test.cpp conformance/undo_test.cpp
  conformance/unpaid_test.cpp)
warpline_suite_group(paths
  conformance/gdrcopy_test.cpp conformance/path_test.cpp doubles/test_gdrcopy.cpp
  unit/core/counters_test.cpp)
warpline_suite_group(window window/access_test.cpp window/refusal_test.cpp)
warpline_suite_group(stream
  doubles/test_streams.cpp stream/channel_test.cpp stream/collective_test.cpp stream/cuda_app_stream.cpp
  stream/ending_test.cpp stream/app_stream.cpp stream/message_test.cpp stream/parts_test.cpp
  stream/refusal_test.cpp stream/workspace_test.cpp)
warpline_suite_group(batches stream/batch_test.cpp stream/copy_test.cpp)
warpline_suite_group(workspaces stream/first_collective_test.cpp stream/host_kernel_test.cpp)
warpline_suite_group(defaults
  conformance/probe_test.cpp stream/failure_test.cpp stream/lifetime_test.cpp
  stream/fifo_test.cpp stream/order_test.cpp stream/two_gpus_test.cpp)
warpline_suite_group(algorithms
  stream/algorithm_test.cpp stream/closing_test.cpp stream/hold_test.cpp
  stream/pinned_fifo_test.cpp)
warpline_suite_group(hand_over stream/hand_over_test.cpp)
warpline_suite_group(collective
  collective/element_type_test.cpp collective/failure_test.cpp collective/reference.cpp
  collective/result_test.cpp collective/split_test.cpp collective/trial.cpp
  unit/coll/arithmetic_test.cpp)
file(GLOB fault_tests CONFIGURE_DEPENDS fault/*.cpp)
warpline_suite_group(fault harness/famine.cpp ${fault_tests})
file(GLOB chaos_tests CONFIGURE_DEPENDS chaos/*.cpp)
warpline_suite_group(chaos ${chaos_tests})
warpline_suite_group(network
  harness/hosts.cpp network/delivery_test.cpp network/process_test.cpp network/reach_test.cpp
  network/relay_test.cpp network/start_test.cpp)
if(WARPLINE_NCCL)
  file(GLOB nccl_tests CONFIGURE_DEPENDS nccl/*.cpp)
  warpline_suite_group(nccl ${nccl_tests})
  target_include_directories(warpline_tests PRIVATE ${PROJECT_SOURCE_DIR}/compat)
  target_link_libraries(warpline_tests PRIVATE warpline_nccl_objects)
  if(TARGET warpline_nccl)
    add_dependencies(warpline_tests warpline_nccl)
  endif()
endif()
if(WARPLINE_HAS_VERBS)
  warpline_suite_group(nic
    doubles/nic_completions.cpp doubles/nic_device.cpp doubles/nic_dma.cpp doubles/nic_events.cpp
    doubles/nic_memory.cpp doubles/nic_posting.cpp doubles/nic_queue_pairs.cpp
    doubles/nic_regions.cpp doubles/nic_wire.cpp doubles/test_nic.cpp doubles/test_nic_test.cpp)
  warpline_suite_group(rdma
    rdma/fork_test.cpp rdma/gpu_direct_test.cpp rdma/key_test.cpp rdma/link_test.cpp
    rdma/queue_test.cpp rdma/region_test.cpp rdma/route_test.cpp rdma/soft_roce_test.cpp)
  warpline_suite_group(rails
    rdma/cost_test.cpp rdma/failover_test.cpp rdma/rail_test.cpp rdma/soft_rails_test.cpp)
endif()
if(WARPLINE_HAS_OFI)
  warpline_suite_group(ofi
    doubles/test_fabric.cpp ofi/closing_test.cpp ofi/double_test.cpp ofi/interface_test.cpp
    ofi/key_test.cpp ofi/provider_test.cpp)
endif()
if(WARPLINE_HAS_MLX5)
  warpline_suite_group(nic doubles/nic_mlx5.cpp doubles/nic_rings.cpp)
  warpline_suite_group(rdma rdma/wqe_test.cpp)
  warpline_suite_group(stream stream/mlx5_test.cpp)
endif()

add_subdirectory(fuzz)
add_subdirectory(races)

target_link_options(warpline_tests PRIVATE LINKER:--wrap=memmove)  # See quick_memmove.cpp.

add_executable(warpline_comms_in_a_row network/comms_in_a_row.cpp)
target_link_libraries(warpline_comms_in_a_row PRIVATE warpline::warpline ${CMAKE_DL_LIBS})
add_dependencies(warpline_tests warpline_comms_in_a_row)
if(PMIX_FOUND)
  target_compile_definitions(warpline_tests PRIVATE SUITE_HAS_PMIX)
endif()

if(WARPLINE_HAS_CUDA)
  target_link_libraries(warpline_tests PRIVATE warpline::cuda_headers)

  # One real GPU, shown as one for each process.
  add_library(warpline_two_gpus MODULE doubles/two_gpus.c)
  target_link_libraries(warpline_two_gpus PRIVATE CUDA::cuda_driver ${CMAKE_DL_LIBS})
  set_target_properties(warpline_two_gpus PROPERTIES SKIP_BUILD_RPATH ON C_VISIBILITY_PRESET default)
  add_library(warpline_two_gpus_preload MODULE doubles/two_gpus_loader.c)
  target_compile_definitions(warpline_two_gpus_preload PRIVATE SUITE_PRELOADS)
  target_compile_options(warpline_two_gpus_preload PRIVATE -O2 -fvisibility=default)
  target_link_libraries(warpline_two_gpus_preload PRIVATE ${CMAKE_DL_LIBS})
  target_sources(warpline_tests PRIVATE doubles/two_gpus_loader.c)
  target_link_options(warpline_tests PRIVATE LINKER:--wrap=dlopen)
  add_dependencies(warpline_tests warpline_two_gpus)
  warpline_suite_group(cuda stream/cuda_test.cpp)

  set(WARPLINE_GENCODE ${WARPLINE_TEST_GENCODE})
  warpline_embed_kernels(warpline_tests stream/actor.cu suite_actor_kernels
                         stream/actor.hpp ${WARPLINE_DEVICE_HEADERS})

  # CMake links it, so that it gets the same sanitizers and run path as other programs.
  set(object ${CMAKE_CURRENT_BINARY_DIR}/static_runtime.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -c -std=c++17 -Xcompiler=-fPIE
            ${WARPLINE_GENCODE} -I${PROJECT_SOURCE_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/conformance/static_runtime.cu -o ${object}
    DEPENDS conformance/static_runtime.cu ${PROJECT_SOURCE_DIR}/include/warpline/warpline.h
    VERBATIM)
  add_executable(warpline_static_runtime ${object})
  set_target_properties(warpline_static_runtime PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(warpline_static_runtime PRIVATE warpline::warpline CUDA::cudart_static)
  add_dependencies(warpline_tests warpline_static_runtime)
endif()

function(warpline_test_group name filter)
  add_test(NAME ${name} COMMAND warpline_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()
# Several run at a time. The longest come first, with those that mostly wait among them.
warpline_test_group(exhaustion "FaultExhaustion*-*Cuda*")
warpline_test_group(network "Network*")
warpline_test_group(stream "Stream*:*Channels*-*Cuda*")
foreach(shard 0 1)
  warpline_test_group(conformance.${shard}
    "-Matrix*:Fault*:Chaos*:Fuzz*:OfiLink*:Network*:Stream*:*Channels*:Window*:Collective*:Nccl*:*Cuda*")
  set_tests_properties(conformance.${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
endforeach()
warpline_test_group(fault "Fault*-*Cuda*:FaultExhaustion*")
warpline_test_group(chaos "Chaos*-*Cuda*")
warpline_test_group(window "Window*-*Cuda*")
warpline_test_group(matrix "Matrix*-*Cuda*")
warpline_test_group(collective "Collective*-*Cuda*")
if(WARPLINE_NCCL)
  warpline_test_group(nccl "Nccl*-*Cuda*")
endif()
warpline_test_group(fuzz "Fuzz*")
# The same with a GPU for each rank; see harness/gpus.hpp. Fences do not depend on the bus.
set(among_gpus_pcie "Stream*/DoubleProcesses:*Channels*/DoubleProcesses:Windows*/DoubleProcesses"
  ":CollectiveGpuResults*Double*:Chaos*Accelerator*")
set(among_gpus_nvlink "StreamAccesses*/DoubleProcesses:Windows*/DoubleProcesses")
set(among_gpus_dead "Stream*/DoubleProcesses:*Channels*/DoubleProcesses:Windows*/DoubleProcesses")
foreach(gpus pcie nvlink dead)
  string(CONCAT filter ${among_gpus_${gpus}})
  warpline_test_group(gpus.${gpus} "${filter}")
  set_tests_properties(gpus.${gpus} PROPERTIES ENVIRONMENT SUITE_GPUS=${gpus})
endforeach()
if(NOT WARPLINE_SANITIZE)  # It is the same in every build.
  add_test(NAME model COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/model/check.sh)
  set_tests_properties(model PROPERTIES SKIP_RETURN_CODE 77)
endif()
if(WARPLINE_HAS_OFI)
  # What depends on the link, among processes. docs/libfabric.md says how to run all of the suite.
  set(ofi_tests "OfiLink.*:Matrix.*/HostProcesses*:EndingEarly.*/HostProcesses:Windows.*/HostProcesses")
  if(NOT WARPLINE_SANITIZE)
    string(APPEND ofi_tests ":*/HostProcesses:*/DoubleProcesses*:Progress.*:FlowControl.*"
      ":Matching.Wild*:Threads.ThatSleep*:FaultLeaks.*:FaultDepartedPeer.Its*"
      ":CollectiveResults.AreRightOnEvery*/3")
  endif()
  # Killed on shm, a rank leaves a file behind.
  set(ofi_tcp_tests "${ofi_tests}:FaultKilledPeer.Ends*:FaultStoppedPeer.*:FaultWindows.*-Stream*")
  set(ofi_shm_tests "${ofi_tests}-Stream*")
  set(leaks suppressions=${CMAKE_CURRENT_SOURCE_DIR}/ofi/leaks.supp:print_suppressions=0)
  foreach(provider tcp shm)
    warpline_test_group(ofi.${provider} ${ofi_${provider}_tests})
    set_tests_properties(ofi.${provider} PROPERTIES
      ENVIRONMENT "SUITE_OFI=${provider};LSAN_OPTIONS=${leaks}")
  endforeach()
endif()
# The pattern matches the reasons that start_cuda() gives, and no other reason for a skip.
add_test(NAME cuda COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tool/run_or_skip.sh "needs a GPU[:,] "
                           $<TARGET_FILE:warpline_tests> --gtest_filter=*Cuda*)
set_tests_properties(cuda PROPERTIES TIMEOUT 1200 SKIP_RETURN_CODE 77)

if(WARPLINE_TOOL AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/tool/CMakeLists.txt)
  add_subdirectory(tool)
endif()
