#include "coll/device/workspaces.hpp"

#include "gpu/channel/channels.hpp"

namespace wpl::coll {
namespace {

constexpr std::uint64_t kTailBytes = 32 << 10;
static_assert(sizeof(WorkspaceTail) <= kTailBytes);

/// A rank is to hold less than 64 MiB for a comm of up to 8 ranks. Its context and port take 6 MiB,
/// and its FIFOs 8 MiB with 2 ranks, at most 24 MiB with up to 7, and 28 MiB with 8.
std::uint64_t allocated_bytes(const Comm& comm, Space space) noexcept {
  constexpr std::uint64_t kShortestBytes = 10 << 20;
  static_assert(Workspace::kPipelinedOffset + (2 << 20) < kShortestBytes);
  if (space == kCollectiveSpace) {
    return comm.size() == 2 ? Workspace::kBytes : kShortestBytes;
  }
  return comm.size() < 8 ? Workspace::kBytes : Workspace::kBytes - (2 << 20);
}

}  // namespace

bool Workspaces::are_possible(const Comm& comm) noexcept {
  bool are = comm.size() > 1 && comm.size() <= Workspace::kMostRanks;
  for (int rank = 0; are && rank < comm.size(); ++rank) {
    are = rank == comm.rank() || comm.peer(rank).is_local;
  }
  return are;
}

std::uint64_t Workspaces::pipelined_bytes(const Comm& comm, Space space) noexcept {
  return allocated_bytes(comm, space) - kTailBytes - Workspace::kPipelinedOffset;
}

Workspaces::Workspaces(Comm& comm, Space space, Device device, const Launcher& launcher)
    : comm_(comm),
      space_(space),
      device_(device),
      placement_{comm.rank(), comm.size(), launcher.most_blocks(),
                 allocated_bytes(comm, space) - kTailBytes},
      control_(new (comm.context().accelerator()->allocate_pinned(device, sizeof *control_))
                   WorkspaceControl{},
               {*comm.context().accelerator(), device}),
      members_(static_cast<std::size_t>(comm.size())) {
  if ((comm.context().settings().transports & kCudaIpc) == 0) {
    return;
  }
  WorkspaceInfo& info = members_[comm.rank()].info;
  try {
    auto made = KeptAllocation::make({comm.shared_context(), comm.context().accelerator()}, device,
                                     allocated_bytes(comm, space));
    const Allocation& whole = made->allocation();
    // A plain allocation stays mappable after its ExportedRange has gone.
    const Piece piece{whole.base, whole.bytes, 0, whole};
    info = {comm.context().ipc().export_range(piece, true).range, most_blocks(placement_)};
    if (!info.range.obstacle.exists()) {
      own_ = std::move(made);
      control_->directory.of[comm.rank()] = own();
    }
  } catch (const Error& error) {
    info.range.obstacle.set(error.what(), true);
  }
}

// No mapping may end after the comm has gone.
Workspaces::~Workspaces() { comm_.context().accelerator()->await_driver_thread(); }

// ---- Using them --------------------------------------------------------------------------------

Workspace* Workspaces::own() const noexcept {
  return own_ ? reinterpret_cast<Workspace*>(own_->allocation().base) : nullptr;
}

WorkspaceTail* Workspaces::tail() const noexcept {
  return reinterpret_cast<WorkspaceTail*>(own_->allocation().base + placement_.workspace_bytes);
}

Range Workspaces::pipelined_area() const noexcept {
  const Allocation& whole = own_->allocation();
  return {whole.base + Workspace::kPipelinedOffset, pipelined_bytes(comm_, space_), whole};
}

WorkspacePlan Workspaces::plan(const Call* call, unsigned& blocks,
                               const PartLists* lists) const noexcept {
  WorkspacePlan plan =
      call != nullptr ? select_algorithm(*call, placement_, blocks, lists) : WorkspacePlan{};
  plan.directory = &control_->directory;
  plan.own = own();
  // With no workspace the kernel is the pipelined one, whose blocks take a whole SM each.
  blocks = plan.own != nullptr ? blocks : std::min(blocks, most_blocks(placement_));
  return plan;
}

WorkspaceControl::Verdict Workspaces::verdict() const noexcept {
  return static_cast<WorkspaceControl::Verdict>(std::atomic_ref(control_->verdict).load());
}

WorkspaceControl::FirstWait Workspaces::first_wait() const noexcept {
  return static_cast<WorkspaceControl::FirstWait>(std::atomic_ref(control_->first_wait).load());
}

int Workspaces::late_rank() const noexcept {
  for (const auto receive : {&Member::info_receive, &Member::vote_receive}) {
    for (int peer = 0; peer < comm_.size(); ++peer) {
      if (members_[peer].*receive != nullptr) {
        return peer;
      }
    }
  }
  return comm_.rank() == 0 ? 1 : 0;
}

// ---- Messages ----------------------------------------------------------------------------------

template <class Content>
Request* Workspaces::start_message(bool is_send, int peer, Content& content) {
  if (peer == comm_.rank() || comm_.peer(peer).loss) {
    return nullptr;
  }
  return &comm_.start(
      {.is_send = is_send,
       .space = kChannelSpace,
       .peer = peer,
       .tag = space_ == kCollectiveSpace ? kHostWorkspaceTag : kWorkspaceTag,
       .buffer = {reinterpret_cast<std::byte*>(&content), sizeof content, kHost, {}},
       .protocol = is_send ? WPL_PROTOCOL_BUFFERED : WPL_PROTOCOL_AUTO});
}

template <class Content>
void Workspaces::send_to_all(Content& content) {
  sends_.reserve(sends_.size() + members_.size());
  for (int peer = 0; peer < comm_.size(); ++peer) {
    if (Request* const send = start_message(true, peer, content)) {
      sends_.push_back(send);
    }
  }
}

// Peers wait for both messages, so a failure to start one aborts the comm.
void Workspaces::start() {
  if (state_ != State::kNotStarted) {
    return;
  }
  state_ = State::kAwaitingKeys;
  comm_.or_abort([&] {
    for (int peer = 0; peer < comm_.size(); ++peer) {
      members_[peer].info_receive = start_message(false, peer, members_[peer].info);
      members_[peer].vote_receive = start_message(false, peer, members_[peer].vote);
    }
    send_to_all(members_[comm_.rank()].info);
    check_own();
    advance();
  });
}

// Releases the requests that have ended, and returns whether any are left.
bool Workspaces::reap() {
  const auto try_reap = [&](Request*& request) {
    if (request != nullptr && request->ended()) {
      comm_.requests().release(*std::exchange(request, nullptr));
    }
    return request == nullptr;
  };
  std::ranges::for_each(sends_, try_reap);
  std::erase(sends_, nullptr);
  bool have_ended = sends_.empty();
  for (Member& member : members_) {
    have_ended &= try_reap(member.info_receive);
    have_ended &= try_reap(member.vote_receive);
  }
  return !have_ended;
}

// ---- Setting up --------------------------------------------------------------------------------

void Workspaces::check_own() {
  if (const Obstacle& obstacle = members_[comm_.rank()].info.range.obstacle; obstacle.exists()) {
    give_up(obstacle.error());
  } else if (!own_) {
    state_ = State::kUnavailable;
  }
}

bool Workspaces::advance() {
  is_busy_ = false;  // Starting a message may poll the hooks, and so come back here.
  const auto stage = [&] { return std::tuple(state_, mapped_count_, has_voted_, verdict()); };
  const auto before = stage();
  const bool has_requests = reap();
  try {
    if (state_ == State::kAwaitingKeys && std::ranges::none_of(members_, &Member::info_receive)) {
      begin_mapping();
    }
    if (state_ == State::kMapping) {
      try_map_all();
    }
  } catch (const Error& error) {
    give_up(error);
  }
  vote_if_due();
  count_votes();
  is_busy_ = has_requests || !sends_.empty() || state_ < State::kReady;
  return stage() != before;
}

void Workspaces::begin_mapping() {
  const auto lacks_workspace = [](const Member& member) {
    const SharedRange& range = member.info.range;
    return range.obstacle.exists() || range.key.bytes == 0 || range.address != range.key.base;
  };
  if (comm_.aborted() || std::ranges::any_of(members_, lacks_workspace)) {
    state_ = State::kUnavailable;  // A rank that lacks one reports the fallback.
    return;
  }
  for (int peer = 0; peer < comm_.size(); ++peer) {
    const WorkspaceInfo& info = members_[peer].info;
    if (info.most_blocks != most_blocks(placement_)) {
      throw Error(WPL_ERR_UNSUPPORTED, "the ranks' GPUs have different numbers of SMs");
    }
    if (peer == comm_.rank()) {
      continue;
    }
    if (comm_.is_in_this_process(peer)) {
      borrowed_.push_back(comm_.context().accelerator()->borrow(peer, info.range.key.id));
    }
    mappings_.try_emplace(peer, comm_.context().ipc(), comm_.peer(peer).as_owner(), device_,
                          info.range, allocated_bytes(comm_, space_));
  }
  state_ = State::kMapping;
  mapping_moved_ = Clock::now();
}

void Workspaces::try_map_all() {
  std::size_t count = 0;
  for (auto& [peer, mapping] : mappings_) {
    count += mapping.try_finish() ? 1 : 0;
  }
  if (std::exchange(mapped_count_, count) != count) {
    mapping_moved_ = Clock::now();
  }
  if (count != mappings_.size()) {
    return;
  }
  Workspace::Directory& directory = control_->directory;
  directory.is_one_gpu = 1;
  for (const auto& [peer, mapping] : mappings_) {
    directory.of[peer] = reinterpret_cast<Workspace*>(mapping.mapped()->data);
    directory.is_one_gpu &= mapping.mapped()->access.is_same_gpu ? 1 : 0;
  }
  state_ = State::kReady;
  // Released to the team in CollectivePeers::try_copy_directory.
  std::atomic_ref(directory.is_ready).store(1);
}

// A kernel that falls back with no directory tells no peer, so a rank must not vote yes once its
// first may have done that. The host stores `is_ready` and then loads `first_wait`. The GPU stores
// `first_wait` and then loads `is_ready`. So the vote is no, or the kernel tells the peers.
//
// A mapping may be held up by a cudaFree that waits for that very kernel, so the patience is short.
void Workspaces::vote_if_due() {
  if (has_voted_) {
    return;
  }
  const bool is_too_late =
      first_wait() != WorkspaceControl::kNotOver ||
      (state_ == State::kMapping &&
       Clock::now() - mapping_moved_ > NonBlockingAccelerator::kPatience) ||
      (space_ == kStreamCollectiveSpace && comm_.state().collective_order(space_).failure());
  if (state_ >= State::kReady || is_too_late) {
    has_voted_ = true;
    std::uint64_t& vote = members_[comm_.rank()].vote;
    vote = state_ == State::kReady && !is_too_late ? 1 : 0;
    send_to_all(vote);
  }
}

void Workspaces::count_votes() {
  if (verdict() != WorkspaceControl::kPending) {
    return;
  }
  bool have_all_voted = true;
  bool is_any_against = false;
  for (int rank = 0; rank < comm_.size(); ++rank) {
    const bool has = rank == comm_.rank() ? has_voted_ : members_[rank].vote_receive == nullptr;
    have_all_voted &= has;
    is_any_against |= has && members_[rank].vote == 0;
  }
  if (have_all_voted || is_any_against) {
    // Released to the team in HostWordWait::attempt.
    std::atomic_ref(control_->verdict)
        .store(is_any_against ? WorkspaceControl::kNotAllMapped : WorkspaceControl::kAllMapped);
  }
}

// The host's collectives have strict mode applied to their messages instead.
void Workspaces::give_up(const Error& why) {
  state_ = State::kUnavailable;
  if (space_ == kCollectiveSpace) {
    comm_.state().warn_of_fallback("the host's collectives go by messages, not by workspace", why);
    return;
  }
  int strict = 0;
  while (strict + 1 < comm_.size() && !comm_.peer(strict).is_strict) {
    ++strict;
  }
  refusal_ = comm_.state().check_fallback(
      strict, "collectives on streams go through the port, not by workspace", why);
}

}  // namespace wpl::coll
