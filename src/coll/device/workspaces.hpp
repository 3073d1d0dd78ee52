#pragma once

#include <map>
#include <memory>
#include <optional>

#include "accel/kept_allocation.hpp"
#include "coll/device/reduce_queue.hpp"
#include "coll/device/selector.hpp"
#include "coll/device/start_waits.hpp"
#include "core/comm.hpp"
#include "transport/peer_mapping.hpp"

namespace wpl::coll {

/// The end of a workspace's allocation, which only its own rank uses. The last three are a
/// HostKernel's.
struct WorkspaceTail {
  ReduceCounters reductions;
  alignas(128) on_gpu::Scratch scratch;
  alignas(128) on_gpu::PortCounters port;
  on_gpu::JobCounters jobs;
};

/// This rank's Workspace for the collectives of one space, and its mappings of the peers'.
///
/// Each rank sends every other two messages. The first has its IPC key. The second is its vote:
/// whether it has mapped all the peers' workspaces in time. The first collective waits for the
/// votes, and uses the workspaces if all are yes. Otherwise the mapping goes on in the background,
/// and collectives go by messages until it has ended on every rank.
class Workspaces {
 public:
  /// Whether the comm's size and placement allow workspaces. Every rank gets the same answer.
  [[nodiscard]] static bool are_possible(const Comm& comm) noexcept;

  /// The length of the pipelined area, where workspaces are possible. It is the same on every rank.
  [[nodiscard]] static std::uint64_t pipelined_bytes(const Comm& comm, Space space) noexcept;

  /// The constructor and the destructor call the driver, so the caller holds no comm lock.
  Workspaces(Comm& comm, Space space, Device device, const Launcher& launcher);
  ~Workspaces();
  Workspaces(const Workspaces&) = delete;
  Workspaces& operator=(const Workspaces&) = delete;

  // ---- These need no comm lock -----------------------------------------------------------------

  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] const Placement& placement() const noexcept { return placement_; }
  [[nodiscard]] WorkspaceControl& control() const noexcept { return *control_; }

  /// Null if this rank has no workspace. Only if it has one may the next two be called.
  [[nodiscard]] Workspace* own() const noexcept;
  [[nodiscard]] WorkspaceTail* tail() const noexcept;

  /// Returns the pipelined area, which a collective that goes by messages may use as its scratch
  /// memory. Once its argument check has passed, every peer's kernel has finished with the area,
  /// and none comes back to it before this rank has begun a later collective.
  [[nodiscard]] Range pipelined_area() const noexcept;

  /// As select_algorithm(). With no call, the plan makes the kernel fall back.
  [[nodiscard]] WorkspacePlan plan(const Call* call, unsigned& blocks,
                                   const PartLists* lists = nullptr) const noexcept;

  [[nodiscard]] WorkspaceControl::Verdict verdict() const noexcept;
  [[nodiscard]] WorkspaceControl::FirstWait first_wait() const noexcept;

  // ---- These need the comm lock ----------------------------------------------------------------

  /// Gives up, and reports why, if this rank has no workspace. start() does this too.
  void check_own();

  /// Sends the keys, unless it has already.
  void start();

  /// Advances the set-up, and returns whether it has got further. A failure to send aborts the
  /// comm, since the peers would wait.
  bool poll() noexcept {
    return is_busy_ && comm_.or_abort([&] { return advance(); });
  }

  /// Whether a collective may be waiting for a mapping, whose end nothing announces.
  [[nodiscard]] bool is_urgent() const noexcept { return state_ == State::kMapping && !has_voted_; }

  [[nodiscard]] bool are_ready() const noexcept { return state_ == State::kReady; }

  /// Returns a rank whose key has not come, or else one whose vote has not, or else any peer.
  [[nodiscard]] int late_rank() const noexcept;

  /// Returns the error for a collective if there are no workspaces and strict mode demands them.
  [[nodiscard]] const std::optional<Error>& refusal() const noexcept { return refusal_; }

 private:
  enum class State { kNotStarted, kAwaitingKeys, kMapping, kReady, kUnavailable };

  /// A rank's first message. kWireVersion covers it.
  struct WorkspaceInfo {
    SharedRange range;  ///< Its key is zero, or it has an obstacle, if the rank has no workspace.
    std::uint64_t most_blocks;
  };

  /// A rank's two messages, which stay zero if it is lost, and the receives that are under way.
  struct Member {
    WorkspaceInfo info;
    std::uint64_t vote;
    Request* info_receive;
    Request* vote_receive;
  };

  template <class Content>
  [[nodiscard]] Request* start_message(bool is_send, int peer, Content& content);
  template <class Content>
  void send_to_all(Content& content);
  bool advance();
  bool reap();
  void begin_mapping();
  void try_map_all();
  void vote_if_due();
  void count_votes();
  void give_up(const Error& why);

  Comm& comm_;
  const Space space_;
  const Device device_;
  const Placement placement_;
  const std::unique_ptr<WorkspaceControl, PinnedDeleter> control_;
  std::vector<Member> members_;
  std::vector<Request*> sends_;
  std::shared_ptr<KeptAllocation> own_;
  std::vector<std::shared_ptr<KeptAllocation>> borrowed_;  ///< Of ranks in this process.
  std::map<int, PeerMapping> mappings_;                    ///< By rank.
  State state_ = State::kNotStarted;
  bool is_busy_ = false;
  bool has_voted_ = false;
  std::size_t mapped_count_ = 0;
  Clock::time_point mapping_moved_;  ///< When the mapping began, or last gained a peer.
  std::optional<Error> refusal_;
};

}  // namespace wpl::coll
