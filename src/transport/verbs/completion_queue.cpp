#include "transport/verbs/completion_queue.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace wpl::verbs {
namespace {

using Depths = CompletionQueue::Depths;

/// With pages of 4 KiB, 128 RDMA requests are what 400 Gb/s carries in a round trip of 10 us.
constexpr Depths kDeepest{256, 128};
constexpr Depths kShallowest{16, 4};

/// The RMA QP counts twice, since the one before a reset may have left CQEs.
constexpr int share_of(Depths depths) { return static_cast<int>(depths.frames + 2 * depths.rma); }

constexpr int kSmallestShare = share_of(kShallowest);

/// The CQ is kept large enough for this many more full shares, which is 1 MiB of mlx5's CQEs.
constexpr int kSharesAhead = 32;

/// When a resize fails, rdma-core's bnxt_re provider frees the ring that is still in use. So on
/// Broadcom's devices the CQ has its full size from the start.
constexpr std::uint32_t kBroadcomVendor = 0x14e4;

}  // namespace

CompletionQueue::CompletionQueue(const Domain& domain, int peers, int receives)
    : domain_(domain),
      unused_peers_(std::max(peers, 1)),
      promised_(receives + unused_peers_ * kSmallestShare),
      can_grow_(domain.limits().vendor_id != kBroadcomVendor),
      channel_(domain.checked(api().create_comp_channel(domain.device()), "create a channel")) {
  const ibv_device_attr& limits = domain.limits();
  if (promised_ > limits.max_cqe || limits.max_qp_wr < static_cast<int>(kShallowest.frames)) {
    throw Error(WPL_ERR_RESOURCE, "{} cannot serve {} peers with {} completions and {} requests",
                domain.port.name, peers, limits.max_cqe, limits.max_qp_wr);
  }
  make_non_blocking(fd());
  const int first_capacity = capacity_for(can_grow_ ? kSharesAhead : unused_peers_);
  cq_ = domain.checked(api().create_cq(domain.device(), first_capacity, nullptr, channel_.get(), 0),
                       "create a completion queue");
  capacity_ = cq_->cqe;
}

Depths CompletionQueue::depths_within(int share) const noexcept {
  const auto most = static_cast<std::uint32_t>(domain_.limits().max_qp_wr);
  const auto cqes = static_cast<std::uint32_t>(share);
  const std::uint32_t frames =
      std::clamp(cqes / 2, kShallowest.frames, std::min(kDeepest.frames, most));
  return {frames, std::min({(cqes - frames) / 2, kDeepest.rma, most})};
}

Depths CompletionQueue::largest_depths() const noexcept {
  return depths_within(share_of(kDeepest));
}

int CompletionQueue::capacity_for(int full_shares) const noexcept {
  const int extra = share_of(largest_depths()) - kSmallestShare;
  return std::min(promised_ + std::min(full_shares, unused_peers_) * extra,
                  domain_.limits().max_cqe);
}

// Resizing stops the poller for a command to the firmware, so the size doubles each time.
void CompletionQueue::grow() noexcept {
  const int wanted =
      std::clamp(2 * capacity(), capacity_for(kSharesAhead), capacity_for(unused_peers_));
  can_grow_ = api().resize_cq(get(), wanted) == 0;
  capacity_ = cq_->cqe;
}

Depths CompletionQueue::take_share() noexcept {
  if (can_grow_ && capacity() < capacity_for(kSharesAhead)) {
    grow();
  }
  const int spare = (capacity() - promised_) / std::clamp(unused_peers_, 1, kSharesAhead);
  const Depths depths = depths_within(kSmallestShare + spare);
  promised_ += share_of(depths) - kSmallestShare;
  unused_peers_ = std::max(unused_peers_ - 1, 0);
  return depths;
}

void CompletionQueue::request_notification() const noexcept { ibv_req_notify_cq(get(), 0); }

bool CompletionQueue::take_notifications() const noexcept {
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  unsigned taken = 0;
  while (api().get_cq_event(channel_.get(), &queue, &unused) == 0) {
    ++taken;
  }
  if (taken != 0) {
    api().ack_cq_events(get(), taken);
  }
  return taken != 0;
}

}  // namespace wpl::verbs
