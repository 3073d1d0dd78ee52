#include "bench/gpu_stream.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "bench/work/plan.hpp"

extern "C" const unsigned char warpline_bench_kernels[];  // NOLINT: made by the build.

namespace warpline::bench {

std::uint64_t to_nanoseconds(double seconds) {
  return static_cast<std::uint64_t>(std::llround(seconds * 1e9));
}

GpuStream::GpuStream(int pair) {
  load_kernels();
  CUevent event = nullptr;
  driver_.check(driver_.create_event(&event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING),
                "create a CUDA event");
  done_.reset(event);
  const Ledgers blank{{{first_number_of(pair), 0, 0}, {first_number_of(pair), 0, 0}}};
  driver_.check(driver_.copy_to_device(address_of(ledgers_.get()), &blank, sizeof blank, handle()),
                "copy to the GPU");
  spin_until_done();
}

// The module stays until the process ends, as the context does.
void GpuStream::load_kernels() {
  CUmodule module = nullptr;
  driver_.check(driver_.load_module(&module, warpline_bench_kernels),
                "load the benchmark's kernels");
  const auto find = [&](const char* name) {
    CUfunction kernel = nullptr;
    driver_.check(driver_.find_kernel(&kernel, module, name), fmt::format("load {}", name));
    return kernel;
  };
  compute_ = find("bench_compute");
  write_ = find("bench_write");
  check_ = find("bench_check");
  on_port_ = {find("bench_thread_on_port"), find("bench_block_on_port")};
  on_channels_ = {find("bench_thread_on_channels"), find("bench_block_on_channels")};
}

void GpuStream::launch(CUfunction kernel, unsigned threads, void* argument) {
  driver_.check(
      driver_.launch_kernel(kernel, 1, 1, 1, threads, 1, 1, 0, handle(), &argument, nullptr),
      "launch a kernel");
}

void GpuStream::compute(double seconds) {
  std::uint64_t duration_ns = to_nanoseconds(seconds);
  launch(compute_, 1, &duration_ns);
}

void GpuStream::write(Payload payload) {
  if (payload.ledger != nullptr) {
    launch(write_, kBlockThreads, &payload);
  }
}

void GpuStream::check(Payload payload) {
  if (payload.ledger != nullptr) {
    launch(check_, kBlockThreads, &payload);
  }
}

void GpuStream::run_loop(KernelLoop loop, bool by_channel) {
  const LoopKernels& kernels = by_channel ? on_channels_ : on_port_;
  if (std::max(loop.out.payload.bytes, loop.in.payload.bytes) <= kOneThreadBytes) {
    launch(kernels.thread, 1, &loop);
  } else {
    launch(kernels.block, kBlockThreads, &loop);
  }
}

CudaOwner<CUgraphExec> GpuStream::capture(const std::function<void()>& enqueue) {
  driver_.check(driver_.begin_capture(handle(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
                "begin a graph");
  CUgraph graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    driver_.end_capture(handle(), &graph);
    const CudaOwner<CUgraph> unfinished(graph);
    throw;
  }
  driver_.check(driver_.end_capture(handle(), &graph), "capture a graph");
  const CudaOwner<CUgraph> captured(graph);
  CUgraphExec instance = nullptr;
  driver_.check(driver_.instantiate_graph(&instance, graph, 0), "instantiate a graph");
  return CudaOwner<CUgraphExec>(instance);
}

void GpuStream::replay(CUgraphExec graph) {
  driver_.check(driver_.launch_graph(graph, handle()), "launch a graph");
}

void GpuStream::spin_until_done() {
  driver_.check(driver_.synchronise(handle()), "wait for the GPU");
}

void GpuStream::sleep_until_done() {
  driver_.check(driver_.record_event(done_.get(), handle()), "record a CUDA event");
  driver_.check(driver_.await_event(done_.get()), "wait for the GPU");
}

void GpuStream::require_valid() {
  Ledgers found{};
  driver_.check(driver_.copy_to_host(&found, address_of(ledgers_.get()), sizeof found, handle()),
                "copy from the GPU");
  spin_until_done();
  for (const Ledger& each : found) {
    if (each.wrong_number != 0) {
      throw std::runtime_error(fmt::format("validation failed: byte {} of payload {} is wrong",
                                           each.wrong_byte, each.wrong_number));
    }
  }
}

}  // namespace warpline::bench
