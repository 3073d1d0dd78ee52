// The kernels of `warpline bench`. Each runs as one block.
#include "bench/kernels.hpp"

namespace warpline::bench {
namespace {

__device__ std::uint64_t now_ns() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ void spin(std::uint64_t duration_ns) {
  if (duration_ns != 0) {
    for (const std::uint64_t end_ns = now_ns() + duration_ns; now_ns() < end_ns;) {
    }
  }
}

/// It differs in every byte from the pattern of the payloads just before. The factor is 2^64 over
/// the golden ratio.
__device__ unsigned char pattern_at(std::uint64_t position, std::uint64_t number) {
  const std::uint64_t spread = (position + number / 256) * 0x9e3779b97f4a7c15;
  return static_cast<unsigned char>((spread >> 56) + (spread >> 32) + number);
}

/// Every thread of the block calls it, and gets the next payload's number.
__device__ std::uint64_t take_number(Ledger* ledger) {
  const std::uint64_t number = ledger->number + 1;
  __syncthreads();
  if (threadIdx.x == 0) {
    ledger->number = number;
  }
  __syncthreads();
  return number;
}

__device__ __noinline__ void write_payload(Payload payload) {
  const std::uint64_t number = take_number(payload.ledger);
  for (std::uint64_t at = threadIdx.x; at < payload.bytes; at += blockDim.x) {
    payload.data[at] = pattern_at(at, number);
  }
}

/// The loads are ordinary ones, as an application's would be.
__device__ __noinline__ void check_payload(Payload payload) {
  const std::uint64_t number = take_number(payload.ledger);
  auto* const wrong_number = reinterpret_cast<unsigned long long*>(&payload.ledger->wrong_number);
  for (std::uint64_t at = threadIdx.x; at < payload.bytes; at += blockDim.x) {
    if (payload.data[at] != pattern_at(at, number)) {
      if (atomicCAS(wrong_number, 0, number) == 0) {
        payload.ledger->wrong_byte = at;
      }
      break;
    }
  }
}

// These two return false after a failure, which the port keeps for the host.

template <class Team, bool kByChannel>
__device__ __forceinline__ bool send_leg(const KernelLoop& loop) {
  const Payload& payload = loop.out.payload;
  for (std::uint64_t sent = 0; sent < loop.out.messages; ++sent) {
    spin(loop.compute_ns);
    if (payload.ledger != nullptr) {
      write_payload(payload);
    }
    const device::Completion ended =
        kByChannel ? loop.out.channel.fire(Team())
                   : loop.port.send(Team(), payload.data, payload.bytes, loop.partner, loop.tag);
    if (ended.status != WPL_OK) {
      return false;
    }
  }
  return true;
}

template <class Team, bool kByChannel>
__device__ __forceinline__ bool receive_leg(const KernelLoop& loop) {
  const Payload& payload = loop.in.payload;
  for (std::uint64_t received = 0; received < loop.in.messages; ++received) {
    const device::Completion ended =
        kByChannel ? loop.in.channel.fire(Team())
                   : loop.port.recv(Team(), payload.data, payload.bytes, loop.partner, loop.tag);
    if (ended.status != WPL_OK) {
      return false;
    }
    if (payload.ledger != nullptr) {
      check_payload(payload);
    }
  }
  return true;
}

/// With nothing to do between two firings, the general loop's branches would be much of the time.
template <class Team>
__device__ __forceinline__ void bounce(const KernelLoop& loop) {
  bool is_well = loop.leads || loop.in.channel.fire(Team()).status == WPL_OK;
  for (std::uint64_t left = loop.steps; is_well && left-- != 0;) {
    is_well = loop.out.channel.fire(Team()).status == WPL_OK &&
              ((left == 0 && !loop.leads) || loop.in.channel.fire(Team()).status == WPL_OK);
  }
}

template <class Team, bool kByChannel>
__device__ __forceinline__ void run_loop(const KernelLoop& loop) {
  if (kByChannel && loop.steps != 0 && loop.out.messages == 1 && loop.in.messages == 1 &&
      loop.compute_ns == 0 && loop.out.payload.ledger == nullptr &&
      loop.in.payload.ledger == nullptr) {
    return bounce<Team>(loop);
  }
  bool sends = loop.leads;
  for (std::uint64_t leg = 0; leg < 2 * loop.steps; ++leg, sends = !sends) {
    if (!(sends ? send_leg<Team, kByChannel>(loop) : receive_leg<Team, kByChannel>(loop))) {
      return;
    }
  }
}

}  // namespace

extern "C" __global__ void bench_compute(std::uint64_t duration_ns) { spin(duration_ns); }

extern "C" __global__ void __launch_bounds__(kBlockThreads) bench_write(Payload payload) {
  write_payload(payload);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) bench_check(Payload payload) {
  check_payload(payload);
}

extern "C" __global__ void __launch_bounds__(1)
    bench_thread_on_port(const __grid_constant__ KernelLoop loop) {
  run_loop<device::Thread, false>(loop);
}

extern "C" __global__ void __launch_bounds__(1)
    bench_thread_on_channels(const __grid_constant__ KernelLoop loop) {
  run_loop<device::Thread, true>(loop);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    bench_block_on_port(const __grid_constant__ KernelLoop loop) {
  run_loop<device::Block, false>(loop);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    bench_block_on_channels(const __grid_constant__ KernelLoop loop) {
  run_loop<device::Block, true>(loop);
}

}  // namespace warpline::bench
