#include "gpu/proxy.hpp"

namespace wpl {
namespace {

using on_gpu::Command;

/// Nothing reports that an allocation was freed, so the cache is emptied at this size.
constexpr std::size_t kMostAllocations = 4096;

/// A chain's command that found no slot never comes. Those behind it start after this long.
constexpr Duration kLongestGap = std::chrono::seconds(2);

bool holds(const Allocation& allocation, std::span<const std::byte> range) {
  const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(range.data()) -
                               reinterpret_cast<std::uintptr_t>(allocation.base);
  return offset < allocation.bytes && range.size() <= allocation.bytes - offset;
}

Verb verb_of(const Command& command) {
  switch (command.verb) {
    case on_gpu::Verb::kSend:
      return Verb::kSend;
    case on_gpu::Verb::kReceive:
      return Verb::kReceive;
    case on_gpu::Verb::kPut:
      return Verb::kPut;
    case on_gpu::Verb::kGet:
      return Verb::kGet;
    case on_gpu::Verb::kCollective:
      return Verb::kCollective;
    default:
      return Verb::kAtomic;
  }
}

std::string name_for_port(Verb verb, int peer, std::uint64_t tag, std::uint64_t channel) {
  return channel != 0 ? fmt::format("channel with rank {}", peer) : name_operation(verb, peer, tag);
}

wpl_completion without_bytes(const Command& command, wpl_status status) {
  return {status, command.peer, command.tag, 0, 0, nullptr, "", {}};
}

/// A part of a run cannot go back to its gate without the rest.
Proxy::Taken for_host(Proxy::Taken taken) {
  taken.command.flags &= ~std::uint32_t{Command::kMatchable};
  return taken;
}

}  // namespace

Proxy::Proxy(PortResources& port, const WindowTables& windows, Router& router)
    : port_(port),
      windows_(windows),
      router_(router),
      comm_(port.comm()),
      control_(*port.handle().control) {
  outstanding_.reserve(on_gpu::kSlots);
}

void Proxy::remember(const Allocation& allocation) {
  const std::lock_guard lock(allocations_mutex_);
  if (allocations_.size() == kMostAllocations && !allocations_.contains(allocation.id)) {
    allocations_.clear();
  }
  allocations_.insert_or_assign(allocation.id, allocation);
}

Allocation Proxy::remembered(std::uint64_t id) {
  const std::lock_guard lock(allocations_mutex_);
  const auto known = allocations_.find(id);
  return known != allocations_.end() ? known->second : Allocation{};
}

std::uint64_t Proxy::adopt(Request& request) {
  adopted_.emplace(last_id_ + 1, &request);
  return ++last_id_;
}

std::uint64_t Proxy::defer(Starter start, const LaunchCounter& counter, Run run) {
  // Freeing here lets malloc reuse the memory from this thread's cache.
  if (last_id_ % 8 == 0) {
    forget_launched();
  }
  deferred_.emplace(++last_id_, Deferred{std::move(start), run});
  if (counter.word != nullptr) {
    counted_.emplace_back(last_id_, counter);
  }
  return last_id_;
}

void Proxy::disown(std::uint64_t id) noexcept {
  adopted_.erase(id);
  deferred_.erase(id);
  std::erase_if(counted_, [&](const auto& each) { return each.first == id; });
}

void Proxy::forget(std::uint64_t id) noexcept {
  deferred_.erase(id);
  if (const auto entry = adopted_.extract(id)) {
    comm_.requests().redirect(*entry.mapped(), nullptr, nullptr, true);
  }
}

bool Proxy::is_refused(const Command& command) const noexcept {
  const auto found =
      command.verb == on_gpu::Verb::kCollective ? deferred_.find(command.value) : deferred_.end();
  return found != deferred_.end() && found->second.run == Run::kRefused;
}

void Proxy::forget_launched() {
  const auto first_pending = std::ranges::find_if(counted_, [](const auto& each) {
    return std::atomic_ref(*each.second.word).load(std::memory_order_acquire) < each.second.number;
  });
  if (first_pending != counted_.begin()) {
    // A kernel that timed out while this process was stopped has left its command.
    take_commands();
    std::for_each(counted_.begin(), first_pending,
                  [&](const auto& each) { deferred_.erase(each.first); });
    counted_.erase(counted_.begin(), first_pending);
  }
}

bool Proxy::poll() {
  const bool took = take_commands();
  const std::size_t ended = std::erase_if(outstanding_, [&](const Outstanding& each) {
    if (!each.request->ended()) {
      return false;
    }
    finish(each);
    return true;
  });
  return took || ended != 0;
}

bool Proxy::tend(Clock::time_point now) {
  forget_launched();
  bool active = false;
  for (Outstanding& each : outstanding_) {
    if (each.deadline && each.deadline->passed(now) && !each.request->ended()) {
      comm_.withdraw(*each.request, Error(WPL_ERR_TIMEOUT, "timed out after {}: {}",
                                          each.deadline->describe(), comm_.explain(*each.request)));
      each.deadline.reset();
      active = true;
    }
  }
  for (auto next = chains_.begin(); next != chains_.end();) {
    auto& [id, chain] = *next++;
    if (!chain.early.empty() && now - chain.moved > kLongestGap) {
      chain.next = chain.early.begin()->first;
      start_due(id, chain);
      active = true;
    }
  }
  return active;
}

// ---- Taking commands ---------------------------------------------------------------------------

bool Proxy::take_commands() {
  const std::uint64_t first = next_ticket_;
  while (next_ticket_ - first < on_gpu::kSlots) {
    const on_gpu::Word entry = std::atomic_ref(control_.commands[next_ticket_ % on_gpu::kSlots])
                                   .load(std::memory_order_acquire);
    if ((entry ^ (next_ticket_ + 1) << 16) >> 16 != 0) {
      break;
    }
    ++next_ticket_;
    const auto slot = static_cast<std::uint32_t>(entry % on_gpu::kSlots);
    const Taken taken{control_.slots[slot].command, slot};
    taken.command.chain.id != 0 ? take_in_turn(taken) : dispatch(taken);
  }
  return next_ticket_ != first;
}

void Proxy::take_in_turn(const Taken& taken) {
  const on_gpu::Chain& place = taken.command.chain;
  Chain& chain = chains_[place.id];
  if (place.position < chain.next) {  // The chain's previous run never posted its last commands.
    chain.next = 0;
  }
  if (!chain.early.emplace(place.position, taken).second) {
    dispatch(for_host(taken));  // Two launches of the group overlap, which is not allowed.
  }
  if (chain.next != 0 || (taken.command.flags & Command::kMatchable) == 0) {
    return start_due(place.id, chain);
  }
  chain.moved = Clock::now();
  if (chain.early.size() == place.length) {
    std::vector<Taken> run;
    for (const auto& [position, member] : chain.early) {
      run.push_back(member);
    }
    chains_.erase(place.id);
    router_.route(run);
  }
}

void Proxy::start_due(std::uint32_t id, Chain& chain) {
  chain.moved = Clock::now();
  while (!chain.early.empty() && chain.early.begin()->first == chain.next) {
    const Taken taken = chain.early.extract(chain.early.begin()).mapped();
    chain.next = static_cast<std::uint16_t>((chain.next + 1) % taken.command.chain.length);
    dispatch(for_host(taken));
  }
  if (chain.next == 0 && chain.early.empty()) {
    chains_.erase(id);
  }
}

// ---- Starting ----------------------------------------------------------------------------------

void Proxy::dispatch(const Taken& taken) {
  if (taken.command.verb == on_gpu::Verb::kList) [[unlikely]] {
    return start_list(taken);
  }
  taken.command.is_tagged() ? router_.route({&taken, 1}) : start(taken);
}

// The list's messages are not counted as detours. That count only keeps a stream's later messages
// from overtaking them, and the stream waits until the whole list has ended.
void Proxy::start_list(const Taken& taken) {
  const std::shared_ptr<const CommandList> list = lists_.begin(taken.command.value, taken.slot);
  if (!list) {
    return answer(taken.slot, without_bytes(taken.command, WPL_ERR_INVALID), false);
  }
  outstanding_.reserve(on_gpu::kSlots + lists_.count_unended());
  for (const CommandList::Member& member : list->members) {
    dispatch({member.command, taken.slot, &member});
  }
}

void Proxy::start(const Taken& taken) {
  const Command& command = taken.command;
  if (command.verb == on_gpu::Verb::kSkip) {
    return answer(taken.slot, without_bytes(command, WPL_ERR_INVALID), false);
  }
  const bool was_refused = is_refused(command);
  Request* request = nullptr;
  try {
    request = start_request(taken);
  } catch (const Error& error) {
    port_.failures().note(
        name_for_port(verb_of(command), command.peer, command.tag, command.channel), error,
        was_refused);
    return conclude(taken.slot, taken.listed, without_bytes(command, error.status()), false);
  }
  const bool lands_in_slot =
      (command.flags & Command::kInSlot) != 0 &&
      (command.verb == on_gpu::Verb::kReceive || command.verb == on_gpu::Verb::kGet);
  if (request == nullptr) {
    return conclude(taken.slot, taken.listed,
                    {WPL_OK, command.peer, 0, command.bytes, command.bytes, nullptr, "", {}},
                    lands_in_slot);
  }
  outstanding_.push_back({request, taken.slot, taken.listed, lands_in_slot, was_refused,
                          (command.flags & Command::kMatchable) != 0, command.chain, std::nullopt});
  // See await_start in proxy_commands.hpp.
  std::atomic_ref(control_.slots[taken.slot].started).store(1, std::memory_order_relaxed);
  if (command.timeout_us != 0 && !request->ended()) {
    outstanding_.back().deadline.emplace(Duration(command.timeout_us),
                                         Duration(std::min(command.waited_us, command.timeout_us)));
  }
}

// Returns null for an operation that is done.
Request* Proxy::start_request(const Taken& taken) {
  const Command& command = taken.command;
  if (command.verb == on_gpu::Verb::kWaitRequest) {
    const auto entry = adopted_.extract(command.tag);  // A graph's later replays find none.
    return entry ? entry.mapped() : nullptr;
  }
  if (command.verb == on_gpu::Verb::kCollective) {
    return &start_deferred(command);
  }
  comm_.check_rank(command.peer, command.verb == on_gpu::Verb::kReceive);
  return verb_of(command) <= Verb::kSend ? &start_message(taken) : start_access(taken);
}

Request& Proxy::start_deferred(const Command& command) {
  const auto found = deferred_.find(command.value);
  if (found == deferred_.end()) {
    throw Error(WPL_ERR_INVALID, "it was never enqueued");
  }
  return found->second.run == Run::kReplayed ? found->second.start(command)
                                             : deferred_.extract(found).mapped().start(command);
}

Request& Proxy::start_message(const Taken& taken) {
  const Command& command = taken.command;
  const bool is_send = command.verb == on_gpu::Verb::kSend;
  const Access access = is_send ? Access::kRead : Access::kWrite;
  if (command.channel != 0) {
    Channel& channel = comm_.hooks().find<ChannelTable>()->find(command.channel);
    return channel.start_for_proxy(buffer_of(taken, access, &channel), command.value);
  }
  if (is_send) {
    check_send_tag(command.tag);
  }
  return comm_.start({.is_send = is_send,
                      .peer = command.peer,
                      .tag = command.tag,
                      .buffer = buffer_of(taken, access, nullptr)});
}

Request* Proxy::start_access(const Taken& taken) {
  const Command& command = taken.command;
  RmaParams order;
  order.verb = verb_of(command);
  order.peer = command.peer;
  if (command.signal_window != 0) {
    order.window = &windows_.find(command.signal_window);
    order.change = {
        &order.window->require(command.peer, true), command.signal_offset,
        command.how == WPL_ATOMIC_ADD ? WordUpdate::Kind::kAdd : WordUpdate::Kind::kSwap,
        command.value};
  }
  if (order.verb != Verb::kAtomic || order.window == nullptr) {
    order.window = &windows_.find(command.window);
    order.offset = command.offset;
    order.buffer =
        buffer_of(taken, order.verb == Verb::kPut ? Access::kRead : Access::kWrite, nullptr);
  }
  return comm_.start(order, nullptr, nullptr, false);
}

Buffer Proxy::buffer_of(const Taken& taken, Access access, const Channel* channel) {
  const Command& command = taken.command;
  auto* const payload = reinterpret_cast<std::byte*>(control_.slots[taken.slot].payload);
  if ((command.flags & Command::kInSlot) != 0) [[likely]] {
    return {payload, std::min(command.bytes, on_gpu::kSlotBytes), kHost, {}};
  }
  if ((command.flags & Command::kOnHost) != 0) {
    return comm_.locator().locate(command.data, command.bytes, access, WPL_MEMORY_HOST);
  }
  const wpl_piece whole{command.data, command.bytes};
  const std::span<const wpl_piece> pieces =
      (command.flags & Command::kListed) != 0
          ? std::span(reinterpret_cast<const wpl_piece*>(payload),
                      std::min<std::size_t>(command.pieces, WPL_MAX_SLICES))
          : std::span(&whole, 1);
  Buffer buffer{reinterpret_cast<std::byte*>(command.data), 0, port_.device(), {}};
  for (const wpl_piece piece : pieces) {
    if (piece.bytes == 0) {
      continue;
    }
    auto* const data = static_cast<std::byte*>(piece.data);
    const Allocation allocation = locate({data, piece.bytes}, taken, access, channel);
    if (allocation.device == kHost && pieces.size() == 1) {  // A kernel's pinned buffer.
      return {data, piece.bytes, kHost, {}};
    }
    if (allocation.device != port_.device()) {
      throw Error(WPL_ERR_INVALID, "the buffer is on another GPU than the port");
    }
    buffer.pieces.push_back({data, piece.bytes, buffer.bytes, allocation});
    buffer.bytes += piece.bytes;
  }
  return buffer;
}

Allocation Proxy::locate(std::span<std::byte> range, const Taken& taken, Access access,
                         const Channel* channel) {
  if (channel != nullptr) {
    for (const Piece& region : channel->buffers()) {
      if (holds(region.allocation, range)) {
        return region.allocation;
      }
    }
  }
  if (const Allocation known =
          taken.listed != nullptr ? taken.listed->allocation : remembered(taken.command.allocation);
      holds(known, range)) {
    return known;
  }
  try {
    const Buffer found =
        port_.locator().locate(range.data(), range.size(), access, WPL_MEMORY_AUTO);
    return found.allocation();
  } catch (const Error& error) {
    if (error.status() != WPL_ERR_UNSUPPORTED) {
      throw;
    }
    // The driver is busy. Call the buffer an allocation that nobody can map, so that it is staged.
    return {port_.device(), range.data(), range.size(),
            std::uint64_t{1} << 63 | ++unknown_allocations_};
  }
}

// ---- Answering ---------------------------------------------------------------------------------

void Proxy::retry(const Taken& taken) noexcept {
  answer(taken.slot, without_bytes(taken.command, WPL_PENDING), false);
}

// A run can try the gate again only if none of its receives has been matched.
std::vector<std::uint32_t> Proxy::retryable_slots(int source) const {
  std::map<std::uint32_t, std::vector<std::uint32_t>> runs;
  std::vector<std::uint32_t> slots;
  for (const Outstanding& each : outstanding_) {
    if (each.is_matchable && each.request->stage() == Stage::kPosted &&
        each.request->peer == source) {
      std::vector<std::uint32_t>& run = runs[each.run.id];
      run.push_back(each.slot);
      if (run.size() >= each.run.length) {
        std::ranges::copy(std::exchange(run, {}), std::back_inserter(slots));
      }
    }
  }
  return slots;
}

void Proxy::retry_posted(int source) {
  const Error moved(WPL_ERR_CANCELLED, "the GPU has taken it over");
  const std::vector<std::uint32_t> slots = retryable_slots(source);
  std::erase_if(outstanding_, [&](const Outstanding& each) {
    if (std::ranges::count(slots, each.slot) == 0) {
      return false;
    }
    comm_.withdraw(*each.request, moved);
    comm_.requests().release(*each.request);
    retry({control_.slots[each.slot].command, each.slot});
    return true;
  });
}

bool Proxy::has_posted_before_pair(int source) const noexcept {
  return std::ranges::any_of(outstanding_, [&](const Outstanding& each) {
    return each.request->stage() == Stage::kPosted && each.request->peer == source &&
           (control_.slots[each.slot].command.flags & Command::kBeforePair) != 0;
  });
}

void Proxy::finish(const Outstanding& ended) {
  Request& request = *ended.request;
  const wpl_completion& result = request.result;
  if (request.failure) {
    port_.failures().note(name_for_port(request.verb(), result.peer, result.tag, request.channel),
                          *request.failure, ended.is_refused);
  }
  conclude(ended.slot, ended.listed, result, ended.lands_in_slot);
  comm_.requests().release(request);
}

void Proxy::conclude(std::uint32_t slot, const CommandList::Member* listed,
                     const wpl_completion& result, bool lands_in_slot) noexcept {
  if (listed == nullptr) [[likely]] {
    answer(slot, result, lands_in_slot);
  } else if (const std::optional<std::size_t> failed = lists_.end_member(slot, *listed, result)) {
    wpl_completion whole = without_bytes(control_.slots[slot].command, WPL_OK);
    whole.bytes = whole.message_bytes = *failed;
    answer(slot, whole, false);
  }
}

void Proxy::answer(std::uint32_t slot, wpl_completion result, bool lands_in_slot) noexcept {
  on_gpu::Slot& place = control_.slots[slot];
  if (place.command.verb == on_gpu::Verb::kCollective) {
    result.tag = comm_.state().collective_order(kStreamCollectiveSpace).history();
  }
  std::atomic_ref(place.started).store(0, std::memory_order_relaxed);
  place.tag = result.tag;
  place.bytes = result.bytes;
  place.message_bytes = result.message_bytes;
  if (lands_in_slot) {
    std::array<std::uint32_t, 2> halves{};
    std::memcpy(halves.data(), place.payload, sizeof halves);
    std::atomic_ref(place.first)
        .store(on_gpu::Slot::kPresent | halves[0], std::memory_order_relaxed);
    std::atomic_ref(place.second)
        .store(on_gpu::Slot::kPresent | halves[1], std::memory_order_relaxed);
  }
  const std::uint64_t bytes = std::min(result.bytes, on_gpu::Answer::kMostBytes);
  const on_gpu::Answer answer{
      result.status, result.peer, bytes,
      result.tag != place.command.tag || result.bytes != bytes || result.message_bytes != bytes};
  // The matching acquire is in Answered::attempt.
  std::atomic_ref(place.answer).store(answer.pack(), std::memory_order_release);
}

}  // namespace wpl
