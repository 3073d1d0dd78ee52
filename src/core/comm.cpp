#include "core/comm.hpp"

#include <sched.h>

#include <algorithm>

#include "core/queue.hpp"

namespace wpl {
namespace {

/// Often enough to report a dead peer promptly, and seldom enough that the system call is free.
constexpr Duration kTendingPeriod = std::chrono::milliseconds(1);

}  // namespace

Comm::Comm(std::shared_ptr<Context> context, Bootstrap& bootstrap, bool thread_safe,
           const Deadline& deadline)
    : context_(std::move(context)),
      thread_safe_(thread_safe),
      gate_(thread_safe),
      parts_(*this, bootstrap.rank, bootstrap.size, context_->settings(), context_->accelerator()),
      outbox_(parts_),
      sender_(parts_, outbox_),
      receiver_(parts_, outbox_),
      locator_(context_->accelerator()) {
  connect(bootstrap, deadline);
  context_->add(*this);
}

void Comm::close() {
  // Seeing the abort is the owner's cue to come here, and the other thread may not yet be out.
  while (aborts_under_way_.load() != 0) {
    ::sched_yield();
  }
  context_->remove(*this);
  for (const std::shared_ptr<Queue>& queue : queues_) {
    queue->detach(*this);
  }
  outbox_.pump();
  if (!shut_down(destroyed_, "closed the comm", Link::Leaving::kInGoodOrder)) {
    throw Error(WPL_ERR_TIMEOUT,
                "a peer did not take our last messages in time, and may have lost them; see "
                "WARPLINE_NETWORK_TIMEOUT");
  }
}

Comm::~Comm() {
  while (must_poll()) {
    progress(Reach::kMostlyLocal);
    tend(Clock::now(), false);
    ::sched_yield();
  }
}

// ---- Operations --------------------------------------------------------------------------------

Request& Comm::start(Operation operation) {
  if (aborted_) {
    throw Error(*aborted_);
  }
  Arrival* waiting = nullptr;
  if (!operation.is_send) {
    listen_to(operation.peer);
    waiting = receiver_.find(operation.space, operation.peer, operation.tag);
    if (operation.buffer.device != kHost) {
      parts_.copier.prepare(operation.buffer.device);
    }
  }
  if (waiting == nullptr) {
    if (const std::optional<Error> loss = receiver_.why_hopeless(operation.peer)) {
      throw Error(*loss);
    }
  }
  Request& request =
      parts_.requests.create(operation.is_send, operation.space, operation.peer, operation.tag);
  request.simple = operation.buffer.plain() && operation.protocol == WPL_PROTOCOL_AUTO &&
                   operation.queue == nullptr && operation.cookie == nullptr;
  request.buffer = std::move(operation.buffer);
  request.protocol = operation.protocol;
  request.result.cookie = operation.cookie;
  request.detached = operation.detached;
  try {
    if (operation.queue != nullptr) {
      join_queue(*operation.queue);
      operation.queue->expect();
      request.queue = operation.queue;
    }
    if (operation.is_send) {
      if (sender_.start(request)) {
        serve_earlier_offers(operation.peer);
      }
      return request;
    }
  } catch (...) {
    if (request.queue != nullptr) {
      request.queue->stop_expecting();
    }
    parts_.requests.discard(request);
    throw;
  }
  or_abort([&] {
    receiver_.post(request, waiting);
    return waiting != nullptr && parts_.has_work && pump();
  });
  return request;
}

// A caller that produces and sends one long message after another may not wait until the end. So
// each such send moves the earlier ones on, while their bytes are still in the cache.
void Comm::serve_earlier_offers(int dest) noexcept {
  constexpr int kMostTurns = 8;
  for (int turn = 0; turn < kMostTurns && progress(reach_for(dest)) && parts_.has_work; ++turn) {
  }
}

// Only a connection tells of a peer's death. A receive from any source fails when the last peer has
// gone, so one live connection at a time is enough for it.
void Comm::listen_to(int source) {
  if (is_listening_to(source)) {
    return;
  }
  if (source != WPL_ANY_SOURCE) {
    parts_.peer(source).link->contact(source);
    parts_.peer(source).contacted = true;
    return;
  }
  wants_witness_ = true;
  std::optional<int> witness;
  for (int distance = size() - 1; distance != 0; --distance) {
    const int other = (rank() + distance) % size();
    if (!peer(other).loss && (!witness || !peer(*witness).contacted)) {
      witness = other;
    }
  }
  if (witness) {
    listen_to(*witness);
    has_witness_ = true;
  }
}

void Comm::join_queue(Queue& queue) {
  if (std::any_of(queues_.begin(), queues_.end(), [&](auto& own) { return own.get() == &queue; })) {
    return;
  }
  std::erase_if(queues_, [](const std::shared_ptr<Queue>& old) { return old->is_closed(); });
  queues_.reserve(queues_.size() + 1);
  queue.attach(*this);
  queues_.push_back(queue.shared_from_this());
}

const Arrival* Comm::probe(int source, std::uint64_t tag) {
  if (aborted_) {
    throw Error(*aborted_);
  }
  listen_to(source);
  if (const Arrival* found = receiver_.find(kUserSpace, source, tag)) {
    // An offer is not reported while news of its withdrawal may be on the way.
    const Peer& sender = peer(found->source);
    const bool in_doubt =
        found->offer && sender.link->withdrawals(found->source) > sender.withdrawals_heard;
    return in_doubt ? nullptr : found;
  }
  if (const std::optional<Error> loss = receiver_.why_hopeless(source)) {
    throw Error(*loss);
  }
  return nullptr;
}

void Comm::cancel(Request& request) noexcept {
  or_abort([&] {
    if (!request.ended()) {
      request.is_send ? sender_.cancel(request) : receiver_.cancel(request);
    }
    return true;
  });
}

void Comm::withdraw(Request& request, const Error& why) noexcept {
  or_abort([&] {
    if (!request.ended()) {
      request.is_send ? sender_.withdraw(request, why) : receiver_.withdraw(request, why);
    }
    return true;
  });
}

std::string Comm::explain(const Request& request) const {
  if (request.ended()) {
    return "it ended just too late";
  }
  return request.is_send ? sender_.explain(request) : receiver_.explain(request);
}

// ---- Progress ----------------------------------------------------------------------------------

Link::Verdict Comm::on_frame(int peer, std::uint8_t kind, std::uint64_t word,
                             const std::byte* payload, std::uint32_t bytes) {
  if (kind == kMessage) [[likely]] {
    if (const Request* request = receiver_.try_receive_now(peer, word, payload, bytes)) [[likely]] {
      return request == awaited_ ? Link::Verdict::kEnough : Link::Verdict::kTaken;
    }
  }
  return on_other_frame(peer, kind, word, payload, bytes);
}

[[gnu::noinline]] Link::Verdict Comm::on_other_frame(int peer, std::uint8_t kind,
                                                     std::uint64_t word, const std::byte* payload,
                                                     std::uint32_t bytes) {
  try {
    if (!try_dispatch(peer, kind, word, {payload, bytes})) {
      return Link::Verdict::kLater;
    }
  } catch (const Error& error) {
    faults_.emplace_back(peer, Error(error.status(), "rank {} sent {}", peer, error.what()));
    parts_.has_work = true;
    return Link::Verdict::kLater;
  }
  return awaited_ != nullptr && awaited_->ended() ? Link::Verdict::kEnough : Link::Verdict::kTaken;
}

std::span<std::byte> Comm::landing(int peer, std::uint64_t word) {
  return receiver_.intake().landing(peer, word);
}

bool Comm::try_dispatch(int peer, std::uint8_t kind, std::uint64_t word,
                        std::span<const std::byte> payload) {
  const auto space = static_cast<Space>(kind % kSpaces);
  switch (kind < kAccept ? kind - space : kind) {
    case kData:
      return receiver_.intake().try_take_data(peer, word, payload);
    case kMessage:
      receiver_.on_message(peer, space, word, payload);
      break;
    case kOffer:
      receiver_.on_offer(peer, space, word, payload);
      break;
    case kCredit:
      sender_.on_credit(peer, space, word);
      break;
    case kAccept:
      sender_.offers().on_accept(peer, word, read_body<Accept>(payload));
      break;
    case kDone:
      sender_.offers().on_done(peer, word, read_body<Done>(payload));
      break;
    case kCancel:
      receiver_.on_cancel(peer, word);
      break;
    case kWithdraw:
      receiver_.on_withdraw(peer, word);
      break;
    default:
      throw Error(WPL_ERR_PROTOCOL, "a frame of unknown kind {}", kind);
  }
  return true;
}

bool Comm::poll_network() {
  // Some tens of microseconds of spinning, so that the system call takes under 1% of the time.
  constexpr std::uint32_t kLocalPolls = 8192;
  local_polls_left_ = kLocalPolls;
  return network_ && network_->poll();
}

bool Comm::pump() {
  bool active = !faults_.empty();
  for (; !faults_.empty(); faults_.pop_back()) {
    const auto& [peer, fault] = faults_.back();
    parts_.peer(peer).link->disconnect(peer);
    on_peer_lost(peer, fault);
  }
  Intake& intake = receiver_.intake();
  active |= !outbox_.empty() && outbox_.pump();
  active |= receiver_.may_have_pulls() && receiver_.pull_overdue_offers();
  active |= intake.has_work() && intake.pump();
  active |= sender_.has_work() && sender_.pump();
  active |= parts_.copier.busy() && parts_.copier.poll();
  if (active && network_) {
    network_->flush();
  }
  parts_.has_work = !outbox_.empty() || intake.has_work() || sender_.has_work() ||
                    parts_.copier.busy() || receiver_.may_have_pulls();
  return active;
}

bool Comm::tend(Clock::time_point now, bool now_or_never) noexcept {
  const bool due = now - attendance.tended.load(std::memory_order_relaxed) >= kTendingPeriod;
  if (!due && !now_or_never) {
    return false;
  }
  return or_abort([&] {
    if (due) {
      attendance.tended.store(now, std::memory_order_relaxed);
      local_->tend();
      parts_.copier.check_devices();
    }
    return events_.dispatch();
  });
}

bool Comm::on_idle(bool for_long) noexcept {
  return or_abort([&] {
    const bool reading = receiver_.intake().read_stalled_streams();
    return receiver_.pull_offers(!for_long) || reading;
  });
}

// ---- Sleeping ----------------------------------------------------------------------------------

void Comm::set_armed(bool armed) noexcept {
  local_->set_armed(armed);
  if (network_) {
    network_->set_armed(armed);
  }
}

void Comm::append_fds(std::vector<pollfd>& fds) const {
  fds.push_back({events_.fd(), POLLIN, 0});
  if (network_) {
    fds.push_back({network_->fd(), POLLIN, 0});
  }
}

void Comm::add_sleeper(Sleeper& sleeper) {
  sleepers_.push_back(&sleeper);
  set_armed(true);
}

void Comm::remove_sleeper(Sleeper& sleeper) noexcept {
  if (std::erase(sleepers_, &sleeper) != 0 && sleepers_.empty()) {
    set_armed(false);
  }
}

void Comm::leave(bool changed, Role role) noexcept {
  if (role == Role::kCaller) {
    attendance.owner_seen.store(true, std::memory_order_relaxed);
  }
  if (changed && !sleepers_.empty()) {
    for (Sleeper* sleeper : sleepers_) {
      sleeper->wake();
    }
    sleepers_.clear();
    set_armed(false);
  }
  gate_.unlock();
}

// ---- Failure -----------------------------------------------------------------------------------

void Comm::on_peer_lost(int peer, const Error& cause) {
  if (!parts_.peer(peer).loss) {
    parts_.log.info("rank {}: {}", rank(), cause.what());
    parts_.peer(peer).loss = cause;
    end_traffic_with(peer);
    has_witness_ = false;
    if (wants_witness_) {
      listen_to(WPL_ANY_SOURCE);
    }
  }
}

void Comm::end_traffic_with(int peer) {
  outbox_.drop(peer);
  sender_.on_peer_lost(peer);
  receiver_.on_peer_lost(peer);
  for (const std::unique_ptr<Mover>& mover : parts_.movers) {
    if (mover) {
      mover->forget(peer);
    }
  }
}

void Comm::abort(std::string_view reason) {
  const std::string because = reason.empty() ? "" : fmt::format(": {}", reason);
  const Error why(WPL_ERR_ABORTED, "the comm was aborted{}", because);
  const std::string farewell = "aborted the comm" + because;
  ++aborts_under_way_;
  gate_.admit_guest();
  {
    const Pass pass(*this, Role::kGuest);
    shut_down(why, farewell, Link::Leaving::kAtOnce);
  }
  gate_.dismiss_guest();
  --aborts_under_way_;
}

void Comm::abort_on_exception() noexcept {
  shut_down(current_error(), "failed, and aborted the comm", Link::Leaving::kAtOnce);
}

// Every peer is lost, this rank included. Requests with GPU copies in flight end when those do.
// Returns false if the network gave up on frames that it had taken.
bool Comm::shut_down(const Error& why, std::string_view farewell, Link::Leaving leaving) noexcept {
  if (aborted_) {
    return true;
  }
  aborted_ = why;
  local_->close(farewell, leaving);
  const bool delivered = !network_ || network_->close(farewell, leaving);
  for (Peer& each : parts_.peers) {
    each.loss = why;
  }
  // With every peer lost no frame is queued and nothing is matched, so this allocates nothing.
  // Posted receives go first, lest they match a message that another one gives up.
  for (const bool posted : {true, false}) {
    parts_.requests.for_each_in_flight([&](Request& request) {
      if ((request.stage() == Stage::kPosted) != posted) {
        return;
      }
      if (request.stage() == Stage::kReceiving && request.transfer == 0) {
        parts_.requests.fail(request, why);  // An exception left it between two homes.
      } else {
        withdraw(request, why);
      }
    });
  }
  for (int other = 0; other < size(); ++other) {
    or_abort([&] {
      end_traffic_with(other);
      return true;
    });
  }
  return delivered;
}

}  // namespace wpl
