#include "doubles/test_nic.hpp"

#include <stdexcept>

#include "doubles/nic_state.hpp"

namespace suite {
namespace {

std::atomic<TestNic*> current_nic = nullptr;
std::atomic<nic::Nic*> current_state = nullptr;

void complain_of_leftovers(const nic::Nic& state) {
  std::string left;
  const auto note = [&](std::size_t count, const char* kind) {
    if (count != 0) {
      left += (left.empty() ? "" : ", ") + std::to_string(count) + " " + kind;
    }
  };
  note(state.device_lists.size(), "device lists");
  note(state.contexts.size(), "contexts");
  note(state.domains.size(), "protection domains");
  note(state.thread_domains.size(), "thread domains");
  note(state.regions.size(), "regions");
  note(state.channels.size(), "completion channels");
  note(state.completion_queues.size(), "completion queues");
  note(state.shared_queues.size(), "shared receive queues");
  note(state.queue_pairs.size(), "queue pairs");
  if (!left.empty()) {
    nic::complain("objects that were never destroyed: " + left);
  }
}

}  // namespace

namespace nic {

Call::Call(Nic& nic) : nic_(nic) {
  ++nic_.callers;
  nic_.mutex.lock();
  --nic_.callers;
}

Call::~Call() {
  nic_.mutex.unlock();
  nic_.changed.notify_one();
}

Nic& installed() {
  Nic* state = current_state;
  if (state == nullptr) {
    throw std::logic_error("a verb was called after the end of the test NIC");
  }
  return *state;
}

void require(bool condition, int error) {
  if (!condition) {
    throw Refusal{error};
  }
}

void forbid(const std::string& misuse) {
  complain(misuse);
  throw Refusal{EINVAL};
}

void check_handle(const Nic& nic, const void* handle) {
  if (!nic.handles.contains(handle)) {
    forbid("a handle that is null or was destroyed");
  }
}

}  // namespace nic

TestNic::TestNic(const Features& features) : nic_(std::make_unique<nic::Nic>()) {
  if (current_nic != nullptr) {
    throw std::logic_error("this process has a test NIC already");
  }
  nic_->features = features;
  nic::add_device_verbs(*nic_);
  nic::add_event_verbs(*nic_);
  nic::add_region_verbs(*nic_);
  nic::add_completion_verbs(*nic_);
  nic::add_queue_pair_verbs(*nic_);
  nic::add_posting_verbs(*nic_);
#ifdef WARPLINE_HAS_MLX5
  nic::add_mlx5_verbs(*nic_);
#endif
  nic_->wire = std::thread([state = nic_.get()] { nic::run_wire(*state); });
  current_state = nic_.get();
  current_nic = this;
  wpl::verbs::substitute_api(&nic_->api);
}

TestNic::~TestNic() {
  wpl::verbs::substitute_api(nullptr);
#ifdef WARPLINE_HAS_MLX5
  nic::remove_mlx5_verbs();
#endif
  {
    const nic::Call locked(*nic_);
    nic_->stopping = true;
  }
  nic_->wire.join();
  current_nic = nullptr;
  current_state = nullptr;
  complain_of_leftovers(*nic_);
}

TestNic& TestNic::current() {
  if (current_nic == nullptr) {
    throw std::logic_error("this job has no test NIC");
  }
  return *current_nic;
}

void TestNic::hold_transfers(bool held) {
  const nic::Call locked(*nic_);
  nic_->transfers_held = held;
}

void TestNic::detour_next_transfer() {
  const nic::Call locked(*nic_);
  nic_->detours_next_transfer = true;
}

void TestNic::end_detours() {
  const nic::Call locked(*nic_);
  for (auto& [number, pair] : nic_->queue_pairs) {
    for (nic::Request& request : pair.requests) {
      request.is_on_detour = false;
    }
  }
}

void TestNic::miss_routes(std::size_t count, bool held) {
  const nic::Call locked(*nic_);
  nic_->routes_to_miss = count;
  nic_->routes_held = held;
}

void TestNic::set_link_up(bool up, std::size_t device) {
  const nic::Call locked(*nic_);
  nic::Device& changed = nic_->devices.at(device);
  if (std::exchange(changed.link_up, up) != up) {
    nic::raise_everywhere(*nic_, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR, &changed);
  }
}

void TestNic::cut_off(std::size_t device, bool is_cut_off) {
  const nic::Call locked(*nic_);
  nic_->devices.at(device).is_cut_off = is_cut_off;
}

void TestNic::fail_next_transfer(ibv_wc_status status) {
  const nic::Call locked(*nic_);
  nic_->next_transfer_status = status;
}

void TestNic::fail_device() {
  const nic::Call locked(*nic_);
  nic_->failed = true;
  nic::raise_everywhere(*nic_, IBV_EVENT_DEVICE_FATAL);
}

TestNic::Counts TestNic::counts() {
  const nic::Call locked(*nic_);
  Counts counts = nic_->counts;
  counts.live_registrations = nic_->regions.size();
  for (const auto& [key, region] : nic_->regions) {
    counts.live_gpu_registrations += region.on_gpu() ? 1 : 0;
    counts.implicit_registrations += region.implicit() ? 1 : 0;
  }
  for (const auto& [number, pair] : nic_->queue_pairs) {
    for (const nic::Request& request : pair.requests) {
      counts.pending_transfers += request.opcode != IBV_WR_SEND ? 1 : 0;
    }
    counts.pending_entries += pair.ring ? pair.requests.size() : 0;
    counts.running_rings += pair.ring && pair.attributes.qp_state == IBV_QPS_RTS ? 1 : 0;
  }
  for (const nic::SharedQueue& queue : nic_->shared_queues) {
    counts.shared_receives = std::max(counts.shared_receives, queue.receives.waiting.size());
  }
  return counts;
}

}  // namespace suite
