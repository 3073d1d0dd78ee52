#pragma once

#include <atomic>
#include <optional>

#include "base/settings.hpp"
#include "transport/verbs/buffers.hpp"
#include "transport/verbs/completion_queue.hpp"
#include "transport/verbs/queue_pair.hpp"

namespace wpl::verbs {

/// What all the QPs of a link on one port share.
struct Queues {
  /// With the WQE's own segments, this much inline data fills four of mlx5's 64-byte WQEBBs.
  static constexpr std::uint32_t kMostInlineBytes = 220;

  /// `paths` is how many paths to peers may begin at the port. Throws Error.
  Queues(const Domain& device, const Settings& settings, int paths);

  [[nodiscard]] QueuePair::Shape frames_shape(std::uint32_t depth) const noexcept {
    return {cq.get(), srq.queue(), depth, inline_bytes};
  }
  [[nodiscard]] QueuePair::Shape rma_shape(std::uint32_t depth) const noexcept {
    return {cq.get(), nullptr, depth, 0};
  }

  const Domain& domain;
  const int most_paths;
  SendBufferPool send_buffers;
  SharedReceiveQueue srq;
  CompletionQueue cq;
  std::uint32_t inline_bytes;             ///< The most inline data in a send, header included.
  std::atomic<std::size_t> frame_qps{0};  ///< How many QPs have been made on the SRQ.
  /// Why no QP can work here any more. The link's mutex guards it.
  std::optional<Error> fatal_error;
};

}  // namespace wpl::verbs
