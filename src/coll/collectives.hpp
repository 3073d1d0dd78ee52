#pragma once

#include <map>

#include "coll/device/mapped_windows.hpp"
#include "coll/device/workspaces.hpp"
#include "coll/sequence.hpp"
#include "gpu/port.hpp"

namespace wpl::coll {

/// A comm's collectives. The callers of its members hold no comm lock, unless they say otherwise.
class Collectives final : public ProgressHook {
 public:
  static constexpr std::size_t kLevel = ChannelTable::kLevel + 1;

  /// Needs the comm lock.
  [[nodiscard]] static Collectives& of(Comm& comm);

  [[nodiscard]] static MappedWindows& windows_of(Comm& comm);

  enum class Caller { kWaits, kKeepsHandle, kDetaches };

  /// start() returns null for a detached call, or for a waiting one that has already succeeded. If
  /// start() or enqueue() throws, nothing was started.
  [[nodiscard]] static Request* start(Comm& comm, const wpl_collective& given, Caller caller);
  static void enqueue(Comm& comm, const wpl_collective& given, Duration timeout, Stream stream);

  /// Throws what enqueue() would refuse, and enqueues nothing.
  static void check_enqueue(Comm& comm, const wpl_collective& given);

  /// Waits for a request from start(), and throws its failure.
  static void finish(Request& request, Duration timeout);

  /// Gives a refused call its place in the order all the same, if it can, and fails it there. So
  /// the other ranks neither wait for it nor pair it with the next.
  static void fail_in_order(Comm& comm, const Error& why) noexcept;
  static void fail_in_order_on(Stream stream, Comm& comm, wpl_collective_kind kind,
                               const Error& why) noexcept;

  enum class Step { kOnly, kOfSplit, kLastOfSplit };

  /// Runs an allgather of host memory for the library's own use, and waits for it.
  static void allgather(Comm& comm, std::span<const std::byte> mine, std::span<std::byte> all,
                        Duration timeout, Step step = Step::kOnly);

  explicit Collectives(Comm& comm);

  /// Those of the streams, or null. Needs the comm lock.
  [[nodiscard]] const Workspaces* workspaces() const noexcept { return workspaces_.get(); }

  bool poll() override;
  bool tend(Clock::time_point now) override;
  [[nodiscard]] Duration longest_sleep(Clock::time_point now) const noexcept override;
  [[nodiscard]] bool must_poll() const noexcept override {
    return from_host_.awaits_gpu() || from_streams_.awaits_gpu();
  }
  bool try_take(const Request& receive, std::span<const std::byte> message) noexcept override {
    return (receive.space == kCollectiveSpace ? from_host_ : from_streams_)
        .try_take(receive, message);
  }

 private:
  /// Needs the comm lock or the hook mutex. Null if there is none.
  [[nodiscard]] GpuReducer* find_reducer(Space space, Device device) const noexcept;

  /// These three return what exists already, or else make it. A reducer comes after the workspaces
  /// of its space, whose memory it uses.
  HostKernel* add_host_kernel(Device device);
  GpuReducer* add_reducer(Space space, Device device);
  const Workspaces* add_workspaces(Port& port);

  /// Starts a collective whose kernel has fallen back to the proxy. Needs the comm lock.
  [[nodiscard]] Request& start_fallback(const on_gpu::Command& command, const Call& call,
                                        GpuReducer* reducer, bool suits_workspaces);

  Comm& comm_;
  const Topology topology_;
  const bool may_have_host_kernel_;
  /// The next three are changed only under both the hook mutex and the comm lock.
  std::unique_ptr<Workspaces> workspaces_;  ///< For the collectives on streams.
  std::unique_ptr<HostKernel> host_kernel_;
  std::map<std::pair<Space, Device>, std::unique_ptr<GpuReducer>> reducers_;
  MappedWindows windows_;
  Call reused_call_;  ///< Clearing a new Call would take a tenth of a short collective's time.
  Sequence from_host_;
  Sequence from_streams_;
};

}  // namespace wpl::coll
