#include "transport/verbs/queue_pair.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <thread>

#include "base/error.hpp"
#include "sys/secret.hpp"
#include "transport/verbs/gid.hpp"

namespace wpl::verbs {
namespace {

/// PSNs and QP numbers have 24 bits.
constexpr std::uint32_t kNumberMask = 0xffffff;

/// A length with its top bit set means something else to some NICs.
constexpr std::uint32_t kLongestMessageBytes = std::uint32_t{1} << 30;

/// The retry count. It is not 7, which Soft-RoCE takes to mean for ever.
constexpr std::uint8_t kRetries = 6;

/// A receiver that is not ready (RNR) is busy, not dead: try again for ever, every 0.16 ms.
constexpr std::uint8_t kRnrRetryForever = 7;
constexpr std::uint8_t kMinRnrTimer = 8;

/// The QP's ACK timeout. An attempt lasts 4.096 us times two to this power, and all attempts
/// together should last at most `silence`.
std::uint8_t ack_timeout(Duration silence) {
  constexpr int kShortest = 10;  // 4 ms
  constexpr int kLongest = 20;   // 4.3 s, which is also what one lost packet can cost.
  const auto units = static_cast<std::uint64_t>(silence.count()) / (kRetries + 1) * 1000 / 4096;
  return static_cast<std::uint8_t>(
      std::clamp(static_cast<int>(std::bit_width(units)) - 1, kShortest, kLongest));
}

std::uint8_t octet(int limit) { return static_cast<std::uint8_t>(std::clamp(limit, 1, UINT8_MAX)); }

// mlx5 puts the result of a small read in the CQE, for the CPU to copy out, only if all WRs are
// signalled by default. So sq_sig_all stays 0, and reads can go to GPU memory and to an iova that
// is not an address of the process.
ibv_qp* try_create_qp(const Domain& domain, const QueuePair::Shape& shape) {
  ibv_qp_init_attr attributes{};
  attributes.send_cq = shape.cq;
  attributes.recv_cq = shape.cq;
  attributes.srq = shape.srq;
  attributes.qp_type = IBV_QPT_RC;
  attributes.cap.max_send_wr = shape.depth;
  attributes.cap.max_send_sge = std::max(shape.max_sges, shape.inline_bytes != 0 ? 2U : 1U);
  attributes.cap.max_inline_data = shape.inline_bytes;
  if (shape.srq == nullptr) {  // Not every driver takes an empty queue.
    attributes.cap.max_recv_wr = 1;
    attributes.cap.max_recv_sge = 1;
  }
  return api().create_qp(shape.parent != nullptr ? shape.parent : domain.pd(), &attributes);
}

}  // namespace

std::uint32_t QueuePair::find_inline_bytes(const Domain& domain, Shape shape) {
  constexpr std::uint32_t kStepBytes = 4;
  // These count steps. The first trial asks for the most, which mlx5 grants.
  constexpr std::uint32_t kTooFew = sizeof(SendHeader) / kStepBytes - 1;
  std::uint32_t granted = kTooFew;
  std::uint32_t refused = shape.inline_bytes / kStepBytes + 1;
  for (std::uint32_t trial = refused - 1; trial > granted; trial = (granted + refused) / 2) {
    shape.inline_bytes = trial * kStepBytes;
    (Owned<ibv_qp>(try_create_qp(domain, shape)) ? granted : refused) = trial;
  }
  if (granted != kTooFew) {
    return granted * kStepBytes;
  }
  shape.inline_bytes = 0;
  static_cast<void>(domain.checked(try_create_qp(domain, shape), "create a queue pair"));
  return 0;
}

QueuePair::QueuePair(const Domain& domain, const Shape& shape)
    : domain_(domain),
      serves_atomics_(shape.serves_atomics),
      qp_(domain.checked(try_create_qp(domain, shape), "create a queue pair")) {
  const Port& port = domain.port;
  std::memcpy(address_.gid.data(), port.gid.raw, address_.gid.size());
  address_.number = qp_->qp_num;
  // A random PSN keeps out packets that were meant for an earlier QP of this number.
  address_.psn = Secret::random().words[0] & kNumberMask;
  address_.max_message_bytes = std::min(port.attributes.max_msg_sz, kLongestMessageBytes);
  address_.lid = port.attributes.lid;
  address_.mtu = port.attributes.active_mtu;
  address_.max_rd_atomic = octet(domain.limits().max_qp_rd_atom);
  prepare();
}

void QueuePair::prepare() const {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = domain_.port.number;
  attributes.pkey_index = domain_.port.partition.index;
  if (qp_->srq == nullptr) {
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  }
  if (serves_atomics_) {
    attributes.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
  }
  modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "prepare a queue pair");
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask, const char* action) const {
  if (const int code = api().modify_qp(get(), &attributes, IBV_QP_STATE | mask); code != 0) {
    domain_.fail(action, code);
  }
}

ibv_ah_attr QueuePair::route_to(const QpAddress& peer, const Settings& settings) const {
  const Port& port = domain_.port;
  const auto gid = std::bit_cast<ibv_gid>(peer.gid);
  const bool on_ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  const bool crosses_router = !on_ethernet && subnet_number(gid) != subnet_number(port.gid);
  ibv_ah_attr route{};
  route.dlid = crosses_router && floating_lid(gid) != 0 ? floating_lid(gid) : peer.lid;
  route.sl = settings.service_level;
  route.port_num = port.number;
  if (on_ethernet || crosses_router || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    route.is_global = 1;
    route.grh.dgid = gid;
    route.grh.sgid_index = port.gid_index;
    route.grh.hop_limit = UINT8_MAX;
    route.grh.traffic_class = settings.traffic_class;
  }
  return route;
}

void QueuePair::connect(const QpAddress& peer, const Settings& settings, const Deadline& give_up) {
  while (!try_connect(peer, settings, give_up)) {
    std::this_thread::sleep_for(kConnectPause);
  }
}

bool QueuePair::try_connect(const QpAddress& peer, const Settings& settings,
                            const Deadline& give_up) {
  if (is_connected() || peer.mtu < IBV_MTU_256 || peer.mtu > IBV_MTU_4096 ||
      peer.max_rd_atomic == 0 || peer.max_message_bytes < kBufferBytes ||
      (peer.number | peer.psn) > kNumberMask) {
    throw Error(WPL_ERR_PROTOCOL, "it sent a malformed address");
  }
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTR;
  attributes.ah_attr = route_to(peer, settings);
  attributes.path_mtu = static_cast<ibv_mtu>(std::min(peer.mtu, address_.mtu));
  attributes.dest_qp_num = peer.number;
  attributes.rq_psn = peer.psn;
  attributes.max_dest_rd_atomic = address_.max_rd_atomic;
  attributes.min_rnr_timer = kMinRnrTimer;
  const int code =
      api().modify_qp(get(), &attributes,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (code == ETIMEDOUT && !give_up.passed()) {
    return false;
  }
  if (code != 0) {
    const std::string waited = code == ETIMEDOUT ? " within " + give_up.describe() : "";
    domain_.fail(fmt::format("find a route to {}{} (see WARPLINE_NIC and WARPLINE_GID_INDEX)",
                             format_gid(std::bit_cast<ibv_gid>(peer.gid)), waited),
                 code);
  }
  start_sending(peer, settings);
  return true;
}

void QueuePair::start_sending(const QpAddress& peer, const Settings& settings) {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTS;
  attributes.timeout = ack_timeout(settings.network_timeout);
  attributes.retry_cnt = kRetries;
  attributes.rnr_retry = kRnrRetryForever;
  attributes.sq_psn = address_.psn;
  attributes.max_rd_atomic =
      std::min(peer.max_rd_atomic, octet(domain_.limits().max_qp_init_rd_atom));
  modify(attributes,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
         "start a queue pair");
  max_message_bytes_ = std::min(peer.max_message_bytes, address_.max_message_bytes);
}

void QueuePair::disconnect() {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RESET;
  modify(attributes, 0, "reset a queue pair");
  max_message_bytes_ = 0;
  prepare();
}

void QueuePair::halt() noexcept {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_ERR;
  api().modify_qp(get(), &attributes, IBV_QP_STATE);
}

}  // namespace wpl::verbs
