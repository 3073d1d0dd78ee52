#pragma once

#include <map>
#include <memory>
#include <optional>

#include "coll/call.hpp"
#include "coll/device/workspace.hpp"
#include "gpu/port.hpp"
#include "transport/peer_mapping.hpp"

namespace wpl::coll {

/// This rank's Workspace, and its mappings of the peers'. Each rank sends every other its IPC key,
/// and maps those it gets in the background. Until all have, collectives fall back to the proxy.
class Workspaces {
 public:
  /// Whether the comm's size and placement allow workspaces. Every rank gets the same answer.
  [[nodiscard]] static bool are_possible(const Comm& comm) noexcept;

  /// The constructor and the destructor call the driver, so the caller holds no comm lock.
  explicit Workspaces(Port& port);
  ~Workspaces();
  Workspaces(const Workspaces&) = delete;
  Workspaces& operator=(const Workspaces&) = delete;

  /// As select_algorithm(). With no call, the plan makes the kernel fall back. It needs no comm
  /// lock.
  [[nodiscard]] WorkspacePlan plan(const Call* call, const Port& port,
                                   unsigned& blocks) const noexcept;

  // The others need the comm lock.

  void send_infos();
  void tend(Clock::time_point now);

  [[nodiscard]] bool are_ready() const noexcept { return state_ == State::kReady; }

  /// Returns the error for a collective if there are no workspaces and strict mode demands them.
  [[nodiscard]] const std::optional<Error>& refusal() const noexcept { return refusal_; }

 private:
  enum class State { kSettingUp, kReady, kUnavailable };

  /// What each rank sends its peers. kWireVersion covers it.
  struct WorkspaceInfo {
    SharedRange range;  ///< Its key is zero, or it has an obstacle, if the rank has no workspace.
    std::uint64_t most_blocks;
  };

  [[nodiscard]] bool try_map_all(Clock::time_point now);
  void give_up(const Error& why);

  Comm& comm_;
  const Device device_;
  std::vector<WorkspaceInfo> infos_;
  std::vector<Request*> requests_;
  std::shared_ptr<KeptAllocation> own_;
  std::vector<std::shared_ptr<KeptAllocation>> borrowed_;  ///< Of ranks in this process.
  std::map<int, PeerMapping> mappings_;                    ///< By rank.
  Pool::Lease directory_;
  State state_ = State::kSettingUp;
  std::optional<Error> refusal_;
};

}  // namespace wpl::coll
