// The entry points that make comms.
#include <numeric>

#include "gpu.hpp"
#include "group.hpp"
#include "log.hpp"
#include "monitor.hpp"
#include "thread.hpp"
#include "variable.hpp"

namespace warpline::nccl {
namespace {

using Maker = std::function<std::unique_ptr<Comm>()>;

/// Gives the program its handle at once, as NCCL does, and has it opened now or at the group's end.
/// A `parent` takes part in making it, and so makes its comms in the order of the calls.
void make_comm(ncclComm_t& comm, const Handle* parent, Maker make) {
  start_monitor();
  Handle& handle = Handle::create();
  comm = handle.as_comm();
  const auto run = [&handle, make = std::move(make)](const std::optional<Error>& cancellation) {
    handle.start([&] { return !cancellation ? make() : throw Error(*cancellation); });
  };
  try {
    Group::run_before_launch({parent != nullptr ? parent : &handle, run});
  } catch (...) {
    static_cast<void>(handle.try_claim());
    comm = nullptr;
    throw;
  }
}

/// The program learns the outcome from ncclCommGetAsyncError, and may abort the comm meanwhile.
void make_comm_in_background(ncclComm_t& comm, Maker make) {
  start_monitor();
  Handle& handle = Handle::create();
  start_thread("warpline-init", [&handle, make = std::move(make)] {
    guarded("ncclCommInitRankConfig", [&] { handle.start(make); });
  }).detach();
  comm = handle.as_comm();
}

ncclResult_t init_rank(const char* call, ncclComm_t* comm, int ranks, const ncclUniqueId* id,
                       int rank, const ncclConfig_t* given) noexcept {
  bool is_in_background = false;
  const ncclResult_t result = guarded_in_group(call, [&] {
    required(comm, "the comm's pointer") = nullptr;
    log_version();
    if (ranks < 1 || rank < 0 || rank >= ranks) {
      fail(ncclInvalidArgument, "there is no rank ", rank, " in a comm of ", ranks, " ranks");
    }
    const Config config = Config::read(given);
    const Maker make = [=, id = required(id, "the list of ids"), gpu = current_gpu()] {
      return Comm::join(id, rank, ranks, gpu, config);
    };
    is_in_background = !config.is_blocking && !Group::is_open();
    is_in_background ? make_comm_in_background(*comm, make) : make_comm(*comm, nullptr, make);
  });
  return result == ncclSuccess && is_in_background ? ncclInProgress : result;
}

ncclUniqueId make_unique_id() {
  log_version();
  if (!variable("NCCL_COMM_ID").empty()) {
    throw_unsupported("NCCL_COMM_ID; unset it, and pass one rank's id to the others");
  }
  return Context::for_ids()->make_id();
}

/// Each GPU of several is tried now, since the other ranks would wait for ever for one that fails.
std::vector<int> checked_gpus(int count, const int* given) {
  if (count < 1) {
    fail(ncclInvalidArgument, "the number of GPUs is ", count);
  }
  const int present = count_gpus();
  std::vector<int> gpus;
  for (int rank = 0; rank < count; ++rank) {
    const int gpu = gpus.emplace_back(given != nullptr ? given[rank] : rank);
    if (gpu < 0 || gpu >= present) {
      fail(ncclInvalidArgument, "there is no GPU ", gpu, " among this process's ", present);
    }
    if (count > 1) {
      const GpuScope trial(gpu);
    }
  }
  return gpus;
}

/// The ranks are all in this process, so their id needs no listener.
ncclUniqueId make_local_id() {
  wpl_comm_id made{};
  check(wpl_comm_id_create(nullptr, 0, &made));
  ncclUniqueId id{};
  std::string_view(made.text).copy(id.internal, sizeof id.internal);
  return id;
}

std::vector<int> members_without(const Comm& comm, const int* excluded, int count) {
  if (count < 1) {
    fail(ncclInvalidArgument, "the number of excluded ranks is ", count);
  }
  std::vector<int> members(static_cast<std::size_t>(comm.size()));
  std::iota(members.begin(), members.end(), 0);
  for (const int rank : std::span(&required(excluded, "the list of excluded ranks"), count)) {
    if (rank < 0 || rank >= comm.size()) {
      fail(ncclInvalidArgument, "there is no rank ", rank, " to exclude in a comm of ",
           comm.size());
    }
    if (rank == comm.rank()) {
      fail(ncclInvalidArgument, "rank ", rank, " is excluded, and so must not make the call");
    }
    std::erase(members, rank);
  }
  return members;
}

Config config_of_part(const Comm& parent, const ncclConfig_t* given) {
  return given != nullptr ? Config::read(given) : parent.config();
}

}  // namespace
}  // namespace warpline::nccl

using namespace warpline::nccl;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(id, "the id's pointer");
    result = make_unique_id();
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return init_rank(__func__, comm, ranks, &id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init_rank(__func__, comm, ranks, &id, rank, config);
}

// All ranks meet through the first id, and the others stay unused.
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  if (id_count < 1) {
    return guarded_in_group(__func__,
                            [&] { fail(ncclInvalidArgument, "the number of ids is ", id_count); });
  }
  return init_rank(__func__, comm, ranks, ids, rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
  Group::start();
  guarded_in_group(__func__, [&] {
    required(comms, "the list of comms");
    log_version();
    const std::vector<int> gpus = checked_gpus(count, devices);
    const ncclUniqueId id = make_local_id();
    for (int rank = 0; rank < count; ++rank) {
      make_comm(comms[rank], nullptr,
                [=, gpu = gpus[rank]] { return Comm::join(id, rank, count, gpu, {}); });
    }
  });
  return guarded(__func__, Group::end);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* config) {
  return guarded_in_group(__func__, [&] {
    required(part, "the new comm's pointer") = nullptr;
    Handle& parent = Handle::of(comm);
    if (color < kNoColor) {
      fail(ncclInvalidArgument, "the color is ", color, "; for none, use NCCL_SPLIT_NOCOLOR");
    }
    const Maker make = [=, &parent, chosen = config_of_part(*parent.pin(), config)] {
      return parent.pin()->split(color, key, chosen);
    };
    if (color != kNoColor) {
      return make_comm(*part, &parent, make);
    }
    Group::run_before_launch({&parent, [make](const std::optional<Error>& cancellation) {
                                if (!cancellation) {
                                  make();
                                }
                              }});
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* part,
                            ncclConfig_t* config, int flags) {
  return guarded_in_group(__func__, [&] {
    required(part, "the new comm's pointer") = nullptr;
    Handle& parent = Handle::of(comm);
    if ((flags & ~kShrinkAbort) != 0) {
      fail(ncclInvalidArgument, "there are unknown flags in ", flags);
    }
    const std::vector<int> members = members_without(*parent.pin(), excluded, excluded_count);
    const Config chosen = config_of_part(*parent.pin(), config);
    make_comm(*part, &parent,
              [=, &parent] { return parent.pin()->shrink(members, flags != 0, chosen); });
  });
}
