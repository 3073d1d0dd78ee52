#include "core/window/accesses.hpp"

#include <cstring>

#include "core/window/plan.hpp"

namespace wpl {
namespace {

using RouteKind = Accesses::Route::Kind;

/// A longer list's memory is not kept for the next operation.
constexpr std::size_t kMostKeptCopies = 256 * 1024;

/// A put this short goes with its signal through the Relay, in one trip where RDMA would take
/// three.
constexpr std::uint64_t kShortSignalledBytes = 8000;

std::uint64_t* word_at(std::byte* region, const WordChange& change) {
  return reinterpret_cast<std::uint64_t*>(region + change.offset);
}

void check_word(const WordChange& change) {
  const RegionKey& key = change.target->key;
  if (change.offset > key.bytes || key.bytes - change.offset < sizeof(std::uint64_t)) {
    throw Error(WPL_ERR_INVALID, "the word at offset {} is outside the window, which has {} bytes",
                change.offset, key.bytes);
  }
  if ((key.address + change.offset) % sizeof(std::uint64_t) != 0) {
    throw Error(WPL_ERR_INVALID, "the word at offset {} is not aligned to 8 bytes", change.offset);
  }
}

// Released to the acquire in wait_word.
void change_mapped_word(const WordChange& change) noexcept {
  std::uint64_t* const word = word_at(change.target->mapped, change);
  if (change.kind == WordUpdate::Kind::kSwap && change.before == nullptr) {
    std::atomic_ref(*word).store(change.operand, std::memory_order_release);
    return;
  }
  const WordUpdate update{change.kind, word, change.operand, change.expected, nullptr};
  const std::uint64_t before = update.apply_on_host(*word);
  if (change.before != nullptr) {
    *change.before = before;
  }
}

std::string relayed_instead_of(const Mover& mover) {
  return fmt::format("a one-sided operation is relayed, not {}", mover.traits.path);
}

RemoteAccess& access_of(const Request& request) {
  return *reinterpret_cast<RemoteAccess*>(as_pointer(request.transfer));
}

}  // namespace

// ---- Choosing ----------------------------------------------------------------------------------

void Accesses::plan(const AccessOrder& order, Route& route, std::uint64_t remote_base) {
  const Area local{
      "the buffer", order.local_layout, as_address(order.buffer.data), order.buffer.bytes, 0,
      false};
  const Area remote{
      "the window", order.remote_layout, remote_base, route.target->key.bytes, order.offset, true};
  route.bytes = order.verb == Verb::kPut ? plan_copies(remote, local, copies_)
                                         : plan_copies(local, remote, copies_);
}

Accesses::Route Accesses::try_now(AccessOrder& order) {
  Route route;
  Target& target = order.window->require(order.peer, order.verb != Verb::kGet);
  route.target = &target;
  if (order.change) {
    check_word(*order.change);
  }
  copies_.clear();
  if (order.verb == Verb::kAtomic) {
    route.bytes = sizeof(std::uint64_t);
  } else if (order.buffer.device != kHost) {
    choose_for_gpu(order, route);
  } else {
    plan(order, route, target.mapped != nullptr ? as_address(target.mapped) : target.key.address);
  }
  const bool mapped = target.mapped != nullptr && order.buffer.device == kHost;
  if (!mapped && route.kind == RouteKind::kRelayed) {
    if (target.key.on_gpu == 0 && target.why_unmapped) {
      parts_.note_fallback(order.peer, "a one-sided operation is relayed, not shm/mapped",
                           *target.why_unmapped);
    }
    choose_for_network(order, route);
    return route;
  }
  if (mapped) {
    route.path = "shm/mapped";
    for (const Copy& copy : copies_) {
      std::memmove(copy.to, copy.from, copy.bytes);
    }
    copies_.clear();
    if (order.change && order.change->target->mapped != nullptr) {
      change_mapped_word(*std::exchange(order.change, std::nullopt));
    }
    route.kind = order.change ? RouteKind::kRelayed : RouteKind::kDone;
  }
  return route;
}

void Accesses::choose_for_gpu(AccessOrder& order, Route& route) {
  const Device device = order.buffer.device;
  Comm& comm = order.window->comm;
  parts_.copier.prepare(device);
  std::optional<Error> why_not;
  std::byte* const region = route.target->on_device(comm, device, why_not);
  plan(order, route, region != nullptr ? as_address(region) : route.target->key.address);
  if (region == nullptr) {
    if (why_not) {
      parts_.note_fallback(order.peer, "a one-sided operation is staged, not cuda_ipc/direct",
                           *why_not);
    }
    return;
  }
  route.kind = RouteKind::kOnGpu;
  route.path = "cuda_ipc/direct";
  if (!order.change) {
    return;
  }
  const WordChange& change = *order.change;
  if (std::byte* signalled = change.target->on_device(comm, device, why_not)) {
    route.gpu_signal = {change.kind, word_at(signalled, change), change.operand, 0, nullptr};
  }
}

Mover* Accesses::mover_for(bool is_put, int peer) const noexcept {
  return parts_.mover(is_put ? MoverId::kVerbsPut : MoverId::kVerbsGet, peer);
}

void Accesses::choose_for_network(const AccessOrder& order, Route& route) {
  const bool is_put = order.verb == Verb::kPut;
  const Buffer& buffer = order.buffer;
  const RegionKey& key = route.target->key;
  const bool on_host = buffer.device == kHost && key.on_gpu == 0;
  Mover* const mover = mover_for(is_put, order.peer);
  if (mover == nullptr || copies_.empty() ||
      (is_put && order.change && on_host && route.bytes <= kShortSignalledBytes)) {
    return;
  }
  if ((is_put ? key.nic.writable : key.nic.readable) == 0) {
    parts_.note_fallback(
        order.peer, relayed_instead_of(*mover),
        Error(WPL_ERR_UNSUPPORTED, "its owner's NIC could not register the region for that"));
    return;
  }
  const Side side = is_put ? Side::kSource : Side::kDestination;
  const Mover::Cost cost = mover->cost(buffer, buffer.bytes, side);
  // All of the buffer would be registered, however little of it the layout takes.
  const bool sparse = buffer.device == kHost && route.bytes < buffer.bytes / 2;
  if (cost == Mover::Cost::kMore || (cost == Mover::Cost::kLess && sparse)) {
    return;
  }
  try {
    route.claim = mover->claim(order.peer, buffer, buffer.bytes, side);
  } catch (const Error& error) {
    parts_.note_fallback(order.peer, relayed_instead_of(*mover), error);
    return;
  }
  route.kind = RouteKind::kByMover;
  route.path = mover->traits.path;
}

// ---- Starting ----------------------------------------------------------------------------------

void Accesses::start(AccessOrder& order, Route route, Request& request) {
  RemoteAccess& access = in_flight_.emplace_front();
  access.owner = this;
  access.place = in_flight_.begin();
  access.request = &request;
  access.target = route.target;
  access.signalled = order.change ? order.change->target : nullptr;
  access.peer = order.peer;
  access.is_put = order.verb == Verb::kPut;
  access.path = route.path;
  access.bytes = route.bytes;
  access.change = route.gpu_signal ? std::nullopt : order.change;
  access.claim = std::move(route.claim);
  request.buffer = std::move(order.buffer);
  request.transfer = as_address(&access);
  request.set_stage(Stage::kAccessing);
  ++access.target->in_flight;
  if (route.kind == RouteKind::kOnGpu) {
    parts_.copier.add(request.buffer.device, copies_, access,
                      route.gpu_signal ? &*route.gpu_signal : nullptr);
    ++access.gpu_copies;
    parts_.has_work = true;
  } else if (route.kind == RouteKind::kByMover) {
    access.copies = copies_;
    start_transfer(access);
  } else {
    access.copies = copies_;
    start_relay(access);
  }
  if (copies_.capacity() > kMostKeptCopies) {
    copies_ = std::vector<Copy>();
    moves_ = std::vector<Move>();
  }
}

void Accesses::start_transfer(RemoteAccess& access) {
  const std::byte* const key = access.target->key.nic.key.data();
  moves_.clear();
  for (const Copy& copy : access.copies) {
    moves_.push_back(access.is_put ? Move{const_cast<std::byte*>(copy.from), as_address(copy.to),
                                          copy.bytes, 0, key}
                                   : Move{copy.to, as_address(copy.from), copy.bytes, 0, key});
  }
  if (mover_for(access.is_put, access.peer)
          ->move(access.peer, access.request->buffer.device, moves_, access.claim.get(), access)) {
    access.complete(nullptr);
  }
}

void Accesses::start_relay(RemoteAccess& access) {
  if (!access.copies.empty() || *access.path == '\0') {
    const Link::Traits& link = parts_.peer(access.peer).link->traits;
    const bool staged = access.request->buffer.device != kHost || access.target->key.on_gpu != 0;
    access.path = staged ? link.staged_path : link.streamed_path;
  }
  access.copies.empty() ? advance(access) : relay_.add(access);
}

// ---- Ending ------------------------------------------------------------------------------------

void RemoteAccess::complete(const Error* error) {
  if (!claim) {
    --gpu_copies;
    error != nullptr ? owner->fail(*this, *error) : owner->advance(*this);
    return;
  }
  claim.reset();
  if (error != nullptr) {
    const std::optional<Error> refusal =
        is_fallback(*error) ? owner->parts_.judge_fallback(
                                  peer, relayed_instead_of(*owner->mover_for(is_put, peer)), *error)
                            : std::nullopt;
    // The Relay also finds out whether the region is gone.
    refusal ? owner->fail(*this, *refusal) : owner->start_relay(*this);
    return;
  }
  copies.clear();
  owner->advance(*this);
}

// A Service puts host memory in place as each frame comes, so a signal can follow at once.
bool Accesses::may_start_change(const RemoteAccess& access) noexcept {
  return access.unanswered == 0 || (access.is_put && access.target->key.on_gpu == 0 &&
                                    access.change->target->mapped == nullptr);
}

void Accesses::advance(RemoteAccess& access) {
  if (access.is_queued || access.claim || access.gpu_copies != 0) {
    return;
  }
  if (access.change && !access.failure && may_start_change(access)) {
    if (access.change->target->mapped == nullptr) {
      relay_.add(access);
      return;
    }
    if (access.change->target->may_live()) {
      change_mapped_word(*access.change);
    } else {
      access.failure = region_is_gone(access.peer);
    }
  }
  if (access.unanswered == 0) {
    end(access);
  }
}

void Accesses::fail(RemoteAccess& access, const Error& why) noexcept {
  if (!access.failure) {
    access.failure = why;
  }
  access.claim.reset();
  relay_.forget(access);
  if (access.gpu_copies == 0) {
    end(access);
  }
}

void Accesses::end(RemoteAccess& access) noexcept {
  Request& request = *access.request;
  Target& target = *access.target;
  --target.in_flight;
  const std::uint64_t bytes = access.failure ? 0 : access.bytes;
  request.result = {WPL_OK, access.peer, 0, bytes, bytes, request.result.cookie, access.path, {}};
  if (request.detached && request.queue == nullptr) {
    target.failure = target.failure ? target.failure : access.failure;
    parts_.requests.discard(request);
  } else {
    if (access.failure) {
      parts_.requests.mark_failed(request, *access.failure);
    }
    parts_.requests.finish(request);
  }
  in_flight_.erase(access.place);
}

void Accesses::withdraw(const Request& request, const Error& why) noexcept {
  fail(access_of(request), why);
}

void Accesses::on_peer_lost(int peer) noexcept {
  for (auto next = in_flight_.begin(); next != in_flight_.end();) {
    if (RemoteAccess& access = *next++; access.peer == peer) {
      fail(access, *parts_.peer(peer).loss);
    }
  }
}

bool Accesses::try_clear(Window& window, const Error& why) noexcept {
  bool clear = true;
  for (auto next = in_flight_.begin(); next != in_flight_.end();) {
    RemoteAccess& access = *next++;
    const Target* const own = window.find(access.peer);
    if (own != nullptr && (access.target == own || access.signalled == own)) {
      clear &= access.gpu_copies == 0;
      fail(access, why);
    }
  }
  return clear;
}

std::string Accesses::explain(const RemoteAccess& access) {
  if (access.gpu_copies != 0) {
    return "a copy on the GPU has not finished";
  }
  return access.claim ? fmt::format("the NIC has not finished with rank {}", access.peer)
                      : fmt::format("rank {} has not answered; it may be stopped", access.peer);
}

std::string Accesses::explain(const Request& request) const { return explain(access_of(request)); }

std::string Accesses::explain(const Target& target) const {
  const auto oldest =
      std::find_if(in_flight_.rbegin(), in_flight_.rend(),
                   [&](const RemoteAccess& each) { return each.target == &target; });
  return oldest != in_flight_.rend() ? explain(*oldest) : "they ended just too late";
}

}  // namespace wpl
