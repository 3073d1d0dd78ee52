#include "coll/device/workspaces.hpp"

#include "coll/device/selector.hpp"
#include "gpu/channel/channels.hpp"

namespace wpl::coll {
namespace {

/// A mapping times out while its owner is stopped or our GPU is busy. Each pause is twice the last.
constexpr int kMostTimeouts = 8;
constexpr Duration kFirstPause = std::chrono::milliseconds(20);

}  // namespace

WorkspacePlan Workspaces::plan(const Call* call, const Port& port,
                               unsigned& blocks) const noexcept {
  WorkspacePlan plan = call != nullptr ? select_algorithm(*call, port, blocks) : WorkspacePlan{};
  plan.directory = directory_.as<Workspace::Directory>();
  plan.own = own_ ? plan.directory->of[comm_.rank()] : nullptr;
  return plan;
}

// ---- Setting up --------------------------------------------------------------------------------

bool Workspaces::are_possible(const Comm& comm) noexcept {
  bool are = comm.size() > 1 && comm.size() <= Workspace::kMostRanks;
  for (int rank = 0; are && rank < comm.size(); ++rank) {
    are = rank == comm.rank() || comm.peer(rank).is_local;
  }
  return are;
}

Workspaces::Workspaces(Port& port)
    : comm_(port.comm()),
      device_(port.device()),
      infos_(static_cast<std::size_t>(comm_.size())),
      directory_(port.pinned_memory().take(sizeof(Workspace::Directory))) {
  auto* const directory = new (directory_.piece().data) Workspace::Directory{};
  if ((comm_.context().settings().transports & kCudaIpc) == 0) {
    return;
  }
  WorkspaceInfo& info = infos_[comm_.rank()];
  try {
    NonBlockingAccelerator& gpu = *comm_.context().accelerator();
    auto made = KeptAllocation::make({comm_.shared_context(), &gpu}, device_, Workspace::kBytes);
    const Allocation& whole = made->allocation();
    // A plain allocation stays mappable after its ExportedRange has gone.
    const Piece piece{whole.base, whole.bytes, 0, whole};
    info = {comm_.context().ipc().export_range(piece, true).range, most_blocks(port)};
    if (!info.range.obstacle.exists()) {
      own_ = std::move(made);
      directory->of[comm_.rank()] = reinterpret_cast<Workspace*>(whole.base);
    }
  } catch (const Error& error) {
    info.range.obstacle.set(error.what(), true);
  }
}

// The port closes the mappings, so none may come later.
Workspaces::~Workspaces() { comm_.context().accelerator()->await_driver_thread(); }

void Workspaces::send_infos() {
  requests_.reserve(2 * infos_.size());
  for (int peer = 0; peer < comm_.size(); ++peer) {
    for (const bool is_send : {false, true}) {
      if (peer != comm_.rank() && !comm_.peer(peer).loss) {
        auto* const info = reinterpret_cast<std::byte*>(&infos_[is_send ? comm_.rank() : peer]);
        requests_.push_back(
            &comm_.start({.is_send = is_send,
                          .space = kChannelSpace,
                          .peer = peer,
                          .tag = kWorkspaceTag,
                          .buffer = {info, sizeof(WorkspaceInfo), kHost, {}},
                          .protocol = is_send ? WPL_PROTOCOL_BUFFERED : WPL_PROTOCOL_AUTO}));
      }
    }
  }
  if (const Obstacle& obstacle = infos_[comm_.rank()].range.obstacle; obstacle.exists()) {
    give_up(obstacle.error());
  }
}

void Workspaces::tend(Clock::time_point now) {
  std::erase_if(requests_, [&](Request* request) {
    return request->ended() && (comm_.requests().release(*request), true);
  });
  if (state_ != State::kSettingUp || !requests_.empty()) {
    return;
  }
  const auto lacks_workspace = [](const WorkspaceInfo& info) {
    const SharedRange& range = info.range;
    return range.obstacle.exists() || range.key.bytes == 0 || range.address != range.key.base;
  };
  if (std::ranges::any_of(infos_, lacks_workspace)) {
    state_ = State::kUnavailable;  // That rank reports the fallback.
    return;
  }
  try {
    if (!try_map_all(now)) {
      return;
    }
  } catch (const Error& error) {
    return give_up(error);
  }
  const bool are_alike = std::ranges::all_of(infos_, [&](const WorkspaceInfo& info) {
    return info.most_blocks == infos_.front().most_blocks;
  });
  if (!are_alike) {
    return give_up({WPL_ERR_UNSUPPORTED, "the ranks' GPUs have different numbers of SMs"});
  }
  state_ = State::kReady;
  // Released to the team in CollectivePeers::try_copy_directory.
  std::atomic_ref(directory_.as<Workspace::Directory>()->is_ready)
      .store(1, std::memory_order_release);
}

// The mapper thread maps, however long that takes. Usually it is quick, and then this waits for it.
bool Workspaces::try_map_all(Clock::time_point now) {
  Clock::time_point wait_end = now;
  for (int peer = 0; peer < comm_.size(); ++peer) {
    if (peer == comm_.rank()) {
      continue;
    }
    const SharedRange& range = infos_[peer].range;
    if (!mappings_.contains(peer) && comm_.is_in_this_process(peer)) {
      borrowed_.push_back(KeptAllocation::share(peer, range.key.id));
    }
    const MemoryOwner owner = comm_.peer(peer).as_owner();
    PeerMapping& mapping =
        mappings_.try_emplace(peer, comm_.context().ipc(), owner, device_, range, Workspace::kBytes)
            .first->second;
    if (mapping.try_start(kFirstPause * (1 << mapping.refusal_count()))) {
      wait_end = now + NonBlockingAccelerator::kPatience;
    }
  }
  auto* const directory = directory_.as<Workspace::Directory>();
  directory->is_one_gpu = 1;
  for (auto& [peer, mapping] : mappings_) {
    if (mapping.poll(std::chrono::ceil<Duration>(wait_end - Clock::now())) !=
        PeerMapping::State::kMapped) {
      const std::optional<Error>& why = mapping.refusal();
      if (why && (why->status() != WPL_ERR_TIMEOUT || mapping.refusal_count() == kMostTimeouts)) {
        throw Error(*why);
      }
      return false;
    }
    directory->of[peer] = reinterpret_cast<Workspace*>(mapping.mapped()->data);
    directory->is_one_gpu &= mapping.mapped()->access.is_same_gpu ? 1 : 0;
  }
  return true;
}

void Workspaces::give_up(const Error& why) {
  state_ = State::kUnavailable;
  int strict = 0;
  while (strict + 1 < comm_.size() && !comm_.peer(strict).is_strict) {
    ++strict;
  }
  refusal_ = comm_.state().check_fallback(
      strict, "collectives on streams go through the port, not by workspace", why);
}

}  // namespace wpl::coll
