#include "transport/ofi/rma_endpoint.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "transport/ofi/locks.hpp"
#include "transport/ofi/provider.hpp"

namespace wpl::ofi {
namespace {

/// A peer that resets or dies makes our operations fail before its side channel says why. A failure
/// waits this long for that.
constexpr Duration kExplainingTime = std::chrono::milliseconds(200);

constexpr int kMostRestarts = 3;

/// A peer that has stopped holds no more operations than this, and leaves the rest to the others.
constexpr std::size_t kOperationsForAPeer = 32;

/// Some providers that claim no limit count in 32 bits.
constexpr std::uint64_t kLongestOperationBytes = std::uint64_t{1} << 30;

/// A close that blocks waits for the operations in flight, so there they are short.
constexpr std::uint64_t kAwaitedOperationBytes = std::uint64_t{4} << 20;

/// A peer that could not open its endpoint is asked again after this long.
constexpr Duration kRefusalTime = std::chrono::seconds(1);

/// The tcp provider that is under ofi_rxm, as in 1.17, frees a read twice if it is closed in the
/// middle of the answer. So it gets only what a socket takes at once, and time to finish that.
bool is_fragile(const fi_info& info) noexcept {
  return std::string_view(info.fabric_attr->prov_name) == "tcp;ofi_rxm";
}
constexpr std::uint64_t kFragileOperationBytes = 64 * 1024;
constexpr std::size_t kFragileOperations = 4;
constexpr Duration kFinishingTime = std::chrono::milliseconds(100);

std::uint64_t longest_operation_bytes(const fi_info& info) noexcept {
  const std::uint64_t usual =
      may_block_in_close(info) ? kAwaitedOperationBytes : kLongestOperationBytes;
  return std::min<std::uint64_t>(info.ep_attr->max_msg_size,
                                 is_fragile(info) ? kFragileOperationBytes : usual);
}

}  // namespace

RmaEndpoint::RmaEndpoint(SharedDomain& shared, const RdmEndpoint::Shape& shape, Duration patience,
                         BiasedLock& biased_lock, Owner& owner)
    : shared_(shared),
      domain_(shared.domain()),
      is_fragile_(is_fragile(domain_.info())),
      operation_bytes_(longest_operation_bytes(domain_.info())),
      shape_(shape),
      patience_(patience),
      biased_lock_(biased_lock),
      owner_(owner) {
  idle_.reserve(operations_.size());
  shared_.add(*this);
}

RmaEndpoint::~RmaEndpoint() {
  shared_.remove(*this);
  close_endpoint();
}

// ---- Epochs ------------------------------------------------------------------------------------

void RmaEndpoint::open() {
  if (is_closed_) {
    throw rma_was_reset();
  }
  if (endpoint_) {
    return;
  }
  try {
    const Closer::CallGuard guard(domain_.closer(), Closer::CallGuard::Wait::kForCloses);
    if (!guard) {
      throw domain_.overdue();
    }
    endpoint_ = std::make_shared<RdmEndpoint>(
        shared_.has_private_domains() ? own_domain_.emplace(domain_.info()) : domain_, shape_);
  } catch (...) {
    close_endpoint();
    throw;
  }
  idle_.clear();
  for (Operation& operation : operations_) {
    idle_.push_back(&operation);
  }
  owner_.on_rma_changed();
}

// A provider that copies by CPU may write a caller's buffer until its close returns, so this thread
// waits for those. Their closes do not wait for a peer without limit.
void RmaEndpoint::close_endpoint() noexcept {
  bound_.clear();
  if (endpoint_ && may_block_in_close(domain_.info())) {
    endpoint_->watch_in(-1);
    domain_.closer().close(std::move(endpoint_), [this] { shared_.close_registrations(); });
  }
  endpoint_.reset();
  own_domain_.reset();
  inserted_.clear();
}

std::uint32_t RmaEndpoint::current_epoch(int peer) {
  const OwnerLock lock(biased_lock_);
  return connect_to(peer);
}

std::uint32_t RmaEndpoint::connect_to(int peer) {
  introduce(peer);
  PeerState& state = peers_[peer];
  find_address(state);
  return state.epoch;
}

void RmaEndpoint::introduce(int peer) {
  PeerState& state = peers_[peer];
  if (!state.knows_us) {
    open();
    state.knows_us = true;
    owner_.send_control(peer, {kRmaOpen, state.epoch, endpoint_->name()});
  }
}

// A refused guard means that the domain is overdue, and the next poll resets the endpoint.
void RmaEndpoint::find_address(PeerState& state) {
  if (state.address || state.name.empty()) {
    return;
  }
  if (const Closer::CallGuard guard(domain_.closer(), Closer::CallGuard::Wait::kForCloses); guard) {
    const auto* const name = reinterpret_cast<const char*>(state.name.data());
    state.may_be_stale = !inserted_.emplace(name, state.name.size()).second;
    state.address = endpoint_->insert(state.name);
  }
}

void RmaEndpoint::on_control(int peer, const ControlMessage& message) {
  const std::uint32_t epoch = peers_[peer].epoch;
  const bool is_reset = message.kind == kRmaReset || message.kind == kRmaResetInFlight;
  if (message.epoch > epoch + (is_reset ? 1 : 0)) {
    throw Error(WPL_ERR_PROTOCOL, "it sent an impossible epoch");
  }
  // A message of an older epoch has crossed our own reset, and is ignored.
  if (message.kind == kRmaOpen && message.epoch == epoch) {
    on_peer_opened(peer, message.body);
  } else if (message.kind == kKeyQuery && message.epoch == epoch) {
    on_key_query(peer, message.body);
  } else if (message.kind == kKeyAnswer && message.epoch == epoch) {
    on_key_answer(peer, message.body);
  } else if (message.epoch > epoch) {
    on_peer_reset(peer, message);
  }
  owner_.on_rma_changed();
}

void RmaEndpoint::on_peer_opened(int peer, std::span<const std::byte> name) {
  PeerState& state = peers_[peer];
  if (name.empty()) {
    state.refused_until.emplace(kRefusalTime);
    return;
  }
  state.refused_until.reset();
  state.name.assign(name.begin(), name.end());
  try {
    introduce(peer);
  } catch (const Error&) {
    owner_.send_control(peer, {kRmaOpen, state.epoch, {}});
    return;
  }
  find_address(state);
}

void RmaEndpoint::on_peer_reset(int peer, const ControlMessage& message) {
  PeerState& state = peers_[peer];
  const bool has_in_flight = message.kind == kRmaResetInFlight || state.begun != 0;
  state = {.epoch = message.epoch, .address = {}};
  if (has_in_flight) {
    reset_endpoint();
  }
}

void RmaEndpoint::end_epoch(int peer, std::uint32_t epoch) noexcept {
  const OwnerLock lock(biased_lock_);
  if (const auto found = peers_.find(peer); found != peers_.end() && found->second.epoch == epoch) {
    reset_endpoint();
  }
}

void RmaEndpoint::revoke_access(int peer) noexcept {
  if (const auto found = peers_.find(peer); found != peers_.end() && found->second.knows_us) {
    reset_endpoint();
  }
}

// The control messages go first, so that they have arrived when the peers' operations fail.
void RmaEndpoint::reset_endpoint() noexcept {
  if (!endpoint_) {
    return;
  }
  for (auto& [peer, state] : peers_) {
    if (state.knows_us) {
      owner_.send_control(peer,
                          {state.begun != 0 ? kRmaResetInFlight : kRmaReset, state.epoch + 1, {}});
      state = {.epoch = state.epoch + 1, .address = {}};
    }
  }
  if (is_fragile_) {
    let_operations_end();
  }
  close_endpoint();
  failure_due_.reset();
  waiting_.for_each([&](NicTransfer& transfer) { rewind(transfer); });
  posted_.for_each([&](NicTransfer& transfer) {
    move_to(&waiting_, transfer);
    rewind(transfer);
  });
  owner_.on_rma_changed();
}

void RmaEndpoint::let_operations_end() noexcept {
  const Deadline deadline(kFinishingTime);
  try {
    for (std::size_t ended = idle_.size(); ended < operations_.size() && !deadline.passed();) {
      RdmEndpoint::Completions completions;
      const ssize_t count = endpoint_->read(completions);
      if (count >= 0) {
        ended += static_cast<std::size_t>(count);
      } else if (count == -FI_EAGAIN) {
        poll_for({}, Duration(50));
      } else if (endpoint_->take_failure(count, "finish a transfer").context != nullptr) {
        ++ended;
      }
    }
  } catch (...) {
    // The endpoint is closed regardless.
  }
}

void RmaEndpoint::close() noexcept {
  is_closed_ = true;
  reset_endpoint();
}

// ---- Memory ------------------------------------------------------------------------------------

bool RmaEndpoint::needs_binding(const Memory& memory) const noexcept {
  return shared_.has_mr_per_endpoint() && !memory.is_revoked() && !bound_.contains(&memory);
}

void RmaEndpoint::bind_memory(const Registration& registration, PortSet /*ports*/) {
  const auto& memory = static_cast<const Memory&>(registration);
  if (const OwnerLock lock(biased_lock_); !needs_binding(memory)) {
    return;
  }
  if (memory.range.gpu) {
    shared_.check_gpu_calls();
  }
  const OwnerLock lock(biased_lock_);
  bind(memory);
}

void RmaEndpoint::bind(const Memory& memory) {
  if (needs_binding(memory)) {
    open();
    const Domain& domain = own_domain_ ? *own_domain_ : domain_;
    bound_.emplace(&memory, domain.register_range(memory.range, endpoint_->get()));
  }
}

void RmaEndpoint::unbind(const Memory& memory) noexcept {
  bound_.erase(&memory);
  published_.erase(memory.id());
}

std::uint64_t RmaEndpoint::key_of(const Memory& memory) const {
  if (memory.is_revoked() || needs_binding(memory)) {
    throw rma_was_reset();
  }
  return shared_.has_mr_per_endpoint() ? fi_mr_key(handle_of(memory)) : memory.key();
}

void RmaEndpoint::write_key(const Registration& memory, std::uint32_t epoch, std::byte* key) {
  const auto& ours = static_cast<const Memory&>(memory);
  const OwnerLock lock(biased_lock_);
  const RemoteKey exposed{key_of(ours), ours.origin, epoch};
  std::memcpy(key, &exposed, sizeof exposed);
}

RmaDriver::Key RmaEndpoint::read_key(int /*peer*/, const std::byte* key) const noexcept {
  RemoteKey theirs{};
  std::memcpy(&theirs, key, sizeof theirs);
  return {theirs.key, -theirs.origin, theirs.epoch};
}

fid_mr* RmaEndpoint::handle_of(const Memory& memory) const noexcept {
  const auto found = bound_.find(&memory);
  return found != bound_.end() ? found->second.get() : memory.handle();
}

// ---- Transfers ---------------------------------------------------------------------------------

void RmaEndpoint::check_writes() const {
  if (const std::optional<Error>& why = shared_.why_no_writes()) {
    throw Error(*why);
  }
}

void RmaEndpoint::start_transfer(NicTransfer& transfer) noexcept {
  const OwnerLock lock(biased_lock_);
  transfer.rewind();
  transfer.restarts = 0;
  move_to(&waiting_, transfer);
  post_waiting();
  owner_.on_rma_changed();
}

void RmaEndpoint::stop_transfer(NicTransfer& transfer) noexcept {
  const OwnerLock lock(biased_lock_);
  const bool is_under_way = transfer.list != &ended_ && transfer.has_begun();
  move_to(nullptr, transfer);
  transfer.outstanding = 0;
  if (is_under_way) {
    reset_endpoint();
  }
}

void RmaEndpoint::rewind(NicTransfer& transfer) noexcept {
  transfer.restarts += transfer.has_begun() ? 1 : 0;
  transfer.rewind();
}

void RmaEndpoint::end(NicTransfer& transfer, std::optional<Error> failure) noexcept {
  transfer.failure = std::move(failure);
  transfer.outstanding = 0;
  move_to(&ended_, transfer);
}

NicTransfer* RmaEndpoint::take_ended() noexcept {
  NicTransfer* const transfer = ended_.front();
  if (transfer != nullptr) {
    move_to(nullptr, *transfer);
  }
  return transfer;
}

bool RmaEndpoint::post_waiting() noexcept {
  bool active = false;
  int refusing_peer = -1;
  was_refused_ = false;
  for (NicTransfer* next = waiting_.front(); next != nullptr && (!endpoint_ || !idle_.empty());) {
    NicTransfer& transfer = *std::exchange(next, TransferList::after(*next));
    try {
      if (transfer.peer == refusing_peer || !is_postable(transfer)) {
        continue;
      }
      while (transfer.list == &waiting_ && !idle_.empty() && transfer.peer != refusing_peer) {
        const bool is_posted = try_post_next(transfer);
        refusing_peer = is_posted ? refusing_peer : transfer.peer;
        active |= is_posted;
      }
    } catch (...) {
      transfer.has_begun() ? defer_failure(transfer, current_error())
                           : end(transfer, current_error());
      active = true;
    }
  }
  return active;
}

// A transfer of a later epoch waits for the peer's kRmaReset, which is on its way.
bool RmaEndpoint::is_postable(NicTransfer& transfer) {
  PeerState& state = peers_[transfer.peer];
  const bool is_lasting = transfer.epoch == RemoteKey::kAnyEpoch;
  if (is_lasting ? transfer.restarts > kMostRestarts : transfer.epoch < state.epoch) {
    throw rma_was_reset();
  }
  if (!is_lasting && transfer.epoch > state.epoch) {
    return false;
  }
  connect_to(transfer.peer);
  if (state.refused_until && !state.refused_until->passed()) {
    throw Error(WPL_ERR_RESOURCE, "rank {} could not open an endpoint for transfers",
                transfer.peer);
  }
  if (std::exchange(state.refused_until, std::nullopt)) {
    owner_.send_control(transfer.peer, {kRmaOpen, state.epoch, endpoint_->name()});
  }
  return state.address && (!is_lasting || is_granted(transfer.peer, transfer.segments.front().key));
}

bool RmaEndpoint::try_post_next(NicTransfer& transfer) {
  PeerState& state = peers_[transfer.peer];
  if (state.operations == (is_fragile_ ? kFragileOperations : kOperationsForAPeer)) {
    return false;
  }
  const NicTransfer::Segment& segment = transfer.segments[transfer.next];
  const auto& memory = static_cast<const Memory&>(*segment.memory);
  if (!memory.range.gpu) {  // This may be the progress thread.
    bind(memory);
  }
  const Closer::CallGuard guard(domain_.closer(), Closer::CallGuard::Wait::kNo);
  if (!guard) {
    was_refused_ = true;
    return false;
  }
  fid_mr* const handle = handle_of(memory);
  if (handle == nullptr) {
    throw rma_was_reset();
  }
  const std::uint64_t done = transfer.posted_bytes;
  const auto bytes = std::min(segment.bytes - done, operation_bytes_);
  const std::uint64_t key =
      transfer.epoch == RemoteKey::kAnyEpoch ? state.grants.at(segment.key).key : segment.key;
  Operation& operation = *idle_.back();
  operation = {{},
               &transfer,
               {segment.local + done, bytes},
               fi_mr_desc(handle),
               {segment.remote + done, bytes, key}};
  const fi_msg_rma message{&operation.local,
                           &operation.descriptor,
                           1,
                           *state.address,
                           &operation.remote,
                           1,
                           &operation.context,
                           0};
  // Never FI_INJECT, with which the provider would read the buffer by CPU.
  const ssize_t code = transfer.writes ? fi_writemsg(endpoint_->get(), &message,
                                                     FI_COMPLETION | FI_DELIVERY_COMPLETE)
                                       : fi_readmsg(endpoint_->get(), &message, FI_COMPLETION);
  if (code == -FI_EAGAIN) {
    on_eagain(state);
    return false;
  }
  domain_.check(code, "start a transfer");
  idle_.pop_back();
  ++state.operations;
  state.is_reached = true;
  state.begun += transfer.has_begun() ? 0 : 1;
  if (transfer.note_posted(bytes)) {
    move_to(&posted_, transfer);
  }
  return true;
}

// A provider that cannot connect only keeps saying FI_EAGAIN.
void RmaEndpoint::on_eagain(PeerState& state) {
  was_refused_ = true;
  if (state.is_reached) {
    return;
  }
  if (!state.refusal_due) {
    state.refusal_due.emplace(patience_);
  } else if (state.refusal_due->passed()) {
    throw domain_.failure("reach the peer's endpoint for transfers", -FI_ETIMEDOUT);
  }
}

bool RmaEndpoint::poll() {
  if (domain_.closer().is_overdue()) {
    reset_endpoint();
  }
  const bool has_completions = endpoint_ && poll_cq();
  if (std::exchange(has_stale_connection_, false)) {
    reset_endpoint();  // Both ranks get a new endpoint, on which a put or a get starts again.
  } else if (failure_due_ && failure_due_->passed()) {
    fail_deferred();
  }
  return post_waiting() || has_completions;
}

bool RmaEndpoint::poll_cq() {
  const Closer::CallGuard guard(domain_.closer(), Closer::CallGuard::Wait::kNo);
  RdmEndpoint::Completions completions;
  const ssize_t count = guard ? endpoint_->read(completions) : -FI_EAGAIN;
  for (ssize_t index = 0; index < count; ++index) {
    on_completion(completions[static_cast<std::size_t>(index)].op_context, nullptr);
  }
  if (count < 0 && count != -FI_EAGAIN) {
    const auto [context, why] = endpoint_->take_failure(count, "finish a transfer");
    on_completion(context, &why);
  }
  return count != -FI_EAGAIN && count != 0;
}

// The target of a refused operation may be told too, with a context that is not ours.
void RmaEndpoint::on_completion(void* context, const Error* failure) noexcept {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(context) -
                                reinterpret_cast<std::uintptr_t>(operations_.data());
  if (offset >= sizeof operations_) {
    return;
  }
  auto* const operation = static_cast<Operation*>(context);
  NicTransfer& transfer = *operation->transfer;
  idle_.push_back(operation);
  PeerState& state = peers_.find(transfer.peer)->second;
  --state.operations;
  --transfer.outstanding;
  has_stale_connection_ |= std::exchange(state.may_be_stale, false) && failure != nullptr;
  if (failure != nullptr) {
    defer_failure(transfer, *failure);
  } else if (transfer.outstanding == 0 && transfer.list == &posted_ && !transfer.failure) {
    --state.begun;
    end(transfer, std::nullopt);
  }
}

void RmaEndpoint::defer_failure(NicTransfer& transfer, const Error& failure) noexcept {
  if (!transfer.failure) {
    transfer.failure = failure;
    move_to(&posted_, transfer);
  }
  if (!failure_due_) {
    failure_due_.emplace(kExplainingTime);
  }
}

void RmaEndpoint::fail_deferred() noexcept {
  posted_.for_each([&](NicTransfer& transfer) {
    if (transfer.failure) {
      end(transfer, transfer.failure);
    }
  });
  reset_endpoint();
}

}  // namespace wpl::ofi
