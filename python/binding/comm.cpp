#include "comm.hpp"

#include <array>

#include "batch.hpp"

namespace binding {
namespace {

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

bool is_only_thread() {
  PyThreadState* const own = PyThreadState_Get();
  return PyInterpreterState_ThreadHead(PyInterpreterState_Get()) == own &&
         PyThreadState_Next(own) == nullptr;
}

}  // namespace

void Comm::abort(const char* reason) {
  if (is_open()) {
    unwatched_sends_.expect_abort();
    check(call([&] { return wpl_comm_abort(handle_, reason); }));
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
    if (!has_returned) {
      abort("a call that cannot be resumed was interrupted");
    }
    aside->join();
    throw;
  }
}

void Comm::finish_slowly(Operation& operation, std::int64_t timeout_us) {
  const Deadline until = deadline(timeout_us);
  std::optional<std::string> lateness;
  try {
    lateness = await_or_withdraw(operation, until);
    if (!orphans_.empty()) [[unlikely]] {
      release_orphans();
    }
    // A handler that raised once the outcome had been collected would lose it.
    handle_signals();
    call([&] { return operation.collect(); }, true);
  } catch (...) {
    count_failed_wait();
    if (is_open()) {
      undo(operation);
    }
    while (is_still_closing()) {  // The buffers go with the caller's frame, so Ctrl-C must wait.
    }
    throw;
  }
  const wpl_status status = operation.result.status;
  if (status == WPL_OK) [[likely]] {
    return;
  }
  count_failed_wait();
  if (status == WPL_ERR_TIMEOUT && lateness) {
    until.expire(*lateness);
  }
  if (status == WPL_ERR_CANCELLED && operation.kind == Operation::Kind::kSendToSelf) {
    refuse("a blocking send of " + std::to_string(operation.input.bytes()) +
           " bytes to this rank itself would never end: it waits for its receive, and no other "
           "thread could post one; post the receive first, or use isend");
  }
  fail(status, operation.error);
}

std::optional<std::string> Comm::await_or_withdraw(Operation& operation, const Deadline& until) {
  while (call([&] { return wpl_await(operation.handle, until.next_slice_us()); }) != WPL_OK) {
    if (until.passed()) {
      std::string why = wpl_last_error();
      check(call([&] { return wpl_withdraw(operation.handle, WPL_WITHDRAW_TIMED_OUT); }));
      return why;
    }
    handle_signals();
    // Cancelling has no effect on a send that is matched. A stream might yet post a receive.
    if (operation.kind == Operation::Kind::kSendToSelf && is_only_thread() && !port_.is_valid()) {
      call([&] { return wpl_cancel(operation.handle); });
    }
  }
  return std::nullopt;
}

void Comm::undo(Operation& operation) {
  // Closing waits for this call, and so does not add to the losses meanwhile.
  ++callers_;
  const wpl_status status = without_gil([&] {
    const wpl_status undoing = wpl_withdraw(operation.handle, WPL_WITHDRAW_UNDO);
    operation.error = undoing != WPL_OK ? wpl_last_error() : "";
    const wpl_status outcome = operation.collect();
    wpl_abandon(std::exchange(operation.handle, nullptr));  // For when memory has run out.
    return outcome == WPL_ERR_TRUNCATED ? outcome : undoing;
  });
  if (status != WPL_OK) {
    losses_.add(status, "a receive that was given up has lost its message: " + operation.error);
  }
  --callers_;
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

void Comm::set_watched(Operation& operation, bool is_watched) {
  if (operation.sends() && is_open()) {
    is_watched ? unwatched_sends_.remove(operation) : unwatched_sends_.add(operation);
  }
}

void Comm::adopt(std::unique_ptr<Operation> orphan) {
  if (state_ == State::kOpen || state_ == State::kClosing) {
    set_watched(*orphan, false);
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
    // If another thread has begun to close the comm meanwhile, that one notes the outcome.
    if (call([&] { return orphan->collect(); }) == WPL_PENDING || !is_open()) {
      return adopt(std::move(orphan));
    }
    if (orphan->sends()) {
      unwatched_sends_.remove(*orphan);
      unwatched_sends_.note_outcome(*orphan, losses_);
    }
  }
}

// The library fails a collective whose description it refuses, in its place in the order.
void Comm::forfeit(const Stream& stream) {
  if (const std::shared_ptr<Batch> batch = Batch::of_thread(); batch && stream) {
    batch->add_refused(*this, *stream);
  } else if (is_open()) {
    call([&] {
      return stream ? wpl_collective_enqueue(handle_, nullptr, stream->handle)
                    : wpl_collective_start(handle_, nullptr, nullptr);
    });
  }
}

}  // namespace binding
