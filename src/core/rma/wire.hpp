// Region keys, and the frames of software RMA. kWireVersion covers them.
//
// A local peer uses a mapped region without its owner's help, so the two share a life word. The
// owner sets it to 1 before it gives out the key, and to 0 when it destroys the region; a peer
// reads it before each operation. A GPU cannot read that word, so a peer whose GPU has the region
// counts itself in uninformed_gpus() until it has told the GPU, and the owner waits a limited time
// for 0 before it lets the memory go. Otherwise a kernel could write to memory that has been
// reused.
#pragma once

#include <warpline/warpline.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "accel/accelerator.hpp"
#include "transport/fd_server.hpp"
#include "transport/link.hpp"
#include "transport/nic.hpp"
#include "transport/peer_mapping.hpp"

namespace wpl {

/// What a wpl_region_key holds, like a packed rkey in UCX. All zeros stands for no region.
struct RegionKey {
  static constexpr std::uint32_t kMagic = 0x594b5057;  // "WPKY"

  std::uint32_t magic;
  std::uint32_t version;
  std::uint64_t comm;
  std::uint64_t id;  ///< Random, so that it cannot be guessed and is never reused.
  std::uint64_t address;
  std::uint64_t bytes;
  std::int32_t rank;
  std::uint8_t on_gpu;
  std::uint8_t read_only;
  std::uint16_t unused;
  /// Names the shared memory that ends in the life word. A host region comes before the word.
  Ticket pages;
  NicKey nic;
  SharedRange gpu;  ///< Set for GPU memory that has `pages`.
};
static_assert(sizeof(RegionKey) == 528 && sizeof(RegionKey) <= sizeof(wpl_region_key));

/// The size of the shared memory that holds `bytes` and the life word after them.
[[nodiscard]] constexpr std::uint64_t shared_bytes(std::uint64_t bytes) noexcept {
  constexpr std::uint64_t kLineBytes = 128;  // The word shares no cache line with the data.
  return (bytes + kLineBytes - 1) / kLineBytes * kLineBytes + kLineBytes;
}

[[nodiscard]] inline std::uint64_t& life_word(std::byte* pages, std::uint64_t bytes) noexcept {
  return *reinterpret_cast<std::uint64_t*>(pages + shared_bytes(bytes) - sizeof(std::uint64_t));
}

/// How many peers' GPUs have yet to hear that a region of GPU memory has gone. It is the first word
/// of that region's shared memory, which holds no data.
[[nodiscard]] inline std::atomic_ref<std::uint64_t> uninformed_gpus(std::byte* pages) noexcept {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(pages));
}

/// Starts kPut and kGet. Its extents follow, and in a put their bytes.
struct RmaHeader {
  std::uint64_t region;
  std::uint32_t extents;
  std::uint32_t unused;
};
static_assert(sizeof(RmaHeader) == 16 && sizeof(wpl_extent) == 16);

struct UpdateRequest {
  std::uint64_t region;
  std::uint64_t data_region;  ///< For a put's signal, the region that has the data; otherwise 0.
  std::uint64_t offset;
  std::uint64_t operand;
  std::uint64_t expected;
  WordUpdate::Kind kind;
  std::uint32_t unused;
};
static_assert(sizeof(UpdateRequest) == 48);

/// The upper half of a kAnswer's word. The lower half is the request's word.
enum class Outcome : std::uint32_t { kDone, kGone, kOutside, kReadOnly, kGpuFailed };

/// How many requests a rank may have unanswered with one peer. It bounds what both keep.
[[nodiscard]] inline std::uint32_t most_unanswered(const Link& link) noexcept {
  return std::clamp<std::uint32_t>((4U << 20) / link.traits.frame_bytes, 16, 64);
}

/// The size of the staging block for `bytes`. Small requests get small blocks, to save pinned
/// memory.
[[nodiscard]] inline std::uint32_t block_bytes_for(const Link& link, std::uint64_t bytes) noexcept {
  constexpr std::uint32_t kSmallBytes = 4096;
  return bytes <= kSmallBytes ? kSmallBytes : link.traits.frame_bytes;
}

}  // namespace wpl
