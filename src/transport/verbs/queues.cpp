#include "transport/verbs/queues.hpp"

namespace wpl::verbs {
namespace {

/// With the WQE's own segments, this much inline data fills four of mlx5's 64-byte WQEBBs.
constexpr std::uint32_t kWantedInlineBytes = 220;

}  // namespace

Queues::Queues(const Domain& device, const Settings& settings, int peers,
               AsyncTaskRunner& async_tasks)
    : domain(device),
      send_buffers(device, Log(settings.log)),
      srq(device, peers),
      cq(device, peers, static_cast<int>(srq.most_buffers())),
      inline_bytes(device.limits().max_sge >= 2 ? kWantedInlineBytes : 0),
      connector(settings, async_tasks) {
  inline_bytes = QueuePair::find_inline_bytes(domain, frames_shape(cq.largest_depths().frames));
}

}  // namespace wpl::verbs
