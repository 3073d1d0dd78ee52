#include "transport/verbs/queues.hpp"

namespace wpl::verbs {

Queues::Queues(const Domain& device, const Settings& settings, int paths)
    : domain(device),
      most_paths(paths),
      send_buffers(device, Log(settings.log)),
      srq(device, paths),
      cq(device, paths, static_cast<int>(srq.most_buffers())),
      inline_bytes(device.limits().max_sge >= 2 ? kMostInlineBytes : 0) {
  inline_bytes = QueuePair::find_inline_bytes(domain, frames_shape(cq.largest_depths().frames));
}

}  // namespace wpl::verbs
