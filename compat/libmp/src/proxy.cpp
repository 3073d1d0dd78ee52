#include "proxy.hpp"

#include <pthread.h>

#include <algorithm>
#include <csignal>

namespace mp {
namespace {

using std::chrono::microseconds;

/// A GPU cannot wake a thread. So this one polls and naps for as long as the port's does.
constexpr microseconds kVigil{20'000};
constexpr microseconds kLongestNap{4'000};

constexpr microseconds kPortCheckPeriod{1'000};

/// Most waits are over by then. A longer one goes on in wpl_wait_word, which keeps the deadline.
constexpr microseconds kHaste{1'000};

}  // namespace

Proxy::Proxy(wpl_comm* comm, Queues queues)
    : comm_(comm), queues_(std::move(queues)), thread_([this] { run(); }) {}

void Proxy::stop() noexcept {
  if (!thread_.joinable()) {
    return;
  }
  {
    const Turn turn(*this);
    is_stopping_ = true;
    roused_.notify_one();
  }
  thread_.join();
}

void Proxy::rouse() {
  last_active_ = Clock::now();
  roused_.notify_one();
}

bool Proxy::try_hasten(const Queues::Awaited& awaited) {
  if (awaited.has_come()) {
    return true;
  }
  return change([&](Queues& queues) {
    while (!awaited.has_come() && Clock::now() - last_active_ < kHaste) {
      if (!queues.advance()) {
        std::this_thread::yield();
      }
    }
    return awaited.has_come();
  });
}

void Proxy::fail(const std::string& cause) {
  const Turn turn(*this);
  note(cause);
  throw Broken();
}

void Proxy::note(const std::string& cause) {
  if (!is_broken_) {
    is_broken_ = true;
    report(text("rank %d has failed", wpl_comm_rank(comm_)).c_str(), cause.c_str());
    wpl_comm_abort(comm_, cause.c_str());
  }
}

void Proxy::run() noexcept {
  sigset_t all;  // The application's handlers are for its own threads.
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "warpline-mp");
  for (;; std::this_thread::yield()) {
    if (is_wanted_) {
      continue;
    }
    std::unique_lock lock(mutex_);
    if (is_stopping_ || is_broken_) {
      return;
    }
    try {
      serve(lock);
    } catch (const Failure& failure) {
      note(failure.cause);
    } catch (const std::exception& error) {
      note(error.what());
    }
  }
}

void Proxy::serve(std::unique_lock<std::mutex>& lock) {
  const Clock::time_point now = Clock::now();
  if (now >= next_port_check_) {
    queues_.check_port();
    next_port_check_ = now + kPortCheckPeriod;
  }
  if (queues_.advance()) {
    last_active_ = now;
  } else if (const Clock::duration quiet = now - last_active_; quiet > kVigil) {
    roused_.wait_for(lock, std::min<Clock::duration>(quiet / 64, kLongestNap));
  }
}

}  // namespace mp
