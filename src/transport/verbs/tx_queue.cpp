#include "transport/verbs/tx_queue.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace wpl::verbs {
namespace {

constexpr std::uint32_t kLongestSignalPeriod = 32;

}  // namespace

void TxQueue::bind(Queues& queues, std::uint32_t depth, std::uint32_t last) {
  copies_.resize(keeps_copies_ ? std::bit_ceil(depth) : 0);
  buffers_ = &queues.send_buffers;
  depth_ = depth;
  inline_bytes_ = queues.inline_bytes;
  signal_period_ = std::min(kLongestSignalPeriod, depth / 4);
  posted_ = signalled_ = completed_ = last;
}

void TxQueue::unbind(Sends& unconfirmed) {
  Sends sends;
  const SendBuffer* buffer = held_.front();
  for (std::uint32_t number = completed_; number != posted_;) {
    ++number;
    if (buffer != nullptr && buffer->number == number) {
      sends.emplace_back(buffer->data, buffer->data + buffer->bytes);
      buffer = SendBufferList::after(*buffer);
    } else {
      const InlineCopy& copy = copies_[number & (copies_.size() - 1)];
      sends.emplace_back(copy.data.begin(), copy.data.begin() + copy.bytes);
    }
  }
  unconfirmed.insert(unconfirmed.begin(), std::make_move_iterator(sends.begin()),
                     std::make_move_iterator(sends.end()));
  const std::uint32_t last = completed_;
  drop();
  posted_ = signalled_ = completed_ = last;
  depth_ = 0;
}

void TxQueue::keep_copy(const SendHeader& header, std::span<const std::byte> payload) noexcept {
  InlineCopy& copy = copies_[posted_ & (copies_.size() - 1)];
  copy.bytes = static_cast<std::uint32_t>(sizeof header + payload.size());
  std::memcpy(copy.data.data(), &header, sizeof header);
  std::copy(payload.begin(), payload.end(), copy.data.begin() + sizeof header);
}

// The last WR of each chain is signalled, so that an idle connection holds no buffers.
std::optional<int> TxQueue::try_post(ibv_qp* qp, SendHeader header,
                                     std::span<const std::byte> payload) noexcept {
  const std::size_t count =
      std::max<std::size_t>((payload.size() + kBufferPayloadBytes - 1) / kBufferPayloadBytes, 1);
  // If no more buffers can be had, a peer that has stalled must not come to hold them all.
  const std::size_t for_others = held_count_ != 0 ? SendBufferPool::kMostAtOnce : 0;
  if (posted_ - completed_ + count > depth_ || held_count_ + count > kBuffersPerPeer ||
      !buffers_->try_reserve(count + for_others)) {
    return std::nullopt;
  }
  const SendType last = header.type;
  std::array<ibv_sge, SendBufferPool::kMostAtOnce> sges;
  std::array<ibv_send_wr, SendBufferPool::kMostAtOnce> wrs;
  for (std::size_t i = 0; i < count; ++i) {
    const auto part = payload.first(std::min<std::size_t>(payload.size(), kBufferPayloadBytes));
    payload = payload.subspan(part.size());
    header.type = payload.empty() || last == SendType::kPiece ? last : SendType::kMore;
    SendBuffer& buffer = buffers_->take();
    std::memcpy(buffer.data, &header, sizeof header);
    std::copy(part.begin(), part.end(), buffer.data + sizeof header);
    buffer.number = ++posted_;
    held_.push_back(buffer);
    ++held_count_;
    const bool is_last = i + 1 == count;
    buffer.bytes = static_cast<std::uint32_t>(sizeof header + part.size());
    sges[i] = {reinterpret_cast<std::uintptr_t>(buffer.data), buffer.bytes, buffer.lkey};
    ibv_send_wr& wr = wrs[i];
    wr.wr_id = WrId{WrId::Kind::kSend, peer_, buffer.number}.pack();
    wr.next = is_last ? nullptr : &wrs[i + 1];
    wr.sg_list = &sges[i];
    wr.num_sge = 1;
    wr.opcode = IBV_WR_SEND;
    wr.send_flags = is_last ? IBV_SEND_SIGNALED : 0;
    wr.imm_data = 0;
  }
  signalled_ = posted_;
  ibv_send_wr* bad_wr = nullptr;
  return ibv_post_send(qp, wrs.data(), &bad_wr);
}

void TxQueue::on_completion(std::uint32_t number) noexcept {
  while (!held_.empty() && held_.front()->number - completed_ <= number - completed_) {
    buffers_->give_back(*held_.pop_front());
    --held_count_;
  }
  completed_ = number;
}

}  // namespace wpl::verbs
