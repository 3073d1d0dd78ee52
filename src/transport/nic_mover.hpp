// The movers of all NICs: in one the receiver reads by RDMA, and in the other the sender writes.
#pragma once

#include <optional>
#include <vector>

#include "base/list.hpp"
#include "transport/registration_cache.hpp"

namespace wpl {

/// The error of a transfer that ended because its QP or endpoint was reset for another's sake.
[[nodiscard]] Error rma_was_reset();

/// On verbs, a peer's rkey for each of the paths to it.
using PathKeys = std::array<std::uint32_t, kMostPaths>;

/// The RDMA reads or writes of one message.
struct NicTransfer {
  struct Segment {
    std::byte* local;
    std::uint64_t remote;  ///< An address or an offset, as the peer's NIC wants it.
    std::uint64_t bytes;
    const Registration* memory;  ///< The MR that holds `local`.
    std::uint64_t key;           ///< On libfabric, the rkey, or for a window its region's id.
    PathKeys rkeys = {};
  };

  [[nodiscard]] bool has_begun() const noexcept { return next != 0 || posted_bytes != 0; }

  /// Counts one posted read or write of the next `bytes`. True if it was the transfer's last.
  [[nodiscard]] bool note_posted(std::uint64_t bytes) noexcept;
  /// Forgets what has been posted, so that the transfer starts from its first byte.
  void rewind() noexcept;

  Hook<NicTransfer> hook{};
  List<NicTransfer, &NicTransfer::hook>* list = nullptr;  ///< The list that it is in, if any.
  Completion* completion = nullptr;
  int peer = 0;
  bool writes = false;
  std::uint32_t epoch = 0;  ///< The epoch of its keys.
  std::vector<Segment> segments;
  std::size_t next = 0;            ///< The first segment with bytes left to post,
  std::uint64_t posted_bytes = 0;  ///< and how much of it has been.
  std::uint32_t outstanding = 0;   ///< Reads or writes that are posted and have not completed.
  int restarts = 0;                ///< How often a reset has rewound it. Only libfabric does that.
  std::optional<Error> failure;

  /// How verbs stripes the transfer. Each set has a bit for the index of a path.
  struct Striping {
    std::uint64_t stripe_bytes = 0;
    unsigned usable = 0;     ///< Both buffers are registered at the ends of these paths.
    unsigned used = 0;       ///< These have been given some of the transfer.
    unsigned unflushed = 0;  ///< These have been given writes that no read has followed yet.
  } striping;
};

using TransferList = List<NicTransfer, &NicTransfer::hook>;

/// What the movers need of a NIC's link. They call it on the comm's thread, without the link's
/// lock. Members that are not noexcept throw Error.
///
/// A buffer must be free when its operation is abandoned, whatever the peer does, and the one sure
/// way to stop a NIC is to destroy the QP or endpoint. An epoch is the life of one such RMA
/// connection to a peer. A message's key is good only in the epoch in which it was given out;
/// otherwise it could reach a buffer that its owner has taken back. So a claim that is dropped
/// unsettled revokes its keys by ending their epoch.
class RmaDriver {
 public:
  /// A peer's key, as read from the wire.
  struct Key {
    std::uint64_t key;
    std::uint64_t shift;  ///< What to add to an address of the peer's to get Segment::remote.
    std::uint32_t epoch;
    PathKeys rkeys = {};
  };

  /// Throws if RDMA writes must not be used.
  virtual void check_writes() const {}
  /// Our ports on the paths to a peer.
  [[nodiscard]] virtual PortSet ports_for(int /*peer*/) const noexcept { return 1; }
  /// Makes an MR usable by this link, on at least one of the ports.
  virtual void bind_memory(const Registration& memory, PortSet ports) = 0;

  [[nodiscard]] virtual std::uint32_t current_epoch(int peer) = 0;
  virtual void end_epoch(int peer, std::uint32_t epoch) noexcept = 0;
  virtual void write_key(const Registration& memory, std::uint32_t epoch, std::byte* key) = 0;
  [[nodiscard]] virtual Key read_key(int peer, const std::byte* key) const noexcept = 0;

  /// Unless it is stopped, the transfer ends with a call of its completion.
  virtual void start_transfer(NicTransfer& transfer) = 0;
  virtual void stop_transfer(NicTransfer& transfer) noexcept = 0;

 protected:
  ~RmaDriver() = default;
};

/// Makes the mover that gets and the one that puts. `key_bytes` is what write_key() writes.
[[nodiscard]] std::vector<std::unique_ptr<Mover>> make_nic_movers(
    RmaDriver& driver, RegistrationCache& mr_cache, CacheWatch& cache_watch, const char* get_path,
    const char* put_path, std::size_t key_bytes);

}  // namespace wpl
