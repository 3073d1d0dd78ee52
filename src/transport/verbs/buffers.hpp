// The bounce buffers: registered host memory that frames are sent from and received into.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "base/deadline.hpp"
#include "base/list.hpp"
#include "base/log.hpp"
#include "sys/pages.hpp"
#include "transport/verbs/registration.hpp"
#include "transport/verbs/wire.hpp"

namespace wpl::verbs {

/// The most buffers that the sends to one peer hold. They make 512 KiB, which is what is on the
/// wire at 400 Gb/s with a round trip of 10 us.
inline constexpr std::uint32_t kBuffersPerPeer = 64;

/// Buffers in one MR, on pages that a forked child does not get.
class Slab {
 public:
  Slab(const Domain& domain, std::size_t buffers);

  [[nodiscard]] std::byte* buffer(std::size_t index) const noexcept {
    return pages_.get() + index * kBufferBytes;
  }
  [[nodiscard]] const MemoryRegion& memory() const noexcept { return *pin_; }

 private:
  Pages pages_;
  RegionPin pin_;
};

struct SendBuffer {
  Hook<SendBuffer> hook;
  std::byte* data;
  std::uint32_t lkey;
  std::uint32_t number;  ///< The number of the send that uses it,
  std::uint32_t bytes;   ///< and its length.
};

using SendBufferList = List<SendBuffer, &SendBuffer::hook>;

/// A link's pool of send buffers on one port. It grows as more peers have sends in flight, so that
/// a slow one keeps no other waiting.
class SendBufferPool {
 public:
  static constexpr std::uint32_t kMostAtOnce = 8;

  SendBufferPool(const Domain& domain, Log log) : domain_(domain), log_(log) {
    grow();
    scratch_ = take().data;
  }

  /// A buffer for bytes that nobody will look at, and its MR.
  [[nodiscard]] std::byte* scratch() const noexcept { return scratch_; }
  [[nodiscard]] const MemoryRegion& scratch_memory() const noexcept { return slabs_[0].memory(); }

  /// Whether take() may be called `count` times, which is at most twice kMostAtOnce.
  [[nodiscard]] bool try_reserve(std::size_t count) noexcept {
    return spare_.size() >= count || try_grow();
  }
  [[nodiscard]] SendBuffer& take() noexcept {
    SendBuffer& buffer = *spare_.back();
    spare_.pop_back();
    return buffer;
  }
  void give_back(SendBuffer& buffer) noexcept { spare_.push_back(&buffer); }

 private:
  void grow();
  [[nodiscard]] bool try_grow() noexcept;

  const Domain& domain_;
  const Log log_;
  bool warned_ = false;
  std::deque<Slab> slabs_;
  std::deque<SendBuffer> all_;
  std::vector<SendBuffer*> spare_;
  std::byte* scratch_ = nullptr;
  Deadline next_attempt_{Duration::zero()};
};

/// One SRQ's part of the locked memory that all the SRQs of the process may have between them.
class ReceiveBudget {
 public:
  ReceiveBudget() = default;
  ReceiveBudget(const ReceiveBudget&) = delete;
  ReceiveBudget& operator=(const ReceiveBudget&) = delete;
  ~ReceiveBudget() { give_back(held_); }

  /// Returns how many buffers it has taken: `wanted` if the budget allows, and at least `least`.
  [[nodiscard]] std::uint32_t take(std::uint32_t least, std::uint32_t wanted) noexcept;
  void give_back(std::uint32_t buffers) noexcept;

 private:
  std::uint32_t held_ = 0;
};

/// A link's SRQ on one port and its buffers, which grow with the peers in use. Only the comm's
/// thread changes it.
class SharedReceiveQueue {
 public:
  SharedReceiveQueue(const Domain& domain, int peers);

  [[nodiscard]] ibv_srq* queue() const noexcept { return srq_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return buffers_.size(); }
  [[nodiscard]] std::uint32_t most_buffers() const noexcept { return most_; }
  [[nodiscard]] const std::byte* data(std::uint32_t index) const noexcept {
    return buffers_[index].data;
  }

  /// Adds buffers until each of this many peers has kBuffersPerPeer, as far as the limits allow.
  /// Throws Error if the SRQ has failed.
  void grow_for(std::size_t peers);

  /// Reposts a buffer. They go to the SRQ in batches. Throws Error.
  void give_back(std::uint32_t index) {
    buffers_[index].wr.next = returning_;
    returning_ = &buffers_[index].wr;
    if (++returning_count_ == batch_) [[unlikely]] {
      post_returning();
    }
  }

 private:
  struct Buffer {
    ibv_recv_wr wr;
    ibv_sge sge;
    const std::byte* data;
  };

  [[nodiscard]] std::uint32_t add_first_slab();
  void post_slab(std::uint32_t buffers);
  void post_returning();

  const Domain& domain_;
  std::uint32_t most_;
  std::uint32_t batch_ = 1;
  ReceiveBudget budget_;
  std::deque<Slab> slabs_;
  Owned<ibv_srq> srq_;
  std::vector<Buffer> buffers_;  ///< It has room for `most_`, so that a WR never moves.
  ibv_recv_wr* returning_ = nullptr;
  std::uint32_t returning_count_ = 0;
};

}  // namespace wpl::verbs
