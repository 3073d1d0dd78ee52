#include "gpu/launch_together.hpp"

#include "gpu/kernels/upload.hpp"
#include "gpu/launch.hpp"
#include "gpu/launch_plan.hpp"

namespace wpl {
namespace {

using Lists = std::vector<std::shared_ptr<const CommandList>>;

/// What a launch with a table needs until it has ended, or until its graph is destroyed.
struct Belongings {
  Lists lists;
  Pool::Lease image;
  Pool::Lease table;
  Pool::Lease mark;
};

/// Whether the proxy would do all or part of the op, and can do all of it.
bool suits_list(const DeviceOp& op) noexcept {
  return op.command.is_tagged() ||
         (!op.is_self_contained && op.command.verb != on_gpu::Verb::kFire &&
          op.command.verb != on_gpu::Verb::kWaitWord);
}

CommandList::Member as_member(Port& port, const DeviceOp& op) {
  CommandList::Member member{op.command, {}, nullptr};
  on_gpu::Command& command = member.command;
  command.flags = command.bytes == 0 ? on_gpu::Command::kOnHost : command.flags;
  command.flags &= ~std::uint32_t{on_gpu::Command::kMatchable};
  if ((command.flags & on_gpu::Command::kOnHost) == 0) {
    member.allocation = port.locate(command.data, command.bytes, Access::kRead).allocation;
  }
  return member;
}

/// Adds a list of the ops to `lists`, and returns the op that stands for it.
DeviceOp make_list(Port& port, std::span<const DeviceOp* const> ops, Lists& lists) {
  DeviceOp whole{};
  whole.shares = 1;
  on_gpu::Command& command = whole.command;
  command.verb = on_gpu::Verb::kList;
  command.peer = WPL_ANY_SOURCE;
  command.flags = on_gpu::Command::kOnHost;  // Its block then serves the job queue eagerly.
  const auto list = std::make_shared<CommandList>();
  list->results = port.pinned_memory().take(
      sizeof(ListedResult) *
      static_cast<std::size_t>(std::ranges::count_if(
          ops, [](const DeviceOp* op) { return op->completion != nullptr; })));
  command.data = list->results.as<char>();
  list->members.reserve(ops.size());
  bool has_deadline = true;
  for (const DeviceOp* const op : ops) {
    CommandList::Member& member = list->members.emplace_back(as_member(port, *op));
    if (op->completion != nullptr) {
      member.result = list->results.as<ListedResult>() + command.pieces++;
      *member.result = {op->completion, {WPL_PENDING, op->command.peer, op->command.tag, 0, 0}};
    }
    has_deadline &= op->command.timeout_us != 0;
    command.timeout_us = has_deadline ? std::max(command.timeout_us, op->command.timeout_us) : 0;
  }
  command.value = port.proxy().lists().add(list);
  lists.push_back(list);
  return whole;
}

/// Returns the ops, with lists in place of all that suit one. The firing of an unpaired channel is
/// in the order of the tagged messages, so it ends a list.
std::vector<DeviceOp> with_lists(Port& port, std::span<const DeviceOp> ops, Lists& lists) {
  std::vector<DeviceOp> left;
  std::vector<const DeviceOp*> listed;
  const auto end_list = [&] {
    if (!listed.empty()) {
      left.push_back(make_list(port, listed, lists));
      listed.clear();
    }
  };
  for (const DeviceOp& op : ops) {
    if (suits_list(op)) {
      listed.push_back(&op);
      continue;
    }
    if (op.channel.id != 0 && (op.channel.flags & on_gpu::ChannelHandle::kPaired) == 0) {
      end_list();
    }
    left.push_back(op);
  }
  end_list();
  return left;
}

/// A graph's table is uploaded once, and not at each replay.
void capture_with_table(Port& port, Stream stream, const LaunchPlan& plan, Graphs::Graph& graph,
                        const std::shared_ptr<Belongings>& kept) {
  kept->table = plan.upload();
  port.graphs().keep(graph, kept);
  plan.launch(stream, {}, kept->table.piece().data, kBothPhases, false);
}

void launch_with_table(Port& port, Stream stream, const LaunchPlan& plan, LaunchCounter counter,
                       const std::shared_ptr<Belongings>& kept) {
  LaunchMemory& memory = port.launch_memory();
  memory.release_ended();
  const std::size_t bytes = plan.table_bytes();
  std::byte* table = nullptr;
  if (counter.word != nullptr) [[likely]] {
    table = memory.table(counter, bytes);
  } else {  // The stream has no mark, so the launch brings its own.
    kept->table = port.gpu_memory().take(bytes);
    kept->mark = port.pinned_memory().take(sizeof(on_gpu::Word));
    table = kept->table.piece().data;
    counter = {new (kept->mark.piece().data) on_gpu::Word{0}, 1, plan.spare_scratch(table)};
  }
  kept->image = port.pinned_memory().take(bytes);
  plan.write_table(kept->image.piece().data, table);
  memory.keep(counter, kept);
  const std::size_t blocks =
      std::min<std::size_t>((bytes - 1) / UploadLaunch::kBytesPerBlock + 1, plan.blocks());
  port.launcher().launch(
      stream, UploadLaunch{{}, reinterpret_cast<char*>(table), kept->image.as<char>(), bytes},
      static_cast<unsigned>(blocks));
  plan.launch(stream, counter, table, kBothPhases, false);
}

LaunchCounter plan_and_launch(Port& port, Stream stream, std::span<DeviceOp> ops, Lists lists) {
  const unsigned sms = port.launcher().sms_of(stream);
  return launch_on(port, stream, false, [&](const LaunchCounter& counter, Graphs::Graph* graph) {
    const LaunchPlan plan(port, ops, {.sms = sms, .is_reused = graph != nullptr});
    if (plan.needs_proxy()) {
      port.expect_commands();
    }
    if (plan.fits_arguments() && !plan.needs_words()) {
      plan.launch(stream, counter, nullptr);
    } else if (plan.fits_arguments() && graph != nullptr) {
      plan.launch(stream, counter, port.graphs().add_words<MessageWords>(*graph));
    } else if (plan.fits_arguments() && counter.word != nullptr) {
      plan.launch(stream, counter, port.launch_memory().words(counter));
    } else {
      const auto kept = std::make_shared<Belongings>();
      kept->lists = std::move(lists);
      graph != nullptr ? capture_with_table(port, stream, plan, *graph, kept)
                       : launch_with_table(port, stream, plan, counter, kept);
    }
  });
}

}  // namespace

// As many ops as a group has leave half the command ring's slots to the port's other work.
LaunchCounter launch_together(Port& port, Stream stream, std::span<DeviceOp> ops) {
  if (ops.size() == 1) {
    return enqueue(port, stream, ops.front());
  }
  if (ops.size() <= WPL_MAX_GROUP_OPERATIONS) {
    return plan_and_launch(port, stream, ops, {});
  }
  Lists lists;
  std::vector<DeviceOp> left = with_lists(port, ops, lists);
  return plan_and_launch(port, stream, left, std::move(lists));
}

}  // namespace wpl
