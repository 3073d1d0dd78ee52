#include "coll/host/executor.hpp"

namespace wpl::coll {
namespace {

StageInfo plan_alone(const Task& task, std::uint64_t /*stage*/, Plan& plan) {
  const Call& call = task.call;
  if (call.signature.premultiplies()) {
    plan.premultiply({call.output, call.input, call.arithmetic_count()});
  } else {
    plan.copy(call.output, call.input, call.output.bytes);
  }
  return {"collective/direct", true};
}

Algorithm& algorithm_for(const Signature& signature, int size) {
  if (size == 1 && signature.reduces()) {
    return plan_alone;
  }
  switch (signature.kind) {
    case WPL_COLLECTIVE_BROADCAST:
      return plan_broadcast;
    case WPL_COLLECTIVE_REDUCE:
    case WPL_COLLECTIVE_ALLREDUCE:
      return plan_allreduce;
    case WPL_COLLECTIVE_REDUCE_SCATTER:
      return plan_reduce_scatter;
    case WPL_COLLECTIVE_GATHER:
    case WPL_COLLECTIVE_SCATTER:
      return plan_gather;
    case WPL_COLLECTIVE_ALLGATHER:
      return plan_allgather;
    default:
      return plan_alltoall;
  }
}

}  // namespace

Executor::Executor(Comm& comm, Space space, const Topology& topology)
    : comm_(comm),
      space_(space),
      order_(comm.state().collective_order(space)),
      topology_(topology),
      gpu_scratch_bytes_(GpuReducer::scratch_bytes(comm, space)) {}

void Executor::begin(const Call& call, std::uint8_t flags, GpuReducer* reducer) {
  call_ = &call;
  flags_ = flags;
  reducer_ = reducer;
  next_stage_ = 0;
  failures_seen_ = comm_.requests().failures();
  plan_stage();
}

std::vector<int> Executor::partners(const Call& call) const {
  if (call.signature.is_empty()) {
    return {};
  }
  Plan plan;
  plan.clear({}, comm_.rank());
  std::vector<std::uint64_t> state;
  algorithm_for(call.signature, comm_.size())({call, topology_, 0, state, gpu_scratch_bytes_}, 0,
                                              plan);
  std::vector<int> ranks;
  for (const std::vector<Plan::Message>* messages : {&plan.receives, &plan.sends}) {
    for (const Plan::Message& message : *messages) {
      ranks.push_back(message.peer);
    }
  }
  return ranks;
}

// ---- Stages ------------------------------------------------------------------------------------

void Executor::plan_stage() {
  requests_.clear();
  reaped_ = step_ = reduced_ = 0;
  for (bool has_room = false; !has_room;) {
    plan_.clear(reducer_ != nullptr ? Place(reducer_->scratch()) : Place(host_scratch_.get()),
                comm_.rank());
    const StageInfo stage = algorithm_for(call_->signature, comm_.size())(
        {*call_, topology_, flags_, state_, gpu_scratch_bytes_}, next_stage_, plan_);
    path_ = stage.path;
    is_last_stage_ = stage.is_last;
    if (plan_.scratch_bytes() > (reducer_ != nullptr ? gpu_scratch_bytes_ : kScratchBytes)) {
      throw Error(WPL_ERR_RESOURCE, "it has too many ranks for its scratch memory");
    }
    has_room = reducer_ != nullptr || plan_.scratch_bytes() <= host_scratch_bytes_;
    if (!has_room) {
      host_scratch_ = std::make_unique_for_overwrite<std::byte[]>(plan_.scratch_bytes());  // NOLINT
      host_scratch_bytes_ = plan_.scratch_bytes();
    }
  }
  ++next_stage_;
  requests_.resize(plan_.receives.size() + plan_.sends.size());
  for (std::size_t i = 0; i < plan_.receives.size(); ++i) {
    requests_[i] = start(false, plan_.receives[i]);
  }
}

Request* Executor::start(bool is_send, const Plan::Message& message) {
  Buffer buffer{message.place.data(), message.bytes, kHost, {}};
  if (message.bytes == 0) {
    return nullptr;
  }
  if (const Allocation* const allocation = message.place.allocation) {
    buffer.device = allocation->device;
    buffer.pieces.push_back({buffer.data, buffer.bytes, 0, *allocation});
  } else if (is_send && comm_.sender().try_send_now(space_, message.peer, order_.current(),
                                                    buffer.data, buffer.bytes)) {
    return nullptr;
  }
  return &comm_.start({.is_send = is_send,
                       .space = space_,
                       .peer = message.peer,
                       .tag = order_.current(),
                       .buffer = std::move(buffer)});
}

Progress Executor::advance() {
  Progress progress = Progress::kWaiting;
  for (;; plan_stage()) {
    const std::size_t reduced = reduced_;
    for (; step_ < plan_.steps.size() && try_step(plan_.steps[step_]); ++step_) {
      progress = Progress::kMoved;
    }
    if (step_ < plan_.steps.size() || !try_reap_all()) {
      check_failures();
      return reduced_ != reduced ? Progress::kMoved : progress;
    }
    if (is_last_stage_) {
      return Progress::kEnded;
    }
    progress = Progress::kMoved;
  }
}

// ---- Steps -------------------------------------------------------------------------------------

bool Executor::try_step(const Plan::Step& step) {
  const std::size_t send = plan_.receives.size() + step.index;
  switch (step.kind) {
    case Plan::Step::kSend:
      requests_[send] = start(true, plan_.sends[step.index]);
      return true;
    case Plan::Step::kAwaitReceive:
      return try_reap(requests_[step.index]);
    case Plan::Step::kAwaitSend:
      return try_reap(requests_[send]);
    case Plan::Step::kCopy: {
      const Plan::HostCopy& copy = plan_.copies[step.index];
      std::memcpy(copy.to, copy.from, copy.bytes);
      return true;
    }
    case Plan::Step::kPremultiply:
      return try_premultiply(plan_.premultiplications[step.index]);
    default:
      return try_reduce(plan_.reductions[step.index]);
  }
}

bool Executor::try_premultiply(const Premultiply& premultiply) {
  if (reducer_ == nullptr) {
    call_->arithmetic->premultiply(premultiply.to.data(), premultiply.from.data(),
                                   premultiply.count, call_->factor.bits);
  } else if (std::exchange(reduced_, 1) == 0) {
    reducer_->start(premultiply, *call_);
  }
  return try_finish_arithmetic();
}

bool Executor::try_reduce(const Reduce& reduce) {
  while (reduced_ < reduce.receives) {
    if (!try_reap(requests_[reduce.first_receive + reduced_])) {
      return false;
    }
    if (reducer_ == nullptr) {
      reduce_on_host(reduce, (reduce.first.place + reduced_ * reduce.stride).data());
    } else if (++reduced_ == reduce.receives) {
      reducer_->start(reduce, call_->signature, comm_.size());
    }
  }
  return try_finish_arithmetic();
}

bool Executor::try_finish_arithmetic() {
  if (reducer_ != nullptr && !reducer_->try_finish()) {
    awaited_ = nullptr;
    return false;
  }
  reduced_ = 0;
  return true;
}

void Executor::reduce_on_host(const Reduce& reduce, const std::byte* received) noexcept {
  const Arithmetic& arithmetic = *call_->arithmetic;
  const bool to_has_room = reduce.to.is_partial || arithmetic.widen == nullptr;
  const Values between{to_has_room ? reduce.to.place : reduce.between, true};
  const Values from = reduced_ == 0 ? reduce.own : between;
  const Values to = ++reduced_ == reduce.receives ? reduce.to : between;
  arithmetic.reduce({to.place.data(), to.is_partial}, {from.place.data(), from.is_partial},
                    {received, reduce.first.is_partial}, reduce.count, comm_.size());
}

bool Executor::try_take(const Request& receive, std::span<const std::byte> message) noexcept {
  if (step_ == plan_.steps.size() || plan_.steps[step_].kind != Plan::Step::kReduce) {
    return false;
  }
  const Reduce& reduce = plan_.reductions[plan_.steps[step_].index];
  if (reduced_ == reduce.receives || requests_[reduce.first_receive + reduced_] != &receive ||
      message.size() != receive.buffer.bytes) {
    return false;
  }
  reduce_on_host(reduce, message.data());
  return true;
}

// ---- Requests ----------------------------------------------------------------------------------

bool Executor::try_reap(Request*& request) {
  if (request == nullptr) {
    return true;
  }
  if (!request->ended()) {
    awaited_ = request;
    return false;
  }
  if (request->failure) {
    throw Error(*request->failure);
  }
  if (request->result.message_bytes != request->buffer.bytes) {
    throw Error(WPL_ERR_PROTOCOL, "rank {} sent {} bytes where {} belong", request->peer,
                request->result.message_bytes, request->buffer.bytes);
  }
  comm_.requests().release(*std::exchange(request, nullptr));
  return true;
}

bool Executor::try_reap_all() {
  while (reaped_ < requests_.size() && try_reap(requests_[reaped_])) {
    ++reaped_;
  }
  return reaped_ == requests_.size();
}

// Every request is checked, since the awaited one may depend on another that has failed.
void Executor::check_failures() {
  const std::uint64_t failures = comm_.requests().failures();
  if (std::exchange(failures_seen_, failures) == failures) {
    return;
  }
  for (const Request* request : requests_) {
    if (request != nullptr && request->ended() && request->failure) {
      throw Error(*request->failure);
    }
  }
}

void Executor::withdraw(const Error& why) noexcept {
  step_ = plan_.steps.size();
  for (Request* request : requests_) {
    if (request != nullptr) {
      comm_.withdraw(*request, why);
    }
  }
}

bool Executor::try_drain() noexcept {
  for (; !requests_.empty(); requests_.pop_back()) {
    if (Request* const request = requests_.back()) {
      if (!request->ended()) {
        return false;
      }
      comm_.requests().release(*request);
    }
  }
  return reducer_ == nullptr || reducer_->try_drain();
}

std::string Executor::explain() const {
  if (awaited_ == nullptr) {
    return "a reduction on the GPU has not finished";
  }
  return fmt::format("it waits {} rank {}: {}", awaited_->is_send ? "to send to" : "for",
                     awaited_->peer, comm_.explain(*awaited_));
}

}  // namespace wpl::coll
