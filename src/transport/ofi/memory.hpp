// The registration of users' memory, which all the RMA endpoints of a context share.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "accel/nonblocking/accelerator.hpp"
#include "sys/biased_lock.hpp"
#include "transport/ofi/domain.hpp"
#include "transport/registration.hpp"

namespace wpl::ofi {

class Memory;
class SharedDomain;

/// An endpoint that reads and writes registered memory, as its domain sees it. The domain holds
/// biased_lock() while it calls the other members.
class MemoryUser {
 public:
  [[nodiscard]] virtual BiasedLock& biased_lock() const noexcept = 0;
  /// Grants the memory's key to the peers that ask by its id, until the memory is unbound.
  virtual void publish(const Memory& memory) = 0;
  virtual void unbind(const Memory& memory) noexcept = 0;
  /// Closes the endpoint, which ends its epochs. A window's transfers then start again, and those
  /// of messages fail.
  virtual void reset_endpoint() noexcept = 0;

 protected:
  ~MemoryUser() = default;
};

/// An MR. Where each endpoint needs an MR of its own, this only describes the memory.
class Memory final : public Registration {
 public:
  Memory(SharedDomain& shared, const Range& what, const Extent& facts);
  ~Memory() override;

  [[nodiscard]] NicKey lasting_key() const noexcept override;
  void revoke() const noexcept override;

  [[nodiscard]] bool is_revoked() const noexcept override { return is_revoked_; }

  // The caller of these two holds its link's lock and a Closer::CallGuard. There is no handle if
  // each endpoint registers the memory for itself.
  [[nodiscard]] fid_mr* handle() const noexcept { return handle_.get(); }
  [[nodiscard]] std::uint64_t key() const noexcept { return key_; }

  /// What stands for the memory in a window's key: a random number, or 0 if it can have no such
  /// key.
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

  const Range range;
  const std::uint64_t origin;  ///< See RemoteKey.

 private:
  friend class SharedDomain;

  void close_handle() const noexcept;

  SharedDomain& shared_;
  const std::uint64_t id_;
  std::uint64_t key_ = 0;
  mutable bool is_published_ = false;
  mutable Owned<fid_mr> handle_;
  mutable std::atomic<bool> is_revoked_{false};
};

/// The domain of a context's transfers and regions. Thread-safe.
class SharedDomain final : public Registrar {
 public:
  /// Throws Error if the provider has no RMA. `gpus` may be null.
  SharedDomain(const fi_info& frames, NonBlockingAccelerator* gpus);

  [[nodiscard]] const Domain& domain() const noexcept { return *domain_; }

  /// Whether each RMA endpoint has a domain of its own, which is closed with it. Otherwise the tcp
  /// provider would keep half-made connections that point to the closed endpoint, and crash.
  [[nodiscard]] bool has_private_domains() const noexcept { return has_private_domains_; }

  [[nodiscard]] bool has_mr_per_endpoint() const noexcept {
    return has_private_domains_ || domain_->requires_mode(FI_MR_ENDPOINT);
  }

  /// The caller must not hold the endpoint's lock, which is taken after `mutex_`.
  void add(MemoryUser& user);
  void remove(MemoryUser& user) noexcept;

  /// Closes every MR, to keep the NIC from users' memory when an endpoint does not close. The
  /// caller may hold an endpoint's lock.
  void close_registrations() noexcept;

  /// Why RMA writes must not be used, if they must not.
  [[nodiscard]] const std::optional<Error>& why_no_writes() const noexcept {
    return why_no_writes_;
  }

  Pin pin_host(std::span<std::byte> range, unsigned uses, PortSet ports) override;
  Pin pin_on_demand(std::span<std::byte> range, unsigned uses) override;
  Pin pin_address_space() override;
  Pin pin_dma_buf(const Piece& piece, unsigned uses, RegionRequest::DmaBuf dma_buf) override;
  Pin pin_gpu(const Piece& piece, unsigned uses, PortSet ports) override;
  void check_gpu_calls() const override;

  /// Why GPU memory is staged, if it is.
  [[nodiscard]] const std::optional<Error>& why_no_gpu() const noexcept { return why_no_gpu_; }

 private:
  friend class Memory;

  void refuse_emulation();
  void check_not_overdue() const;
  [[nodiscard]] bool try_publish(const Memory& memory) noexcept;
  [[nodiscard]] Pin pin(const Piece& piece, unsigned uses, wpl_registration kind);

  NonBlockingAccelerator* const gpus_;
  std::optional<Domain> domain_;
  std::optional<Error> why_no_gpu_;
  std::optional<Error> why_no_writes_;
  bool has_private_domains_ = false;
  std::mutex mutex_;
  std::vector<MemoryUser*> users_;
  std::set<const Memory*> published_;  ///< The regions that have given out a key.
  std::mutex handles_mutex_;           ///< No other lock is taken under it.
  std::set<const Memory*> with_handles_;
};

}  // namespace wpl::ofi
