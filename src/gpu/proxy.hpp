#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "gpu/channel/channel.hpp"
#include "gpu/command_lists.hpp"
#include "gpu/window_tables.hpp"

namespace wpl {

/// The proxy, as in NCCL and MSCCL++: it turns the commands of kernels into requests, and answers
/// them. Whichever thread holds the comm lock runs it. warpline/detail/proxy_commands.hpp has the
/// protocol of the command ring. The proxy copies each command, so that the GPU cannot change it
/// after it is checked.
class Proxy {
 public:
  struct Taken {
    on_gpu::Command command;  ///< A private copy, which the GPU cannot change.
    std::uint32_t slot;
    const CommandList::Member* listed = nullptr;  ///< If it is not null, the slot is its list's.
  };

  /// Gets the tagged messages in their order, and passes each to start() or retry(), now or later.
  class Router {
   public:
    /// There are several only if they are a run of matchable messages, which must stay together.
    virtual void route(std::span<const Taken> run) = 0;

   protected:
    ~Router() = default;
  };

  Proxy(PortResources& port, const WindowTables& windows, Router& router);

  void start(const Taken& taken);

  /// Tells a matchable message to try its gate again.
  void retry(const Taken& taken) noexcept;

  /// These count, and send back to their gate, the matchable receives that are still posted.
  [[nodiscard]] std::size_t count_retryable(int source) const {
    return retryable_slots(source).size();
  }
  void retry_posted(int source);

  /// Whether a receive from `source` that has Command::kBeforePair is still posted.
  [[nodiscard]] bool has_posted_before_pair(int source) const noexcept;

  /// Lets a command name the allocation by its id, which saves asking the driver. Needs no comm
  /// lock.
  void remember(const Allocation& allocation);

  /// Needs no comm lock.
  [[nodiscard]] CommandLists& lists() noexcept { return lists_; }

  /// Takes over a request of the host's. Returns the id by which a command waits for it.
  [[nodiscard]] std::uint64_t adopt(Request& request);

  /// Starts a collective on the host, under the comm lock, when its kernel falls back to the proxy.
  using Starter = std::function<Request&(const on_gpu::Command& command)>;

  /// How often an enqueued collective runs.
  enum class Run {
    kOnce,
    kRefused,   ///< It runs once, to fail the peers' collective. Its caller has had the error.
    kReplayed,  ///< It runs at each launch of a graph.
  };

  /// Keeps a collective in case its kernel falls back, and returns the id for that command. It is
  /// kept until `counter`, if there is one, shows that the kernel has run, or until forget().
  [[nodiscard]] std::uint64_t defer(Starter start, const LaunchCounter& counter, Run run);

  /// Drops a destroyed graph's id. A request that the graph never waited for goes on by itself.
  void forget(std::uint64_t id) noexcept;

  /// Undoes adopt() or defer().
  void disown(std::uint64_t id) noexcept;

  /// Needs no comm lock. Chains that run once use up their ids within hours, and then reuse them.
  /// So those that last, in a group or a graph, have ids of their own.
  [[nodiscard]] std::uint32_t new_chain(bool lasts) noexcept {
    const std::uint32_t number = (lasts ? lasting_chains_ : passing_chains_)++;
    return number << 2 | (lasts ? 2 : 1);
  }

  /// poll() starts commands and answers them, and tend() enforces deadlines. Both return whether
  /// they did anything.
  bool poll();
  bool tend(Clock::time_point now);

  [[nodiscard]] bool is_idle() const noexcept {
    return outstanding_.empty() && chains_.empty() && counted_.empty();
  }

 private:
  struct Outstanding {
    Request* request;
    std::uint32_t slot;
    const CommandList::Member* listed;
    bool lands_in_slot;
    bool is_refused;  ///< It holds the place of a call that has returned its error already.
    bool is_matchable;
    on_gpu::Chain run;
    std::optional<Deadline> deadline;
  };

  struct Deferred {
    Starter start;
    Run run;
  };

  /// A group's commands that must start in order, with those that have come before their turn.
  struct Chain {
    std::uint16_t next = 0;
    std::map<std::uint16_t, Taken> early;
    Clock::time_point moved;
  };

  bool take_commands();
  void take_in_turn(const Taken& taken);
  void start_due(std::uint32_t id, Chain& chain);
  void dispatch(const Taken& taken);
  void start_list(const Taken& taken);
  [[nodiscard]] Request* start_request(const Taken& taken);
  [[nodiscard]] Request& start_deferred(const on_gpu::Command& command);
  void forget_launched();
  [[nodiscard]] Request& start_message(const Taken& taken);
  [[nodiscard]] Request* start_access(const Taken& taken);
  [[nodiscard]] Buffer buffer_of(const Taken& taken, Access access, const Channel* channel);
  [[nodiscard]] Allocation remembered(std::uint64_t id);
  [[nodiscard]] Allocation locate(std::span<std::byte> range, const Taken& taken, Access access,
                                  const Channel* channel);
  [[nodiscard]] std::vector<std::uint32_t> retryable_slots(int source) const;
  void finish(const Outstanding& ended);
  [[nodiscard]] bool is_refused(const on_gpu::Command& command) const noexcept;
  void conclude(std::uint32_t slot, const CommandList::Member* listed, const wpl_completion& result,
                bool lands_in_slot) noexcept;
  void answer(std::uint32_t slot, wpl_completion result, bool lands_in_slot) noexcept;

  PortResources& port_;
  const WindowTables& windows_;
  Router& router_;
  Comm& comm_;
  on_gpu::PortControl& control_;
  std::uint64_t next_ticket_ = 0;
  std::vector<Outstanding> outstanding_;
  std::map<std::uint32_t, Chain> chains_;
  std::atomic<std::uint32_t> lasting_chains_{0};
  std::atomic<std::uint32_t> passing_chains_{0};
  CommandLists lists_;
  std::mutex allocations_mutex_;
  std::unordered_map<std::uint64_t, Allocation> allocations_;
  std::uint64_t unknown_allocations_ = 0;
  std::unordered_map<std::uint64_t, Request*> adopted_;
  std::unordered_map<std::uint64_t, Deferred> deferred_;
  /// The deferred collectives that have a launch counter, in the order of their ids.
  std::deque<std::pair<std::uint64_t, LaunchCounter>> counted_;
  std::uint64_t last_id_ = 0;
};

}  // namespace wpl
