#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "sys/biased_lock.hpp"
#include "transport/nic_mover.hpp"
#include "transport/ofi/endpoint.hpp"
#include "transport/ofi/memory.hpp"
#include "transport/ofi/wire.hpp"
#include "transport/side_channel.hpp"

namespace wpl::ofi {

/// A link's endpoint for RMA, opened at first use. Frames have another.
///
/// RmaDriver explains epochs. A reset closes the endpoint, and so starts a new epoch with each peer
/// that knew it. The peer hears of it by kRmaReset, forgets the old address and keys, and resets
/// too if operations between the two may still be in flight. In each epoch both send kRmaOpen
/// before any transfer. Where a close can block, closing the domain's MRs stops the NIC in its
/// place.
///
/// RmaDriver's members take the link's lock, and the caller of the others holds it. Members that
/// are not noexcept throw Error.
class RmaEndpoint final : public MemoryUser, public RmaDriver {
 public:
  class Owner {
   public:
    virtual void send_control(int peer, const ControlMessage& message) noexcept = 0;

    /// There may be new work for poll() or take_ended().
    virtual void on_rma_changed() noexcept = 0;

   protected:
    ~Owner() = default;
  };

  /// It is made and destroyed without the lock. `patience` is how long the provider may take to
  /// reach a peer.
  RmaEndpoint(SharedDomain& shared, const RdmEndpoint::Shape& shape, Duration patience,
              BiasedLock& biased_lock, Owner& owner);
  ~RmaEndpoint();

  [[nodiscard]] BiasedLock& biased_lock() const noexcept override { return biased_lock_; }

  /// Null while the endpoint is closed.
  [[nodiscard]] RdmEndpoint* endpoint() noexcept { return endpoint_.get(); }

  void on_control(int peer, const ControlMessage& message);

  void unbind(const Memory& memory) noexcept override;
  void publish(const Memory& memory) override { published_.emplace(memory.id(), &memory); }

  void check_writes() const override;
  void bind_memory(const Registration& registration, PortSet ports) override;
  [[nodiscard]] std::uint32_t current_epoch(int peer) override;
  void end_epoch(int peer, std::uint32_t epoch) noexcept override;
  void write_key(const Registration& memory, std::uint32_t epoch, std::byte* key) override;
  [[nodiscard]] Key read_key(int peer, const std::byte* key) const noexcept override;
  void start_transfer(NicTransfer& transfer) noexcept override;
  void stop_transfer(NicTransfer& transfer) noexcept override;

  /// Resets the endpoint if the peer could otherwise go on reading and writing.
  void revoke_access(int peer) noexcept;

  void reset_endpoint() noexcept override;

  /// Closes the endpoint for good.
  void close() noexcept;

  /// True if anything happened.
  bool poll();

  [[nodiscard]] NicTransfer* take_ended() noexcept;

  [[nodiscard]] bool has_transfers() const noexcept {
    return !waiting_.empty() || !posted_.empty() || !ended_.empty();
  }

  /// Whether it is waiting for something that no descriptor will tell of.
  [[nodiscard]] bool needs_polling() const noexcept { return was_refused_ || failure_due_; }

 private:
  struct PeerState {
    std::uint32_t epoch = 1;
    bool knows_us = false;
    std::optional<Deadline> refused_until = {};  ///< The peer could not open its endpoint.
    std::vector<std::byte> name = {};            ///< The name of the peer's endpoint.
    std::optional<fi_addr_t> address;
    /// A closed endpoint had this address, so the provider may still hold a dead connection to it.
    /// The first operation to the peer that completes or fails clears this flag.
    bool may_be_stale = false;
    std::uint32_t begun = 0;  ///< Our transfers that have begun and not succeeded.
    std::size_t operations = 0;
    bool is_reached = false;  ///< The provider has accepted an operation, and so is connected.
    std::optional<Deadline> refusal_due = {};
    std::map<std::uint64_t, Grant> grants = {};  ///< For the peer's regions, by id.
  };

  /// One posted read or write. All of it must stay in place until its completion.
  struct Operation {
    fi_context2 context;  ///< First, so that a completion leads here.
    NicTransfer* transfer;
    iovec local;
    void* descriptor;
    fi_rma_iov remote;
  };

  /// Opens the endpoint and tells the peer its name, if that is still to do. Returns their epoch.
  std::uint32_t connect_to(int peer);
  /// Where each endpoint registers memory for itself, the memory needs binding again after each
  /// reset.
  [[nodiscard]] bool needs_binding(const Memory& memory) const noexcept;
  void bind(const Memory& memory);
  /// The provider's key in this epoch. Throws if the memory has been revoked, or needs binding.
  [[nodiscard]] std::uint64_t key_of(const Memory& memory) const;

  void open();
  void close_endpoint() noexcept;
  void introduce(int peer);
  void find_address(PeerState& state);
  [[nodiscard]] bool poll_cq();
  void let_operations_end() noexcept;
  void on_peer_opened(int peer, std::span<const std::byte> name);
  void on_peer_reset(int peer, const ControlMessage& message);
  void on_key_query(int peer, std::span<const std::byte> body);
  void on_key_answer(int peer, std::span<const std::byte> body);
  [[nodiscard]] bool is_granted(int peer, std::uint64_t id);
  [[nodiscard]] fid_mr* handle_of(const Memory& memory) const noexcept;
  void rewind(NicTransfer& transfer) noexcept;
  void end(NicTransfer& transfer, std::optional<Error> failure) noexcept;
  bool post_waiting() noexcept;
  [[nodiscard]] bool is_postable(NicTransfer& transfer);
  [[nodiscard]] bool try_post_next(NicTransfer& transfer);
  void on_eagain(PeerState& state);
  void on_completion(void* context, const Error* failure) noexcept;
  void defer_failure(NicTransfer& transfer, const Error& failure) noexcept;
  void fail_deferred() noexcept;

  SharedDomain& shared_;
  const Domain& domain_;
  const bool is_fragile_;
  const std::uint64_t operation_bytes_;  ///< The most in one read or write.
  const RdmEndpoint::Shape shape_;
  const Duration patience_;
  BiasedLock& biased_lock_;
  Owner& owner_;
  std::array<Operation, 512> operations_{};
  std::vector<Operation*> idle_;
  std::optional<Domain> own_domain_;
  std::shared_ptr<RdmEndpoint> endpoint_;         ///< Shared only so that the Closer can take it.
  std::map<const Memory*, Owned<fid_mr>> bound_;  ///< These MRs are closed before the endpoint.
  std::map<std::uint64_t, const Memory*> published_;  ///< By id.
  std::map<int, PeerState> peers_;
  std::set<std::string> inserted_;  ///< The names in the endpoint's address vector.
  TransferList waiting_;            ///< These have segments left to post,
  TransferList posted_;             ///< and these have none, or have failed.
  TransferList ended_;
  /// When the transfers that the provider has failed are given up, unless a reset comes first.
  std::optional<Deadline> failure_due_;
  bool was_refused_ = false;
  bool has_stale_connection_ = false;
  bool is_closed_ = false;
};

}  // namespace wpl::ofi
