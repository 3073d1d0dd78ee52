#include "queues.hpp"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "error.hpp"

namespace mp {
namespace {

constexpr uint64_t kMessageTag = 0;

/// Nobody sends it. Its receive fails when the peer is lost, even if nothing else is in flight.
constexpr uint64_t kVigilTag = 1;

/// A handle is a mark that no pointer has, 16 bits of queue, and a number.
constexpr unsigned kNumberBits = 46;
constexpr uint64_t kHandleMark = uint64_t{1} << 63;

/// Each count has a cache line, so that the GPU's polling of one does not slow the others.
constexpr size_t kCountBytes = 64;

/// As through the port, a message this short is staged and so never depends on a mapping. Those of
/// freed memory stay open while kernels may be waiting, and each attempt to map behind one is slow.
constexpr size_t kStagedBytes = 4096;

const char* name_of(wpl_verb verb) {
  constexpr std::array kNames{"send to", "receive from", "put to", "get from"};
  return kNames.at(verb - WPL_VERB_SEND);
}

std::string name_of(const Work& work) { return text("%s rank %d", name_of(work.verb), work.peer); }

bool is_chosen_by_gpu(const Work& work) {
  return work.choice.ptr_to_size != nullptr || work.choice.ptr_to_lkey != nullptr ||
         work.choice.ptr_to_addr != nullptr;
}

wpl_status start_message(wpl_comm* comm, const Work& work, wpl_queue* queue, void* cookie) {
  wpl_op_options options{};
  options.struct_bytes = sizeof options;
  options.pieces = work.pieces.empty() ? nullptr : work.pieces.data();
  options.piece_count = work.pieces.size();
  options.queue = queue;
  options.cookie = cookie;
  const auto [data, bytes] = work.buffer;
  if (work.verb == WPL_VERB_SEND && work.pieces.empty() && bytes <= kStagedBytes) {
    options.protocol = WPL_PROTOCOL_BUFFERED;
  }
  return work.verb == WPL_VERB_SEND
             ? wpl_isend(comm, data, bytes, work.peer, kMessageTag, &options, nullptr)
             : wpl_irecv(comm, data, bytes, work.peer, kMessageTag, &options, nullptr);
}

wpl_status start_access(Work& work, wpl_queue* queue, void* cookie) {
  wpl_access_options options{};
  options.struct_bytes = sizeof options;
  options.queue = queue;
  options.cookie = cookie;
  void* const data = work.inlined.empty() ? work.buffer.data : work.inlined.data();
  const size_t bytes = work.buffer.bytes;
  return work.verb == WPL_VERB_PUT
             ? wpl_iput(work.window, data, bytes, work.peer, work.offset, &options, nullptr)
             : wpl_iget(work.window, data, bytes, work.peer, work.offset, &options, nullptr);
}

}  // namespace

// Acquires from detail::publish, and from take_completions.
bool Queues::Awaited::has_come() const {
  return std::atomic_ref(*const_cast<uint64_t*>(word)).load(std::memory_order_acquire) >= value;
}

size_t Queues::bytes_to_share(size_t peers) {
  return kBells * sizeof(detail::Bell) + 2 * peers * kCountBytes;
}

Queues::Queues(wpl_comm* comm, wpl_queue* completions, std::span<const int> peers, void* shared,
               const Registrations& registrations)
    : comm_(comm), completions_(completions), registrations_(registrations) {
  auto* const bells = static_cast<detail::Bell*>(shared);
  for (size_t i = 0; i < kBells; ++i) {
    free_bells_.push_back(bells + i);
  }
  wpl_op_options vigil{};
  vigil.struct_bytes = sizeof vigil;
  vigil.queue = completions;
  auto* count = reinterpret_cast<uint64_t*>(bells + kBells);
  queues_.reserve(2 * peers.size());
  for (const int peer : peers) {
    if (!send_queue_of_.emplace(peer, queues_.size()).second) {
      continue;
    }
    for (const bool receives : {false, true}) {
      queues_.push_back({peer, receives, count});
      count += kCountBytes / sizeof *count;
    }
    check(wpl_irecv(comm, nullptr, 0, peer, kVigilTag, &vigil, nullptr));
  }
}

// ---- Requests ----------------------------------------------------------------------------------

mp_request_t Queues::handle_of(Place place) {
  return reinterpret_cast<mp_request_t>(kHandleMark | place.queue << kNumberBits | place.number);
}

Queues::Place Queues::place_of(mp_request_t request) const {
  const uint64_t bits = reinterpret_cast<uintptr_t>(request) ^ kHandleMark;
  const Place place{bits >> kNumberBits, bits % (uint64_t{1} << kNumberBits)};
  if (place.queue >= queues_.size() || place.number == 0 ||
      place.number > *queues_[place.queue].ended + queues_[place.queue].operations.size()) {
    throw Refusal(text("the request is %p, which no call has made", static_cast<void*>(request)));
  }
  return place;
}

const Queues::Operation* Queues::find(mp_request_t request) const {
  const Place place = place_of(request);
  const Queue& queue = queues_[place.queue];
  return place.number > *queue.ended ? &queue.operations[place.number - *queue.ended - 1] : nullptr;
}

bool Queues::is_prepared(mp_request_t request) const {
  const Operation* const operation = find(request);
  return operation != nullptr && operation->stage == Stage::kPrepared;
}

int Queues::peer_of(mp_request_t request) const { return queues_[place_of(request).queue].peer; }

bool Queues::is_receive(mp_request_t request) const {
  return queues_[place_of(request).queue].receives;
}

mp_request_t Queues::add(Work work, bool is_prepared) {
  const auto found = send_queue_of_.find(work.peer);
  if (found == send_queue_of_.end()) {
    throw Refusal(text("rank %d is not one of the peers that mp_init was given", work.peer));
  }
  const size_t index = found->second + (work.verb == WPL_VERB_RECV ? 1 : 0);
  Queue& queue = queues_[index];
  queue.operations.push_back(
      {std::move(work), is_prepared ? Stage::kPrepared : Stage::kDue, &queue});
  const mp_request_t request = handle_of({index, *queue.ended + queue.operations.size()});
  start_due(queue);
  return request;
}

void Queues::retract(mp_request_t request) {
  queues_[place_of(request).queue].operations.pop_back();
}

Queues::Awaited Queues::end_of(mp_request_t request) const {
  const Place place = place_of(request);
  return {queues_[place.queue].ended, place.number};
}

std::optional<Queues::Awaited> Queues::next_awaited(mp_request_t request) {
  if (const Awaited end = end_of(request); !end.has_come()) {
    return end;
  }
  for (auto found = signals_.find(request); found != signals_.end();
       found = signals_.find(request)) {
    if (!found->second.awaited().has_come()) {
      return found->second.awaited();
    }
    free_bells_.push_back(found->second.bell);
    signals_.erase(found);
  }
  return std::nullopt;
}

// No operation is passed twice, since a wait may name thousands while the GPU's sends are held up.
void Queues::check_can_end(mp_request_t request) {
  const Place place = place_of(request);
  Queue& queue = queues_[place.queue];
  queue.posted = std::max(queue.posted, *queue.ended);
  for (; queue.posted < place.number; ++queue.posted) {
    const Operation& operation = queue.operations[queue.posted - *queue.ended];
    if (operation.stage == Stage::kPrepared) {
      const bool is_itself = queue.posted + 1 == place.number;
      throw Refusal(text("%s %s has been prepared but not posted",
                         is_itself ? "the" : "it cannot end, since an earlier",
                         name_of(operation.work).c_str()));
    }
  }
}

std::vector<mp_request_t> Queues::users_of(const wpl_window* window) const {
  std::vector<mp_request_t> users;
  for (size_t index = 0; index < queues_.size(); ++index) {
    const Queue& queue = queues_[index];
    const auto last = std::find_if(queue.operations.rbegin(), queue.operations.rend(),
                                   [&](const auto& each) { return each.work.window == window; });
    if (const auto count = static_cast<size_t>(queue.operations.rend() - last); count != 0) {
      users.push_back(handle_of({index, *queue.ended + count}));
    }
  }
  return users;
}

std::string Queues::describe(mp_request_t request) const {
  const Operation* const operation = find(request);
  if (operation == nullptr) {
    return text("a request with rank %d, whose wait on the GPU has not signalled",
                peer_of(request));
  }
  const Stage stage = operation->stage;
  return name_of(operation->work) + (stage == Stage::kArmed     ? ", which the GPU has not started"
                                     : stage == Stage::kStarted ? ""
                                                                : ", behind an earlier operation");
}

// ---- The GPU's steps ---------------------------------------------------------------------------

std::vector<Step> Queues::arm(std::span<const Order> orders, const warpline::device::Port* port) {
  check_orders(orders);
  std::vector<Step> steps;
  steps.reserve(orders.size());
  for (const Order& order : orders) {
    Step& step = steps.emplace_back(Step{order.action, order.condition, {}});
    if (order.action == Action::kSend) {
      step.send = arm_send(order.request);
    } else if (order.action == Action::kWait) {
      step.wait = arm_wait(order.request, port);
    } else {
      step.word = {order.word, order.value, port};
    }
  }
  return steps;
}

void Queues::check_orders(std::span<const Order> orders) {
  std::unordered_set<mp_request_t> posted;
  size_t bells = 0;
  for (const auto& [action, request, word, value, condition] : orders) {
    if (action == Action::kSend && (!is_prepared(request) || !posted.insert(request).second)) {
      throw Refusal("the request was not prepared, or has been posted already");
    }
    if (action == Action::kWait && is_prepared(request) && !posted.contains(request)) {
      throw Refusal(
          text("the %s has been prepared but not posted", name_of(find(request)->work).c_str()));
    }
    bells += word == nullptr ? 1 : 0;
  }
  reserve_bells(bells);
}

// The host need not wait for a request, so nothing else takes back the bells of some signals.
void Queues::reserve_bells(size_t count) {
  if (free_bells_.size() >= count) {
    return;
  }
  std::erase_if(signals_, [&](const auto& entry) {
    const bool is_over = entry.second.awaited().has_come();
    if (is_over) {
      free_bells_.push_back(entry.second.bell);
    }
    return is_over;
  });
  if (free_bells_.size() < count) {
    throw Refusal(text("at most %zu sends and waits can be waiting for the GPU", kBells));
  }
}

Queues::Ticket Queues::take_ticket() {
  const Ticket ticket{free_bells_.front(), ++last_ticket_};
  free_bells_.pop_front();
  return ticket;
}

mlx5::send_desc_t Queues::arm_send(mp_request_t request) {
  auto& operation = const_cast<Operation&>(*find(request));
  const Work& work = operation.work;
  const Ticket ticket = take_ticket();
  ticket.bell->address = 0;
  ticket.bell->size = static_cast<uint32_t>(work.buffer.bytes);
  ticket.bell->key = 0;
  operation.ticket = ticket;
  operation.stage = Stage::kArmed;
  return {ticket.bell, ticket.number, work.choice.ptr_to_size, work.choice.ptr_to_lkey,
          work.choice.ptr_to_addr};
}

mlx5::wait_desc_t Queues::arm_wait(mp_request_t request, const warpline::device::Port* port) {
  const Awaited end = end_of(request);
  const Ticket ticket = take_ticket();
  signals_.emplace(request, ticket);
  return {end.word, end.value, ticket.bell, ticket.number, port};
}

// ---- Starting and ending -----------------------------------------------------------------------

bool Queues::advance() {
  bool active = take_completions();
  for (Queue& queue : queues_) {
    active |= start_due(queue);
  }
  return active;
}

void Queues::check_port() const {
  if (wpl_port_status(comm_, 0) != WPL_OK) {
    throw Failure{wpl_last_error()};
  }
}

// Warpline orders only messages with each other, so a put or a get runs alone.
bool Queues::start_due(Queue& queue) {
  const size_t before = queue.started;
  for (; queue.started < queue.operations.size(); ++queue.started) {
    Operation& next = queue.operations[queue.started];
    if (next.stage == Stage::kArmed && next.ticket.awaited().has_come()) {
      answer_bell(next);
    }
    const bool must_wait = queue.started != 0 && (next.work.window != nullptr ||
                                                  queue.operations.front().work.window != nullptr);
    if (next.stage != Stage::kDue || must_wait) {
      break;
    }
    start(next);
  }
  return queue.started != before;
}

void Queues::answer_bell(Operation& operation) {
  check_port();  // A stream goes on after a failed wait, and would send what it never received.
  Work& work = operation.work;
  if (is_chosen_by_gpu(work)) {
    const detail::Bell& bell = *operation.ticket.bell;
    work.buffer.data = bell.address != 0 ? reinterpret_cast<void*>(bell.address) : work.buffer.data;
    work.buffer.bytes = bell.size;
    try {
      registrations_.check_holds(bell.key != 0 ? bell.key : work.key, work.buffer);
    } catch (const Refusal& refusal) {
      throw Failure{name_of(work) + ", as its send info has it: " + refusal.what()};
    }
  }
  free_bells_.push_back(operation.ticket.bell);
  operation.stage = Stage::kDue;
}

void Queues::start(Operation& operation) {
  Work& work = operation.work;
  const wpl_status status = work.window != nullptr
                                ? start_access(work, completions_, &operation)
                                : start_message(comm_, work, completions_, &operation);
  if (status != WPL_OK) {
    throw Failure{wpl_last_error()};
  }
  operation.stage = Stage::kStarted;
}

bool Queues::take_completions() {
  std::array<wpl_completion, 16> batch;
  size_t count = 0;
  if (wpl_queue_wait(completions_, batch.data(), batch.size(), WPL_NO_WAIT, &count) < 0) {
    throw Failure{wpl_last_error()};
  }
  for (const wpl_completion& completion : std::span(batch).first(count)) {
    auto* const operation = static_cast<Operation*>(completion.cookie);
    if (completion.status != WPL_OK || operation == nullptr) {
      const std::string why = wpl_last_error();
      // The vigil's text begins by naming its receive, which the application never asked for.
      throw Failure{operation != nullptr ? why : why.substr(why.find(": ") + 2)};
    }
    operation->stage = Stage::kEnded;
    Queue& queue = *operation->queue;
    for (; queue.started != 0 && queue.operations.front().stage == Stage::kEnded; --queue.started) {
      queue.operations.pop_front();
      // Released to Awaited::has_come, and to the GPU's detail::await.
      std::atomic_ref(*queue.ended).store(*queue.ended + 1, std::memory_order_release);
    }
  }
  return count != 0;
}

}  // namespace mp
