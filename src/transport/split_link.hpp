#pragma once

#include <memory>
#include <vector>

#include "sys/fd.hpp"
#include "transport/link.hpp"

namespace wpl {

/// The network of a rank that reaches some of its peers by RDMA and the others by TCP. It lets the
/// two links be polled, armed and closed as one. Its traits are those of the TCP link, so a caller
/// that has one peer in mind should take link_to() that peer.
class SplitLink final : public Link {
 public:
  /// `by_rdma` says for each rank whether `rdma` serves it.
  SplitLink(std::unique_ptr<Link> rdma, std::unique_ptr<Link> tcp, std::vector<bool> by_rdma);

  [[nodiscard]] Link& link_to(int peer) const noexcept {
    return by_rdma_[static_cast<std::size_t>(peer)] ? *rdma_ : *tcp_;
  }

  void contact(int peer) override { link_to(peer).contact(peer); }
  [[nodiscard]] bool is_connected(int peer) const noexcept override {
    return link_to(peer).is_connected(peer);
  }
  [[nodiscard]] bool try_send(int peer, std::uint8_t kind, std::uint64_t word,
                              const std::byte* payload, std::uint32_t bytes) noexcept override {
    return link_to(peer).try_send(peer, kind, word, payload, bytes);
  }
  [[nodiscard]] bool try_stream(int peer, std::uint8_t kind, std::uint64_t word,
                                const std::byte* payload, std::uint32_t bytes) noexcept override {
    return link_to(peer).try_stream(peer, kind, word, payload, bytes);
  }
  void disconnect(int peer) noexcept override { link_to(peer).disconnect(peer); }

  bool flush() noexcept override;
  bool poll() override;
  void set_armed(bool armed) noexcept override;
  [[nodiscard]] int fd() const noexcept override { return epoll_.get(); }
  std::optional<Error> close(std::string_view why, Leaving leaving) noexcept override;

 private:
  const std::unique_ptr<Link> rdma_;
  const std::unique_ptr<Link> tcp_;
  const std::vector<bool> by_rdma_;
  const Fd epoll_;
};

}  // namespace wpl
