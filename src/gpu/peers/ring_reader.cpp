#include "gpu/peers/ring_reader.hpp"

#include <algorithm>
#include <cstring>

namespace wpl {
namespace {

using on_gpu::kFifoSlots;
using on_gpu::LlPair;

/// A copy takes up to half a slot, so that a pair's two readers fit in its pinned memory.
constexpr std::size_t kMostPairs = on_gpu::kFifoEagerBytes / 8 / 2;
static_assert(kMostPairs * sizeof(LlPair) >= sizeof(on_gpu::FifoRing));

/// How many LL pairs of a short message the next copy takes.
std::size_t next_pairs(const RingReader::Entry& entry) {
  return std::min<std::size_t>((entry.bytes + 7) / 8 - entry.words.size(), kMostPairs);
}

}  // namespace

RingReader::RingReader(JobQueue& job_queue, PinnedArena& arena)
    : copy_(job_queue, arena, kMostPairs * sizeof(LlPair)) {}

void RingReader::start(const on_gpu::Fifo* fifo, std::uint64_t first_ticket,
                       Writer writer) noexcept {
  stop();
  fifo_ = fifo;
  first_ticket_ = first_ticket;
  writer_ = writer;
  current_ = 0;
  copy_.start_reading(&fifo->ring, sizeof fifo->ring);
  reading_ = Reading::kRing;
}

bool RingReader::poll() {
  const std::byte* const read = is_reading() ? copy_.poll() : nullptr;
  if (read == nullptr) {
    return false;
  }
  reading_ == Reading::kRing ? take_ring(read) : take_pairs(read);
  read_on();
  return true;
}

// A slot is not used again before its message is claimed. So each slot has one ticket that it may
// hold, and the ticket a lap later is a hole.
void RingReader::take_ring(const std::byte* read) {
  std::memcpy(&ring_, read, sizeof ring_);
  for (std::uint64_t slot = 0; slot < kFifoSlots; ++slot) {
    const std::uint64_t claimed = ring_.claimed[slot];
    const bool is_given_up = claimed != 0 && ring_.given_up[slot] == claimed;
    const std::uint64_t least = std::max(first_ticket_, is_given_up ? claimed - 1 : claimed);
    Entry entry{least + (slot - least) % kFifoSlots};
    const on_gpu::Envelope& envelope = ring_.envelopes[slot];
    const on_gpu::Word flag = on_gpu::fifo_flag(entry.ticket);
    if (envelope.tag.has(flag) && envelope.bytes.has(flag) && envelope.tag.value() != WPL_ANY_TAG) {
      entry.tag = envelope.tag.value();
      entry.bytes = envelope.bytes.value();
      entry.is_hole = entry.bytes > on_gpu::kFifoEagerBytes;
    }
    entries_.insert(entries_.end(), {entry, {entry.ticket + kFifoSlots}});
  }
  std::ranges::sort(entries_, {}, &Entry::ticket);
}

void RingReader::take_pairs(const std::byte* read) {
  Entry& entry = entries_[current_];
  const std::size_t count = next_pairs(entry);
  for (std::size_t i = 0; i < count; ++i) {
    LlPair pair{};
    std::memcpy(&pair, read + i * sizeof pair, sizeof pair);
    if (!pair.has(on_gpu::fifo_flag(entry.ticket))) {
      entry.is_hole = writer_ != Writer::kDone;
      return;
    }
    entry.words.push_back(pair.value());
  }
}

void RingReader::read_on() noexcept {
  for (; current_ < entries_.size(); ++current_) {
    const Entry& entry = entries_[current_];
    if (entry.is_hole && writer_ == Writer::kActive) {
      entries_.resize(current_ + 1);
    } else if (!entry.is_hole && next_pairs(entry) != 0) {
      copy_.start_reading(&fifo_->eager[entry.ticket % kFifoSlots][entry.words.size()],
                          next_pairs(entry) * sizeof(LlPair));
      reading_ = Reading::kMessage;
      return;
    }
  }
  reading_ = Reading::kNothing;
}

}  // namespace wpl
