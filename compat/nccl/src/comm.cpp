#include "comm.hpp"

#include <cstdio>
#include <utility>

#include "environment.hpp"
#include "gpu.hpp"
#include "log.hpp"

namespace warpline::nccl {
namespace {

/// The ids of shrunken comms travel with this tag. The program's messages have the tag 0.
constexpr std::uint64_t kShrinkTag = 1;

OwnedComm create_comm(const Context& context, const ncclUniqueId& id, int rank, int size) {
  const std::string text(id.internal, ::strnlen(id.internal, sizeof id.internal));
  if (!text.starts_with("wpl")) {
    fail(ncclInvalidArgument,
         "the id was not made by Warpline's ncclGetUniqueId; every process of the job must run "
         "under `warpline preload nccl`");
  }
  wpl_comm_options options{};
  options.struct_bytes = sizeof options;
  options.flags = WPL_COMM_THREAD_SAFE | WPL_COMM_HOLD_ON_FAILURE;
  options.rank = rank;
  options.size = size;
  options.id = text.c_str();
  options.timeout_us = start_timeout_us();
  wpl_comm* made = nullptr;
  check(wpl_comm_create(context.get(), &options, &made));
  return OwnedComm(made);
}

double seconds_of(std::chrono::microseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

// ---- Making one --------------------------------------------------------------------------------

// The port is opened now, since that may wait for the GPU, which an operation must not.
Comm::Comm(std::shared_ptr<Context> context, OwnedComm comm, int gpu, Config config)
    : context_(std::move(context)),
      comm_(std::move(comm)),
      rank_(wpl_comm_rank(get())),
      size_(wpl_comm_size(get())),
      gpu_(gpu),
      config_(std::move(config)),
      max_sms_(max_sms_of(config_)),
      abort_timeout_(context_->abort_timeout()) {
  check(wpl_port_open(get()));
  log(Level::kInfo, concatenate("rank ", rank_, " nranks ", size_, " cudaDev ", gpu_,
                                config_.name.empty() ? "" : " commName ", config_.name,
                                " - Init COMPLETE, on Warpline"));
}

std::unique_ptr<Comm> Comm::join(const ncclUniqueId& id, int rank, int size, int gpu,
                                 const Config& config) {
  const GpuScope scope(gpu);
  std::shared_ptr<Context> context = Context::of_gpu(gpu, config);
  OwnedComm comm = create_comm(*context, id, rank, size);
  return std::make_unique<Comm>(std::move(context), std::move(comm), gpu, config);
}

std::unique_ptr<Comm> Comm::split(int color, int key, const Config& config) {
  static_assert(kNoColor == WPL_NO_COLOR);
  check_running();
  const GpuScope scope(gpu_);
  wpl_comm* part = nullptr;
  check(wpl_comm_split(get(), color, key, start_timeout_us(), &part));
  return part != nullptr ? std::make_unique<Comm>(context_, OwnedComm(part), gpu_, config)
                         : nullptr;
}

// The abort comes once all members have joined the new comm, and so have had their id from this
// one. A member that is quicker makes our operations fail, which is no news if we are revoked
// already.
std::unique_ptr<Comm> Comm::shrink(std::span<const int> members, bool revokes,
                                   const Config& config) {
  constexpr const char* kReason = "ncclCommShrink";
  if (state_ == State::kRevoked) {
    throw_unsupported("shrinking a comm that has been revoked; pass NCCL_SHRINK_ABORT instead");
  }
  const GpuScope scope(gpu_);
  const auto rank = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  if (revokes) {
    set_revoked();
  }
  OwnedComm part;
  try {
    part = create_comm(*context_, agree_on_id(members), rank, static_cast<int>(members.size()));
  } catch (...) {
    if (revokes) {
      revoke(kReason);
    }
    throw;
  }
  if (revokes) {
    revoke(kReason);
  }
  return std::make_unique<Comm>(context_, std::move(part), gpu_, config);
}

// The host's messages still flow among the ranks that are alive, even while streams are held.
ncclUniqueId Comm::agree_on_id(std::span<const int> members) {
  ncclUniqueId id{};
  if (rank_ != members.front()) {
    check(wpl_recv(get(), &id, sizeof id, members.front(), kShrinkTag, nullptr, nullptr));
    return id;
  }
  id = context_->make_id();
  for (const int member : members.subspan(1)) {
    check(wpl_send(get(), &id, sizeof id, member, kShrinkTag, nullptr));
  }
  return id;
}

// ---- Failing -----------------------------------------------------------------------------------

void Comm::throw_not_running() {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    throw Error(*failure_);
  }
  fail(ncclInvalidUsage, "the comm has been ", state_ == State::kRevoked ? "revoked" : "finalized");
}

// What was invalid by the time that the GPU ran it, such as counts that differ, is a wrong usage.
// A refused call is left out, since its own thread is about to note it. A failed comm's port is
// still read, since Warpline would write its later failures to stderr.
std::optional<Error> Comm::read_port(std::uint64_t flags) {
  if (state_ <= State::kFailed) {
    const std::uint64_t how = (may_run_operations() ? flags : 0) | WPL_PORT_SKIP_REFUSED;
    if (const wpl_status status = wpl_port_status(get(), how); status != WPL_OK) {
      const Error failure = error_of(status);
      note_failure(status == WPL_ERR_INVALID ? Error(ncclInvalidUsage, failure.what()) : failure);
    }
  }
  if (state_ == State::kRunning) {
    check_peers();
  }
  const std::lock_guard lock(mutex_);
  return failure_;
}

// A peer's abort is not written to stderr, since it may only be the first of a job's teardown.
void Comm::check_peers() {
  wpl_departure departure = WPL_DEPARTURE_ORDERLY;
  const wpl_status status = wpl_comm_check_peers(get(), &departure);
  if (departure == WPL_DEPARTURE_ORDERLY) {
    return;
  }
  const Error loss = error_of(status);
  const std::lock_guard lock(mutex_);
  if (state_ == State::kRunning) {
    failure_ = loss;
    state_ = State::kPeerLost;
    if (departure == WPL_DEPARTURE_DIED) {
      announce_failure("a stream that needs it is");
    }
  }
}

void Comm::note_failure(const Error& failure) {
  const std::lock_guard lock(mutex_);
  if (may_run_operations()) {
    failure_ = failure;
    failed_at_ = Clock::now();
    state_ = State::kFailed;
    announce_failure("its streams are");
  }
}

void Comm::announce_failure(const char* what_is_held) {
  if (std::exchange(has_announced_, true)) {
    return;
  }
  const std::string line = concatenate(
      "rank ", rank_, " of an NCCL comm of ", size_, ": ", failure_->what(), "; ", what_is_held,
      " held until the comm is aborted",
      abort_timeout_ ? concatenate(", for at most ", seconds_of(*abort_timeout_), " s") : "");
  std::fprintf(stderr, "warpline: %s\n", line.c_str());
  log(Level::kWarn, line);
}

std::optional<Error> Comm::note_refusal(const Error& refusal) {
  std::optional<Error> earlier = poll();
  note_failure(refusal);
  return earlier;
}

std::optional<std::string> Comm::overdue_failure(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kFailed || !abort_timeout_ || now - failed_at_ < *abort_timeout_) {
    return std::nullopt;
  }
  return concatenate("rank ", rank_, " of an NCCL comm of ", size_,
                     " ends the process, since the comm has not been aborted within ",
                     seconds_of(*abort_timeout_),
                     " s (WARPLINE_NCCL_ABORT_TIMEOUT) of this failure: ", failure_->what());
}

// ---- Ending ------------------------------------------------------------------------------------

// A lost peer that no operation has needed takes nothing from this rank's finished work.
void Comm::finalize() {
  static_cast<void>(flush());
  const std::lock_guard lock(mutex_);
  if (state_ == State::kFailed) {
    throw Error(*failure_);
  }
  if (may_run_operations()) {
    state_ = State::kFinalized;
    failure_.reset();
  }
}

void Comm::finalize_and_leave() {
  finalize();
  check(wpl_comm_leave(get()));
}

void Comm::set_revoked() noexcept {
  const std::lock_guard lock(mutex_);
  state_ = State::kRevoked;
  failure_.reset();
}

void Comm::revoke(const char* reason) noexcept {
  set_revoked();
  wpl_comm_abort(get(), reason);
}

void Comm::close() {
  const wpl_status status = wpl_comm_destroy(comm_.release());
  if (state_ == State::kFinalized) {  // In the other states, a failure here is no news.
    check(status);
  }
}

}  // namespace warpline::nccl
