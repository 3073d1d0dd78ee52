// Posting work to the test NIC. As with the real one, no key is looked at until the work is done.
#include "doubles/nic_state.hpp"

namespace suite::nic {
namespace {

/// Gives a poster that reuses its buffer early the time to do so.
constexpr std::chrono::microseconds kDoorbellDelay{10};

/// mlx5 leaves out the empty entries.
std::vector<ibv_sge> copy_list(const ibv_sge* list, int count) {
  std::vector<ibv_sge> copy;
  for (int i = 0; i < count; ++i) {
    if (list[i].length != 0) {
      copy.push_back(list[i]);
    }
  }
  return copy;
}

void check_postable(const QueuePair& pair, const ibv_send_wr& work) {
  if (pair.ring) {
    forbid("ibv_post_send on a queue pair whose user writes the entries");
  }
  if (pair.attributes.qp_state != IBV_QPS_RTS && pair.attributes.qp_state != IBV_QPS_ERR) {
    forbid("work posted to a queue pair that is not yet ready to send");
  }
  if (work.opcode != IBV_WR_SEND && work.opcode != IBV_WR_RDMA_READ &&
      work.opcode != IBV_WR_RDMA_WRITE) {
    forbid("opcode " + std::to_string(work.opcode) + ", which it does not model");
  }
  if (work.opcode == IBV_WR_RDMA_READ && (work.send_flags & IBV_SEND_INLINE) != 0) {
    forbid("an inline RDMA read");
  }
  require(pair.last_posted - pair.last_released < pair.limits.max_send_wr, ENOMEM);
  require(static_cast<std::uint32_t>(work.num_sge) <= pair.limits.max_send_sge, ENOMEM);
}

void take_inline_data(const QueuePair& pair, Request& request) {
  require(request.bytes <= pair.limits.max_inline_data, ENOMEM);
  for (const ibv_sge& part : request.local) {
    const std::byte* data = to_pointer(part.addr);
    if (is_gpu_address(data)) {
      forbid("inline data at a GPU address, which the CPU would crash copying");
    }
    request.inline_data.insert(request.inline_data.end(), data, data + part.length);
  }
  request.local.clear();
}

Request make_request(const QueuePair& pair, const ibv_send_wr& work) {
  Request request{.id = work.wr_id,
                  .number = pair.last_posted + 1,
                  .opcode = work.opcode,
                  .flags = work.send_flags | (pair.signals_all ? IBV_SEND_SIGNALED : 0),
                  .local = copy_list(work.sg_list, work.num_sge),
                  .due = Clock::now() + kDoorbellDelay};
  for (const ibv_sge& part : request.local) {
    request.bytes += part.length;
  }
  if (work.opcode != IBV_WR_SEND) {
    request.remote = {work.wr.rdma.remote_addr, static_cast<std::uint32_t>(request.bytes),
                      work.wr.rdma.rkey};
  }
  if ((request.flags & IBV_SEND_INLINE) != 0) {
    take_inline_data(pair, request);
  }
  return request;
}

void count_request(TestNic::Counts& counts, const Request& request) {
  if (request.opcode == IBV_WR_SEND) {
    ++counts.sends;
    counts.inline_sends += (request.flags & IBV_SEND_INLINE) != 0 ? 1 : 0;
    counts.signalled_sends += (request.flags & IBV_SEND_SIGNALED) != 0 ? 1 : 0;
  } else {
    ++(request.opcode == IBV_WR_RDMA_READ ? counts.reads : counts.writes);
    counts.signalled_transfers += (request.flags & IBV_SEND_SIGNALED) != 0 ? 1 : 0;
  }
}

int post_send(Nic& nic, ibv_qp* handle, ibv_send_wr* work, ibv_send_wr** refused) {
  nic.counts.transfer_doorbells += work != nullptr && work->opcode != IBV_WR_SEND ? 1 : 0;
  // What comes before a refused request stays posted.
  for (; work != nullptr; work = work->next) {
    try {
      QueuePair& pair = object<QueuePair>(nic, handle);
      check_postable(pair, *work);
      count_request(nic.counts, pair.requests.emplace_back(make_request(pair, *work)));
      ++pair.last_posted;
    } catch (const Refusal&) {
      *refused = work;
      throw;
    }
  }
  return 0;
}

int add_receives(ReceiveQueue& queue, ibv_recv_wr* work, ibv_recv_wr** refused) {
  for (; work != nullptr; work = work->next) {
    const bool full = queue.taken_slots == queue.slots;
    if (full || static_cast<std::uint32_t>(work->num_sge) > queue.most_sges) {
      *refused = work;
      throw Refusal{full ? ENOMEM : EINVAL};
    }
    queue.waiting.push_back({work->wr_id, copy_list(work->sg_list, work->num_sge)});
    ++queue.taken_slots;
  }
  return 0;
}

int post_receive(Nic& nic, ibv_qp* handle, ibv_recv_wr* work, ibv_recv_wr** refused) {
  QueuePair& pair = object<QueuePair>(nic, handle);
  if (pair.srq != nullptr || pair.attributes.qp_state == IBV_QPS_RESET) {
    *refused = work;
    forbid("a receive posted to a queue pair that is in RESET or has a shared receive queue");
  }
  return add_receives(pair.own_receives, work, refused);
}

int post_shared_receive(Nic& nic, ibv_srq* handle, ibv_recv_wr* work, ibv_recv_wr** refused) {
  return add_receives(object<SharedQueue>(nic, handle).receives, work, refused);
}

}  // namespace

void add_posting_verbs(Nic& nic) {
  ibv_context_ops& operations = nic.operations.context.ops;
  operations.post_send = Verb<post_send>::call;
  operations.post_recv = Verb<post_receive>::call;
  operations.post_srq_recv = Verb<post_shared_receive>::call;
}

}  // namespace suite::nic
