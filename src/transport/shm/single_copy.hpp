#pragma once

#include <sys/uio.h>

#include <vector>

#include "transport/mover.hpp"
#include "transport/shm/link.hpp"

namespace wpl::shm {

/// Reads a peer's host memory with process_vm_readv. Whether that is allowed depends on ptrace
/// rules, seccomp and namespaces, so it is found out by trying, for each peer.
class SingleCopy final : public Mover {
 public:
  /// `link` must outlive this.
  SingleCopy(int rank, int size, const ShmLink& link);

  void describe(int /*peer*/, const Piece& /*piece*/, Claim* /*claim*/,
                std::byte* /*key*/) override {}
  [[nodiscard]] bool can_deliver(int peer, Device device) const noexcept override;
  [[nodiscard]] bool move(int peer, const Buffer& local, std::span<const Move> moves, Claim* claim,
                          Completion& completion) override;
  void forget(int peer) noexcept override;

 private:
  void read_some(int peer, std::span<const Move> moves);

  int rank_;
  const ShmLink& link_;
  std::vector<bool> refused_;
  std::vector<iovec> local_;
  std::vector<iovec> remote_;
};

}  // namespace wpl::shm
