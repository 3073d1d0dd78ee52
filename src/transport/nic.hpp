// What the core knows of an RDMA device, whichever library drives it.
#pragma once

#include <warpline/warpline.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transport/async_task.hpp"
#include "transport/connection_manager.hpp"
#include "transport/link.hpp"
#include "transport/mover.hpp"
#include "transport/ports.hpp"
#include "transport/work_queue.hpp"

namespace wpl {

struct RegionRequest {
  struct DmaBuf {
    int fd;
    std::uint64_t offset;
  };

  Piece piece;
  bool read_only = false;
  bool on_demand = false;
  std::optional<DmaBuf> dma_buf;
};

/// A packed rkey, with which peers reach a region for as long as it lives. It goes on the wire.
struct NicKey {
  std::uint8_t readable;
  std::uint8_t writable;
  std::uint16_t unused;
  std::array<std::byte, 12 + 4 * kMostPorts> key;
};
static_assert(sizeof(NicKey) == 80);

/// A user's region, which stays registered with the NIC for as long as this object lives.
class NicRegion {
 public:
  virtual ~NicRegion() = default;
  [[nodiscard]] virtual wpl_registration kind() const noexcept = 0;
  [[nodiscard]] virtual NicKey key() const noexcept = 0;

  /// Maps pages that are registered on demand, if the NIC can be asked to.
  virtual void prefetch(std::span<std::byte> range) const = 0;
};

/// Trial connections, which show whether a link's ports reach other ranks' ports. Members that are
/// not noexcept throw Error. Different threads may connect or ping different connections at once.
class PortProbe {
 public:
  /// What the other end of a trial connection needs. It goes on the wire.
  using Address = std::array<std::byte, 32>;

  virtual ~PortProbe() = default;

  /// Makes our end of a trial connection. Connections are numbered from 0 in the order of the
  /// calls.
  [[nodiscard]] virtual Address add(std::size_t port) = 0;
  virtual void connect(std::size_t index, const Address& peer, const Deadline& deadline) = 0;

  /// Sends a packet, and throws unless the other NIC acknowledges it. Both ends must have
  /// connected.
  virtual void ping(std::size_t index) = 0;
};

/// A link that is made before the ranks agree to use it, since making it can fail.
class NicLink : public Link {
 public:
  using Link::Link;

  /// The kind of network, such as "RoCE". Only links on the same kind can talk.
  [[nodiscard]] virtual std::string fabric() const = 0;

  /// The ports that the link could use, of which there are at most kMostPorts.
  [[nodiscard]] virtual std::vector<PortInfo> ports() const { return {PortInfo{{}, 1, 0}}; }

  /// The probe must not outlive the link. Its pings give up after about `patience`.
  [[nodiscard]] virtual std::unique_ptr<PortProbe> make_probe(Duration /*patience*/) {
    return nullptr;
  }

  /// Gives the link its paths to each rank, before start(). No rank has more than `most_ports`.
  virtual void set_paths(const std::vector<PortPairs>& /*by_rank*/, std::size_t /*most_ports*/) {}

  /// Starts accepting and making connections. The arguments are those of a ConnectionManager.
  virtual void start(NetworkPort port, std::vector<NetworkAddress> addresses,
                     const std::vector<bool>& served) = 0;

  /// The movers must not outlive the link.
  [[nodiscard]] virtual std::vector<std::unique_ptr<Mover>> make_movers() = 0;
};

/// The open RDMA devices of a context. It is thread-safe, and must outlive what it makes. Members
/// that are not noexcept throw Error.
class Nic {
 public:
  virtual ~Nic() = default;

  [[nodiscard]] virtual const char* name() const noexcept = 0;
  [[nodiscard]] virtual Transport transport() const noexcept = 0;

  /// Why the NIC has no RMA, or empty if it has. Without RMA, the next two functions return null.
  [[nodiscard]] virtual std::string why_no_transfers() const { return {}; }

  [[nodiscard]] virtual std::unique_ptr<NicRegion> add_region(const RegionRequest& request) = 0;

  /// Registers all host memory for on-demand paging, with local access only.
  [[nodiscard]] virtual std::unique_ptr<NicRegion> add_address_space() = 0;

  /// The link prefers the ports that are nearest the calling thread's GPU or processors.
  [[nodiscard]] virtual std::unique_ptr<NicLink> make_link(int rank, int size, bool on_one_host,
                                                           AsyncTaskRunner& async_tasks,
                                                           Link::Listener& listener) = 0;

  /// Makes a QP with room for at least `depth` WQEBBs and as many CQEs. Its rings lie in `memory`,
  /// which must outlive it. Only a context that has an accelerator may ask.
  [[nodiscard]] virtual std::unique_ptr<WorkQueue> make_work_queue(std::span<std::byte> memory,
                                                                   std::uint32_t depth) = 0;
};

}  // namespace wpl
