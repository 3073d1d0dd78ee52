#include "transport/verbs/probe.hpp"

#include <bit>
#include <thread>

namespace wpl::verbs {

VerbsProbe::Trial::Trial(const Domain& on)
    : domain(on),
      cq(on.checked(api().create_cq(on.device(), 2, nullptr, nullptr, 0),
                    "create a completion queue")),
      qp(on, {cq.get(), nullptr, 1, 0}) {}

VerbsProbe::VerbsProbe(Domains& domains, Settings settings, Duration patience)
    : domains_(domains), settings_(std::move(settings)) {
  settings_.network_timeout = patience;
}

PortProbe::Address VerbsProbe::add(std::size_t port) {
  return std::bit_cast<Address>(trials_.emplace_back(domains_[port]).qp.address());
}

void VerbsProbe::connect(std::size_t index, const Address& peer, const Deadline& deadline) {
  trials_[index].qp.connect(std::bit_cast<QpAddress>(peer), settings_, deadline);
}

void VerbsProbe::ping(std::size_t index) {
  const Trial& trial = trials_[index];
  ibv_send_wr wr{};
  wr.opcode = IBV_WR_RDMA_WRITE;
  wr.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* bad_wr = nullptr;
  if (const int code = ibv_post_send(trial.qp.get(), &wr, &bad_wr); code != 0) {
    trial.domain.fail("post an RDMA request", code);
  }
  const ibv_wc_status status = await_cqe(trial);
  if (status == IBV_WC_RETRY_EXC_ERR) {
    throw Error(WPL_ERR_UNSUPPORTED, "no answer came");
  }
  if (status != IBV_WC_SUCCESS) {
    throw Error(WPL_ERR_DEVICE, "{} reports \"{}\"", trial.domain.port.name,
                api().wc_status_str(status));
  }
}

// A NIC may stretch its ACK timeout fourfold, so the clock has the last word.
ibv_wc_status VerbsProbe::await_cqe(const Trial& trial) const {
  constexpr Duration kLongestPause = std::chrono::milliseconds(5);
  const Deadline deadline(settings_.network_timeout);
  for (Duration pause(10);; pause = std::min(2 * pause, kLongestPause)) {
    const bool is_last_look = deadline.passed();
    ibv_wc cqe{};
    const int count = ibv_poll_cq(trial.cq.get(), 1, &cqe);
    if (count < 0) {
      trial.domain.fail("poll for completions", EIO);
    }
    if (count != 0 || is_last_look) {
      return count != 0 ? cqe.status : IBV_WC_RETRY_EXC_ERR;
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace wpl::verbs
