#include "transport/split_link.hpp"

#include "sys/events.hpp"

namespace wpl {

SplitLink::SplitLink(std::unique_ptr<Link> rdma, std::unique_ptr<Link> tcp,
                     std::vector<bool> by_rdma)
    : Link(tcp->traits),
      rdma_(std::move(rdma)),
      tcp_(std::move(tcp)),
      by_rdma_(std::move(by_rdma)),
      epoll_(make_epoll({rdma_->fd(), tcp_->fd()})) {}

bool SplitLink::flush() noexcept {
  const bool by_rdma = rdma_->flush();
  return tcp_->flush() || by_rdma;
}

bool SplitLink::poll() {
  const bool by_rdma = rdma_->poll();
  return tcp_->poll() || by_rdma;
}

void SplitLink::set_armed(bool armed) noexcept {
  rdma_->set_armed(armed);
  tcp_->set_armed(armed);
}

// Every rank closes its links in this order, so no two can linger for each other on different ones.
std::optional<Error> SplitLink::close(std::string_view why, Leaving leaving) noexcept {
  const std::optional<Error> by_rdma = rdma_->close(why, leaving);
  const std::optional<Error> by_tcp = tcp_->close(why, leaving);
  return by_rdma ? by_rdma : by_tcp;
}

}  // namespace wpl
