#include "transport/shm/link.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>

#include "base/small_copy.hpp"
#include "sys/exit_status.hpp"
#include "transport/quiet_exit.hpp"

namespace wpl::shm {
namespace {

constexpr std::uint32_t kInlineBytes = WPL_MAX_INLINE_BYTES;

/// A ring that carries this many frames between two calls of tend() is worth watching.
constexpr std::uint32_t kFramesToWatch = 8;

// These seven values were tuned by measurement.
constexpr std::uint32_t kPrefetchedSlots = 3;
constexpr std::uint32_t kPretouchedSlots = 8;
constexpr std::uint32_t kPretouchedBytes = 512;
constexpr std::uint32_t kSlotsReadAhead = 2;
constexpr std::uint32_t kLongestExpectedBytes = 256;
constexpr std::uint32_t kSlotsBeforeDemoting = 3;
constexpr std::uint32_t kLongestDemotedBytes = 4096;

/// Set in an event's token, beside the peer's rank, for the descriptor that watches its process.
constexpr std::uint32_t kProcessEnded = 1U << 31;

constexpr std::uint64_t kDisconnected = UINT64_MAX;

std::vector<const std::atomic<std::uint32_t>*> consumed_counts(
    int local_rank, const std::vector<Neighbour>& neighbours) {
  std::vector<const std::atomic<std::uint32_t>*> counts;
  counts.reserve(neighbours.size());
  for (const Neighbour& neighbour : neighbours) {
    counts.push_back(&Layout::control(neighbour.segment.data(), local_rank).consumed);
  }
  return counts;
}

std::uint32_t nanoseconds_since(Clock::time_point start) {
  return static_cast<std::uint32_t>(std::chrono::nanoseconds(Clock::now() - start).count());
}

int local_rank_of(int rank, const std::vector<Neighbour>& neighbours) {
  return static_cast<int>(
      std::ranges::count_if(neighbours, [&](const Neighbour& other) { return other.rank < rank; }));
}

Layout layout_for(const std::vector<Neighbour>& neighbours) {
  return Layout(static_cast<int>(neighbours.size()));
}

}  // namespace

ShmLink::ShmLink(int rank, int size, std::vector<Neighbour> neighbours, Events& events,
                 RobustFutexHolder& holder, Listener& listener)
    : Link({.name = "shm",
            .inline_path = "shm/inline",
            .buffered_path = "shm/buffered",
            .streamed_path = "shm/buffered",
            .staged_path = "shm/staged",
            .gdrcopy_path = "shm/gdrcopy",
            .poll_period = 1}),
      rank_(rank),
      local_rank_(local_rank_of(rank, neighbours)),
      slot_mask_(layout_for(neighbours).slots() - 1),
      chunk_bytes_(layout_for(neighbours).chunk_bytes()),
      notice_words_((neighbours.size() + 63) / 64),
      neighbours_(std::move(neighbours)),
      own_header_(Layout::header(own_segment())),
      own_life_(layout_for(neighbours_).life(own_segment())),
      in_step_(own_header_.slot_step | 1),
      own_chunks_(layout_for(neighbours_).chunks(own_segment())),
      pairs_(neighbours_.size()),
      pair_by_rank_(static_cast<std::size_t>(size)),
      chunks_(consumed_counts(local_rank_, neighbours_)),
      events_(events),
      holder_(holder),
      listener_(listener) {
  const Layout layout = layout_for(neighbours_);
  watched_.reserve(kMostWatched);
  for (std::uint16_t local_rank = 0; const Neighbour& other : neighbours_) {
    std::byte* const theirs = other.segment.data();
    RingPair& made =
        pairs_[local_rank] = {.out = layout.ring(theirs, local_rank_),
                              .out_control = &Layout::control(theirs, local_rank_),
                              .life = &layout.life(theirs),
                              .send_limit = layout.slots(),
                              .out_step = Layout::header(theirs).slot_step | 1,
                              .in = layout.ring(own_segment(), local_rank),
                              .in_control = &Layout::control(own_segment(), local_rank),
                              .in_chunks = layout.chunks(theirs),
                              .peer = other.rank,
                              .local_rank = local_rank,
                              .chooser = StyleChooser(styles_)};
    ++local_rank;
    pair_by_rank_[static_cast<std::size_t>(other.rank)] = &made;
    if (other.rank == rank) {
      continue;
    }
    events.add(other.socket, *this, static_cast<std::uint32_t>(other.rank));
    if (other.process_watch) {
      events.add(other.process_watch, *this,
                 static_cast<std::uint32_t>(other.rank) | kProcessEnded);
    }
    if (pairs_.size() <= kMostWatched + 1) {
      watch(made);
    }
  }
  holder.hold(own_life_);
}

// ---- Sending -----------------------------------------------------------------------------------

inline void ShmLink::publish(RingPair& pair, Slot& slot, std::uint8_t kind, std::uint64_t word,
                             std::uint32_t bytes) noexcept {
  slot.word = word;
  // Released to the acquire in drain.
  slot.control.store(++pair.sent | std::uint64_t{kind} << 32 | std::uint64_t{bytes} << 40,
                     std::memory_order_release);
  // A real fence would cost every message: see kArmingGrace.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (pair.out_control->watched.load(std::memory_order_relaxed) == 0) [[unlikely]] {
    give_notice(pair);
  }
  // The receiver still has the coming slots cached from the last lap. Asking for them early keeps
  // a burst from paying for them one by one.
  if (pair.out_step == 1) {
    if (pair.send_limit - pair.sent > kPrefetchedSlots) {
      prefetch_for_write(&pair.out[(pair.sent + kPrefetchedSlots) & slot_mask_]);
    }
    if (demotes_) {
      demote_line(&pair.out[(pair.sent - kSlotsBeforeDemoting) & slot_mask_]);
    }
  } else if (pair.sent % kPretouchedSlots == 0) [[unlikely]] {
    pretouch_slots(pair);
  }
}

// Takes ownership of the coming slots' cache lines by storing to them, on processors where a
// prefetch does not. Stores that follow each other wait for their lines together, but the store
// queue is too short to reach from one frame's store to the next one's.
[[gnu::noinline]] void ShmLink::pretouch_slots(RingPair& pair) const noexcept {
  const std::uint32_t free = std::min(kPretouchedSlots, pair.send_limit - pair.sent);
  for (std::uint32_t i = 0; i < free; ++i) {
    pair.out[(pair.sent + i) * pair.out_step & slot_mask_].word = 0;
  }
}

// Does what pretouch_slots does for the rest of the chunk, where the peer's next payloads go.
inline void ShmLink::pretouch_after(std::uint32_t offset, std::uint32_t bytes) noexcept {
  const std::uint32_t end = offset + whole_lines(bytes);
  if (bytes >= kStyledBytes || end / kPretouchedBytes == offset / kPretouchedBytes) {
    return;
  }
  const std::uint32_t chunk_end = (offset / kChunkBytes + 1) * kChunkBytes;
  const std::uint32_t last = std::min(end + std::max(kPretouchedBytes, end - offset), chunk_end);
  for (std::uint32_t at = end; at < last; at += kLineBytes) {
    own_chunks_[at] = {};
  }
}

// Demoting a payload's lines to the shared cache hastens one that is awaited, but would slow a
// stream threefold. So it is done only for the first payload since the peer was last heard from.
inline void ShmLink::demote_if_first(RingPair& pair, std::uint32_t offset,
                                     std::uint32_t bytes) noexcept {
  if (demotes_ && bytes <= kLongestDemotedBytes &&
      std::exchange(pair.received_when_demoting, pair.received) != pair.received) {
    for (std::uint32_t at = 0; at < bytes; at += kLineBytes) {
      demote_line(own_chunks_ + offset + at);
    }
  }
}

bool ShmLink::try_send(int peer, std::uint8_t kind, std::uint64_t word, const std::byte* payload,
                       std::uint32_t bytes) noexcept {
  RingPair& to = pair_with(peer);
  if (bytes > kInlineBytes || to.sent == to.send_limit || to.life->is_released()) [[unlikely]] {
    return try_send_slowly(to, kind, word, payload, bytes, false);
  }
  Slot& slot = to.out[to.sent * to.out_step & slot_mask_];
  copy_small(slot.payload.data(), payload, bytes);
  publish(to, slot, kind, word, bytes);
  return true;
}

bool ShmLink::try_stream(int peer, std::uint8_t kind, std::uint64_t word, const std::byte* payload,
                         std::uint32_t bytes) noexcept {
  return try_send_slowly(pair_with(peer), kind, word, payload, bytes, true);
}

inline void ShmLink::fill_chunk(RingPair& pair, ChunkReference& chunk, const std::byte* payload,
                                std::uint32_t bytes) noexcept {
  std::byte* const to = own_chunks_ + chunk.offset;
  if (bytes < kStyledBytes) {
    std::memcpy(to, payload, bytes);
    return;
  }
  const std::uint32_t style = pair.out_control->style.load(std::memory_order_relaxed);
  chunk.style = style < styles_ ? static_cast<CopyStyle>(style) : CopyStyle::kPlain;
  pair.untimed_bytes += bytes;
  const bool timed = pair.untimed_bytes >= StyleChooser::kSampleEveryBytes;
  const Clock::time_point start = timed ? Clock::now() : Clock::time_point();
  copy_to_chunk(chunk.style, to, payload, bytes);
  if (timed) {
    chunk.nanoseconds = nanoseconds_since(start);
    pair.untimed_bytes = 0;
  }
}

[[gnu::noinline]] bool ShmLink::try_send_slowly(RingPair& pair, std::uint8_t kind,
                                                std::uint64_t word, const std::byte* payload,
                                                std::uint32_t bytes, bool is_stream) noexcept {
  if (pair.life->is_released()) [[unlikely]] {
    mark_hung_up(pair);
    return false;
  }
  if (pair.sent == pair.send_limit) {
    // Acquires the release in drain.
    pair.send_limit = pair.out_control->consumed.load(std::memory_order_acquire) + slot_mask_ + 1;
    if (pair.sent == pair.send_limit) {
      pair.refused = true;
      return false;
    }
  }
  Slot& slot = pair.out[pair.sent * pair.out_step & slot_mask_];
  if (bytes <= kInlineBytes) {
    copy_small(slot.payload.data(), payload, bytes);
    publish(pair, slot, kind, word, bytes);
    return true;
  }
  const std::uint32_t offset = chunks_.try_take(pair.local_rank, bytes, pair.sent + 1);
  if (offset == Chunks::kNoRoom) {
    pair.refused = true;
    return false;
  }
  ChunkReference chunk{offset, 0, CopyStyle::kPlain, is_stream, 0};
  fill_chunk(pair, chunk, payload, bytes);
  std::memcpy(slot.payload.data(), &chunk, sizeof chunk);
  publish(pair, slot, kind, word, bytes);
  demote_if_first(pair, offset, bytes);
  pretouch_after(offset, bytes);
  return true;
}

[[gnu::noinline]] void ShmLink::give_notice(RingPair& pair) noexcept {
  const auto local_rank = static_cast<std::size_t>(local_rank_);
  header(pair.peer).notices[local_rank / 64].fetch_or(std::uint64_t{1} << local_rank % 64);
  wake(pair.peer);
}

[[gnu::noinline]] void ShmLink::wake(int peer) noexcept {
  std::atomic<std::uint32_t>& asleep = header(peer).asleep;
  if (peer != rank_ && asleep.load() != 0 && asleep.exchange(0) != 0) {
    // If the socket is full the peer has bytes enough, and if it is closed we will hear of it.
    ::send(neighbour(peer).socket.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  }
}

// ---- Receiving ---------------------------------------------------------------------------------

inline bool ShmLink::has_frame(const RingPair& pair) const noexcept {
  const Slot& slot = pair.in[pair.received * in_step_ & slot_mask_];
  return static_cast<std::uint32_t>(slot.control.load(std::memory_order_relaxed)) ==
         pair.received + 1;
}

[[gnu::noinline]] Link::FrameResult ShmLink::deliver_chunk(RingPair& pair, const Slot& slot,
                                                           std::uint8_t kind, std::uint32_t bytes) {
  ChunkReference chunk{};
  std::memcpy(&chunk, slot.payload.data(), sizeof chunk);
  if (bytes > kFrameBytes || chunk.offset > chunk_bytes_ - bytes ||
      static_cast<std::size_t>(chunk.style) >= styles_) [[unlikely]] {
    pair.health = Health::kCorrupt;
    notice_later(pair);
    return FrameResult::kLater;
  }
  delivering_ = chunk.style;
  const std::uint64_t word = slot.word;
  const std::byte* payload = pair.in_chunks + chunk.offset;
  pair.expected_offset = chunk.offset + whole_lines(bytes);
  const bool expects =
      bytes <= kLongestExpectedBytes && pair.expected_offset <= chunk_bytes_ - bytes;
  pair.expected_bytes = expects ? bytes : 0;
  const Clock::time_point start = chunk.nanoseconds != 0 ? Clock::now() : Clock::time_point();
  if (chunk.is_stream != 0 && chunk.style != CopyStyle::kPlain) {
    if (const std::span<std::byte> landing = listener_.landing(pair.peer, word);
        landing.size() >= bytes) {
      copy_from_chunk(chunk.style, landing.data(), payload, bytes);
      payload = landing.data();
    }
  }
  const FrameResult result = listener_.on_frame(pair.peer, kind, word, payload, bytes);
  if (chunk.nanoseconds != 0 && result != FrameResult::kLater) {
    const CopyStyle before = pair.chooser.wanted();
    pair.chooser.observe(chunk.style, bytes, std::max(chunk.nanoseconds, nanoseconds_since(start)));
    if (const CopyStyle wanted = pair.chooser.wanted(); wanted != before) {
      pair.in_control->style.store(static_cast<std::uint32_t>(wanted), std::memory_order_relaxed);
    }
  }
  return result;
}

void ShmLink::copy_payload(std::byte* to, std::span<const std::byte> from) const noexcept {
  copy_from_chunk(delivering_, to, from.data(), from.size());
}

[[gnu::always_inline]] inline bool ShmLink::drain(RingPair& pair) {
  const std::uint32_t first = pair.received;
  // At most a ring at a time, so that a fast sender cannot keep us here.
  do {
    const Slot& slot = pair.in[pair.received * in_step_ & slot_mask_];
    const std::uint64_t control = slot.control.load(std::memory_order_acquire);
    if (static_cast<std::uint32_t>(control) != pair.received + 1) {
      pair.received_when_empty = pair.received;
      // Prefetch the likely place of the next short payload, so that it arrives with its slot.
      for (std::uint32_t at = 0; at < pair.expected_bytes; at += kLineBytes) {
        __builtin_prefetch(pair.in_chunks + pair.expected_offset + at);
      }
      break;
    }
    if (in_step_ != 1 && pair.received - pair.received_when_empty >= kSlotsReadAhead) {
      __builtin_prefetch(&pair.in[(pair.received + kSlotsReadAhead) * in_step_ & slot_mask_]);
    }
    const auto bytes = static_cast<std::uint32_t>(control >> 40);
    const auto kind = static_cast<std::uint8_t>(control >> 32);
    const FrameResult result =
        bytes <= kInlineBytes
            ? listener_.on_frame(pair.peer, kind, slot.word, slot.payload.data(), bytes)
            : deliver_chunk(pair, slot, kind, bytes);
    if (result == FrameResult::kLater) [[unlikely]] {
      break;
    }
    // Released to the acquires in try_send_slowly and Chunks::reclaim.
    pair.in_control->consumed.store(++pair.received, std::memory_order_release);
    if (result == FrameResult::kEnough) {
      break;
    }
  } while (pair.received - first <= slot_mask_);
  if (pair.received == first) {
    return false;
  }
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (pair.in_control->wants_room.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    wake(pair.peer);
  }
  return true;
}

bool ShmLink::poll() {
  bool active = false;
  for (std::size_t word = 0; word < notice_words_; ++word) {
    if (own_header_.notices[word].load(std::memory_order_relaxed) != 0) [[unlikely]] {
      active |= follow_notices(word);
    }
  }
  for (RingPair* pair : watched_) {
    active |= drain(*pair);
  }
  return active;
}

[[gnu::noinline]] bool ShmLink::follow_notices(std::size_t word) {
  bool active = false;
  for (std::uint64_t bits = own_header_.notices[word].exchange(0); bits != 0; bits &= bits - 1) {
    const std::size_t local_rank = word * 64 + static_cast<std::size_t>(std::countr_zero(bits));
    if (local_rank >= pairs_.size() || pairs_[local_rank].health == Health::kDisconnected) {
      continue;
    }
    RingPair& from = pairs_[local_rank];
    active |= drain(from);
    if (from.health != Health::kCorrupt && has_frame(from)) {
      notice_later(from);
    } else if (from.health != Health::kOpen) {
      report_loss(from);
      active = true;
    } else if (!from.watched && from.peer != rank_ && watched_.size() < kMostWatched &&
               from.received - from.received_when_tended >= kFramesToWatch) {
      watch(from);
    }
  }
  return active;
}

void ShmLink::notice_later(const RingPair& pair) noexcept {
  own_header_.notices[pair.local_rank / 64U].fetch_or(std::uint64_t{1} << pair.local_rank % 64U);
}

void ShmLink::watch(RingPair& pair) noexcept {
  pair.watched = true;
  watched_.push_back(&pair);
  pair.in_control->watched.store(armed_ ? 0 : 1, std::memory_order_relaxed);
}

bool ShmLink::tend() noexcept {
  bool has_loss = false;
  for (RingPair& each : pairs_) {
    if (each.health == Health::kOpen && each.life->is_released()) {
      mark_hung_up(each);
      has_loss = true;
    }
  }
  unwatch_quiet_rings();
  return has_loss;
}

// A quiet ring is unwatched in two steps. Its sender is told first, and the ring is still polled
// until the next tend(), by when any frame sent without notice has long been visible.
void ShmLink::unwatch_quiet_rings() noexcept {
  if (pairs_.size() <= kMostWatched + 1) {
    return;
  }
  std::erase_if(watched_, [&](RingPair* pair) {
    const bool quiet = pair->received == pair->received_when_tended;
    const bool told = pair->in_control->watched.load(std::memory_order_relaxed) == 0 && !armed_;
    if (quiet || told) {
      pair->in_control->watched.store(quiet ? 0 : 1);
    }
    if (quiet && told) {
      pair->watched = false;
      notice_later(*pair);
    }
    return !pair->watched;
  });
  for (RingPair& each : pairs_) {
    each.received_when_tended = each.received;
  }
}

// ---- Sleeping ----------------------------------------------------------------------------------

void ShmLink::set_armed(bool armed) noexcept {
  armed_ = armed;
  own_header_.asleep.store(armed ? 1 : 0);
  for (RingPair* pair : watched_) {
    pair->in_control->watched.store(armed ? 0 : 1);
  }
  for (RingPair& each : pairs_) {
    if (each.refused) {
      each.out_control->wants_room.store(armed ? 1 : 0);
      each.refused = armed;
    }
  }
}

// ---- Leaving -----------------------------------------------------------------------------------

void ShmLink::count_withdrawal(int peer) noexcept {
  if (pair_with(peer).health != Health::kDisconnected) {
    pair_with(peer).out_control->withdrawals.fetch_add(1);
  }
}

std::uint64_t ShmLink::withdrawals(int peer) const noexcept {
  // Adding zero, with release, keeps this after our reads of the peer's buffer.
  return pair_by_rank_[static_cast<std::size_t>(peer)]->in_control->withdrawals.fetch_add(0);
}

void ShmLink::alert(int peer) noexcept { header(peer).alerted.store(1); }

bool ShmLink::take_alert() noexcept {
  return own_header_.alerted.load(std::memory_order_relaxed) != 0 &&
         own_header_.alerted.exchange(0) != 0;
}

void ShmLink::on_readable(std::uint32_t token) {
  RingPair& from = pair_with(static_cast<int>(token & ~kProcessEnded));
  Neighbour& other = neighbour(from.peer);
  if (from.health == Health::kDisconnected) {
    return;
  }
  if ((token & kProcessEnded) == 0) {
    std::array<char, 64> rings;
    const ssize_t got = ::recv(other.socket.get(), rings.data(), rings.size(), MSG_DONTWAIT);
    if (got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR))) {
      return;
    }
  }
  events_.remove(other.socket);
  events_.remove(other.process_watch);
  mark_hung_up(from);
}

// The loss is reported from poll, once the frames that the peer left have been taken.
void ShmLink::mark_hung_up(RingPair& pair) noexcept {
  if (pair.health == Health::kOpen) {
    std::atomic_thread_fence(std::memory_order_acquire);  // Follows the load that found it gone.
    pair.health = Health::kHungUp;
    notice_later(pair);
  }
}

Error ShmLink::explain_departure(int peer) const {
  std::atomic_thread_fence(std::memory_order_acquire);  // Follows the load that found it gone.
  const Neighbour& other = *find(peer);
  const Header& theirs = Layout::header(other.segment.data());
  if (theirs.has_farewell.load(std::memory_order_acquire) == 0) {
    return {WPL_ERR_PEER_LOST, "rank {} (pid {}) died, or exited without closing the comm{}", peer,
            other.process, is_exiting_with_success(other.process) ? kQuietExitWords : ""};
  }
  return {WPL_ERR_PEER_LOST, "rank {} {}", peer,
          std::string_view(theirs.farewell.data(),
                           ::strnlen(theirs.farewell.data(), theirs.farewell.size()))};
}

void ShmLink::report_loss(RingPair& pair) {
  const bool corrupt = pair.health == Health::kCorrupt;
  disconnect(pair.peer);
  if (corrupt) {
    listener_.on_peer_lost(
        pair.peer,
        Error(WPL_ERR_PROTOCOL, "rank {} sent a frame that lies outside its memory", pair.peer));
    return;
  }
  chunks_.release(pair.local_rank);  // Only a peer that hung up is sure to read no more.
  listener_.on_peer_lost(pair.peer, explain_departure(pair.peer));
}

void ShmLink::disconnect(int peer) noexcept {
  RingPair& gone = pair_with(peer);
  if (gone.health == Health::kDisconnected) {
    return;
  }
  gone.health = Health::kDisconnected;
  gone.out_control->withdrawals.store(kDisconnected);
  std::erase(watched_, &gone);
  Neighbour& other = neighbour(peer);
  if (other.socket) {
    events_.remove(other.socket);
    events_.remove(other.process_watch);
    ::shutdown(other.socket.get(), SHUT_RDWR);  // A forked child may hold it open.
    other.socket = {};
    other.process_watch = {};
  }
}

std::optional<Error> ShmLink::close(std::string_view why, Leaving /*leaving*/) noexcept {
  why.copy(own_header_.farewell.data(), own_header_.farewell.size());
  own_header_.has_farewell.store(1, std::memory_order_release);  // For explain_departure.
  holder_.release(own_life_);
  for (const RingPair& each : pairs_) {
    disconnect(each.peer);
  }
  return std::nullopt;
}

}  // namespace wpl::shm
