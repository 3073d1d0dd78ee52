// The arguments of the kernels in kernels.cu, which each take one by value. It must stay C++17.
#pragma once

#include <cstdint>
#include <warpline/device.cuh>

namespace warpline::bench {

inline constexpr unsigned kBlockThreads = 1024;

/// What validation keeps in GPU memory, so that each replay of a graph has new patterns.
struct Ledger {
  std::uint64_t number;        ///< Of the last payload that was written or checked.
  std::uint64_t wrong_number;  ///< Of the first that was wrong, or 0.
  std::uint64_t wrong_byte;    ///< The position of one of its wrong bytes.
};

struct Payload {
  unsigned char* data;
  std::uint64_t bytes;
  Ledger* ledger;  ///< Null if it is not validated.
};

/// The messages that a running kernel sends, or receives, in each step: one after another, and all
/// in the same buffer.
struct KernelLeg {
  Payload payload;
  std::uint64_t messages;
  device::Channel channel;
};

struct KernelLoop {
  device::Port port;
  KernelLeg out;
  KernelLeg in;
  std::uint64_t steps;
  std::uint64_t compute_ns;
  device::Tag tag;
  int partner;
  bool leads;
};

}  // namespace warpline::bench
