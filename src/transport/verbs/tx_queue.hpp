#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "transport/verbs/queues.hpp"

namespace wpl::verbs {

/// Tracks the send queue of a connection's frames, and the buffers that its WRs hold. Only some WRs
/// are signalled: a WR's place is free once it, or a later one, has a CQE.
class TxQueue {
 public:
  /// Copies of sends, each with its SendHeader, oldest first.
  using Sends = std::deque<std::vector<std::byte>>;

  /// The queue has no room until it is bound to a QP. With `keeps_copies`, unbind() may be called.
  TxQueue(int peer, bool keeps_copies) noexcept : peer_(peer), keeps_copies_(keeps_copies) {}

  /// Starts on an empty QP. The next send is the one after the number `last`.
  void bind(Queues& queues, std::uint32_t depth, std::uint32_t last);

  /// Leaves a QP that has been halted, and puts the sends that have not completed at the front of
  /// `unconfirmed`. They follow the number completed().
  void unbind(Sends& unconfirmed);

  [[nodiscard]] std::uint32_t completed() const noexcept { return completed_; }

  [[nodiscard]] bool can_inline(std::uint32_t bytes) const noexcept {
    return bytes + sizeof(SendHeader) <= inline_bytes_ && posted_ - completed_ < depth_;
  }

  /// Posts the frame as inline data. can_inline() must be true. Returns 0 or an errno.
  [[nodiscard]] int post_inline(ibv_qp* qp, const SendHeader& header, const std::byte* payload,
                                std::uint32_t bytes) noexcept {
    std::array<ibv_sge, 2> sges{{{reinterpret_cast<std::uintptr_t>(&header), sizeof header, 0},
                                 {reinterpret_cast<std::uintptr_t>(payload), bytes, 0}}};
    ibv_send_wr wr;  // Its other fields mean nothing to a send, and are slow to clear.
    wr.wr_id = WrId{WrId::Kind::kSend, peer_, ++posted_}.pack();
    wr.next = nullptr;
    wr.sg_list = sges.data();
    wr.num_sge = bytes != 0 ? 2 : 1;  // Some NICs take a length of 0 for 2 GiB.
    wr.opcode = IBV_WR_SEND;
    wr.send_flags = IBV_SEND_INLINE;
    wr.imm_data = 0;
    if (posted_ - signalled_ == signal_period_) {
      signalled_ = posted_;
      wr.send_flags |= IBV_SEND_SIGNALED;
    }
    ibv_send_wr* bad_wr = nullptr;
    const int code = ibv_post_send(qp, &wr, &bad_wr);
    if (keeps_copies_) {
      keep_copy(header, {payload, bytes});
    }
    return code;
  }

  /// Copies a frame into buffers and posts them. Returns 0 or an errno, or nothing if there is no
  /// room.
  [[nodiscard]] std::optional<int> try_post(ibv_qp* qp, SendHeader header,
                                            std::span<const std::byte> payload) noexcept;

  void on_completion(std::uint32_t number) noexcept;

  /// Whether the peer's NIC has acknowledged every send.
  [[nodiscard]] bool is_drained() const noexcept { return completed_ == posted_; }

  /// If true, no CQE will say that the queue is drained unless another send follows.
  [[nodiscard]] bool ends_unsignalled() const noexcept { return signalled_ != posted_; }

  /// Frees all buffers. The QP must have been halted.
  void drop() noexcept { on_completion(posted_); }

 private:
  /// An inline send lives only in its WQE, from which it could not be sent again.
  struct InlineCopy {
    std::uint32_t bytes;
    std::array<std::byte, Queues::kMostInlineBytes> data;
  };

  void keep_copy(const SendHeader& header, std::span<const std::byte> payload) noexcept;

  const int peer_;
  const bool keeps_copies_;
  SendBufferPool* buffers_ = nullptr;
  std::uint32_t depth_ = 0;
  std::uint32_t inline_bytes_ = 0;
  std::uint32_t signal_period_ = 0;
  std::uint32_t posted_ = 0;  ///< These three number the WRs, and wrap.
  std::uint32_t signalled_ = 0;
  std::uint32_t completed_ = 0;
  SendBufferList held_;
  std::uint32_t held_count_ = 0;
  std::vector<InlineCopy> copies_;  ///< The low bits of a send's number are its index.
};

}  // namespace wpl::verbs
