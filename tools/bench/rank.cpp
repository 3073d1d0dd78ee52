#include "bench/rank.hpp"

#include <fmt/format.h>

#include <exception>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <warpline/warpline.hpp>

#include "bench/host_started.hpp"
#include "bench/messenger.hpp"
#include "bench/one_sided.hpp"
#include "bench/output.hpp"
#include "bench/work/first_message.hpp"
#include "bench/work/host_arena.hpp"
#include "bench/work/sweep.hpp"
#include "run/report.hpp"

#ifdef WARPLINE_HAS_CUDA
#include "bench/cuda_arena.hpp"
#include "bench/cuda_driver.hpp"
#include "bench/gpu_collectives.hpp"
#include "bench/gpu_halo.hpp"
#include "bench/gpu_started.hpp"
#include "bench/gpu_stream.hpp"
#endif

namespace warpline::bench {
namespace {

void check_size(const Settings& settings, int size) {
  if (size < 2) {
    throw std::runtime_error("a benchmark needs at least 2 ranks, and this job has 1");
  }
  if (settings.ranks.value_or(size) != size) {
    throw std::runtime_error(
        fmt::format("--ranks is {}, but this job has {} ranks", *settings.ranks, size));
  }
}

template <class Arena>
void sweep_messages(Team<WarplineMessenger>& team, Comm& comm, Arena& arena,
                    const Settings& settings, const RowSink& sink) {
#ifdef WARPLINE_HAS_CUDA
  if constexpr (std::is_same_v<Arena, CudaArena>) {
    if (settings.starter != Starter::kHost && is_collective(settings.plan.test)) {
      return sweep_collectives_from_gpu(team, comm, arena, settings, sink);
    }
  }
  if (settings.starter != Starter::kHost) {
    const auto how = settings.plan.test == Test::kHalo ? sweep_halo_from_gpu : sweep_from_gpu;
    return how(team, comm, arena.data(), settings, sink);
  }
  if (settings.compute_s) {
    GpuStream stream(team.rank() / 2);
    const auto compute = [&] {
      stream.compute(*settings.compute_s);
      stream.spin_until_done();
    };
    return sweep_from_host(team, comm, arena, settings, compute, sink);
  }
#endif
  if (settings.channel) {
    return sweep_from_host(team, comm, arena, settings, {}, sink);
  }
  sweep(team, arena, settings.plan, sink);
}

/// `arena` is an empty place for the buffers. It belongs to the caller so as to outlive the comm.
template <class Arena>
void measure(const Settings& settings, Comm& comm, std::optional<Arena>& arena) {
  WarplineMessenger messenger(comm.handle(), settings.protocol);
  Team team(messenger, is_collective(settings.plan.test));
  Output output(settings, comm.size());
  if (settings.plan.test == Test::kStartup) {
    if (team.takes_part()) {
      const Row row = measure_first_message(team, settings.launched_s.value());
      if (team.rank() == 0) {
        output.print(row);
      }
    }
    return;
  }
  require_host_memory(settings, comm.size());
  comm.barrier();  // Nobody allocates while another rank still looks at what is free.
  if (team.takes_part()) {
    if constexpr (std::is_same_v<Arena, HostArena>) {
      arena.emplace(arena_bytes(settings.plan));
    } else {
      arena.emplace(arena_bytes(settings.plan), comm.rank());
    }
    const RowSink print = [&output](const Row& row) { output.print(row); };
    if (is_one_sided(settings.plan.test)) {
      sweep_one_sided(team, comm, *arena, settings.cuda, settings.plan, print);
    } else {
      sweep_messages(team, comm, *arena, settings, print);
    }
  }
}

template <class Arena>
int run_in(Settings settings) {
  std::optional<Arena> arena;
  Comm comm = Comm::world();
  check_size(settings, comm.size());
  settings.plan.ranks = comm.size();
  try {
    measure(settings, comm, arena);
    comm.barrier();
    return 0;
  } catch (const std::exception& error) {
    tool::report("rank {}: {}", comm.rank(), error.what());
    comm.abort(error.what());
    return kFailedStatus;
  }
}

}  // namespace

#ifdef WARPLINE_HAS_CUDA

bool find_cuda_driver() {
  try {
    CudaDriver::get();
    return true;
  } catch (const NoGpu& error) {
    tool::report("--memory cuda: {}", error.what());
    return false;
  }
}

int run_rank(const Settings& settings) {
  if (!settings.cuda) {
    return run_in<HostArena>(settings);
  }
  try {
    CudaDriver::get().initialise();
  } catch (const NoGpu& error) {
    tool::report("--memory cuda: {}", error.what());
    return kNoGpuStatus;
  }
  return run_in<CudaArena>(settings);
}

#else

bool find_cuda_driver() {
  tool::report("--memory cuda: this build has no CUDA support; build it with the CUDA toolkit");
  return false;
}

int run_rank(const Settings& settings) { return run_in<HostArena>(settings); }

#endif

}  // namespace warpline::bench
