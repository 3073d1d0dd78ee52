#pragma once

#include <vector>

#include "coll/call.hpp"
#include "coll/topology.hpp"
#include "core/comm.hpp"

namespace wpl::coll {

/// What a rank says of its HostKernel. It follows the signature in a frame that has kOnGpu, and
/// kWireVersion covers it. The ranks' offers combine to the least readiness and the highest number.
struct KernelOffer {
  enum Readiness : std::uint64_t {
    kNone,
    kUnmapped,  ///< The rank has a workspace, but no verdict on the mappings.
    kMapped,
    kAtOnce,  ///< It may also launch without waiting for the other ranks' launches.
  };

  Readiness readiness;
  std::uint64_t number;  ///< The least SequenceWord::number that the rank has not used.
};
static_assert(sizeof(KernelOffer) == 16);

/// The first phase of every collective that the host runs: an allreduce of the ranks' signatures,
/// in rounds. In each round a rank sends one frame to some peers, and waits for the frames of
/// others, which CollectiveOrder keeps by the collective's number. The rounds depend on the comm
/// alone, so ranks that disagree on the arguments still meet, and fail instead of hanging.
///
/// A short collective in host memory needs no second phase. Its elements follow the signature in
/// each frame, and are reduced along with it. Elements that are only to be moved stand among zeros
/// in a vector that has a place for every rank's, and that vector is summed.
///
/// A few ranks on one machine all exchange frames directly. Otherwise each machine's ranks form a
/// tree, whose roots do recursive doubling.
class ArgumentCheck {
 public:
  ArgumentCheck(Comm& comm, Space space, const Topology& topology);

  /// `call` must last until the check has ended.
  void begin(const Call& call);

  /// Adds an offer to the check that has just begun, for a call on a GPU.
  void make_offer(const KernelOffer& offer) noexcept { offer_ = offer; }

  /// Continues with a copy of the call that begin() was given.
  void rebind(const Call& call) noexcept { call_ = &call; }

  /// Throws if the check can never end.
  [[nodiscard]] Progress advance();

  /// After the check has ended: whether it did the whole collective, so that the output is written.
  [[nodiscard]] bool has_done_all() const noexcept {
    return bytes_with(flags_) != 0 || call_->signature.is_empty();
  }
  /// After the check has ended: the union of the flags of all the ranks' signatures.
  [[nodiscard]] std::uint8_t flags() const noexcept { return flags_; }

  /// After the check has ended: the combination of all the ranks' offers.
  [[nodiscard]] const KernelOffer& offer() const noexcept { return offer_; }

  [[nodiscard]] bool is_local() const noexcept { return is_local_; }
  [[nodiscard]] const char* path() const noexcept { return path_; }
  [[nodiscard]] std::vector<int> partners() const;
  [[nodiscard]] std::string explain() const;

 private:
  struct Source {
    int rank;
    const CollectiveOrder::PeerSlot* slot;  ///< Null for this rank.
  };

  /// This rank sends its vector to `to`, and replaces it with the reduction of those of `from`.
  struct Round {
    std::vector<int> to;
    std::vector<Source> from;
  };

  void add_round(std::vector<int> to, const std::vector<int>& from);
  void plan_two_levels(const Topology& topology);

  [[nodiscard]] std::size_t bytes_with(std::uint8_t flags) const noexcept {
    return (flags & Signature::kOnGpu) != 0 ? 0 : bytes_;
  }
  /// The length of what follows the signature in a frame: an offer, or else the vector.
  [[nodiscard]] std::size_t body_bytes(std::uint8_t flags) const noexcept {
    return (flags & Signature::kOnGpu) != 0 ? sizeof(KernelOffer) : bytes_;
  }
  [[nodiscard]] std::byte* elements() noexcept { return frame_.data() + sizeof(Signature); }
  void load();
  void unload() noexcept;
  [[nodiscard]] bool try_send(const Round& round);
  [[nodiscard]] bool try_receive(const Round& round);
  void take_offer(std::uint8_t flags, const std::byte* body) noexcept;
  void check_absent(const Round& round) const;
  void combine(const Round& round) noexcept;

  Comm& comm_;
  const Space space_;
  CollectiveOrder& order_;
  std::vector<Round> rounds_;
  const char* path_ = "collective/direct";
  std::size_t most_bytes_;  ///< The longest vector of a reduction that a frame carries.
  bool is_local_;
  const Arithmetic& bytewise_;

  const Call* call_ = nullptr;
  const Arithmetic* arithmetic_ = nullptr;
  std::size_t count_ = 0;  ///< The vector's elements.
  std::size_t bytes_ = 0;  ///< The vector's length, or 0 if it is too long to be carried.
  std::uint8_t flags_ = 0;
  std::uint8_t history_ = 0;
  KernelOffer offer_{};
  std::size_t round_ = 0;
  std::size_t sent_ = 0;
  std::size_t received_ = 0;
  std::vector<std::byte> frame_;  ///< This rank's frame: a signature, and then the vector.
  std::vector<std::byte> next_frame_;
};

}  // namespace wpl::coll
