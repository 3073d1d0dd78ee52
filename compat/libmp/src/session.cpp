#include "session.hpp"

#include <algorithm>
#include <bit>

namespace mp {
namespace {

struct SendInfo {
  uintptr_t address;
  uint32_t size;
  uint32_t key;
};

/// It outlives a session, lest a handle from before mp_finalize pass for a new one.
uintptr_t last_window = 0;

std::span<const int> checked_peers(int size, const int* peers, int count, int flags) {
  constexpr int kAllFlags = MP_INIT_TX_CQ_ON_GPU | MP_INIT_DBREC_ON_GPU;
  if ((flags & ~kAllFlags) != 0) {
    throw Refusal(text("the flags are %d, which are not of mp_init_flags", flags));
  }
  if (count < 0 || static_cast<size_t>(count) > Queues::kMostPeers) {
    throw Refusal(text("`count` is %d, and must be from 0 to %zu", count, Queues::kMostPeers));
  }
  const std::span list(count != 0 ? &required(peers, "peers") : peers, static_cast<size_t>(count));
  for (const int peer : list) {
    if (peer < 0 || peer >= size) {
      throw Refusal(text("peer %d is not one of the communicator's %d ranks", peer, size));
    }
  }
  return list;
}

/// Runs a step on every rank, and fails on all if it does on one. Or the others would wait for it.
template <class Run>
void together(const wpl_comm_options& options, Run run) {
  std::exception_ptr failure;
  try {
    run();
  } catch (...) {
    failure = std::current_exception();
  }
  const char has_failed = failure ? 1 : 0;
  std::vector<char> all(static_cast<size_t>(options.size));
  const int result = options.allgather(&has_failed, all.data(), 1, options.allgather_user);
  if (failure) {
    std::rethrow_exception(failure);
  }
  if (result != 0) {
    throw Refusal(text("MPI_Allgather has failed with %d", result));
  }
  if (const auto first = std::find(all.begin(), all.end(), 1); first != all.end()) {
    throw Refusal(text("it has failed on rank %td", first - all.begin()));
  }
}

/// Of a wait that has just failed. The library's text for a timeout is about a word of the layer's.
const char* cause_of(wpl_status status) {
  return status == WPL_ERR_TIMEOUT ? "timed out after WARPLINE_TIMEOUT" : wpl_last_error();
}

}  // namespace

// ---- Opening and closing -----------------------------------------------------------------------

Session::Session(const wpl_comm_options& options, const int* peers, int count, int flags) {
  try {
    std::span<const int> list;
    together(options, [&] {
      list = checked_peers(options.size, peers, count, flags);
#ifdef WARPLINE_HAS_CUDA
      gpu_ = open_gpu();
#endif
      wpl_context* trial = nullptr;  // A bad setting would keep this rank out of the next step.
      check(wpl_context_create(nullptr, &trial));
      wpl_context_destroy(trial);
    });
    together(options, [&] { open(options, list); });
  } catch (...) {
    close();
    throw;
  }
}

void Session::open(const wpl_comm_options& options, std::span<const int> peers) {
  check(wpl_comm_create(nullptr, &options, &comm_));
  check(wpl_queue_create(&completions_));
  const size_t bytes = Queues::bytes_to_share(peers.size());
  if (gpu_) {
    gpu_->attach(comm_);
    shared_ = gpu_->allocate(bytes, false);
  } else {
    shared_ = std::make_shared<uint64_t[]>(bytes / sizeof(uint64_t));
  }
  proxy_.emplace(comm_, Queues(comm_, completions_, peers, shared_.get(), registrations_));
}

// A rank that closes its comm looks lost, so all stop looking before the second barrier.
void Session::leave() {
  proxy_->change([](Queues& queues) { queues.check_port(); });
  if (wpl_barrier(comm_, WPL_DEFAULT_TIMEOUT) != WPL_OK) {
    proxy_->fail(wpl_last_error());
  }
  proxy_->stop();
  check(wpl_barrier(comm_, WPL_DEFAULT_TIMEOUT));
}

// The comm goes first: it ends the operations that use the members' memory, and the GPU's waits.
void Session::close() noexcept {
  watch(Gpu::Watch::kOff);
  if (proxy_) {
    proxy_->stop();
  }
  if (wpl_comm_destroy(comm_) != WPL_OK) {
    report("mp_finalize", wpl_last_error());
  }
  if (completions_ != nullptr) {
    wpl_queue_destroy(completions_);
  }
}

// ---- Memory ------------------------------------------------------------------------------------

bool Session::is_gpu_memory(const void* address) const {
  return gpu_ && gpu_->is_gpu_memory(address);
}

// Warpline's first look at an allocation on a GPU may wait for a cudaMemcpy, and so for a stream.
// mp_register has that look, or else it would fall to the thread that releases the stream.
void Session::check_registered(uint32_t key, const wpl_piece& piece) const {
  registrations_.check_holds(key, piece);
  if (piece.bytes != 0 && registrations_.is_on_demand(key) && is_gpu_memory(piece.data)) {
    throw Refusal(text("%p is GPU memory, which is not paged on demand; register it with flags 0",
                       piece.data));
  }
}

void Session::check_word(const void* word, size_t bytes) {
  if (word == nullptr || reinterpret_cast<uintptr_t>(word) % bytes != 0) {
    throw Refusal(text("the word at %p is NULL, or not aligned to %zu bytes", word, bytes));
  }
}

mp_window_t Session::create_window(void* data, size_t bytes) {
  Window made{};
  std::exception_ptr refusal;
  try {
    made.region = bytes != 0 ? make_region(data, bytes) : nullptr;
  } catch (const Refusal&) {
    refusal = std::current_exception();  // The other ranks are waiting for this one all the same.
  }
  if (wpl_window_create(comm_, made.region.get(), WPL_DEFAULT_TIMEOUT, &made.window) != WPL_OK) {
    proxy_->fail(wpl_last_error());
  }
  if (refusal) {
    wpl_window_destroy(made.window);
    std::rethrow_exception(refusal);
  }
  return windows_.emplace(reinterpret_cast<mp_window_t>(++last_window), std::move(made))
      .first->first;
}

wpl_window* Session::find_window(mp_window_t handle) const {
  const auto found = windows_.find(handle);
  if (found == windows_.end()) {
    throw Refusal("the window is not from mp_window_create, or has been destroyed");
  }
  return found->second.window;
}

void Session::destroy_window(mp_window_t handle) {
  wpl_window* const window = find_window(handle);
  wait(proxy_->look([&](Queues& queues) { return queues.users_of(window); }));
  wpl_window_destroy(window);
  windows_.erase(handle);
}

mp_send_info_t Session::allocate_send_info(int memory) {
  if (memory < MP_HOSTMEM || memory > MP_GPUMEM) {
    throw Refusal(text("the memory type is %d, which is not of mp_mem_type", memory));
  }
  if (!gpu_ && memory != MP_HOSTMEM) {
    throw Refusal("that memory type needs a GPU, and mp_init found none");
  }
  const std::shared_ptr<void> owner =
      gpu_ ? gpu_->allocate(sizeof(SendInfo), memory == MP_GPUMEM) : std::make_shared<SendInfo>();
  auto* const info = static_cast<SendInfo*>(owner.get());
  send_infos_.emplace(&info->address, owner);
  return {&info->size, &info->key, &info->address, memory};
}

void Session::free_send_info(const mp_send_info_t& info) {
  // The application may have set some of the pointers to NULL.
  const auto is_it = [&](const auto& entry) {
    const auto* const ours = static_cast<const SendInfo*>(entry.first);
    return info.ptr_to_addr == &ours->address || info.ptr_to_size == &ours->size ||
           info.ptr_to_lkey == &ours->key;
  };
  const auto found = std::find_if(send_infos_.begin(), send_infos_.end(), is_it);
  if (found == send_infos_.end()) {
    throw Refusal("the send info is not from mp_alloc_send_info, or has been freed");
  }
  send_infos_.erase(found);
}

// ---- The GPU -----------------------------------------------------------------------------------

Step Session::arm(const Order& order) {
  const warpline::device::Port* const port = gpu_ ? gpu_->port() : nullptr;
  return proxy_->change([&](Queues& queues) { return queues.arm({&order, 1}, port).front(); });
}

void Session::post(cudaStream_t stream, std::span<const Order> orders) {
  if (!gpu_) {
    throw Refusal("it needs a GPU, and mp_init found none, or this build has no CUDA");
  }
  gpu_->check_stream(stream);
  const std::vector<Step> steps =
      proxy_->change([&](Queues& queues) { return queues.arm(orders, gpu_->port()); });
  try {
    gpu_->launch(stream, steps.data(), steps.size());
  } catch (const Refusal& refusal) {
    proxy_->fail(refusal.what());  // Its bells will never ring.
  }
}

// ---- Waiting -----------------------------------------------------------------------------------

int Session::progress(std::span<const mp_request_t> requests) {
  watch(Gpu::Watch::kOnce);
  return proxy_->change([&](Queues& queues) {
    queues.advance();
    const auto is_over = [&](mp_request_t each) { return !queues.next_awaited(each); };
    return static_cast<int>(std::count_if(requests.begin(), requests.end(), is_over));
  });
}

void Session::wait(std::span<const mp_request_t> requests) {
  proxy_->look([&](Queues& queues) {
    for (const mp_request_t request : requests) {
      queues.check_can_end(request);
    }
  });
  for (const mp_request_t request : requests) {
    const auto next = [&](Queues& queues) { return queues.next_awaited(request); };
    while (const std::optional<Queues::Awaited> awaited = proxy_->look(next)) {
      await(*awaited, request);
    }
  }
  // A request can end well after the GPU has given up on it.
  proxy_->look([](Queues& queues) { queues.check_port(); });
}

void Session::await(const Queues::Awaited& awaited, mp_request_t request) {
  if (proxy_->try_hasten(awaited)) {
    return;
  }
  const wpl_status status =
      wait_watchfully(awaited.word, WPL_WORD_AT_LEAST, awaited.value, nullptr);
  if (status != WPL_OK) {
    const auto name = proxy_->look([&](Queues& queues) { return queues.describe(request); });
    proxy_->fail(name + ": " + cause_of(status));
  }
}

// As on the GPU, it waits for changes of the 64-bit word that holds this one.
void Session::wait_word(const uint32_t* word, int condition, uint32_t value) {
  check_word(word, sizeof *word);
  const size_t half = reinterpret_cast<uintptr_t>(word) / sizeof *word % 2;
  const auto* const pair = reinterpret_cast<const uint64_t*>(word - half);
  uint64_t seen = 0;
  wpl_status status = wait_watchfully(pair, WPL_WORD_AT_LEAST, 0, &seen);
  if (status == WPL_ERR_INVALID) {
    throw Refusal(wpl_last_error());
  }
  while (status == WPL_OK &&
         !detail::holds(std::bit_cast<std::array<uint32_t, 2>>(seen)[half], condition, value)) {
    status = wait_watchfully(pair, WPL_WORD_NOT_EQUAL, seen, &seen);
  }
  if (status != WPL_OK) {
    proxy_->fail(
        text("wait for the word at %p: %s", static_cast<const void*>(word), cause_of(status)));
  }
}

// The proxy aborts the comm when any peer is lost, so this rank is the only source to name.
wpl_status Session::wait_watchfully(const uint64_t* word, wpl_comparison comparison, uint64_t value,
                                    uint64_t* seen) {
  watch(Gpu::Watch::kOn);
  const wpl_status status = wpl_wait_word(comm_, word, value, wpl_comm_rank(comm_), comparison,
                                          WPL_DEFAULT_TIMEOUT, seen);
  watch(Gpu::Watch::kOff);
  return status;
}

void Session::watch(Gpu::Watch how) {
  if (gpu_) {
    gpu_->watch(how);
  }
}

}  // namespace mp
