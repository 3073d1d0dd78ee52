#include "gpu/group.hpp"

#include "gpu/launch.hpp"
#include "gpu/make_op.hpp"

namespace wpl {
namespace {

constexpr std::uint64_t kBothPhases = WPL_GROUP_START | WPL_GROUP_WAIT;

/// Whether the op is a send, or a receive, in the user's message space.
bool is_tagged(const DeviceOp& op, bool sends) noexcept {
  using Handle = on_gpu::ChannelHandle;
  return op.channel.id != 0
             ? (op.channel.flags & (Handle::kPaired | Handle::kSends)) ==
                   (sends ? Handle::kSends : 0U)
             : op.command.verb == (sends ? on_gpu::Verb::kSend : on_gpu::Verb::kReceive);
}

void leave_to_proxy(DeviceOp& op) noexcept {
  if (op.is_matchable()) {
    op.command.flags ^= on_gpu::Command::kMatchable;
    op.shares = 1;
    op.is_self_contained = false;
  }
}

/// A message must go through the proxy if it has to stay in order with one that does. So must those
/// with one peer whose timeouts differ, since a run that one member has given up cannot be retried.
void keep_order_with_proxy(std::vector<DeviceOp>& ops) {
  const std::vector<DeviceOp> given = ops;
  for (DeviceOp& op : ops) {
    const bool sends = op.command.verb == on_gpu::Verb::kSend;
    const auto is_in_the_way = [&](const DeviceOp& other) {
      return is_tagged(other, sends) &&
             (other.command.peer == op.command.peer || other.command.peer == WPL_ANY_SOURCE) &&
             (!other.is_matchable() || other.command.timeout_us != op.command.timeout_us);
    };
    if (std::ranges::any_of(given, is_in_the_way)) {
      leave_to_proxy(op);
    }
  }
}

/// Returns the runs of the matchable messages. Message in warpline/detail/fifo_call.hpp says more.
std::vector<std::vector<DeviceOp*>> runs_of(std::vector<DeviceOp>& ops) {
  std::map<std::pair<int, std::uint64_t>, std::size_t> places;
  std::vector<std::vector<DeviceOp*>> runs;
  for (DeviceOp& op : ops) {
    if (op.is_matchable()) {
      const bool sends = op.command.verb == on_gpu::Verb::kSend;
      const std::pair key{op.command.peer, sends ? WPL_ANY_TAG : op.command.tag};
      const std::size_t place = places.try_emplace(key, runs.size()).first->second;
      runs.resize(places.size());
      runs[place].push_back(&op);
    }
  }
  return runs;
}

/// Blocks start in order. A channel's long send needs its receive's credit, so those receives go
/// first. A message's helpers wait for its leading block, so they go last, and evenly.
std::uint32_t start_order(const DeviceOp& op) noexcept {
  const bool gives_credit = (op.channel.flags & on_gpu::ChannelHandle::kSends) == 0 &&
                            op.channel.bytes > on_gpu::kPacketBytes;
  return gives_credit ? 0 : op.is_matchable() ? 1 + op.share : 1;
}

}  // namespace

Group::Group(Port& port, std::span<const wpl_operation> operations) : port_(port) {
  std::vector<DeviceOp> ops;
  for (const wpl_operation& operation : operations) {
    try {
      const DeviceOp& op = ops.emplace_back(make_op(operation, port));
      if (op.channel.id != 0 && std::ranges::count(channels_, op.channel.id) != 0) {
        throw Error(WPL_ERR_INVALID, "the group fires that channel already");
      }
      channels_.push_back(op.channel.id);
      windows_.insert(windows_.end(), {op.window.id, op.signalled.id});
    } catch (const Error& error) {
      throw Error(error, "operation {}: {}", channels_.size(), error.what());
    }
  }
  std::erase(channels_, 0);
  std::erase(windows_, 0);
  if (ops.empty()) {
    return;
  }
  upload_matchable(ops);
  for (DeviceOp& op : ops) {
    leave_to_proxy(op);
    needs_proxy_ |= !op.is_self_contained;
  }
  proxied_ = upload(std::move(ops));
  requests_ =
      port.gpu_memory().take(std::max(proxied_.assigned.size(), matchable_.assigned.size()) *
                             sizeof(on_gpu::DeviceRequest));
}

void Group::upload_matchable(std::vector<DeviceOp> ops) {
  keep_order_with_proxy(ops);
  const std::vector<std::vector<DeviceOp*>> runs = runs_of(ops);
  if (runs.empty() || ops.size() > 2 * port_.launcher().most_blocks()) {
    return;
  }
  const std::vector<on_gpu::Turn> zeros(ops.size());
  turns_ = port_.upload(std::as_bytes(std::span(zeros)));
  auto* turn = turns_.as<on_gpu::Turn>();
  for (const std::vector<DeviceOp*>& run : runs) {
    const bool sends = run.front()->command.verb == on_gpu::Verb::kSend;
    gates_.emplace(sends, run.front()->command.peer);
    const Comm::Lock comm_lock(port_.comm());
    const std::uint32_t id = run.size() > 1 ? port_.proxy().new_chain() : 0;
    for (std::size_t i = 0; i < run.size(); ++i) {
      run[i]->command.chain = {id, static_cast<std::uint16_t>(i),
                               static_cast<std::uint16_t>(run.size())};
      run[i]->turn = turn++;
    }
  }
  others_need_proxy_ = std::ranges::any_of(
      ops, [](const DeviceOp& op) { return !op.is_matchable() && !op.is_self_contained; });
  matchable_ = upload(std::move(ops));
  describe_members();
}

void Group::describe_members() {
  std::vector<GroupMember> members;
  std::vector<on_gpu::Message> messages;
  std::map<int, std::uint32_t> next_pipes;
  for (const DeviceOp& op : matchable_.assigned) {
    members.push_back({message_of(op), op.share == 0, op.is_matchable()});
    on_gpu::Message& message = members.back().message;
    if (op.share == 0 && op.is_matchable() && op.command.verb == on_gpu::Verb::kReceive &&
        message.bytes > on_gpu::kFifoEagerBytes) {
      std::uint32_t& next = next_pipes[message.peer];
      message.first_pipe = std::exchange(next, (next + op.shares) % on_gpu::kMostPipes);
    }
    if (op.share == 0) {
      messages.push_back(message);
    }
  }
  if (messages.size() <= MessageLaunch::kMostMessages &&
      std::ranges::all_of(members, &GroupMember::is_message)) {
    few_ = MessageLaunch{port_.handle(), {}, static_cast<unsigned>(messages.size()), {}};
    std::ranges::copy(messages, std::begin(few_->messages));
  } else {
    members_ = port_.upload(std::as_bytes(std::span(members)));
  }
}

// Blocks post their commands in any order, but tag matching depends on the order. So this links the
// group's other sends, or its other receives, into a chain that the proxy starts in order.
void Group::chain(std::vector<DeviceOp>& ops, bool sends) {
  std::vector<on_gpu::Command*> members;
  for (DeviceOp& op : ops) {
    if (is_tagged(op, sends) && !op.is_matchable()) {
      members.push_back(&op.command);
    }
  }
  const Comm::Lock comm_lock(port_.comm());
  const std::uint32_t id = port_.proxy().new_chain();
  for (std::size_t i = 0; members.size() > 1 && i < members.size(); ++i) {
    members[i]->chain = {id, static_cast<std::uint16_t>(i),
                         static_cast<std::uint16_t>(members.size())};
  }
}

// Operations that share a block are several times slower, so a large group may take every SM.
std::size_t Group::most_blocks(const std::vector<DeviceOp>& ops) const {
  const std::size_t half = port_.launcher().most_blocks();
  if (std::ranges::any_of(ops, &DeviceOp::is_matchable)) {
    // Helpers leave room for those of the other ranks that may be on this GPU.
    return std::max(ops.size(), 5 * half / port_.local_ranks());
  }
  const bool is_crowded =
      port_.comm().size() > 2 && std::ranges::any_of(ops, [](const DeviceOp& op) {
        return (op.channel.flags & on_gpu::ChannelHandle::kSameGpu) != 0;
      });
  return is_crowded ? half : std::clamp(ops.size() + half / 2, half + half / 2, 2 * half);
}

// Splits long transfers among the spare thread blocks.
Group::Uploaded Group::upload(std::vector<DeviceOp> ops) {
  chain(ops, true);
  chain(ops, false);
  const std::size_t blocks = most_blocks(ops);
  const std::size_t spare = blocks - std::min(blocks, ops.size());
  std::size_t wanted = 0;
  for (const DeviceOp& op : ops) {
    wanted += op.shares - 1;
  }
  Uploaded made;
  const std::vector<on_gpu::Scratch> zeros(ops.size());
  if (wanted != 0 && spare != 0) {
    made.scratch = port_.upload(std::as_bytes(std::span(zeros)));
  }
  std::vector<DeviceOp>& assigned = made.assigned;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    DeviceOp& op = ops[i];
    if (wanted > spare) {
      op.shares = static_cast<std::uint32_t>(1 + (op.shares - 1) * spare / wanted);
    }
    if (op.shares > 1 && op.scratch == nullptr) {
      op.scratch = made.scratch.as<on_gpu::Scratch>() + i;
    }
    for (; op.share < op.shares; ++op.share) {
      assigned.push_back(op);
    }
  }
  std::ranges::stable_sort(assigned, {}, start_order);
  made.blocks = static_cast<unsigned>(std::min(blocks, assigned.size()));
  made.ops = port_.upload(std::as_bytes(std::span(assigned)));
  return made;
}

GroupLaunch Group::launch_of(const Uploaded& form, std::uint64_t phases) const noexcept {
  return {port_.handle(),
          {},
          form.ops.as<DeviceOp>(),
          requests_.as<on_gpu::DeviceRequest>(),
          static_cast<std::uint32_t>(form.assigned.size()),
          static_cast<std::uint32_t>(phases)};
}

bool Group::try_enqueue_matchable(Stream stream) {
  const unsigned blocks = matchable_.blocks;
  // The gate of a peer that is lost may stay open for a moment longer.
  const auto is_lost = [&](const auto& gate) { return port_.is_lost(gate.second); };
  // Three blocks fit on an SM, so helpers may outnumber the SMs unless the stream has only some.
  const unsigned needed_sms = std::min(blocks, 2 * port_.launcher().most_blocks());
  if (blocks == 0 || std::ranges::any_of(gates_, is_lost) ||
      needed_sms > port_.launcher().sms_of(stream)) {
    return false;
  }
  const auto is_open = [&](const auto& gate) {
    return port_.peers().is_open(gate.first, gate.second);
  };
  const bool needs_proxy = others_need_proxy_ || !std::ranges::all_of(gates_, is_open);
  if (few_) {
    wpl::enqueue(port_, stream, *few_, blocks, needs_proxy);
  } else {
    const MessageGroupLaunch launch{launch_of(matchable_, kBothPhases), members_.as<GroupMember>()};
    wpl::enqueue(port_, stream, launch, blocks, needs_proxy);
  }
  return true;
}

void Group::check_alive() const {
  Comm& comm = port_.comm();
  const Comm::QuietLock comm_lock(comm);
  if (!is_started_) {
    comm.check_not_aborted();
  }
  for (const std::uint64_t id : windows_) {
    static_cast<void>(port_.windows().find(id));
  }
  for (const std::uint64_t id : channels_) {
    static_cast<void>(comm.hooks().find<ChannelTable>()->find(id));
  }
}

void Group::enqueue(std::uint64_t phases, Stream stream) {
  if (phases == 0 || phases > kBothPhases) {
    throw Error(WPL_ERR_INVALID,
                "the phases are {:#x}; give WPL_GROUP_START, WPL_GROUP_WAIT or both", phases);
  }
  if (((phases & WPL_GROUP_START) != 0) == is_started_) {
    throw Error(WPL_ERR_INVALID, "{}",
                is_started_ ? "its last start has had no wait" : "it has not been started");
  }
  static_cast<void>(Port::to_enqueue_on(port_.comm()));
  check_alive();
  if (proxied_.blocks != 0 && !(phases == kBothPhases && try_enqueue_matchable(stream))) {
    // A block that waits never makes room for a later one, so all must run at once.
    wpl::enqueue(port_, stream, launch_of(proxied_, phases),
                 std::min(proxied_.blocks, port_.launcher().sms_of(stream)),
                 needs_proxy_ || phases == WPL_GROUP_START);
  }
  is_started_ = (phases & WPL_GROUP_WAIT) == 0;
}

}  // namespace wpl
