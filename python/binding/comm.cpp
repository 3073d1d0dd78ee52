#include "comm.hpp"

#include <array>
#include <set>
#include <thread>

namespace binding {
namespace {

/// Never destroyed, since a daemon thread may outlive the static objects.
std::set<Comm*>& all_comms() {
  static auto& comms = *new std::set<Comm*>;
  return comms;
}

/// The thread that closes the comms, once Python has begun to exit.
std::optional<std::thread::id> exiting_thread;

/// It does not import asyncio, which takes longer than making a comm.
bool is_in_event_loop() {
  static nb::handle running_loop;
  if (!running_loop.is_valid()) {
    static const nb::handle name = PyUnicode_InternFromString("asyncio");
    PyObject* const asyncio = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
    if (asyncio == nullptr || !nb::hasattr(asyncio, "_get_running_loop")) {
      return false;
    }
    running_loop = nb::getattr(asyncio, "_get_running_loop").release();
  }
  return !running_loop().is_none();
}

}  // namespace

Comm::Comm(wpl_comm* handle)
    : handle_(handle), rank_(wpl_comm_rank(handle)), size_(wpl_comm_size(handle)) {
  try {
    default_timeout_us_ = default_timeout_us();
    all_comms().insert(this);
  } catch (...) {
    wpl_comm_destroy(handle);
    throw;
  }
}

Comm::~Comm() {
  all_comms().erase(this);
  if (is_open()) {
    state_ = State::kClosed;
    without_gil([&] { wpl_comm_destroy(handle_); });
  }
  if (state_ != State::kInherited) {
    wpl_queue_destroy(queue_);
  }
}

void Comm::refuse_use() {
  wait_until_closed();
  if (exiting_thread && *exiting_thread != std::this_thread::get_id()) {
    PyErr_SetNone(PyExc_SystemExit);  // It ends a daemon thread with no traceback.
    throw nb::python_error();
  }
  refuse(state_ == State::kClosed ? "the comm is closed"
                                  : "a forked child cannot use its parent's comm");
}

void Comm::begin_closing() {
  if (!is_open()) {
    return;
  }
  closer_.emplace([this] {
    if (asides_ != 0) {
      wpl_comm_abort(handle_, "another thread closed it");
    }
    while (callers_ != 0 || asides_ != 0) {
      ::usleep(kNapUs);
    }
    return wpl_comm_destroy(handle_);
  });
  state_ = State::kClosing;
  self_ = nb::find(this);
}

bool Comm::is_still_closing() {
  // It waits on a copy, since another thread may finish the closing meanwhile.
  if (state_ == State::kClosing && Aside(closer_.value()).wait_for_a_slice()) {
    state_ = State::kClosed;
    // Dropping these runs Python code, so they are taken out first.
    const nb::object self = std::move(self_);
    const auto orphans = std::exchange(orphans_, {});
    const nb::object holder = std::move(holder_);
  }
  return state_ == State::kClosing;
}

void Comm::wait_until_closed() {
  while (is_still_closing()) {
    handle_signals();
  }
}

void Comm::close() {
  begin_closing();
  try {
    wait_until_closed();
  } catch (...) {
    was_given_up_ = true;
    throw;
  }
  if (state_ != State::kClosed) {
    return;
  }
  if (const std::optional<Aside> closer = std::exchange(closer_, std::nullopt)) {
    closer->wait();
  }
}

void Comm::close_all_at_exit() {
  exiting_thread = std::this_thread::get_id();
  std::vector<nb::object> closing;
  for (Comm* comm : all_comms()) {
    // One with an aside would have to be aborted, which delivers no more than exiting does.
    if (comm->asides_ == 0) {
      comm->begin_closing();
    }
    if (comm->state_ == State::kClosing && !comm->was_given_up_) {
      closing.push_back(comm->self_);
    }
  }
  for (const nb::object& comm : closing) {
    nb::cast<Comm&>(comm).wait_until_closed();
  }
}

void Comm::after_fork_in_child() noexcept {
  for (Comm* comm : all_comms()) {
    comm->state_ = State::kInherited;
  }
}

void Comm::call_aside(const std::function<wpl_status()>& function) {
  require_open();
  std::optional<Aside> aside;
  std::atomic<bool> has_returned{false};
  ++asides_;
  try {
    aside.emplace([&] {
      const wpl_status status = function();
      has_returned = true;
      --asides_;
      return status;
    });
    aside->wait();
  } catch (...) {
    if (!aside) {
      --asides_;
      throw;
    }
    if (!has_returned && is_open()) {
      call(
          [&] { return wpl_comm_abort(handle_, "a call that cannot be resumed was interrupted"); });
    }
    aside->join();
    throw;
  }
}

void Comm::finish_slowly(Operation& operation, std::int64_t timeout_us) {
  const Deadline until = deadline(timeout_us);
  try {
    for (;;) {
      const wpl_status status = call(
          [&] { return wpl_wait(&operation.handle, until.next_slice_us(), &operation.result); });
      if (operation.handle == nullptr) [[likely]] {
        return check(status);
      }
      if (until.passed()) {
        const std::string why = wpl_last_error();
        return operation.is_receive && arrived_after_all(operation) ? void() : until.expire(why);
      }
      handle_signals();
    }
  } catch (...) {
    if (is_open()) {
      call([&] { return wpl_abandon(operation.handle); });
    }
    while (is_still_closing()) {  // The buffers go with the caller's frame, so Ctrl-C must wait.
    }
    throw;
  }
}

// Another thread may have ended it since the wait, and abandoning it then would lose the message.
bool Comm::arrived_after_all(Operation& receive) {
  const wpl_status status = call([&] {
    wpl_cancel(receive.handle);
    return wpl_test(&receive.handle, &receive.result);
  });
  if (status != WPL_ERR_CANCELLED) {
    check(status);
  }
  return status == WPL_OK;
}

std::unique_ptr<Operation> Comm::make_operation() {
  release_orphans();
  auto operation = std::make_unique<Operation>();
  if (is_in_event_loop()) {
    name_queue_in(*operation);
  }
  return operation;
}

void Comm::name_queue_in(Operation& operation) {
  if (queue_ == nullptr) {
    check(wpl_queue_create(&queue_));
  }
  if (queue_fd_ < 0) {
    check(wpl_queue_fd(queue_, &queue_fd_));
  }
  operation.queue = queue_;
  operation.cookie = reinterpret_cast<void*>(++cookies_);
  // If none is ever awaited, nothing else empties the queue.
  constexpr std::uintptr_t kEmptyingPeriod = 256;
  if (cookies_ % kEmptyingPeriod == 0) {
    call_package("warpline._awaiting", "wake", nb::find(this));
  }
}

nb::list Comm::take_ended() {
  nb::list cookies;
  std::array<wpl_completion, 64> batch;
  std::size_t count = 0;
  const auto take = [&] {
    return wpl_queue_wait(queue_, batch.data(), batch.size(), WPL_NO_WAIT, &count);
  };
  while (queue_ != nullptr && state_ != State::kInherited && without_gil(take) == WPL_OK) {
    for (std::size_t i = 0; i < count; ++i) {
      cookies.append(reinterpret_cast<std::uintptr_t>(batch[i].cookie));
    }
  }
  return cookies;
}

void Comm::adopt(std::unique_ptr<Operation> orphan) {
  if (state_ == State::kOpen || state_ == State::kClosing) {
    orphans_.push_back(std::move(orphan));
  }
}

void Comm::keep_until_closed(nb::object memory) {
  auto keeper = std::make_unique<Operation>();
  keeper->owner = std::move(memory);
  adopt(std::move(keeper));
}

// It stops at the first that is still in flight, and starts after that one the next time.
void Comm::release_orphans() {
  while (is_open() && !orphans_.empty()) {
    std::unique_ptr<Operation> orphan = std::move(orphans_.front());
    orphans_.pop_front();
    if (call([&] { return wpl_test(&orphan->handle, nullptr); }) == WPL_PENDING) {
      return adopt(std::move(orphan));
    }
  }
}

void Comm::hold(std::unique_ptr<Operation> operation, wpl_stream stream) {
  const nb::capsule held(operation.release(),
                         [](void* gone) noexcept { delete static_cast<Operation*>(gone); });
  if (!holder_.is_valid()) {
    nb::object made = call_package("warpline._cuda", "Holder");
    holder_ = holder_.is_valid() ? holder_ : made;  // Another thread may have been quicker.
  }
  call_python(nb::getattr(holder_, "hold"), held, reinterpret_cast<std::uintptr_t>(stream));
}

void Comm::enqueue(std::unique_ptr<Operation> operation, wpl_operation described,
                   wpl_stream stream) {
  described.struct_bytes = sizeof described;
  check(call([&] { return wpl_enqueue(handle_, &described, stream); }));
  hold(std::move(operation), stream);
}

void Comm::release_what_streams_have_passed() {
  if (holder_.is_valid()) {
    call_python(nb::getattr(holder_, "release_passed"));
  }
}

// The library fails a collective whose description it refuses, in its place in the order.
void Comm::forfeit(const Stream& stream) {
  if (is_open()) {
    call([&] {
      return stream ? wpl_collective_enqueue(handle_, nullptr, *stream)
                    : wpl_collective_start(handle_, nullptr, nullptr);
    });
  }
}

}  // namespace binding
