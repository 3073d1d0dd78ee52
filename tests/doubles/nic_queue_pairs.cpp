// The lives of the test NIC's queue pairs and shared receive queues.
#include "doubles/nic_state.hpp"

namespace suite::nic {
namespace {

/// Queue pair numbers and packet sequence numbers have 24 bits.
constexpr std::uint32_t kNumberMask = 0xffffff;

struct Transition {
  ibv_qp_state from;
  ibv_qp_state to;
  int required;
  int optional;
};

constexpr int kForInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kForRtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kForRts =
    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
constexpr int kOptionalInRts = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;

constexpr Transition kTransitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, kForInit, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, kForInit},
    {IBV_QPS_INIT, IBV_QPS_RTR, kForRtr, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS, kForRts, kOptionalInRts},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, kOptionalInRts}};

bool within(std::uint32_t value, int limit) { return value <= static_cast<std::uint32_t>(limit); }

ibv_srq* create_srq(Nic& nic, ibv_pd* handle, ibv_srq_init_attr* wanted) {
  Domain& domain = object<Domain>(nic, handle);
  require(!nic.failed, EIO);
  require(wanted->attr.max_wr != 0 && within(wanted->attr.max_wr, nic.features.max_srq_wr), EINVAL);
  require(wanted->attr.max_sge <= kMostSges, EINVAL);
  SharedQueue& queue = nic.shared_queues.emplace_back();
  queue.context = domain.context;
  queue.srq_context = wanted->srq_context;
  queue.pd = handle;
  queue.receives = {wanted->attr.max_wr, wanted->attr.max_sge};
  ++domain.users;
  nic.handles.insert(static_cast<ibv_srq*>(&queue));
  return &queue;
}

int destroy_srq(Nic& nic, ibv_srq* handle) {
  const SharedQueue& queue = object<SharedQueue>(nic, handle);
  require(queue.users == 0, EBUSY);
  --object<Domain>(nic, queue.pd).users;
  nic.handles.erase(handle);
  erase(nic.shared_queues, queue);
  return 0;
}

void count_as_user(const Nic& nic, const QueuePair& pair, int change) {
  object<Domain>(nic, pair.pd).users += change;
  object<CompletionQueue>(nic, pair.send_cq).users += change;
  object<CompletionQueue>(nic, pair.recv_cq).users += change;
  if (pair.srq != nullptr) {
    object<SharedQueue>(nic, pair.srq).users += change;
  }
}

void check_creation(const Nic& nic, ibv_context* context, const ibv_qp_init_attr& wanted) {
  require(!nic.failed, EIO);
  require(wanted.qp_type == IBV_QPT_RC, EOPNOTSUPP);
  for (ibv_cq* queue : {wanted.send_cq, wanted.recv_cq}) {
    require(queue != nullptr && object<CompletionQueue>(nic, queue).context == context, EINVAL);
  }
  const ibv_qp_cap& limits = wanted.cap;
  require(within(limits.max_send_wr, nic.features.max_qp_wr), EINVAL);
  require(limits.max_send_sge <= kMostSges, EINVAL);
  require(limits.max_inline_data <= nic.features.max_inline, EINVAL);
  if (wanted.srq != nullptr) {
    require(object<SharedQueue>(nic, wanted.srq).context == context, EINVAL);
  } else {
    require(within(limits.max_recv_wr, nic.features.max_qp_wr), EINVAL);
    require(limits.max_recv_sge <= kMostSges, EINVAL);
  }
}

ibv_qp* create_qp(Nic& nic, ibv_pd* domain, ibv_qp_init_attr* wanted) {
  const Domain& given = object<Domain>(nic, domain);
  check_creation(nic, given.context, *wanted);
  QueuePair& pair = nic.queue_pairs[++nic.last_queue_pair];
  ++nic.counts.queue_pairs;
  pair.context = domain->context;
  pair.qp_context = wanted->qp_context;
  pair.pd = given.parent.pd != nullptr ? given.parent.pd : domain;
  pair.send_cq = wanted->send_cq;
  pair.recv_cq = wanted->recv_cq;
  pair.srq = wanted->srq;
  pair.qp_num = nic.last_queue_pair;
  pair.qp_type = IBV_QPT_RC;
  pair.cable =
      device_of(pair.context).facts.is_bond ? context_of(nic, pair.context).next_cable++ % 2 : 0;
  pair.limits = wanted->cap;
  pair.signals_all = wanted->sq_sig_all != 0;
  pair.own_receives = {wanted->cap.max_recv_wr, wanted->cap.max_recv_sge};
  pair.ring = given.make_ring ? given.make_ring(pair) : nullptr;
  count_as_user(nic, pair, 1);
  nic.handles.insert(static_cast<ibv_qp*>(&pair));
  return &pair;
}

/// As in mlx5, completions that were not yet polled vanish, and with them word of their buffers.
void reset(QueuePair& pair) {
  purge_completions(pair);
  pair.requests.clear();
  pair.last_released = pair.last_posted;
  pair.own_receives.waiting.clear();
  pair.own_receives.taken_slots = 0;
  pair.attributes = {};
  pair.established = false;
  if (pair.ring) {
    pair.ring->restart();
  }
}

int destroy_qp(Nic& nic, ibv_qp* handle) {
  QueuePair& pair = object<QueuePair>(nic, handle);
  retire_events(nic, pair.context, handle);
  reset(pair);
  count_as_user(nic, pair, -1);
  nic.handles.erase(handle);
  nic.queue_pairs.erase(std::uint32_t{pair.qp_num});
  return 0;
}

bool allows_transition(ibv_qp_state from, ibv_qp_state to, int mask) {
  const int given = mask & ~IBV_QP_STATE;
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) {
    return given == 0;
  }
  for (const Transition& each : kTransitions) {
    if (each.from == from && each.to == to) {
      return (given & ~each.optional) == each.required;
    }
  }
  return false;
}

ibv_qp_attr merge(ibv_qp_attr merged, const ibv_qp_attr& given, int mask) {
  const auto take = [&](int bit, auto field) {
    if ((mask & bit) != 0) {
      merged.*field = given.*field;
    }
  };
  take(IBV_QP_STATE, &ibv_qp_attr::qp_state);
  take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  merged.rq_psn &= kNumberMask;
  merged.sq_psn &= kNumberMask;
  return merged;
}

void check_path(const Nic& nic, const Device& device, const ibv_qp_attr& wanted) {
  const ibv_ah_attr& path = wanted.ah_attr;
  require(path.port_num == kPort && path.sl < 16, EINVAL);
  require(path.is_global != 0 ? gid_at(nic, device, path.grh.sgid_index).has_value()
                              : nic.features.infiniband,
          EINVAL);
  require(wanted.path_mtu >= IBV_MTU_256 && wanted.path_mtu <= IBV_MTU_4096, EINVAL);
  if (wanted.path_mtu > active_mtu(nic)) {
    forbid("a path MTU above the port's active MTU, with which full packets are lost");
  }
}

void check_ranges(const Nic& nic, const ibv_qp_attr& wanted) {
  require(wanted.port_num == kPort && wanted.pkey_index < nic.features.pkeys.size(), EINVAL);
  require(wanted.dest_qp_num <= kNumberMask, EINVAL);
  require(wanted.max_rd_atomic <= kMostReadsInFlight, EINVAL);
  require(wanted.max_dest_rd_atomic <= kMostReadsInFlight, EINVAL);
  require(wanted.timeout < 32 && wanted.min_rnr_timer < 32, EINVAL);
  require(wanted.retry_cnt < 8 && wanted.rnr_retry < 8, EINVAL);
}

/// The kernel's wait for ARP blocks only its caller, so this lets go of the mutex.
void resolve_neighbour(Nic& nic) {
  if (nic.features.infiniband || nic.routes_to_miss == 0) {
    return;
  }
  --nic.routes_to_miss;
  ++nic.counts.held_routes;
  nic.mutex.unlock();
  nic.changed.notify_one();
  while (nic.routes_held) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  nic.mutex.lock();
  --nic.counts.held_routes;
  ++nic.counts.route_timeouts;
  throw Refusal{ETIMEDOUT};
}

int modify_qp(Nic& nic, ibv_qp* handle, ibv_qp_attr* given, int mask) {
  QueuePair& pair = object<QueuePair>(nic, handle);
  const ibv_qp_attr wanted = merge(pair.attributes, *given, mask);
  require(allows_transition(pair.attributes.qp_state, wanted.qp_state, mask), EINVAL);
  if (wanted.qp_state == IBV_QPS_RESET) {
    reset(pair);
  } else if (wanted.qp_state == IBV_QPS_ERR) {
    enter_error_state(nic, pair);
  } else {
    require(!nic.failed, EIO);
    check_ranges(nic, wanted);
    if ((mask & IBV_QP_AV) != 0) {
      check_path(nic, device_of(pair.context), wanted);
      resolve_neighbour(nic);
      nic.counts.service_levels |= 1U << wanted.ah_attr.sl;
    }
    pair.attributes = wanted;
  }
  pair.state = wanted.qp_state;
  return 0;
}

}  // namespace

void enter_error_state(Nic& nic, QueuePair& pair) {
  const ibv_qp_state before = std::exchange(pair.attributes.qp_state, IBV_QPS_ERR);
  if (before != IBV_QPS_ERR && pair.srq != nullptr && !nic.failed) {
    raise(nic, pair, IBV_EVENT_QP_LAST_WQE_REACHED);
  }
}

void add_queue_pair_verbs(Nic& nic) {
  nic.api.create_srq = Verb<create_srq>::call;
  nic.api.destroy_srq = Verb<destroy_srq>::call;
  nic.api.create_qp = Verb<create_qp>::call;
  nic.api.modify_qp = Verb<modify_qp>::call;
  nic.api.destroy_qp = Verb<destroy_qp>::call;
}

}  // namespace suite::nic
