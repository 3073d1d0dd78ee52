// The objects behind the test NIC's handles. One mutex guards them all, and DMA happens under it,
// so none follows the call that destroys a queue pair or a region.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include "doubles/nic_memory.hpp"
#include "doubles/test_nic.hpp"
#include "harness/system.hpp"
#include "transport/verbs/api.hpp"

namespace suite::nic {

using Clock = std::chrono::steady_clock;

constexpr int kPort = 1;
// As a ConnectX reports them.
constexpr std::uint32_t kMostSges = 30;
constexpr int kMostReadsInFlight = 16;

/// An event on its way to the user. That of a completion channel has only `subject`.
struct Event {
  void* subject = nullptr;  ///< The handle of a CQ or queue pair; null for the port or the device.
  ibv_async_event details = {};
};

/// Its descriptor is readable while it holds an event.
class EventQueue {
 public:
  EventQueue();
  [[nodiscard]] int fd() const { return fd_.get(); }
  void push(const Event& event);
  [[nodiscard]] std::optional<Event> try_pop();
  void forget(const void* subject);

 private:
  void clear_if_empty();

  Descriptor fd_;
  std::deque<Event> events_;
};

struct Device : ibv_device {
  std::size_t index = 0;
  NicDevice facts;
  bool link_up = true;
  bool is_cut_off = false;
};

[[nodiscard]] inline const Device& device_of(const ibv_context* context) {
  return *static_cast<const Device*>(context->device);
}

struct Context : verbs_context {
  std::size_t next_cable = 0;
  EventQueue events;
  int users = 0;
};

struct QueuePair;
struct Request;

/// A queue whose user reads or writes it in memory. nic_mlx5.hpp has them.
struct Ring {
  virtual ~Ring() = default;
};

struct SendRing : Ring {
  virtual void restart() = 0;
  virtual void complete(const Request& request, ibv_wc_status status) = 0;
};

struct Domain : ibv_pd {
  int users = 0;
  ibv_parent_domain_init_attr parent = {};  ///< These two are set in a parent domain.
  std::function<std::unique_ptr<SendRing>(QueuePair&)> make_ring = {};
};

struct Region : ibv_mr {
  std::uint64_t iova = 0;
  unsigned access = 0;
  std::byte* memory = nullptr;  ///< What `iova` stands for.
  std::uint64_t locked_bytes = 0;
  std::vector<GpuPart> gpu_parts = {};  ///< Empty for host memory.

  [[nodiscard]] bool on_gpu() const { return !gpu_parts.empty(); }
  [[nodiscard]] bool on_demand() const { return (access & IBV_ACCESS_ON_DEMAND) != 0; }
  [[nodiscard]] bool implicit() const { return length == SIZE_MAX; }
  [[nodiscard]] bool covers(const ibv_sge& part) const {
    return part.addr >= iova && part.length <= length && part.addr - iova <= length - part.length;
  }
  [[nodiscard]] std::byte* at(std::uint64_t address) const {
    return to_pointer(reinterpret_cast<std::uintptr_t>(memory) + (address - iova));
  }
};

struct Channel : ibv_comp_channel {
  EventQueue events;
};

struct Receive {
  std::uint64_t id;
  std::vector<ibv_sge> list;
};

struct ReceiveQueue {
  std::uint32_t slots = 0;
  std::uint32_t most_sges = 0;
  std::uint32_t taken_slots = 0;  ///< One is released when its completion is polled.
  std::deque<Receive> waiting = {};
};

struct SharedQueue : ibv_srq {
  ReceiveQueue receives;
  int users = 0;
};

struct Request {
  std::uint64_t id = 0;      ///< In a send ring, its first block.
  std::uint64_t number = 0;  ///< In its queue, from 1.
  ibv_wr_opcode opcode = IBV_WR_SEND;
  unsigned flags = 0;
  std::uint64_t bytes = 0;
  std::vector<ibv_sge> local = {};  ///< Empty if the data is inline.
  std::vector<std::byte> inline_data = {};
  ibv_sge remote = {};
  Clock::time_point due = {};
  std::uint64_t moved_bytes = 0;
  int timeouts = 0;
  int rnr_naks = 0;
  bool is_on_detour = false;
  std::uint64_t addend = 0;           ///< A fetch-and-add has one.
  std::vector<std::byte> entry = {};  ///< As it was in a send ring.
};

struct QueuePair : ibv_qp {
  ibv_qp_cap limits = {};
  bool signals_all = false;
  ibv_qp_attr attributes = {};  ///< Holds the true state; ibv_qp::state is the last one asked for.
  bool established = false;
  std::size_t cable = 0;
  std::deque<Request> requests = {};
  std::uint64_t last_posted = 0;
  std::uint64_t last_released = 0;
  ReceiveQueue own_receives = {};
  std::unique_ptr<SendRing> ring = {};

  [[nodiscard]] ReceiveQueue& receives() {
    return srq != nullptr ? static_cast<SharedQueue*>(srq)->receives : own_receives;
  }
};

struct Completion {
  ibv_wc entry;
  QueuePair* pair;
  std::uint64_t request_number;  ///< Zero for a receive.
};

struct CompletionQueue : ibv_cq {
  enum class Armed { kNo, kSolicited, kAll };

  std::deque<Completion> completions;
  std::atomic<bool> filled = false;  ///< Lets a spinning poller stay off the mutex.
  Armed armed = Armed::kNo;
  bool overrun = false;
  unsigned unacknowledged = 0;
  std::unique_ptr<Ring> ring;
  int users = 0;
};

struct Nic {
  NicFeatures features;
  wpl::verbs::Api api = {};
  verbs_context operations = {};  ///< Each context starts as a copy.
  std::deque<Device> devices;
  void (*answer_doorbells)(Nic&) = nullptr;  ///< Set if there can be thread domains.

  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<int> callers = 0;  ///< Waiting for the mutex.
  std::thread wire;

  std::set<const void*> handles;
  std::multiset<const void*> unacknowledged;  ///< The subjects of asynchronous events.
  std::list<std::vector<ibv_device*>> device_lists;
  std::list<Context> contexts;
  std::list<Domain> domains;
  std::list<std::shared_ptr<ibv_td>> thread_domains;
  std::list<Channel> channels;
  std::list<CompletionQueue> completion_queues;
  std::list<SharedQueue> shared_queues;
  std::map<std::uint32_t, Region> regions;  ///< By lkey.
  std::map<std::uint32_t, QueuePair> queue_pairs;
  std::uint32_t last_key = 0x1000;
  std::vector<std::uint32_t> free_keys;  ///< A stack of lkeys.
  std::uint32_t last_queue_pair = 0x100;
  std::uint64_t locked_bytes = 0;
  std::uint64_t bar_bytes = 0;

  TestNic::Counts counts;
  std::optional<ibv_wc_status> next_transfer_status;
  std::size_t routes_to_miss = 0;
  std::atomic<bool> routes_held = false;
  bool was_opened = false;
  bool has_fork_support = false;
  bool transfers_held = false;
  bool detours_next_transfer = false;
  bool failed = false;
  bool stopping = false;
};

/// Holds the mutex for a call from outside, and then has the NIC's thread look for work.
class Call {
 public:
  explicit Call(Nic& nic);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

 private:
  Nic& nic_;
};

[[nodiscard]] Nic& installed();

/// Thrown to end a verb with an errno.
struct Refusal {
  int error;
};

void require(bool condition, int error);
/// Fails the test, and refuses with EINVAL.
[[noreturn]] void forbid(const std::string& misuse);
void check_handle(const Nic& nic, const void* handle);

template <class Object, class Handle>
[[nodiscard]] Object& object(const Nic& nic, Handle* handle) {
  check_handle(nic, handle);
  return *static_cast<Object*>(handle);
}

template <class Object>
void erase(std::list<Object>& objects, const Object& doomed) {
  objects.remove_if([&](const Object& each) { return &each == &doomed; });
}

/// Verb<f>::call is `f` as libibverbs has it: under the mutex, without the first parameter, and
/// with a Refusal turned into errno and a null pointer or that same number.
template <auto Function>
struct Verb;

template <class Result, class... Args, Result (*Function)(Nic&, Args...)>
struct Verb<Function> {
  static Result call(Args... args) {
    int error = 0;
    try {
      const Call locked(installed());
      return Function(installed(), args...);
    } catch (const Refusal& refusal) {
      error = refusal.error;
    }
    errno = error;
    if constexpr (std::is_same_v<Result, int>) {
      return error;
    } else {
      return Result();
    }
  }
};

// The caller of the rest holds the mutex, except where it says otherwise.

// nic_device.cpp
void add_device_verbs(Nic& nic);
[[nodiscard]] Context& context_of(const Nic& nic, ibv_context* handle);
[[nodiscard]] ibv_mtu active_mtu(const Nic& nic);
[[nodiscard]] std::optional<ibv_gid_entry> gid_at(const Nic& nic, const Device& device,
                                                  std::uint32_t index);
[[nodiscard]] std::uint16_t lid_of(const Device& device);

// nic_events.cpp
void add_event_verbs(Nic& nic);
/// Raises it on the contexts of one device, or without one on all.
void raise_everywhere(Nic& nic, ibv_event_type type, const Device* device = nullptr);
void raise(Nic& nic, QueuePair& pair, ibv_event_type type);
void raise(Nic& nic, CompletionQueue& queue, ibv_event_type type);
/// For a handle that is being destroyed. It may let go of the mutex for a while.
void retire_events(Nic& nic, ibv_context* context, const void* subject);

// nic_regions.cpp
void add_region_verbs(Nic& nic);

// nic_completions.cpp
void add_completion_verbs(Nic& nic);
ibv_cq* create_cq(Nic& nic, ibv_context* handle, int entries, void* queue_context,
                  ibv_comp_channel* channel, int vector);
/// Ends the oldest request.
void complete_request(Nic& nic, QueuePair& pair, ibv_wc_status status);
/// Ends the oldest receive. `message` is null unless the status is success.
void complete_receive(Nic& nic, QueuePair& pair, ibv_wc_status status, const Request* message);
void purge_completions(QueuePair& pair);

// nic_queue_pairs.cpp
void add_queue_pair_verbs(Nic& nic);
void enter_error_state(Nic& nic, QueuePair& pair);

// nic_posting.cpp
void add_posting_verbs(Nic& nic);

// nic_mlx5.cpp
void add_mlx5_verbs(Nic& nic);
void remove_mlx5_verbs();

// nic_wire.cpp
/// The NIC's thread. It takes the mutex itself.
void run_wire(Nic& nic);

}  // namespace suite::nic
