// A collective as one rank has asked for it.
#pragma once

#include <memory>
#include <vector>

#include "accel/locator.hpp"
#include "base/error.hpp"
#include "coll/device/premultiply.hpp"
#include "coll/element_type.hpp"
#include "coll/host/arithmetic.hpp"

namespace wpl::coll {

/// The arguments on which the ranks must agree, and flags, of which all ranks get the union.
struct Signature {
  enum Flag : std::uint8_t { kOnGpu = 1, kInPlace = 2 };
  static constexpr std::int32_t kSplit = -1;  ///< As the root, it marks a split's allgathers.
  static constexpr unsigned kCountBits = 48;  ///< No address space holds a longer buffer.

  std::uint64_t count : kCountBits;  ///< The elements in a part. 0 for an all-to-all-v.
  std::uint64_t type_digest : 16;    ///< See ElementType::digest.
  std::uint8_t kind;
  std::uint8_t type;
  std::uint8_t reduction;
  std::uint8_t flags;
  std::int32_t root;

  [[nodiscard]] bool agrees_with(const Signature& other) const noexcept {
    return count == other.count && kind == other.kind && type == other.type &&
           type_digest == other.type_digest && reduction == other.reduction && root == other.root;
  }
  [[nodiscard]] bool is_empty() const noexcept {
    return count == 0 && kind != WPL_COLLECTIVE_ALLTOALLV;
  }
  [[nodiscard]] bool reduces() const noexcept {
    return kind == WPL_COLLECTIVE_REDUCE || kind == WPL_COLLECTIVE_ALLREDUCE ||
           kind == WPL_COLLECTIVE_REDUCE_SCATTER;
  }
  [[nodiscard]] bool premultiplies() const noexcept {
    return reduction == WPL_REDUCTION_PREMULTIPLIED_SUM;
  }
};
static_assert(sizeof(Signature) == 16);

/// A checked buffer.
struct Range {
  std::byte* data = nullptr;
  std::uint64_t bytes = 0;
  Allocation allocation;

  [[nodiscard]] bool is_on_gpu() const noexcept { return allocation.device != kHost; }
};

struct Lists {
  enum Which { kInputCounts, kInputOffsets, kOutputCounts, kOutputOffsets, kLists };

  [[nodiscard]] static const char* name(std::size_t which) noexcept;

  std::array<Range, kLists> given;    ///< Only those on a GPU are used after the call.
  std::vector<std::uint64_t> values;  ///< One list after another. Those on a GPU are zero.
  Range received;
};

struct Call {
  Signature signature{};
  const Arithmetic* arithmetic = nullptr;
  ElementType element;
  Range input;  ///< In place, one of these two lies in the other. Empty if this rank has none.
  Range output;
  std::shared_ptr<const Lists> lists;
  Factor factor{};  ///< It is set only if the signature premultiplies.
  std::uint32_t max_sms = 0;
  bool has_next_step = false;  ///< If it ends well, the next call shares its place in the order.

  [[nodiscard]] std::uint64_t part_bytes() const noexcept {
    return signature.count * element.bytes();
  }
  /// Returns a part's length in the arithmetic's elements, of which a complex number is two.
  [[nodiscard]] std::uint64_t arithmetic_count() const noexcept {
    return signature.count * arithmetic->components;
  }
  [[nodiscard]] bool is_in_place() const noexcept {
    return (signature.flags & Signature::kInPlace) != 0;
  }
};

/// Names the first difference between this rank's call and another rank's.
[[nodiscard, gnu::noinline]] Error disagreement(const Call& call, int rank, const Signature& theirs,
                                                int other);

enum class Progress { kWaiting, kMoved, kEnded };

/// Checks all but the timeout and the queue, and overwrites `call`. Throws an Error that names what
/// is wrong.
void check_call(const wpl_collective& given, int rank, int size, Locator& locator, Call& call);

/// Fills in the offsets that were not given, and throws if a part is outside its buffer.
void complete_lists(const Call& call, std::span<std::uint64_t> values);

}  // namespace wpl::coll
