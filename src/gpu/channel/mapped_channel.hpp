// The host's side of a channel whose GPUs map each other's memory. detail/channel.hpp has the GPU's
// side, which needs no host while the receive comes first or the sender's kernel waits for it.
//
// Closing is the host's job. A sender that has seen credit copies straight into the receiver's
// buffer, perhaps after the receive has failed, and the application may free that buffer once the
// end is destroyed. So the sender sets `writer_threads` in the receiver's mailbox before it reads
// the credit, and clears it after its copy. The receiver takes its credit back, and then waits for
// that word to be 0. Either the sender finds no credit, or the receiver sees that it is writing.
#pragma once

#include "gpu/channel/forwarder.hpp"
#include "gpu/channel/host_firing.hpp"
#include "transport/peer_mapping.hpp"

namespace wpl {

class MappedChannel final : public Channel {
 public:
  /// What this end has exported to the other one, and has mapped of it.
  struct Mappings {
    std::vector<ExportedRange> exports;
    std::optional<PeerMapping> mailbox;
    std::optional<PeerMapping> buffer;  ///< A sender maps the receiver's, unless it is empty.
  };

  /// Only a sender has a forwarder.
  MappedChannel(Channel&& end, Mappings&& mappings, std::unique_ptr<Forwarder> forwarder)
      : Channel(std::move(end)), mappings_(std::move(mappings)), forwarder_(std::move(forwarder)) {}

  [[nodiscard]] bool is_mapped() const noexcept override { return true; }
  [[nodiscard]] DeviceOp make_firing(const PortResources& port) const override;
  [[nodiscard]] Request& start_for_proxy(Buffer buffer, std::uint64_t number) override;
  bool poll(Clock::time_point now) override;
  void fail_host_firing(const Error& why) noexcept override { host_firing_.fail(why); }

  // These two close an end that is_written_by_peer(), once none of our kernels uses it. The caller
  // holds no comm lock. They throw if our GPU has failed.

  /// After this, the sender begins no new copy.
  void take_back_credit() const;

  /// Waits for a copy that began earlier. A sender that has died or been stopped never clears its
  /// word, so the wait also ends when the word has not changed, after `since`, for as long as the
  /// whole copy should take at worst.
  void await_late_write(Clock::time_point since) const;

 private:
  [[nodiscard]] Request& start_from_host() override { return host_firing_.start(); }
  void describe_path(on_gpu::ChannelHandle& handle) const override;

  Mappings mappings_;
  const std::unique_ptr<Forwarder> forwarder_;
  /// It is destroyed first, since its kernel uses the rest.
  HostFiring host_firing_{*this, *port_, control().completion};
};

}  // namespace wpl
