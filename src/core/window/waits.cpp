#include "core/window/waits.hpp"

#include <cstring>

#include "core/waiter.hpp"

namespace wpl {
namespace {

/// Drives the comm until `done`, which is called with a Pass. False at the deadline.
template <class Done>
bool drive_until(Comm& comm, Waiter& waiter, Done done) {
  for (bool in_time = true;; in_time = waiter.step()) {
    Comm::Pass pass(comm);
    pass.changed_nothing();
    if (done()) {
      return true;
    }
    if (!in_time) {
      return false;
    }
  }
}

bool holds(const WordCondition& condition, std::uint64_t seen) noexcept {
  if (condition.comparison == WPL_WORD_AT_LEAST) {
    return seen >= condition.value;
  }
  return (seen == condition.value) == (condition.comparison == WPL_WORD_EQUAL);
}

/// Reads a word wherever it is. For one on a GPU it runs an atomic operation, which cannot tear.
class WordReader final : private Completion {
 public:
  /// Needs a Pass.
  WordReader(Comm& comm, const std::uint64_t* word)
      : comm_(comm),
        word_(const_cast<std::uint64_t*>(word)),
        device_(comm.locator().is_plain(word, sizeof *word, Access::kRead, WPL_MEMORY_AUTO)
                    ? kHost
                    : comm.locator()
                          .locate(word, sizeof *word, Access::kRead, WPL_MEMORY_AUTO)
                          .device) {}

  [[nodiscard]] bool is_on_host() const noexcept { return device_ == kHost; }

  /// For the GPU, the caller holds no Pass.
  [[nodiscard]] std::uint64_t read() {
    return is_on_host() ? std::atomic_ref(*word_).load(std::memory_order_acquire) : read_on_gpu();
  }

 private:
  std::uint64_t read_on_gpu() {
    Parts& parts = comm_.parts();
    {
      const Comm::Pass pass(comm_);
      parts.copier.prepare(device_);
      block_ = &parts.staging.take(device_, sizeof value_);
      const WordUpdate update{WordUpdate::Kind::kAdd, word_, 0, 0,
                              reinterpret_cast<std::uint64_t*>(block_->data)};
      parts.copier.add(device_, {}, *this, &update);
      parts.has_work = true;
    }
    Comm* const only = &comm_;
    Sleeper sleeper;
    Waiter waiter({&only, 1}, kForever, sleeper);
    drive_until(comm_, waiter, [&] { return block_ == nullptr; });
    if (failure_) {
      throw Error(*failure_);
    }
    return value_;
  }

  void complete(const Error* failure) override {
    std::memcpy(&value_, block_->data, sizeof value_);
    comm_.parts().staging.give_back(*std::exchange(block_, nullptr));
    if (failure != nullptr) {
      failure_ = *failure;
    }
  }

  Comm& comm_;
  std::uint64_t* const word_;
  const Device device_;
  Block* block_ = nullptr;
  std::uint64_t value_ = 0;
  std::optional<Error> failure_;
};

// A store by a peer wakes nobody, so a long wait looks again after an eighth of its length so far.
bool wait_word_slowly(Comm& comm, const WordCondition& condition, WordReader& reader,
                      Duration timeout, std::uint64_t& seen) {
  const Duration longest_pause = std::chrono::milliseconds(reader.is_on_host() ? 1 : 8);
  const Clock::time_point start = Clock::now();
  Comm* const only = &comm;
  Sleeper sleeper;
  Waiter waiter({&only, 1}, timeout, sleeper);
  for (bool in_time = true;;) {
    std::optional<Error> loss;
    {
      Comm::Pass pass(comm);
      pass.changed_nothing();
      loss = comm.receiver().why_hopeless(condition.source);
    }
    if (holds(condition, seen = reader.read())) {
      return true;
    }
    if (loss) {
      throw Error(*loss);
    }
    if (!in_time && timeout == Duration::zero()) {
      return false;
    }
    if (!in_time) {
      throw Error(WPL_ERR_TIMEOUT, "timed out after {}: the word is still {}",
                  waiter.deadline().describe(), seen);
    }
    const Clock::time_point now = Clock::now();
    const Duration pause = std::min(std::chrono::ceil<Duration>(now - start) / 8, longest_pause);
    waiter.extra().longest = pause;
    do {
      in_time = waiter.step();
    } while (in_time && !reader.is_on_host() && Clock::now() < now + pause);
  }
}

}  // namespace

void flush(Window& window, std::optional<int> rank, Duration timeout) {
  Comm& comm = window.comm;
  if (rank && window.find(*rank) == nullptr) {
    throw Error(WPL_ERR_INVALID, "rank {} has no region in the window", *rank);
  }
  const std::span<Target> targets = rank ? std::span(window.find(*rank), 1) : window.targets();
  auto busy = targets.begin();
  const auto all_ended = [&] {
    busy =
        std::find_if(busy, targets.end(), [](const Target& each) { return each.in_flight != 0; });
    return busy == targets.end();
  };
  std::optional<Comm::Pass> pass(std::in_place, comm);
  if (!all_ended()) {
    pass.reset();
    Comm* const only = &comm;
    Sleeper sleeper;
    Waiter waiter({&only, 1}, timeout, sleeper);
    if (!drive_until(comm, waiter, all_ended)) {
      const Comm::Pass last_look(comm);
      throw Error(WPL_ERR_TIMEOUT, "timed out after {}: {}", waiter.deadline().describe(),
                  comm.accesses().explain(*busy));
    }
  }
  if (!pass) {
    pass.emplace(comm);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // For the stores into mapped regions.
  for (Target& target : targets) {
    if (const std::optional<Error> failure = std::exchange(target.failure, std::nullopt)) {
      throw Error(failure->status(), "an operation with rank {} failed: {}", target.key.rank,
                  failure->what());
    }
  }
}

void close_window(Window& window) noexcept {
  Comm& comm = window.comm;
  Comm* const only = &comm;
  Sleeper sleeper;
  Waiter waiter({&only, 1}, kForever, sleeper);
  drive_until(comm, waiter, [&] { return comm.try_remove(window); });
  const Comm::Pass wake_the_waiters(comm);
}

bool wait_word(Comm& comm, const WordCondition& condition, Duration timeout, std::uint64_t& seen) {
  std::optional<WordReader> reader;
  {
    const Comm::Pass pass(comm);
    reader.emplace(comm, condition.word);
    comm.listen_to(condition.source);
    // As in spin_for: long enough for a peer that is running, and without reading the clock.
    const bool spins = timeout != Duration::zero() && !comm.is_crowded() && !comm.is_thread_safe();
    const Reach reach = comm.reach_for(condition.source);
    for (int polls = !spins                        ? 1
                     : reach == Reach::kEverywhere ? 16
                                                   : 512;
         polls != 0 && reader->is_on_host(); --polls) {
      if (holds(condition, seen = reader->read())) {
        return true;
      }
      comm.progress(reach);
    }
  }
  return wait_word_slowly(comm, condition, *reader, timeout, seen);
}

}  // namespace wpl
