#include "transport/verbs/queues.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace wpl::verbs {
namespace {

/// When a QP fails, every WR in it completes, and a CQ that overflows is lost. So each peer has a
/// share of the CQ: four parts for frames, one for its RMA QP, and one for the RMA QP before that.
constexpr int kShareParts = 6;
constexpr int kLargestPart = 64;
constexpr int kSmallestPart = 4;

/// Past this many CQEs, of 64 locked bytes each, the shares shrink.
constexpr int kAmpleCqes = 64 * 1024;

/// With the WQE's own segments, this much inline data fills four of mlx5's 64-byte WQEBBs.
constexpr std::uint32_t kWantedInlineBytes = 220;

}  // namespace

Queues::Queues(const Domain& device, const Settings& values, int peers,
               AsyncTaskRunner& async_tasks)
    : domain(device),
      settings(values),
      send_buffers(device, Log(values.log)),
      srq(device),
      channel_(device.checked(api().create_comp_channel(device.device()), "create a channel")),
      connector(values, async_tasks) {
  const ibv_device_attr& limits = domain.limits();
  const int receives = static_cast<int>(srq.count());
  const int parts = std::max(peers, 1) * kShareParts;
  const int part = std::min({std::clamp(kAmpleCqes / parts, kSmallestPart, kLargestPart),
                             (limits.max_cqe - receives) / parts, limits.max_qp_wr / 4});
  if (part < kSmallestPart) {
    throw Error(WPL_ERR_RESOURCE, "{} cannot serve {} peers with {} completions and {} requests",
                domain.port.name, peers, limits.max_cqe, limits.max_qp_wr);
  }
  make_non_blocking(fd());
  cq_ = domain.checked(
      api().create_cq(domain.device(), receives + parts * part, nullptr, channel_.get(), 0),
      "create a completion queue");
  const auto depth = static_cast<std::uint32_t>(part);
  rma_shape = {cq(), nullptr, depth, 0};
  frames_shape = {cq(), srq.queue(), 4 * depth, limits.max_sge >= 2 ? kWantedInlineBytes : 0};
  frames_shape.inline_bytes = QueuePair::find_inline_bytes(domain, frames_shape);
}

void Queues::request_notification() const noexcept { ibv_req_notify_cq(cq(), 0); }

bool Queues::take_notifications() const noexcept {
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  unsigned taken = 0;
  while (api().get_cq_event(channel_.get(), &queue, &unused) == 0) {
    ++taken;
  }
  if (taken != 0) {
    api().ack_cq_events(cq(), taken);
  }
  return taken != 0;
}

}  // namespace wpl::verbs
