#include "core/tag/path_query.hpp"

namespace wpl {
namespace {

class PathQuerier {
 public:
  PathQuerier(const CommState& state, const Outgoing& message, bool to_gpu)
      : state_(state),
        message_(message),
        peer_(state.peer(message.peer)),
        from_gpu_(message.buffer.device != kHost),
        to_gpu_(to_gpu) {}

  [[nodiscard]] PathQuery run() && {
    explain_link();
    if (is_eager(state_, message_)) {
      go_eagerly(peer_.eager_path(message_.buffer.bytes));
    } else if (is_eager_from_gpu(state_, message_, &result_.rejected)) {
      go_eagerly(peer_.link->traits.gdrcopy_path);
    } else {
      go_by_rendezvous();
    }
    return std::move(result_);
  }

 private:
  void assume(std::string_view what) {
    result_.assumed += fmt::format("{}{}", result_.assumed.empty() ? "" : "\n", what);
  }

  void explain_link() {
    if (peer_.is_local) {
      return;
    }
    result_.rejected.add("shm", (state_.settings.transports & kShm) == 0
                                    ? "WARPLINE_TRANSPORT does not allow it"
                                    : "the receiver does not share memory with this rank");
    if (peer_.why_no_rdma != nullptr) {
      result_.rejected.add(state_.rdma_name, peer_.why_no_rdma->what());
      result_.is_fallback = state_.is_tcp_a_fallback;
    }
  }

  void go_eagerly(const char* path) {
    result_.path = path;
    const Link::Traits& link = peer_.link->traits;
    if (!from_gpu_ && message_.buffer.bytes > WPL_MAX_INLINE_BYTES) {
      result_.rejected.add(link.inline_path,
                           fmt::format("it is longer than {} bytes", WPL_MAX_INLINE_BYTES));
    }
    if (to_gpu_ && message_.buffer.bytes != 0) {
      assume(fmt::format("the receiver copies it on to its GPU, and names the path {} or {}",
                         link.staged_path, link.gdrcopy_path));
    }
  }

  void go_by_rendezvous() {
    if (message_.protocol == WPL_PROTOCOL_DIRECT) {
      result_.rejected.add("eager", "the protocol is forced to be direct");
    } else if (!from_gpu_) {
      result_.rejected.add("eager", fmt::format("it is longer than the eager limit of {}",
                                                format_bytes(peer_.eager_limit_bytes)));
    }
    const SendPlan send_plan = plan_send(state_, message_, &result_.rejected);
    if (send_plan.claim) {
      send_plan.claim->settle();  // No peer has seen its keys.
    }
    result_.is_fallback |= send_plan.fallback && is_fallback(send_plan.fallback->why);
    const Buffer theirs = receivers_buffer();
    const RecvPlan recv_plan = plan_recv(
        state_, {message_.peer, send_plan.rts, theirs, theirs.bytes, false}, &result_.rejected);
    result_.is_fallback |= recv_plan.refusal.has_value();
    if (const char* const why = recv_plan.mover != nullptr && theirs.bytes != 0
                                    ? recv_plan.mover->why_unmapped(message_.peer)
                                    : nullptr) {
      result_.rejected.add(recv_plan.mover->traits.path, why);
      result_.path = stream_path(*peer_.link, StagingKind::kStaged);
      assume("the receiver has no window or channel that maps the buffer's allocation");
    } else if (recv_plan.mover != nullptr && (recv_plan.is_direct || theirs.bytes == 0) &&
               !recv_plan.refusal) {
      go_directly(*recv_plan.mover, send_plan.rts);
    } else {
      go_by_stream(send_plan.mover, recv_plan);
    }
  }

  void go_directly(const Mover& mover, const Rts& rts) {
    result_.path = mover.traits.path;
    if (!mover.traits.is_local) {
      assume(rts.direct != 0 ? "the receiver can register its buffer"
                             : "the receiver's buffer is in a region, or worth registering");
    } else if (message_.peer != state_.rank) {
      assume(from_gpu_ ? "the receiver allows cuda_ipc and has no port open, and its GPU can reach "
                         "the buffer"
                       : "the receiver allows process_vm_readv, and may use it on this rank");
    }
    if (rts.may_prefetch != 0) {
      assume("the receive is posted before the receiver fetches the message into host memory");
    }
  }

  void go_by_stream(const Mover* senders_mover, const RecvPlan& recv_plan) {
    result_.path = stream_path(
        *peer_.link, from_gpu_ || to_gpu_ ? StagingKind::kStaged : StagingKind::kHostOnly);
    if (recv_plan.mover != nullptr && !recv_plan.refusal) {
      assume(
          "the sender keeps calling the library, and the receiver has no WARPLINE_SINGLE_COPY=on");
    } else if (senders_mover != nullptr && !senders_mover->traits.is_local) {
      assume("the receiver's buffer is not in a region");
    } else if (senders_mover != nullptr && from_gpu_ && !to_gpu_) {
      assume("the receiver's buffer is not pinned");
    } else if (!from_gpu_ && to_gpu_ &&
               message_.buffer.bytes <= state_.settings.gdrcopy_write_limit_bytes) {
      assume("the receiver's buffer is not in a region that GDRCopy has mapped");
    }
  }

  /// Guesses the receiver's buffer: it is like ours if it is in the same kind of memory, and
  /// otherwise comes from malloc or cudaMalloc.
  [[nodiscard]] Buffer receivers_buffer() const {
    const std::uint64_t bytes = message_.buffer.bytes;
    if (from_gpu_ == to_gpu_ || bytes == 0) {
      return message_.buffer;
    }
    if (!to_gpu_) {
      return {nullptr, bytes, kHost, {}};
    }
    Allocation usual;
    usual.device = 0;
    usual.bytes = bytes;
    usual.id = UINT64_MAX;
    usual.shareable = true;
    return {nullptr, bytes, usual.device, {{nullptr, bytes, 0, usual}}};
  }

  const CommState& state_;
  const Outgoing& message_;
  const Peer& peer_;
  const bool from_gpu_;
  const bool to_gpu_;
  PathQuery result_;
};

}  // namespace

PathQuery query_message_path(const CommState& state, const Outgoing& message, bool to_gpu) {
  return PathQuerier(state, message, to_gpu).run();
}

}  // namespace wpl
