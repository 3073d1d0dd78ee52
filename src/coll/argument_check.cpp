#include "coll/argument_check.hpp"

#include <bit>

#include "base/small_copy.hpp"

namespace wpl::coll {
namespace {

/// A shared-memory link polls this many peers directly, without being notified.
constexpr int kMostDirectRanks = 16;
constexpr int kTreeArity = 8;

/// The most that a rank sends in the check. Beyond that, it pays to divide the work by a plan.
constexpr std::size_t kMostDirectBytes = 16 * 1024;
constexpr std::size_t kMostDoublingBytes = 16 * 1024;

/// The longest vector for a collective that only moves data, where it is mostly zeros.
constexpr std::size_t kMostSparseBytes = 1024;

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
  if (bytes <= WPL_MAX_INLINE_BYTES) {
    copy_small(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

/// A signature's flags carry the rank's CollectiveOrder::history() above their own bits.
constexpr int kHistoryShift = 2;
constexpr std::uint8_t kOwnFlags = Signature::kOnGpu | Signature::kInPlace;
static_assert(kOwnFlags >> kHistoryShift == 0 &&
              CollectiveOrder::kOutOfStep << kHistoryShift <= UINT8_MAX);

[[gnu::cold]] Error out_of_step(int rank, int other) {
  return {WPL_ERR_OUT_OF_STEP,
          "ranks {} and {} are out of step: an earlier collective failed on one of them and "
          "succeeded on the other, so they may now mean different ones. Collectives fail until "
          "every rank has passed a barrier",
          std::min(rank, other), std::max(rank, other)};
}

std::uint64_t parts_for(wpl_collective_kind kind, std::uint64_t size) noexcept {
  if (kind <= WPL_COLLECTIVE_ALLREDUCE) {
    return 1;
  }
  return kind == WPL_COLLECTIVE_ALLTOALL ? size * size : size;
}

}  // namespace

// ---- Who talks to whom -------------------------------------------------------------------------

ArgumentCheck::ArgumentCheck(Comm& comm, Space space, const Topology& topology)
    : comm_(comm),
      space_(space),
      order_(comm.state().collective_order(space)),
      most_bytes_(kMostDoublingBytes),
      is_local_(topology.machines() == 1),
      bytewise_(Arithmetic::of(WPL_TYPE_UINT8, WPL_REDUCTION_SUM, best_instructions())),
      frame_(sizeof(Signature) + sizeof(KernelOffer)),
      next_frame_(frame_) {
  if (!is_local_ || comm.size() > kMostDirectRanks) {
    plan_two_levels(topology);
    return;
  }
  std::vector<int> others;
  for (int distance = 1; distance < comm.size(); ++distance) {
    others.push_back((comm.rank() + distance) % comm.size());
  }
  // A lone rank's elements are not carried, since that would round them, which a GPU does not do.
  most_bytes_ = others.empty() ? 0 : kMostDirectBytes / others.size();
  add_round(others, {topology.ring().begin(), topology.ring().end()});
}

void ArgumentCheck::plan_two_levels(const Topology& topology) {
  path_ = is_local_ ? "collective/tree" : "collective/doubling";
  const int rank = topology.rank;
  const int machine = topology.machine;
  const auto head_of = [&](int index) { return topology.ranks_of(index).front(); };
  // The machines past a power of two hang from the first ones.
  const int doubling = static_cast<int>(std::bit_floor(static_cast<unsigned>(topology.machines())));
  std::vector<int> children;
  for (int place = topology.local_rank * kTreeArity + 1;
       place < std::ssize(topology.local_ranks()) && children.size() < kTreeArity; ++place) {
    children.push_back(topology.local_ranks()[place]);
  }
  if (topology.local_rank == 0 && machine + doubling < topology.machines()) {
    children.push_back(head_of(machine + doubling));
  }
  std::vector<int> group = children;
  group.insert(group.begin(), rank);
  add_round({}, group);
  if (topology.local_rank != 0 || machine >= doubling) {
    const int parent = topology.local_rank != 0
                           ? topology.local_ranks()[(topology.local_rank - 1) / kTreeArity]
                           : head_of(machine - doubling);
    add_round({parent}, {parent});
  } else {
    for (int bit = 1; bit < doubling; bit *= 2) {
      add_round({head_of(machine ^ bit)}, {head_of(machine & ~bit), head_of(machine | bit)});
    }
  }
  add_round({children.rbegin(), children.rend()}, {rank});
}

void ArgumentCheck::add_round(std::vector<int> to, const std::vector<int>& from) {
  if (to.empty() && from.size() == 1) {
    return;
  }
  Round& round = rounds_.emplace_back(Round{std::move(to), {}});
  for (const int rank : from) {
    round.from.push_back({rank, rank != comm_.rank() ? &order_.slot(rank) : nullptr});
  }
}

std::vector<int> ArgumentCheck::partners() const {
  std::vector<int> all;
  for (const Round& round : rounds_) {
    all.insert(all.end(), round.to.begin(), round.to.end());
  }
  return all;
}

// ---- The vector --------------------------------------------------------------------------------

void ArgumentCheck::begin(const Call& call) {
  const Signature& signature = call.signature;
  call_ = &call;
  flags_ = signature.flags;
  history_ = order_.history();
  offer_.readiness = KernelOffer::kNone;
  round_ = sent_ = received_ = 0;
  const bool reduces = signature.reduces();
  arithmetic_ = reduces ? call.arithmetic : &bytewise_;
  count_ =
      std::min<std::uint64_t>(reduces ? call.arithmetic_count() : call.part_bytes(), kFrameBytes) *
      parts_for(signature.kind, static_cast<std::uint64_t>(comm_.size()));
  bytes_ = count_ * arithmetic_->partial_bytes;
  if (bytes_ > (reduces ? most_bytes_ : kMostSparseBytes)) {
    bytes_ = 0;
  }
  if (frame_.size() < sizeof signature + bytes_) [[unlikely]] {
    next_frame_.resize(sizeof signature + bytes_);
    frame_.resize(sizeof signature + bytes_);
  }
  if (bytes_with(flags_) != 0) {
    load();
  }
}

void ArgumentCheck::load() {
  const Range& input = call_->input;
  const Signature& signature = call_->signature;
  const std::byte* from = input.data;
  if (signature.premultiplies()) [[unlikely]] {
    arithmetic_->premultiply(next_frame_.data(), from, count_, call_->factor.bits);
    from = next_frame_.data();
  }
  if (arithmetic_->widen != nullptr) {
    arithmetic_->widen(elements(), from, count_, comm_.size());
    return;
  }
  const bool is_one_of_many = signature.kind == WPL_COLLECTIVE_GATHER ||
                              signature.kind == WPL_COLLECTIVE_ALLGATHER ||
                              signature.kind == WPL_COLLECTIVE_ALLTOALL;
  if (input.bytes != bytes_) {
    std::memset(elements(), 0, bytes_);
  }
  copy_bytes(elements() + (is_one_of_many ? comm_.rank() * input.bytes : 0), from, input.bytes);
}

void ArgumentCheck::unload() noexcept {
  const Range& output = call_->output;
  const Signature& signature = call_->signature;
  const auto rank = static_cast<std::size_t>(comm_.rank());
  const std::size_t part = call_->part_bytes();
  if (output.bytes == 0) {
    return;
  }
  if (signature.kind == WPL_COLLECTIVE_ALLTOALL) {
    for (std::size_t at = 0; at < output.bytes; at += part) {
      copy_bytes(output.data + at, elements() + at * comm_.size() + rank * part, part);
    }
    return;
  }
  const bool takes_own =
      signature.kind == WPL_COLLECTIVE_SCATTER || signature.kind == WPL_COLLECTIVE_REDUCE_SCATTER;
  const std::byte* const from = elements() + (takes_own ? rank * (bytes_ / comm_.size()) : 0);
  if (arithmetic_->finish != nullptr) {
    arithmetic_->finish(output.data, from, call_->arithmetic_count(), comm_.size());
  } else {
    copy_bytes(output.data, from, output.bytes);
  }
}

// ---- Rounds ------------------------------------------------------------------------------------

Progress ArgumentCheck::advance() {
  const std::size_t before = round_ + sent_ + received_;
  const std::size_t first_round = round_;
  for (; round_ < rounds_.size(); ++round_) {
    const Round& round = rounds_[round_];
    const bool has_sent = sent_ == round.to.size() || try_send(round);
    if (!try_receive(round) || !has_sent) {
      check_absent(round);
      return round_ != first_round || round_ + sent_ + received_ != before ? Progress::kMoved
                                                                           : Progress::kWaiting;
    }
    if (bytes_with(flags_) != 0) {
      combine(round);
    }
    sent_ = received_ = 0;
  }
  if (bytes_with(flags_) != 0) {
    unload();
  }
  return Progress::kEnded;
}

bool ArgumentCheck::try_send(const Round& round) {
  Signature signature = call_->signature;
  signature.flags = static_cast<std::uint8_t>(flags_ | history_ << kHistoryShift);
  std::memcpy(frame_.data(), &signature, sizeof signature);
  if ((flags_ & Signature::kOnGpu) != 0) [[unlikely]] {
    std::memcpy(elements(), &offer_, sizeof offer_);
  }
  const auto bytes = static_cast<std::uint32_t>(sizeof signature + body_bytes(flags_));
  for (; sent_ < round.to.size(); ++sent_) {
    const int rank = round.to[sent_];
    const Peer& peer = comm_.peer(rank);
    if (!peer.loss && (peer.has_control_waiting ||
                       !peer.link->try_send(rank, in_space(kArgumentCheck, space_),
                                            order_.current(), frame_.data(), bytes))) {
      return false;
    }
  }
  return true;
}

bool ArgumentCheck::try_receive(const Round& round) {
  for (; received_ < round.from.size(); ++received_) {
    const Source& source = round.from[received_];
    if (source.slot == nullptr) {
      continue;
    }
    const std::span<const std::byte> frame = source.slot->argument_check(order_.current());
    if (frame.empty()) {
      return false;
    }
    Signature theirs{};
    if (frame.size() >= sizeof theirs) {
      std::memcpy(&theirs, frame.data(), sizeof theirs);
      if (theirs.flags >> kHistoryShift != history_) [[unlikely]] {
        throw out_of_step(comm_.rank(), source.rank);
      }
      if (!theirs.agrees_with(call_->signature)) [[unlikely]] {
        throw disagreement(*call_, comm_.rank(), theirs, source.rank);
      }
    }
    if (frame.size() != sizeof theirs + body_bytes(theirs.flags)) [[unlikely]] {
      throw Error(WPL_ERR_PROTOCOL, "rank {} sent an argument check of the wrong length",
                  source.rank);
    }
    flags_ |= theirs.flags & kOwnFlags;
    if (offer_.readiness != KernelOffer::kNone) [[unlikely]] {
      take_offer(theirs.flags, frame.data() + sizeof theirs);
    }
  }
  return true;
}

void ArgumentCheck::take_offer(std::uint8_t flags, const std::byte* body) noexcept {
  KernelOffer theirs{};
  if ((flags & Signature::kOnGpu) != 0) {
    std::memcpy(&theirs, body, sizeof theirs);
  }
  offer_ = {std::min(offer_.readiness, theirs.readiness), std::max(offer_.number, theirs.number)};
}

void ArgumentCheck::check_absent(const Round& round) const {
  if (is_local_ && !comm_.receiver().has_lost_any()) [[likely]] {
    return;
  }
  for (const Source& source : std::span(round.from).subspan(received_)) {
    if (source.slot != nullptr && source.slot->argument_check(order_.current()).empty()) {
      if (const std::optional<Error>& loss = comm_.peer(source.rank).loss) {
        throw Error(*loss);
      }
      comm_.listen_to(source.rank);
    }
  }
}

// Ranks that share a round combine in the same order, and so get the same bits.
void ArgumentCheck::combine(const Round& round) noexcept {
  const auto elements_of = [&](const Source& source) -> const std::byte* {
    return source.slot != nullptr
               ? source.slot->argument_check(order_.current()).data() + sizeof(Signature)
               : elements();
  };
  const std::byte* so_far = elements_of(round.from.front());
  if (round.from.size() == 1) {
    std::memmove(elements(), so_far, bytes_);
    return;
  }
  for (const Source& source : std::span(round.from).subspan(1)) {
    std::byte* const to = next_frame_.data() + sizeof(Signature);
    arithmetic_->combine(to, so_far, elements_of(source), count_);
    so_far = to;
  }
  frame_.swap(next_frame_);
}

std::string ArgumentCheck::explain() const {
  const Round& round = rounds_[round_];
  if (received_ == round.from.size()) {
    const int rank = round.to[sent_];
    return comm_.peer(rank).explain_unsent(rank);
  }
  return fmt::format(
      "rank {}{} has not started it", round.from[received_].rank,
      is_local_ && comm_.size() <= kMostDirectRanks ? "" : ", or one that it waits for,");
}

}  // namespace wpl::coll
