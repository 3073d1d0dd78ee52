#pragma once

#include <set>
#include <span>
#include <vector>

#include "gpu/kernels/messages.hpp"
#include "gpu/port.hpp"

namespace wpl {

/// Operations that one kernel starts together, as between ncclGroupStart and ncclGroupEnd. They are
/// uploaded once, and enqueued many times. The callers of its members hold no comm lock.
class Group {
 public:
  Group(Port& port, std::span<const wpl_operation> operations);

  [[nodiscard]] Port& port() const noexcept { return port_; }

  void enqueue(std::uint64_t phases, Stream stream);

 private:
  /// The ops as one kind of launch takes them, with one for each share.
  struct Uploaded {
    std::vector<DeviceOp> assigned;
    unsigned blocks = 0;
    Pool::Lease ops;
    Pool::Lease scratch;
  };

  void upload_matchable(std::vector<DeviceOp> ops);
  void describe_members();
  void chain(std::vector<DeviceOp>& ops, bool sends);
  [[nodiscard]] Uploaded upload(std::vector<DeviceOp> ops);
  [[nodiscard]] std::size_t most_blocks(const std::vector<DeviceOp>& ops) const;
  [[nodiscard]] GroupLaunch launch_of(const Uploaded& form, std::uint64_t phases) const noexcept;
  [[nodiscard]] bool try_enqueue_matchable(Stream stream);
  void check_alive() const;

  Port& port_;
  std::vector<std::uint64_t> windows_;  ///< The ids of the windows and channels that it uses.
  std::vector<std::uint64_t> channels_;
  bool is_started_ = false;

  // In this form every message goes through the proxy. It suits any launch.
  Uploaded proxied_;
  bool needs_proxy_ = false;
  Pool::Lease requests_;

  // This form, if there is one, is for a launch of both phases whose stream has enough SMs.
  Uploaded matchable_;
  bool others_need_proxy_ = false;
  std::set<std::pair<bool, int>> gates_;  ///< For each, whether it is for sends, and its peer.
  Pool::Lease turns_;
  Pool::Lease members_;
  std::optional<MessageLaunch> few_;  ///< It takes the place of `members_` if the messages fit it.
};

}  // namespace wpl
