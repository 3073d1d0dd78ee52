#include "transport/verbs/buffers.hpp"

#include <algorithm>
#include <atomic>

#include "base/error.hpp"
#include "transport/verbs/queue_pair.hpp"

namespace wpl::verbs {
namespace {

/// The SRQ grows in slabs of 4 MiB, to 32 MiB. A burst that is longer, with nobody polling, waits
/// in its senders' queues.
constexpr std::uint32_t kReceiveBuffersInSlab = 512;
constexpr std::uint32_t kMostReceiveBuffers = 4096;
constexpr std::uint32_t kFewestReceiveBuffers = 16;
constexpr std::uint32_t kSendBuffersInSlab = 2 * SendBufferPool::kMostAtOnce + 1;

std::atomic<std::uint64_t> receive_buffers_in_process{0};

/// One SRQ takes at most a quarter of a low locked-memory limit.
std::uint32_t most_receive_buffers(const Domain& domain, int peers) {
  const std::uint64_t wanted = std::clamp<std::uint64_t>(
      std::uint64_t{kBuffersPerPeer} * peers, kReceiveBuffersInSlab, kMostReceiveBuffers);
  const std::uint64_t allowed = std::max<std::uint64_t>(
      locked_memory_limit_bytes() / 4 / kBufferBytes, kFewestReceiveBuffers);
  return static_cast<std::uint32_t>(
      std::min({wanted, allowed, static_cast<std::uint64_t>(domain.limits().max_srq_wr)}));
}

}  // namespace

Slab::Slab(const Domain& domain, std::size_t buffers)
    : pages_(map_for_dma(buffers * kBufferBytes, true, "allocate buffers for the NIC")),
      pin_(register_pinned(domain, {pages_.get(), buffers * kBufferBytes}, kReadInto)) {}

void SendBufferPool::grow() {
  spare_.reserve(all_.size() + kSendBuffersInSlab);
  const Slab& slab = slabs_.emplace_back(domain_, kSendBuffersInSlab);
  for (std::size_t index = 0; index < kSendBuffersInSlab; ++index) {
    give_back(all_.emplace_back(SendBuffer{{}, slab.buffer(index), slab.memory().lkey, 0, 0}));
  }
}

// At the locked-memory limit, sends wait for the buffers that there are.
bool SendBufferPool::try_grow() noexcept {
  if (!next_attempt_.passed()) {
    return false;
  }
  try {
    grow();
    return true;
  } catch (const Error& error) {
    if (!std::exchange(warned_, true)) {
      log_.warn("sends will wait for one another's buffers: {}", error.what());
    }
  } catch (const std::bad_alloc&) {
  }
  next_attempt_ = Deadline(std::chrono::milliseconds(100));
  return false;
}

// The budget is half of the locked-memory limit, and each slab takes at most half of what is left.
std::uint32_t ReceiveBudget::take(std::uint32_t least, std::uint32_t wanted) noexcept {
  const std::uint64_t budget = locked_memory_limit_bytes() / 2 / kBufferBytes;
  std::uint64_t used = receive_buffers_in_process.load();
  std::uint64_t taken = 0;
  do {
    taken = std::clamp<std::uint64_t>((budget - std::min(used, budget)) / 2, least, wanted);
  } while (!receive_buffers_in_process.compare_exchange_weak(used, used + taken));
  held_ += static_cast<std::uint32_t>(taken);
  return static_cast<std::uint32_t>(taken);
}

void ReceiveBudget::give_back(std::uint32_t buffers) noexcept {
  held_ -= buffers;
  receive_buffers_in_process -= buffers;
}

SharedReceiveQueue::SharedReceiveQueue(const Domain& domain, int peers)
    : domain_(domain), most_(most_receive_buffers(domain, peers)) {
  const std::uint32_t first = add_first_slab();
  buffers_.reserve(most_);
  ibv_srq_init_attr attributes{};
  attributes.attr.max_wr = most_;
  attributes.attr.max_sge = 1;
  srq_ = domain.checked(api().create_srq(domain.pd(), &attributes), "create a receive queue");
  batch_ = std::max(first / 16, 1U);
  post_slab(first);
}

// If other memory has used up the locked-memory limit, the SRQ is smaller and never grows.
std::uint32_t SharedReceiveQueue::add_first_slab() {
  const std::uint32_t wanted = std::min(most_, kReceiveBuffersInSlab);
  for (std::uint32_t buffers = budget_.take(std::min(wanted, kBuffersPerPeer), wanted);;) {
    try {
      slabs_.emplace_back(domain_, buffers);
      return buffers;
    } catch (const Error& error) {
      if (error.status() != WPL_ERR_RESOURCE || buffers / 2 < kFewestReceiveBuffers) {
        throw;
      }
      budget_.give_back(buffers - buffers / 2);
      most_ = buffers /= 2;
    }
  }
}

void SharedReceiveQueue::grow_for(std::size_t peers) {
  while (buffers_.size() < std::min<std::size_t>(peers * kBuffersPerPeer, most_)) {
    const auto count = static_cast<std::uint32_t>(buffers_.size());
    const std::uint32_t more = budget_.take(0, std::min(most_ - count, kReceiveBuffersInSlab));
    if (more < std::min(most_ - count, kBuffersPerPeer)) {
      budget_.give_back(more);
      return;
    }
    try {
      slabs_.emplace_back(domain_, more);
    } catch (const std::exception&) {
      budget_.give_back(more);
      most_ = count;  // Senders that find no buffer try again, so fewer only cost speed.
      return;
    }
    post_slab(more);
  }
}

void SharedReceiveQueue::post_slab(std::uint32_t buffers) {
  const Slab& slab = slabs_.back();
  for (std::uint32_t place = 0; place < buffers; ++place) {
    const auto index = static_cast<std::uint32_t>(buffers_.size());
    Buffer& buffer = buffers_.emplace_back();
    buffer.data = slab.buffer(place);
    buffer.sge = {reinterpret_cast<std::uintptr_t>(buffer.data), kBufferBytes, slab.memory().lkey};
    buffer.wr = {WrId{WrId::Kind::kReceive, 0, index}.pack(), nullptr, &buffer.sge, 1};
    give_back(index);
  }
}

void SharedReceiveQueue::post_returning() {
  ibv_recv_wr* bad_wr = nullptr;
  returning_count_ = 0;
  const int code = ibv_post_srq_recv(queue(), std::exchange(returning_, nullptr), &bad_wr);
  if (code != 0) {
    domain_.fail("post receive buffers", code);
  }
}

}  // namespace wpl::verbs
