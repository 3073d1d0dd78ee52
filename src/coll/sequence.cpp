#include "coll/sequence.hpp"

#include "core/progress/await.hpp"
#include "core/progress/queue.hpp"

namespace wpl::coll {

Sequence::Sequence(Comm& comm, ProgressHook& hook, Space space, const Topology& topology)
    : comm_(comm),
      hook_(hook),
      space_(space),
      order_(comm.state().collective_order(space)),
      argument_check_(comm, space, topology),
      executor_(comm, space, topology) {}

Sequence::Entry& Sequence::add(const Call& call, const GpuMeans& gpu, Queue* queue, void* cookie,
                               bool detached) {
  comm_.check_not_aborted();
  if (spare_.empty()) [[unlikely]] {
    spare_.push_back(entries_.emplace_back(*this));
  }
  Request& request = comm_.requests().create(false, space_, WPL_ANY_SOURCE, call.signature.kind);
  try {
    if (queue != nullptr) {
      comm_.join_queue(*queue);
      queue->expect();
    }
  } catch (...) {
    comm_.requests().discard(request);
    throw;
  }
  Entry& entry = *spare_.pop_front();
  entry.call = call;
  if (waiting_.empty() && phase_ == Phase::kArgumentCheck) {
    argument_check_.rebind(entry.call);
  }
  entry.gpu = gpu;
  entry.request = &request;
  waiting_.push_back(entry);
  request.other_verb = Verb::kCollective;
  request.queue = queue;
  request.result.cookie = cookie;
  request.detached = detached;
  request.delegate_to(entry);
  if (std::exchange(order_.runner, &hook_) == nullptr) {
    comm_.hooks().count_busy(hook_, 1);
  }
  comm_.state().has_work = true;
  return entry;
}

Request& Sequence::start(const Call& call, const GpuMeans& gpu, Queue* queue, void* cookie,
                         bool detached) {
  Request& request = *add(call, gpu, queue, cookie, detached).request;
  comm_.poll_busy_hooks();
  return request;
}

// No rank gets past an argument check without this one, so telling a barrier's partners is enough.
Request& Sequence::fail_in_order(const Error& why, bool detached, wpl_collective_kind kind) {
  Call barrier;
  barrier.signature.kind = WPL_COLLECTIVE_BARRIER;
  barrier.arithmetic = &Arithmetic::of(WPL_TYPE_BYTE, WPL_REDUCTION_SUM, Instructions::kPortable);
  Entry& entry = add(barrier, {}, nullptr, nullptr, detached);
  Request& request = *entry.request;
  request.tag = request.result.tag = kind;
  withdraw(entry, why);
  return request;
}

void Sequence::skip_to(std::uint64_t place) noexcept {
  if (waiting_.empty()) {
    order_.skip_to(place);
  }
}

[[gnu::flatten]] bool Sequence::try_run_now(const Call& call) noexcept {
  // With a spare entry and request, start() cannot fail and leave the check half begun.
  if (!waiting_.empty() || spare_.empty() || !comm_.requests().has_spare() ||
      !argument_check_.is_local() || comm_.aborted() || known_failure(call) != nullptr)
      [[unlikely]] {
    return false;
  }
  try {
    argument_check_.begin(call);
    phase_ = Phase::kArgumentCheck;
    const auto is_over = [&](bool moved) {
      return moved && (order_.failure() || argument_check_.advance() == Progress::kEnded);
    };
    if (!spin_until(comm_, Reach::kMostlyLocal, idle_polls_for(comm_), is_over)) {
      return false;
    }
  } catch (...) {
    return false;  // The next poll meets the failure again.
  }
  if (order_.failure() || !argument_check_.has_done_all()) {
    return false;
  }
  phase_ = Phase::kIdle;
  order_.note_success();
  comm_.receiver().note_all_seen();
  order_.move_on(false);
  return true;
}

// A collective that some rank has given up fails here too, even if it could be
// finished, so that the ranks stay in step and may all call it again.
const Error* Sequence::known_failure(const Call& call) const noexcept {
  if (const std::optional<Error>& standing = order_.standing_failure()) [[unlikely]] {
    if (standing->status() != WPL_ERR_OUT_OF_STEP ||
        call.signature.kind != WPL_COLLECTIVE_BARRIER) {
      return &*standing;
    }
  }
  return order_.failure() ? &*order_.failure() : nullptr;
}

bool Sequence::advance() {
  if (std::exchange(is_advancing_, true)) {
    return false;
  }
  struct Leaving {
    ~Leaving() { is_advancing = false; }
    bool& is_advancing;
  } const leaving{is_advancing_};
  bool moved = false;
  while (Entry* const entry = waiting_.front()) {
    const Progress progress = advance(*entry);
    if (progress != Progress::kEnded) {
      return moved || progress == Progress::kMoved;
    }
    end(*entry);
    moved = true;
  }
  order_.runner = nullptr;
  comm_.hooks().count_busy(hook_, -1);
  return moved;
}

Progress Sequence::advance(Entry& entry) {
  if (phase_ >= Phase::kDrainingKernel) [[unlikely]] {
    return try_drain(entry) ? Progress::kEnded : Progress::kWaiting;
  }
  std::optional<Error> thrown;
  try {
    if (!entry.failure && known_failure(entry.call) == nullptr) [[likely]] {
      const Progress progress = try_advance(entry);
      if (progress == Progress::kEnded || (!entry.failure && !order_.failure())) [[likely]] {
        return progress;
      }
    }
  } catch (...) {
    thrown = current_error();
  }
  // A peer's kGaveUp explains more than the errors that follow from it.
  const Error* const theirs = order_.failure() ? &*order_.failure() : known_failure(entry.call);
  const Error why = entry.failure ? *entry.failure : theirs != nullptr ? *theirs : thrown.value();
  give_up(entry, why, entry.failure || theirs == nullptr);
  return try_drain(entry) ? Progress::kEnded : Progress::kMoved;
}

Progress Sequence::try_advance(Entry& entry) {
  if (phase_ == Phase::kExecuting) {
    return executor_.advance();
  }
  if (phase_ == Phase::kInKernel) {
    return advance_kernel(entry);
  }
  if (phase_ == Phase::kIdle) {
    phase_ = Phase::kArgumentCheck;
    argument_check_.begin(entry.call);
    if (entry.gpu.kernel != nullptr) {
      argument_check_.make_offer(entry.gpu.kernel->offer(entry.call, entry.gpu.is_awaited));
    }
  }
  const Progress progress = argument_check_.advance();
  if (progress != Progress::kEnded || argument_check_.has_done_all()) {
    return progress;
  }
  if (argument_check_.offer().readiness != KernelOffer::kNone) {
    phase_ = Phase::kInKernel;
    entry.gpu.kernel->begin(argument_check_);
    return Progress::kMoved;
  }
  phase_ = Phase::kExecuting;
  executor_.begin(entry.call, argument_check_.flags(), entry.gpu.reducer);
  return executor_.advance() == Progress::kEnded ? Progress::kEnded : Progress::kMoved;
}

Progress Sequence::advance_kernel(Entry& entry) {
  switch (entry.gpu.kernel->advance()) {
    case HostKernel::Outcome::kWaiting:
      return Progress::kWaiting;
    case HostKernel::Outcome::kMoved:
      return Progress::kMoved;
    case HostKernel::Outcome::kSucceeded:
      return Progress::kEnded;
    default:
      // This check passes only if every rank's kernel has fallen back, and no rank has given up.
      std::exchange(entry.gpu.kernel, nullptr)->end();
      order_.move_on(true);
      phase_ = Phase::kIdle;
      return try_advance(entry) == Progress::kEnded ? Progress::kEnded : Progress::kMoved;
  }
}

bool Sequence::try_drain(const Entry& entry) noexcept {
  if (phase_ == Phase::kDrainingKernel) {
    return entry.gpu.kernel->try_drain();
  }
  return phase_ != Phase::kDraining || executor_.try_drain();
}

void Sequence::give_up(Entry& entry, const Error& why, bool is_ours) {
  entry.failure = why;
  if (phase_ == Phase::kInKernel) {
    phase_ = Phase::kDrainingKernel;
    entry.gpu.kernel->stop();
  }
  if (!comm_.aborted()) {
    std::vector<int> ranks = executor_.partners(entry.call);
    for (const int rank : argument_check_.partners()) {
      ranks.push_back(rank);
    }
    std::sort(ranks.begin(), ranks.end());
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    std::erase(ranks, comm_.rank());
    const std::vector<std::byte> notice = CollectiveOrder::describe(
        is_ours ? Error(why, "rank {} gave it up: {}", comm_.rank(), why.what()) : why);
    for (const int rank : ranks) {
      comm_.outbox().send(rank, in_space(kGaveUp, space_), order_.current(), notice);
      comm_.peer(rank).link->alert(rank);
    }
    comm_.flush();
  }
  if (phase_ == Phase::kExecuting) {
    phase_ = Phase::kDraining;
    executor_.withdraw(why);
  }
}

const char* Sequence::path() const noexcept {
  if (phase_ == Phase::kInKernel) {
    return HostKernel::kPath;
  }
  return phase_ == Phase::kArgumentCheck ? argument_check_.path() : executor_.path();
}

void Sequence::end(Entry& entry) noexcept {
  const bool has_failed = entry.failure.has_value();
  comm_.receiver().note_all_seen();
  has_failed ? order_.note_failure(*entry.failure) : order_.note_success();
  if (entry.gpu.kernel != nullptr) {
    entry.gpu.kernel->end();
  }
  if (entry.request != nullptr) {
    report(entry, path());
  }
  phase_ = Phase::kIdle;
  order_.move_on(entry.call.has_next_step && !has_failed);
  entry.call.lists.reset();
  spare_.push_front(*waiting_.pop_front());
  if (has_failed) [[unlikely]] {
    entry.failure.reset();
    comm_.or_abort([&] { comm_.receiver().drop_unwanted(); });
  }
}

void Sequence::report(Entry& entry, const char* path) noexcept {
  Request& request = *std::exchange(entry.request, nullptr);
  if (entry.failure) [[unlikely]] {
    comm_.requests().fail(request, *entry.failure);
    return;
  }
  request.set_result(entry.call.output.bytes, path);
  request.place = order_.current();
  comm_.requests().finish(request);
}

void Sequence::withdraw(Entry& entry, const Error& why) noexcept {
  if (entry.failure) {
    return;
  }
  entry.failure = why;
  if (&entry != waiting_.front()) {
    report(entry, "");  // The other ranks are told when it reaches the front.
  } else {
    comm_.poll_busy_hooks();
  }
}

std::string Sequence::explain(const Entry& entry) const {
  const Entry& current = *waiting_.front();
  if (&entry != &current) {
    return fmt::format("it is behind an earlier {}, where {}",
                       name_operation(Verb::kCollective, 0, current.call.signature.kind),
                       explain(current));
  }
  if (phase_ >= Phase::kDrainingKernel) {
    return "it has failed, and waits for the GPU to let go of its buffers";
  }
  if (phase_ == Phase::kInKernel) {
    return entry.gpu.kernel->explain();
  }
  return phase_ == Phase::kArgumentCheck ? argument_check_.explain() : executor_.explain();
}

}  // namespace wpl::coll
