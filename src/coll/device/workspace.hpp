// The memory of GPU collectives, which kWireVersion covers. peers.hpp has the protocol.
#pragma once

#include "accel/kernel.hpp"
#include "coll/device/premultiply.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// The start of up to kBytes of GPU memory, which is zeroed and which the peers map. The buffers
/// follow it at their offsets: two sets of LL pairs, two sets of a short collective's chunks, and
/// the chunks of a pipelined one.
struct Workspace {
  static constexpr int kMostRanks = 16;
  static constexpr unsigned kMostBlocks = 128;
  static constexpr on_gpu::Word kBytes = 20 << 20;
  static constexpr unsigned kLlOffset = 64 << 10;
  static constexpr unsigned kLlPairs = 64 << 10;
  static constexpr unsigned kShortOffset = kLlOffset + 2 * kLlPairs * sizeof(on_gpu::LlPair);
  static constexpr unsigned kShortBytes = 2 << 20;
  static constexpr unsigned kPipelinedOffset = kShortOffset + 2 * kShortBytes;
  static constexpr unsigned kHalfSignatureBits = 26;

  /// A type's digest and the history of failures have no bits of their own in a signature. This
  /// factor, 2^64 over the golden ratio, spreads them over all. It is odd, so none is lost.
  static constexpr on_gpu::Word kSpreadFactor = 0x9e37'79b9'7f4a'7c15;

  /// An LL flag is a count modulo this. The collective whose flag would be 0 clears the pairs.
  static constexpr on_gpu::Word kLlPeriod = 1 << 30;

  [[nodiscard]] WPL_ON_GPU on_gpu::LlPair* ll_pairs() {
    return reinterpret_cast<on_gpu::LlPair*>(reinterpret_cast<char*>(this) + kLlOffset);
  }

  /// Where each rank's workspace is mapped. The host fills it in pinned memory, and the first
  /// kernel that finds it ready copies it here.
  struct Directory {
    on_gpu::Word is_ready;
    on_gpu::Word is_one_gpu;
    Workspace* of[kMostRanks];
  };

  /// What one peer tells this rank. A count here is a collective's number plus 1, or 0 for none.
  struct PeerHeader {
    on_gpu::Word entered;    ///< The count of the last collective that the peer has entered.
    on_gpu::Word fell_back;  ///< The count of the last one in which it fell back.
    /// Two signatures, used by the parity of the count, so that a fast peer cannot overwrite the
    /// one that this rank still reads. Each has two halves, with the count above each as its flag.
    on_gpu::LlPair signatures[2];
  };

  /// What a peer adds to its signature in an all-to-all-v or a zero-copy collective. A system fence
  /// lies between the two.
  struct Details {
    on_gpu::Word count;
    on_gpu::Word values[3];
  };

  /// Where such a collective's data lies, by rank. The leading block finds that for the others.
  struct Parts {
    on_gpu::Word is_zero_copy;
    on_gpu::Word longest_bytes;  ///< Of all the parts of all the ranks.
    char* inputs[kMostRanks];
    char* outputs[kMostRanks];
    on_gpu::Word input_bytes[kMostRanks];
    on_gpu::Word output_bytes[kMostRanks];
  };

  Directory directory;
  PeerHeader peers[kMostRanks];
  on_gpu::Word
      caught_up;  ///< Twice a count, plus 1 if the peers had entered the collective before.
  on_gpu::Word late_rank;  ///< The FallbackReason of a block that timed out, for the last block.
  /// Stored by each peer: it fell back in every collective from this count to its `fell_back`.
  on_gpu::Word fell_back_since[kMostRanks];
  /// Stored by each peer: the count of the last collective for which it has awaited late peers.
  on_gpu::Word approached[kMostRanks];
  Details details[2][kMostRanks];  ///< By parity and peer.
  Parts parts;
  alignas(128) on_gpu::Word steps[2][kMostBlocks][kMostRanks];  ///< By parity, lane and peer.
};
static_assert(sizeof(Workspace) <= Workspace::kLlOffset);

enum class DeviceAlgorithm : std::uint8_t {
  kPipelined,
  kShort,  ///< Each lane has one chunk.
  kLl,
};

/// An all-to-all-v's lists, in GPU or pinned memory. They count elements.
struct PartLists {
  const on_gpu::Word* input_counts;  ///< Null for any other collective.
  const on_gpu::Word* input_offsets;
  const on_gpu::Word* output_counts;
  const on_gpu::Word* output_offsets;
  on_gpu::Word* received_counts;
  on_gpu::Word input_count;  ///< These two are the buffers' lengths.
  on_gpu::Word output_count;
  on_gpu::Word element_bytes;
  bool is_in_place;
};

/// A window of all the ranks, as this rank's GPU has mapped it.
struct MappedWindow {
  on_gpu::Word digest;  ///< It is the same on every rank, and 0 once the window is destroyed.
  char* regions[Workspace::kMostRanks];
  on_gpu::Word bytes[Workspace::kMostRanks];
};

/// A buffer that peers may read in place. A graph may outlast the window, whose digest then
/// differs.
struct WindowPlace {
  const MappedWindow* window;  ///< Null if there is no such buffer.
  on_gpu::Word digest;
  on_gpu::Word offset;
};

/// What the kernel needs to know of one rank's call. A collective is divided into lanes, each of
/// which exchanges chunks with the same lane of each peer. A block runs one lane, or several.
struct WorkspacePlan {
  [[nodiscard]] WPL_ON_BOTH bool is_two_shot() const {
    return whole_bytes != 0 && element_bytes != 0;
  }
  [[nodiscard]] WPL_ON_BOTH bool scatters() const { return whole_bytes != 0 && element_bytes == 0; }

  Workspace* own;  ///< Null if the rank has none.
  const Workspace::Directory* directory;
  on_gpu::Word signature;  ///< 0 if the call must go to the proxy.

  char* input;
  char* output;               ///< It is null if the rank has none.
  on_gpu::Word input_stride;  ///< Between the parts for two ranks, or 0 if all get the same part.
  on_gpu::Word output_stride;
  on_gpu::Word part_bytes;
  on_gpu::Word whole_bytes;   ///< The length of a buffer whose shares are the parts, or else 0.
  std::uint32_t chunk_bytes;  ///< A multiple of 256.
  std::uint32_t to;    ///< The mask of ranks to which this one sends. It may include this one.
  std::uint32_t from;  ///< The mask of ranks from which it receives. It may include this one.
  std::uint8_t element_bytes;  ///< 0 unless the call reduces.
  std::uint8_t type;
  std::uint8_t reduction;
  DeviceAlgorithm algorithm;
  std::uint32_t lanes;  ///< It is 0 for LL, whose ranks need not agree on their blocks.
  std::uint32_t zero_copy_chunk_bytes;
  std::uint8_t root;
  bool fans_out;  ///< All get the same aligned part, this rank too, so a lane loads it only once.
  bool are_all_gathering;  ///< The call is a two-shot allreduce, and not a reduce.

  Factor factor;
  PartLists lists;
  WindowPlace input_place;
  WindowPlace output_place;  ///< Only an allreduce's peers read its output.
};

/// A collective's place in a port's order, with the rank's history of failures above it. Ranks
/// whose histories differ may mean different collectives, so they have different signatures, and
/// the hosts then fail the collective. The host's CollectiveOrder keeps the history.
struct SequenceWord {
  static constexpr unsigned kHistoryShift = 56;
  /// With this history, every collective falls back until the hosts have run a barrier.
  static constexpr on_gpu::Word kOutOfStep = 63;

  /// The blocks of a short collective each add a share of this when they have succeeded.
  static constexpr on_gpu::Word kOneMore = 256;

  /// A block sets this bit as it reads the word. Adding kOneMore clears it, and its carry is what
  /// raises the number. So the bits below kPerNumber are zero only between collectives.
  static constexpr on_gpu::Word kBegun = kOneMore;
  static constexpr on_gpu::Word kPerNumber = 2 * kOneMore;

  /// Only the collective that has the turn may begin. See turn_kernel.hpp.
  static constexpr on_gpu::Word kLocked = on_gpu::Word{1} << 54;

  /// The last collective went through the workspaces, so every peer has entered it.
  static constexpr on_gpu::Word kWithPeers = on_gpu::Word{1} << 55;

  [[nodiscard]] WPL_ON_GPU on_gpu::Word number() const { return word % kLocked / kPerNumber; }
  [[nodiscard]] WPL_ON_GPU bool is_locked() const { return (word & kLocked) != 0; }
  [[nodiscard]] WPL_ON_GPU bool is_with_peers() const { return (word & kWithPeers) != 0; }
  [[nodiscard]] WPL_ON_GPU on_gpu::Word history() const { return word >> kHistoryShift; }

  on_gpu::Word word;
};

/// Why a collective goes through the proxy. That is often normal, and strict mode allows it.
/// kFirstRankIsLate + r says that rank r timed it out.
/// kMakesRoom never leaves the kernel: a wait for the peers has met its Alarm. kBadOffer
/// fails the collective, since a peer has offered a buffer outside its window.
enum FallbackReason : std::uint32_t {
  kNoFallback,
  kNeedsProxy,
  kMakesRoom,
  kBadOffer,
  kFirstRankIsLate
};

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
