// A round's operations, and how the host starts them and waits for them.
#include <algorithm>

#include "chaos/player.hpp"
#include "harness/requests.hpp"

namespace suite::chaos {
namespace {

wpl_operation operation_on(wpl_verb verb, int peer, std::span<std::byte> buffer) {
  wpl_operation operation{};
  operation.struct_bytes = sizeof operation;
  operation.verb = verb;
  operation.peer = peer;
  operation.data = buffer.data();
  operation.bytes = buffer.size();
  return operation;
}

}  // namespace

Player::Task& Player::add_task(const Message& message) {
  const bool sends = message.from == rank_;
  const int peer = sends ? message.to : message.from;
  Payload& buffer =
      buffers_.emplace_back(message.bytes, sends ? message.from_memory : message.to_memory);
  Task& task = tasks_.emplace_back(
      Task{.name = fmt::format("message {} of {} bytes from {} ({}) to {} ({})", message.number,
                               message.bytes, message.from, name(message.from_memory), message.to,
                               name(message.to_memory)),
           .operation = operation_on(sends ? WPL_VERB_SEND : WPL_VERB_RECV,
                                     !sends && message.is_from_any ? kAnySource : peer, buffer),
           .peer = peer,
           .protocol = message.protocol,
           .buffer = &buffer});
  task.operation.tag = message.tag;
  if (sends) {
    buffer.fill(message.number);
  } else {
    task.check = [&buffer, &message] { buffer.expect(message.number); };
  }
  return task;
}

Player::Task& Player::add_task(const Access& access) {
  const bool adds = access.verb == Access::kAdd;
  Payload& buffer = adds ? buffers_.emplace_back(sizeof(std::uint64_t))
                         : buffers_.emplace_back(access.bytes, access.memory);
  Task& task = tasks_.emplace_back(
      Task{.name = fmt::format("access {} of kind {} and {} bytes ({}) to rank {}", access.number,
                               +access.verb, buffer.size(), name(access.memory), access.to),
           .operation = operation_on(0, access.to, buffer),
           .peer = access.to,
           .buffer = &buffer});
  task.operation.window = windows_[access.to];
  task.operation.offset = access.offset;
  if (adds) {
    task.check = [&buffer, &access] {
      EXPECT_EQ(*reinterpret_cast<const std::uint64_t*>(buffer.data()), access.number);
    };
  } else if (access.verb == Access::kGet) {
    task.operation.verb = WPL_VERB_GET;
    task.check = [&buffer, &access] {
      buffer.expect_part(access.to, access.bytes, access.offset - kPatternOffset);
    };
  } else {
    buffer.fill(access.number);
    task.operation.verb = WPL_VERB_PUT;
    task.operation.signal_window = windows_[access.to];
    task.operation.signal_offset = access.signal_offset;
    task.operation.signal_value = 1;
  }
  return task;
}

Player::Task& Player::add_wait(const Access& put) {
  Task& task = tasks_.emplace_back(
      Task{.name = fmt::format("the wait for put {} from rank {}", put.number, put.from),
           .operation =
               operation_on(WPL_VERB_WAIT_WORD, put.from, exposed_.subspan(put.signal_offset, 0)),
           .peer = put.from,
           .check = [this, &put] {
             memory(part_.region_memory)
                 .read(exposed_.subspan(put.offset, put.bytes), [&](std::span<std::byte> image) {
                   EXPECT_EQ(match_pattern(image, put.number), put.bytes) << "put " << put.number;
                 });
           }});
  task.operation.value = 1;
  return task;
}

std::vector<Player::Task*> Player::list_tasks(const Round& round) {
  std::vector<Task*> list;
  for (const Access& access : round.accesses) {
    if (access.from == rank_ && windows_[access.to] != nullptr) {
      list.push_back(&add_task(access));
    }
  }
  for (const Message& message : round.messages) {
    if (message.from == rank_ || message.to == rank_) {
      list.push_back(&add_task(message));
    }
  }
  if (round.manners[rank_].receives_late) {
    std::stable_partition(list.begin(), list.end(),
                          [](Task* task) { return task->operation.verb != WPL_VERB_RECV; });
  }
  for (const Access& access : round.accesses) {
    if (access.to == rank_ && access.verb == Access::kPut) {
      list.push_back(&add_wait(access));
    }
  }
  return list;
}

void Player::play(const Round& round) {
  const Round::Manner manner = round.manners[rank_];
  const std::vector<Task*> tasks = list_tasks(round);
  Trial* const trial =
      round.collective ? &trials_.emplace_back(*round.collective, rank_, era_.size()) : nullptr;
  Batch batch;
  batch.requests.reserve(tasks.size() + 1);
  saboteur_.watch(&batch.requests);
  if (trial != nullptr && round.runs_on_stream == 0) {
    start(tasks_.emplace_back(Task{.name = round.collective->name(),
                                   .check = [trial] { trial->check(); },
                                   .is_collective = true}),
          batch);
  }
  std::vector<Task*> for_gpu;
  bool is_late = manner.receives_late;
  for (Task* task : tasks) {
    const wpl_verb verb = task->operation.verb;
    const bool gpu_can =
        verb == WPL_VERB_WAIT_WORD ? part_.region_memory != Kind::kHost : verb != 0;
    if (verb == WPL_VERB_RECV && std::exchange(is_late, false)) {
      wpl_probe(comm_, kAnySource, 0, us(1ms), nullptr);
    }
    if (manner.starter != Starter::kHost && gpu_can) {
      for_gpu.push_back(task);
    } else if (verb == WPL_VERB_WAIT_WORD) {
      batch.waits.push_back(task);
    } else {
      start(*task, batch);
    }
  }
  if (manner.goes_away && for_gpu.empty()) {
    stay_away(batch);
  }
  for_gpu.empty() ? await_all(batch)
                  : run_on_stream(for_gpu, manner.starter == Starter::kGraph, batch);
  saboteur_.watch(nullptr);
  if (round.is_in_window) {
    put_in_window(*trial);
  }
  for (int run = 0; run < round.runs_on_stream; ++run) {
    run_on_stream(*trial, round.bounded == rank_);
  }
  for (const Duet& duet : round.duets) {
    if (duet.first == rank_ || duet.second == rank_) {
      play(duet);
    }
  }
}

void Player::start(Task& task, Batch& batch) {
  saboteur_.step();
  const wpl_operation& what = task.operation;
  wpl_queue* const queue = ++started_ % 3 != 0 ? queue_ : nullptr;
  wpl_access_options access{};
  access.struct_bytes = sizeof access;
  access.signal_window = what.signal_window;
  access.signal_offset = what.signal_offset;
  access.signal_value = what.signal_value;
  access.queue = queue;
  access.cookie = queue != nullptr ? &task : nullptr;
  With message = With().queue(queue, access.cookie);
  wpl_request* request = nullptr;
  wpl_status status = WPL_OK;
  if (task.is_collective) {
    wpl_collective collective = trials_.back().collective();
    collective.queue = queue;
    collective.cookie = access.cookie;
    status = wpl_collective_start(comm_, &collective, &request);
  } else if (what.verb == WPL_VERB_SEND) {
    status = wpl_isend(comm_, what.data, what.bytes, what.peer, what.tag,
                       message.protocol(task.protocol), &request);
  } else if (what.verb == WPL_VERB_RECV) {
    status = wpl_irecv(comm_, what.data, what.bytes, what.peer, what.tag, message, &request);
  } else if (what.verb == WPL_VERB_PUT) {
    status =
        wpl_iput(what.window, what.data, what.bytes, what.peer, what.offset, &access, &request);
  } else if (what.verb == WPL_VERB_GET) {
    status =
        wpl_iget(what.window, what.data, what.bytes, what.peer, what.offset, &access, &request);
  } else {
    status = wpl_iatomic(what.window, WPL_ATOMIC_ADD, 0, 1, static_cast<std::uint64_t*>(what.data),
                         what.peer, what.offset, &access, &request);
  }
  task.completions_due += status == WPL_OK && queue != nullptr ? 1 : 0;
  if (request == nullptr) {
    task.status = status;
    judge(task, status);
  } else {
    batch.tasks.push_back(&task);
    batch.requests.push_back(request);
  }
}

// A receive from any source may need cancelling, so it does not keep the rank away.
void Player::stay_away(const Batch& batch) {
  const auto deadline = std::chrono::steady_clock::now() + 15s;
  for (std::size_t i = 0; i < batch.tasks.size(); ++i) {
    const Task& task = *batch.tasks[i];
    const auto is_done = [&] {
      return task.operation.peer == kAnySource || has_ended(batch.requests[i]);
    };
    sleep_until([&] { return is_done() || std::chrono::steady_clock::now() > deadline; });
    ASSERT_TRUE(is_done()) << task.name << " did not end while its rank was away";
  }
  ++tally_.absences;
}

void Player::await_all(Batch& batch) {
  const auto deadline = std::chrono::steady_clock::now() + 15s;
  for (std::size_t left = batch.tasks.size(); left != 0;) {
    std::size_t index = 0;
    Completion ended;
    const wpl_status status =
        wpl_wait_any(batch.requests.data(), batch.requests.size(), us(5ms), &index, &ended);
    if (index == batch.requests.size()) {
      ASSERT_TRUE(std::chrono::steady_clock::now() < deadline) << wpl_last_error();
      cancel_hopeless(batch);
      continue;
    }
    Task& task = *batch.tasks[index];
    const wpl_operation& what = task.operation;
    if (task.status = status;
        status == WPL_OK && (what.verb == WPL_VERB_SEND || what.verb == WPL_VERB_RECV)) {
      expect_message(ended, task.peer, what.tag, what.bytes);
    }
    const bool was_hopeless = status == WPL_ERR_CANCELLED && task.is_cancelled;
    judge(task, was_hopeless ? WPL_ERR_PEER_LOST : status);
    --left;
  }
  for (Task* task : batch.waits) {
    judge(*task, wpl_wait_word(comm_, static_cast<const std::uint64_t*>(task->operation.data), 1,
                               task->peer, WPL_WORD_AT_LEAST, WPL_DEFAULT_TIMEOUT, nullptr));
  }
  drain_queue();
}

// A receive from any source rightly outlasts its sender.
void Player::cancel_hopeless(Batch& batch) {
  for (std::size_t i = 0; i < batch.tasks.size(); ++i) {
    Task& task = *batch.tasks[i];
    if (batch.requests[i] != nullptr && task.operation.peer == kAnySource &&
        wpl_probe(comm_, task.peer, 0, WPL_NO_WAIT, nullptr) < 0) {
      task.is_cancelled = true;
      expect_ok(wpl_cancel(batch.requests[i]));
    }
  }
}

void Player::drain_queue() {
  wpl_completion ended{};
  for (std::size_t count = 0; wpl_queue_wait(queue_, &ended, 1, WPL_NO_WAIT, &count) == WPL_OK;) {
    Task& task = *static_cast<Task*>(ended.cookie);
    --task.completions_due;
    EXPECT_EQ(ended.status, task.status) << task.name;
  }
}

}  // namespace suite::chaos
