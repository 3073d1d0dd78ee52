#include "coll/device/selector.hpp"

#include <algorithm>

namespace wpl::coll {
namespace {

/// A collective gets one block for each so many bytes that a rank sends.
constexpr std::uint64_t kBytesPerBlock = 16 * 1024;

/// An LL kernel's block has a thread for each 8 of these bytes.
constexpr std::uint64_t kLlBlockBytes = 2048;

/// Shorter chunks spend more time on flags, and longer ones no longer fit in L2.
constexpr std::uint64_t kMostChunkBytes = 128 * 1024;

/// The same holds for all the chunks that a lane sends in one step.
constexpr std::uint64_t kMostStepBytes = 2 * kMostChunkBytes;

/// With two sets of buffers, a chunk is what a block has in flight at once.
constexpr std::uint64_t kMostAlternatingBytes = 64 * 1024;
constexpr std::uint64_t kGrainBytes = 256;

/// A part's length has this many bits of a signature. That also keeps a block's steps within the
/// bits that a step flag has for them.
constexpr unsigned kCountBits = 36;

constexpr std::uint64_t kSignatureMask =
    (std::uint64_t{1} << 2 * Workspace::kHalfSignatureBits) - 1;

std::uint64_t share_bytes(std::uint64_t bytes, std::uint64_t shares) noexcept {
  return (bytes + shares * kGrainBytes - 1) / (shares * kGrainBytes) * kGrainBytes;
}

/// Returns into how many shares the call's buffer is cut, or 1. Two-shot takes one more exchange
/// of flags, but moves fewer bytes, or spares a reduce's root. A pre-multiplied sum needs an output
/// in which to scale the rank's own share.
std::uint64_t count_shares(const Call& call, std::uint64_t size) noexcept {
  const std::uint64_t peers_bytes = call.part_bytes() * (size - 1);
  switch (call.signature.kind) {
    case WPL_COLLECTIVE_ALLREDUCE:
      return peers_bytes * (size - 1) > (1U << 20) ? size : 1;
    case WPL_COLLECTIVE_REDUCE:
      return size > 2 && peers_bytes > Workspace::kShortBytes && !call.signature.premultiplies()
                 ? size
                 : 1;
    case WPL_COLLECTIVE_BROADCAST:
      return std::max<std::uint64_t>(size - 1, 1);
    default:
      return 1;
  }
}

std::uint64_t part_bytes_of(const Call& call, std::uint64_t size) noexcept {
  const std::uint64_t shares = count_shares(call, size);
  return shares > 1 ? share_bytes(call.part_bytes(), shares) : call.part_bytes();
}

/// Returns the signature that the kernels compare, or 0 if the workspaces cannot take the call.
std::uint64_t signature_of(const Call& call) noexcept {
  const auto is_within_reach = [](const Range& range) {
    return range.is_on_gpu() || range.bytes == 0;
  };
  const Signature& given = call.signature;
  if (std::max(call.input.bytes, call.output.bytes) >> kCountBits != 0 ||
      !is_within_reach(call.input) || !is_within_reach(call.output)) {
    return 0;
  }
  static_assert(kCountBits + 4 * 4 <= 2 * Workspace::kHalfSignatureBits);
  const auto rest = static_cast<std::uint64_t>(given.kind << 12 | given.type << 8 |
                                               given.reduction << 4 | given.root);
  return (rest << kCountBits | call.part_bytes()) ^
         (given.type_digest * Workspace::kSpreadFactor & kSignatureMask);
}

unsigned count_chunks(std::uint64_t bytes, std::uint64_t chunk_bytes) noexcept {
  return static_cast<unsigned>(std::max<std::uint64_t>((bytes + chunk_bytes - 1) / chunk_bytes, 1));
}

/// LL sends twice the bytes and saves a fence. That pays while a thread has one pair, or two
/// among two ranks.
bool suits_ll(std::uint64_t part_bytes, std::uint64_t size, unsigned most) noexcept {
  return part_bytes <= kLlBlockBytes * most * (size == 2 ? 2 : 1) &&
         (part_bytes + 7) / 8 * size <= Workspace::kLlPairs;
}

/// Sets the algorithm and the chunks, and returns the number of blocks.
unsigned plan_chunks(WorkspacePlan& plan, const Call& call, const Placement& place,
                     unsigned blocks) noexcept {
  const auto size = static_cast<std::uint64_t>(place.size);
  const unsigned most = most_blocks(place);
  plan.part_bytes = call.part_bytes();
  // In a gather or a scatter, few of the buffers are in use, so they fit in L2 anyway.
  const bool is_sparse =
      call.signature.kind == WPL_COLLECTIVE_GATHER || call.signature.kind == WPL_COLLECTIVE_SCATTER;
  const auto room_for = [&](unsigned sets) {
    const std::uint64_t room = (place.workspace_bytes - Workspace::kPipelinedOffset) / sets;
    return std::min(kMostChunkBytes, (is_sparse ? room : std::min(kMostStepBytes, room)) /
                                         (size - 1) / kGrainBytes * kGrainBytes);
  };
  if (call.signature.kind == WPL_COLLECTIVE_ALLTOALLV) {
    plan.lanes = most;
    plan.chunk_bytes = static_cast<std::uint32_t>(room_for(most));
    return blocks;
  }
  // An LL block takes less than half an SM. But each lands on an SM of its own, and keeps a large
  // kernel's blocks off that while it waits.
  const unsigned most_ll = std::min({2 * most, place.gpu_blocks, Workspace::kMostBlocks});
  if (suits_ll(plan.part_bytes, size, most_ll) &&
      (!call.signature.premultiplies() || plan.part_bytes == 0)) {
    plan.algorithm = DeviceAlgorithm::kLl;
    return std::min(count_chunks(plan.part_bytes, kLlBlockBytes), most_ll);
  }
  plan.part_bytes = part_bytes_of(call, size);
  plan.whole_bytes = count_shares(call, size) > 1 ? call.part_bytes() : 0;
  const std::uint64_t share = share_bytes(plan.part_bytes, blocks);
  const bool is_short =
      share * blocks * (size - 1) <= Workspace::kShortBytes && share <= kMostChunkBytes;
  plan.algorithm = is_short ? DeviceAlgorithm::kShort : DeviceAlgorithm::kPipelined;
  const bool alternates = share > room_for(blocks) && !plan.is_two_shot();
  const std::uint64_t room =
      alternates ? std::min(kMostAlternatingBytes, room_for(2 * blocks)) : room_for(blocks);
  plan.chunk_bytes = static_cast<std::uint32_t>(is_short ? share : std::min(share, room));
  plan.zero_copy_chunk_bytes = static_cast<std::uint32_t>(std::min(share, kMostChunkBytes));
  return plan.lanes = is_short ? count_chunks(plan.part_bytes, plan.chunk_bytes) : blocks;
}

}  // namespace

// Blocks spin, so those of all the ranks that may share the GPU must be resident at once.
unsigned most_blocks(const Placement& place) noexcept {
  const auto sharing = static_cast<unsigned>(std::clamp(place.size, 2, Workspace::kMostRanks));
  return std::clamp(2 * place.gpu_blocks / sharing, 1U, Workspace::kMostBlocks);
}

unsigned blocks_for(const Call& call, const Placement& place) noexcept {
  const auto size = static_cast<std::uint64_t>(place.size);
  const std::uint64_t bytes =
      call.signature.kind == WPL_COLLECTIVE_ALLTOALLV
          ? std::max(call.input.bytes, call.output.bytes)
          : part_bytes_of(call, size) * std::max<std::uint64_t>(size - 1, 1);
  const bool is_on_gpu = (call.signature.flags & Signature::kOnGpu) != 0;
  return static_cast<unsigned>(
      std::clamp<std::uint64_t>(is_on_gpu ? bytes / kBytesPerBlock : 0, 1, most_blocks(place)));
}

WorkspacePlan select_algorithm(const Call& call, const Placement& place, unsigned& blocks,
                               const PartLists* lists) noexcept {
  WorkspacePlan plan{};
  if ((call.lists && lists == nullptr) || (plan.signature = signature_of(call)) == 0) {
    return plan;
  }
  plan.lists = lists != nullptr ? *lists : PartLists{};
  const Signature& signature = call.signature;
  const auto size = static_cast<std::uint64_t>(place.size);
  plan.element_bytes =
      static_cast<std::uint8_t>(signature.reduces() ? call.arithmetic->element_bytes : 0);
  blocks = plan_chunks(plan, call, place, blocks);
  plan.input = reinterpret_cast<char*>(call.input.data);
  plan.output = call.output.bytes != 0 ? reinterpret_cast<char*>(call.output.data) : nullptr;
  const auto stride_in = [&](const Range& range) {
    return range.bytes > plan.part_bytes ? plan.part_bytes : 0;
  };
  plan.input_stride = stride_in(call.input);
  plan.output_stride = stride_in(call.output);
  const std::uint32_t all = (1U << size) - 1;
  const std::uint32_t root = 1U << signature.root;
  const std::uint32_t all_at_root = place.rank == signature.root ? all : 0;
  plan.to = plan.from = all;
  if (signature.kind == WPL_COLLECTIVE_BROADCAST || signature.kind == WPL_COLLECTIVE_SCATTER) {
    plan.to = all_at_root;
    plan.from = root;
  } else if ((signature.kind == WPL_COLLECTIVE_REDUCE && !plan.is_two_shot()) ||
             signature.kind == WPL_COLLECTIVE_GATHER) {
    plan.to = root;
    plan.from = all_at_root;
  }
  const bool is_aligned = (reinterpret_cast<std::uintptr_t>(plan.input) |
                           reinterpret_cast<std::uintptr_t>(plan.output) | plan.part_bytes) %
                              16 ==
                          0;
  const bool is_same_for_all = signature.kind == WPL_COLLECTIVE_ALLGATHER ||
                               (signature.kind == WPL_COLLECTIVE_BROADCAST && !plan.scatters());
  plan.fans_out = plan.algorithm == DeviceAlgorithm::kPipelined && is_same_for_all &&
                  plan.to == all && is_aligned;
  plan.root = static_cast<std::uint8_t>(signature.root);
  plan.are_all_gathering = plan.is_two_shot() && signature.kind == WPL_COLLECTIVE_ALLREDUCE;
  plan.type = signature.type;
  plan.factor = call.factor;
  plan.reduction = signature.reduction;
  return plan;
}

}  // namespace wpl::coll
