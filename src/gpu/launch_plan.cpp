#include "gpu/launch_plan.hpp"

namespace wpl {
namespace {

bool is_send(const DeviceOp& op) noexcept { return op.command.verb == on_gpu::Verb::kSend; }

/// Whether the op is a send, or a receive, in the user's message space.
bool is_tagged(const DeviceOp& op, bool sends) noexcept {
  const bool op_sends = is_send(op) || (op.channel.flags & on_gpu::ChannelHandle::kSends) != 0;
  return op.is_tagged() && op_sends == sends;
}

bool is_list(const DeviceOp& op) noexcept { return op.command.verb == on_gpu::Verb::kList; }

bool is_plain_copy(const DeviceOp& op) noexcept { return op.is_copy() && op.completion == nullptr; }

void leave_to_proxy(DeviceOp& op) noexcept {
  if (op.is_matchable()) {
    op.command.flags ^= on_gpu::Command::kMatchable;
    op.shares = 1;
    op.is_self_contained = false;
  }
}

/// A message must go through the proxy if it has to stay in order with one that does. So must those
/// with one peer whose timeouts differ, since a run that one member has given up cannot be retried.
void keep_order_with_proxy(std::span<DeviceOp> ops) noexcept {
  const auto is_like_first = [&](const DeviceOp& op) {
    return (op.is_matchable() || op.is_copy()) &&
           op.command.timeout_us == ops.front().command.timeout_us;
  };
  if (std::ranges::all_of(ops, is_like_first)) [[likely]] {
    return;
  }
  for (DeviceOp& op : ops) {
    const auto is_in_the_way = [&](const DeviceOp& other) {
      return is_tagged(other, is_send(op)) &&
             (other.command.peer == op.command.peer || other.command.peer == WPL_ANY_SOURCE) &&
             (!other.is_matchable() || other.command.timeout_us != op.command.timeout_us);
    };
    if (op.is_matchable() && std::ranges::any_of(ops, is_in_the_way)) {
      leave_to_proxy(op);
    }
  }
}

/// Links the ops for which `is_member` holds into a chain, in their order, if there are several.
template <class IsMember>
bool try_link(Proxy& proxy, std::span<DeviceOp> ops, bool is_reused, IsMember is_member) {
  const auto length = static_cast<std::uint16_t>(std::ranges::count_if(ops, is_member));
  if (length <= 1) {
    return false;
  }
  const std::uint32_t id = proxy.new_chain(is_reused);
  std::uint16_t position = 0;
  for (DeviceOp& op : ops) {
    if (is_member(op)) {
      op.command.chain = {id, position++, length};
    }
  }
  return true;
}

/// Blocks start in order. A channel's long send needs its receive's credit, so those receives go
/// first. A message's helpers wait for its leading block, so they go last, and evenly.
std::uint32_t start_order(const DeviceOp& op) noexcept {
  const bool gives_credit = (op.channel.flags & on_gpu::ChannelHandle::kSends) == 0 &&
                            op.channel.bytes > on_gpu::kPacketBytes;
  return gives_credit ? 0 : op.is_matchable() ? 1 + op.share : 1;
}

template <class Part>
Part* part_at(std::byte* table, std::size_t offset) noexcept {
  return reinterpret_cast<Part*>(table + offset);
}

}  // namespace

// A matchable message waits in its block, so each needs an SM.
LaunchPlan::LaunchPlan(Port& port, std::span<DeviceOp> ops, const Options& options)
    : port_(port), ops_(ops) {
  if (ops.size() > options.sms || std::ranges::any_of(ops, is_list)) {
    std::ranges::for_each(ops, leave_to_proxy);
  } else {
    keep_order_with_proxy(ops);
  }
  matchable_ = static_cast<std::size_t>(std::ranges::count_if(ops, &DeviceOp::is_matchable));
  plain_copies_ = static_cast<std::size_t>(std::ranges::count_if(ops, is_plain_copy));
  link_runs(options.is_reused);
  if (matchable_ + plain_copies_ != ops.size()) {
    chain_proxied(options.is_reused);
  }
  share_blocks(most_blocks(options.sms));
  choose_pipes();
}

// Message in warpline/detail/fifo_call.hpp says what a run is.
void LaunchPlan::link_runs(bool is_reused) {
  std::uint32_t turns = 0;
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    const DeviceOp& first = ops_[i];
    const auto is_in_run = [&](const DeviceOp& op) {
      return op.command.peer == first.command.peer && op.command.verb == first.command.verb &&
             op.is_matchable() && (is_send(op) || op.command.tag == first.command.tag);
    };
    if (first.is_matchable() && first.command.chain.id == 0 &&
        try_link(port_.proxy(), ops_.subspan(i), is_reused, is_in_run)) {
      has_runs_ = true;
      for (DeviceOp& op : ops_.subspan(i)) {
        op.turn = is_in_run(op) ? turns++ : op.turn;
      }
    }
  }
}

// Blocks post their commands in any order, but tag matching depends on the order. So the other
// sends, and the other receives, each form a chain that the proxy starts in order. A list has both.
void LaunchPlan::chain_proxied(bool is_reused) {
  if (std::ranges::any_of(ops_, is_list)) {
    try_link(port_.proxy(), ops_, is_reused, [](const DeviceOp& op) {
      return is_list(op) || is_tagged(op, true) || is_tagged(op, false);
    });
    return;
  }
  for (const bool sends : {true, false}) {
    try_link(port_.proxy(), ops_, is_reused,
             [=](const DeviceOp& op) { return is_tagged(op, sends) && !op.is_matchable(); });
  }
}

// Operations that share a block are several times slower, so a large launch may take every SM.
std::size_t LaunchPlan::most_blocks(unsigned sms) const noexcept {
  const std::size_t half = port_.launcher().most_blocks();
  if (has_matchable()) {
    // Helpers leave room for those of the other ranks that may be on this GPU. Three blocks fit on
    // an SM, so they may outnumber the SMs, unless the stream has only some.
    const std::size_t most = std::max(ops_.size(), 5 * half / port_.local_ranks());
    return sms < 2 * half ? std::min<std::size_t>(most, sms) : most;
  }
  const bool is_crowded =
      port_.comm().size() > 2 && std::ranges::any_of(ops_, [](const DeviceOp& op) {
        return (op.channel.flags & on_gpu::ChannelHandle::kSameGpu) != 0;
      });
  return is_crowded ? half : std::clamp(ops_.size() + half / 2, half + half / 2, 2 * half);
}

// Splits long transfers among the spare thread blocks. The setting bounds those, unless an op's own
// bound has let it ask for more.
void LaunchPlan::share_blocks(std::size_t most) noexcept {
  std::size_t bound = port_.max_sms(0);
  std::size_t wanted = 0;
  for (const DeviceOp& op : ops_) {
    bound = std::max<std::size_t>(bound, op.shares);
    wanted += op.shares - 1;
  }
  const std::size_t spare = std::max(std::min(most, bound), ops_.size()) - ops_.size();
  for (DeviceOp& op : ops_) {
    if (wanted > spare) {
      op.shares = static_cast<std::uint32_t>(1 + (op.shares - 1) * spare / wanted);
    }
    shares_ += op.shares;
  }
  blocks_ = static_cast<unsigned>(std::min(most, shares_));
}

// The long receives from one peer ask for different pipes.
void LaunchPlan::choose_pipes() noexcept {
  const auto takes_pipes = [](const DeviceOp& op) {
    return op.is_matchable() && !is_send(op) && op.command.bytes > on_gpu::kFifoEagerBytes;
  };
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    if (!takes_pipes(ops_[i])) {
      continue;
    }
    const std::span later = ops_.subspan(i + 1);
    const auto next = std::ranges::find_if(later, [&](const DeviceOp& op) {
      return op.command.peer == ops_[i].command.peer && takes_pipes(op);
    });
    if (next != later.end()) {
      next->first_pipe = (ops_[i].first_pipe + ops_[i].shares) % on_gpu::kMostPipes;
    }
  }
}

bool LaunchPlan::needs_proxy() const noexcept {
  return std::ranges::any_of(ops_, [&](const DeviceOp& op) {
    return op.is_matchable() ? !port_.peers().is_open(is_send(op), op.command.peer)
                             : !op.is_self_contained;
  });
}

bool LaunchPlan::matches_with_lost_peer() const noexcept {
  return std::ranges::any_of(ops_, [&](const DeviceOp& op) {
    return op.is_matchable() && port_.is_lost(op.command.peer);
  });
}

// ---- With the messages in the arguments --------------------------------------------------------

template <class Launch>
void LaunchPlan::launch_messages(Stream stream, const LaunchCounter& counter,
                                 MessageWords* words) const {
  Launch launch{port_.handle(), counter};
  for (const DeviceOp& op : ops_) {
    words != nullptr ? launch.add(op, &words->scratch[launch.count], &words->turns[op.turn])
                     : launch.add(op, nullptr, nullptr);
  }
  port_.launcher().launch(stream, launch, blocks_);
}

void LaunchPlan::launch(Stream stream, const LaunchCounter& counter, MessageWords* words) const {
  ops_.size() <= MessageLaunch::kMostMessages
      ? launch_messages<MessageLaunch>(stream, counter, words)
      : launch_messages<WideMessageLaunch>(stream, counter, words);
}

// ---- With a table ------------------------------------------------------------------------------

LaunchPlan::Layout LaunchPlan::layout() const noexcept {
  std::size_t end = 0;
  const auto add = [&](std::size_t bytes) {
    constexpr std::size_t kLineBytes = alignof(GroupMember);
    return end += (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  };
  // Each offset is where the part before it ends.
  return {.members = add(shares_ * sizeof(DeviceOp)),
          .turns = add(has_matchable() ? shares_ * sizeof(GroupMember) : 0),
          .scratch = add(matchable_ * sizeof(on_gpu::Turn)),
          .requests = add((ops_.size() + 1) * sizeof(on_gpu::Scratch)),
          .end = add(shares_ * sizeof(on_gpu::DeviceRequest))};
}

on_gpu::Scratch* LaunchPlan::spare_scratch(std::byte* table) const noexcept {
  return part_at<on_gpu::Scratch>(table, layout().scratch) + ops_.size();
}

void LaunchPlan::write_table(std::byte* image, std::byte* table) const {
  const Layout at = layout();
  std::vector<DeviceOp> assigned;
  assigned.reserve(shares_);
  for (std::size_t i = 0; i < ops_.size(); ++i) {
    DeviceOp op = ops_[i];
    if (op.shares > 1 && op.scratch == nullptr) {
      op.scratch = part_at<on_gpu::Scratch>(table, at.scratch) + i;
    }
    for (; op.share < op.shares; ++op.share) {
      assigned.push_back(op);
    }
  }
  std::ranges::stable_sort(assigned, {}, start_order);
  std::memset(image, 0, at.end);
  std::memcpy(image, assigned.data(), shares_ * sizeof(DeviceOp));
  for (std::size_t i = 0; has_matchable() && i < shares_; ++i) {
    const DeviceOp& op = assigned[i];
    const GroupMember member{
        message_of(op, op.scratch, part_at<on_gpu::Turn>(table, at.turns) + op.turn), op.share == 0,
        op.is_matchable(), op.has_pinned_completion};
    std::memcpy(image + at.members + i * sizeof member, &member, sizeof member);
  }
}

void LaunchPlan::launch(Stream stream, const LaunchCounter& counter, std::byte* table,
                        std::uint64_t phases, bool may_overlap) const {
  const Layout at = layout();
  Launcher& launcher = port_.launcher();
  const GroupLaunch launch{port_.handle(),
                           counter,
                           part_at<DeviceOp>(table, 0),
                           part_at<on_gpu::DeviceRequest>(table, at.requests),
                           static_cast<std::uint32_t>(shares_),
                           static_cast<std::uint32_t>(phases)};
  if (has_matchable()) {
    launcher.launch(stream, MessageGroupLaunch{launch, part_at<GroupMember>(table, at.members)},
                    blocks_, may_overlap);
  } else {
    // A block that waits never makes room for a later one, so all must run at once.
    launcher.launch(stream, launch, std::min(blocks_, launcher.sms_of(stream)), may_overlap);
  }
}

Pool::Lease LaunchPlan::upload() const {
  const std::size_t bytes = table_bytes();
  Pool::Lease table = port_.gpu_memory().take(bytes);
  const Pool::Lease image = port_.pinned_memory().take(bytes);
  write_table(image.piece().data, table.piece().data);
  port_.copy(std::array{Copy{table.piece().data, image.piece().data, bytes}});
  return table;
}

}  // namespace wpl
