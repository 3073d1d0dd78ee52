// The test NIC's completion queues.
#include <cstring>
#include <iterator>

#include "doubles/nic_state.hpp"

namespace suite::nic {
namespace {

using Armed = CompletionQueue::Armed;

int destroy_cq(Nic& nic, ibv_cq* handle) {
  const CompletionQueue& queue = object<CompletionQueue>(nic, handle);
  require(queue.users == 0, EBUSY);
  if (queue.unacknowledged != 0) {
    complain("the destruction of a completion queue with unacknowledged events, which hangs");
  }
  retire_events(nic, queue.context, handle);
  if (queue.channel != nullptr) {
    object<Channel>(nic, queue.channel).events.forget(handle);
    --queue.channel->refcnt;
  }
  --context_of(nic, queue.context).users;
  nic.handles.erase(handle);
  erase(nic.completion_queues, queue);
  return 0;
}

/// As in mlx5, the queue keeps its completions and stays armed.
int resize_cq(Nic& nic, ibv_cq* handle, int entries) {
  CompletionQueue& queue = object<CompletionQueue>(nic, handle);
  require(nic.features.resizes_cq, EOPNOTSUPP);
  require(!nic.failed, EIO);
  require(
      entries > 0 && entries <= nic.features.max_cqe && entries >= std::ssize(queue.completions),
      EINVAL);
  queue.cqe = entries;
  return 0;
}

/// Completions that are in the queue already raise no event.
int request_notification(Nic& nic, ibv_cq* handle, int solicited_only) {
  CompletionQueue& queue = object<CompletionQueue>(nic, handle);
  queue.armed = solicited_only == 0 || queue.armed == Armed::kAll ? Armed::kAll : Armed::kSolicited;
  return 0;
}

void release_slots(const Completion& completion) {
  if (completion.request_number == 0) {
    --completion.pair->receives().taken_slots;
  } else {
    completion.pair->last_released = completion.request_number;
  }
}

int poll_cq(ibv_cq* handle, int most, ibv_wc* out) {
  auto& queue = *static_cast<CompletionQueue*>(handle);
  if (!queue.filled) {
    return 0;
  }
  const Call locked(installed());
  int count = 0;
  for (; count < most && !queue.completions.empty(); ++count) {
    out[count] = queue.completions.front().entry;
    release_slots(queue.completions.front());
    queue.completions.pop_front();
  }
  queue.filled = !queue.completions.empty();
  return count;
}

void add_completion(Nic& nic, ibv_cq* handle, const Completion& completion, bool solicited) {
  CompletionQueue& queue = object<CompletionQueue>(nic, handle);
  if (queue.overrun) {
    return;
  }
  if (std::ssize(queue.completions) == queue.cqe) {
    complain("the overrun of a completion queue of " + std::to_string(queue.cqe) + " entries");
    queue.overrun = true;
    raise(nic, queue, IBV_EVENT_CQ_ERR);
    return;
  }
  queue.completions.push_back(completion);
  queue.filled = true;
  const bool urgent = solicited || completion.entry.status != IBV_WC_SUCCESS;
  if (queue.armed == Armed::kAll || (queue.armed == Armed::kSolicited && urgent)) {
    queue.armed = Armed::kNo;
    if (queue.channel != nullptr) {
      object<Channel>(nic, queue.channel).events.push({handle});
    }
  }
}

/// Only the fields that every completion has are valid. The opcode misleads on purpose.
ibv_wc scribbled_entry(const QueuePair& pair, std::uint64_t id, ibv_wc_status status,
                       ibv_wc_opcode wrong_opcode) {
  ibv_wc entry;
  std::memset(&entry, 0xa5, sizeof entry);
  entry.wr_id = id;
  entry.status = status;
  entry.opcode = wrong_opcode;
  entry.qp_num = pair.qp_num;
  entry.vendor_err = status == IBV_WC_SUCCESS ? 0 : 0x80 + status;
  return entry;
}

const char* status_text(ibv_wc_status status) {
  static constexpr const char* kTexts[] = {"success",
                                           "local length error",
                                           "local QP operation error",
                                           "local EE context operation error",
                                           "local protection error",
                                           "Work Request Flushed Error",
                                           "memory management operation error",
                                           "bad response error",
                                           "local access error",
                                           "remote invalid request error",
                                           "remote access error",
                                           "remote operation error",
                                           "transport retry counter exceeded",
                                           "RNR retry counter exceeded"};
  return status < std::size(kTexts) ? kTexts[status] : "unknown";
}

}  // namespace

ibv_cq* create_cq(Nic& nic, ibv_context* handle, int entries, void* queue_context,
                  ibv_comp_channel* channel, int vector) {
  Context& context = context_of(nic, handle);
  require(!nic.failed, EIO);
  require(entries > 0 && entries <= nic.features.max_cqe, EINVAL);
  require(vector >= 0 && vector < handle->num_comp_vectors, EINVAL);
  if (channel != nullptr) {
    require(object<Channel>(nic, channel).context == handle, EINVAL);
    ++channel->refcnt;
  }
  ibv_cq* queue = &nic.completion_queues.emplace_back();
  queue->context = handle;
  queue->channel = channel;
  queue->cq_context = queue_context;
  queue->cqe = entries;
  ++context.users;
  nic.handles.insert(queue);
  return queue;
}

void complete_request(Nic& nic, QueuePair& pair, ibv_wc_status status) {
  const Request& request = pair.requests.front();
  ibv_wc entry = scribbled_entry(pair, request.id, status, IBV_WC_RECV);
  if (status == IBV_WC_SUCCESS) {
    entry.wc_flags = 0;
    entry.opcode = request.opcode == IBV_WR_SEND ? IBV_WC_SEND : IBV_WC_RDMA_WRITE;
    if (request.opcode == IBV_WR_RDMA_READ) {
      entry.opcode = IBV_WC_RDMA_READ;
      entry.byte_len = static_cast<std::uint32_t>(request.bytes);
    }
  }
  if (pair.ring) {
    pair.ring->complete(request, status);
  } else if (status != IBV_WC_SUCCESS || (request.flags & IBV_SEND_SIGNALED) != 0) {
    add_completion(nic, pair.send_cq, {entry, &pair, request.number}, false);
  }
  pair.requests.pop_front();
}

void complete_receive(Nic& nic, QueuePair& pair, ibv_wc_status status, const Request* message) {
  std::deque<Receive>& waiting = pair.receives().waiting;
  ibv_wc entry = scribbled_entry(pair, waiting.front().id, status, IBV_WC_SEND);
  if (message != nullptr) {
    entry.wc_flags = 0;
    entry.opcode = IBV_WC_RECV;
    entry.byte_len = static_cast<std::uint32_t>(message->bytes);
  }
  const bool solicited = message != nullptr && (message->flags & IBV_SEND_SOLICITED) != 0;
  add_completion(nic, pair.recv_cq, {entry, &pair, 0}, solicited);
  waiting.pop_front();
}

void purge_completions(QueuePair& pair) {
  for (ibv_cq* handle : {pair.send_cq, pair.recv_cq}) {
    std::deque<Completion>& completions = static_cast<CompletionQueue*>(handle)->completions;
    for (const Completion& completion : completions) {
      if (completion.pair == &pair) {
        release_slots(completion);
      }
    }
    std::erase_if(completions, [&](const Completion& each) { return each.pair == &pair; });
  }
}

void add_completion_verbs(Nic& nic) {
  nic.api.create_cq = Verb<create_cq>::call;
  nic.api.resize_cq = Verb<resize_cq>::call;
  nic.api.destroy_cq = Verb<destroy_cq>::call;
  nic.api.wc_status_str = status_text;
  nic.operations.context.ops.poll_cq = poll_cq;
  nic.operations.context.ops.req_notify_cq = Verb<request_notification>::call;
}

}  // namespace suite::nic
