// What all the kernels that the library launches on a stream have in common.
#pragma once

#include <warpline/detail/job_queue.hpp>

namespace wpl {

namespace on_gpu = warpline::device::detail;

/// The kernels that a Launcher can start. Each has a struct of arguments, which names it as
/// `kKernel` and lives with the kernel's code.
enum class KernelId {
  kOp,
  kGroup,
  kMessage,
  kWideMessage,
  kMessageGroup,
  kUpload,
  kDrain,
  kCollective,
  kShortCollective,
  kLlCollective,
  kCollectiveTurn
};

/// Tells the host that a launch has finished: its last block stores `number` in `word`, which is
/// one of JobRing::marks in pinned memory. `word` is null if the launch is not tracked.
struct LaunchCounter {
  on_gpu::Word* word;
  on_gpu::Word number;
  on_gpu::Scratch* scratch;  ///< Here the blocks count themselves, to find the last.
};

struct BlockPlace {
  unsigned index;
  unsigned count;
};

/// Waits for the stream's previous kernel, which programmatic dependent launch lets this one
/// overlap. Until then a kernel may read only its parameters and a prepared group's ops, which
/// never change. A batch's table does change, so its kernel is launched without overlap.
WPL_ON_GPU void await_earlier_work() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#else
  asm volatile("" ::: "memory");  // This still keeps the compiler from moving loads across.
#endif
}

/// For a block in which an operation has failed. With WPL_COMM_HOLD_ON_FAILURE, it returns only
/// once the comm is aborted or closed. It does jobs meanwhile, as every wait must.
template <class Team>
WPL_OUT_OF_LINE void hold_failure(Team team, const on_gpu::PortHandle& port) {
  while (team.broadcast(team.is_leader() ? Team::load(&port.control->holds_failures) : 0) != 0) {
    on_gpu::try_do_job(team, port.job_queue);
    Team::pause();
  }
}

/// Once the mark has been stored, the GPU's other kernels see all that the launch has written.
template <class Team>
WPL_ON_GPU void signal_completion(Team team, const LaunchCounter& mark, BlockPlace block) {
#if __CUDA_ARCH__ >= 900
  // The block waits for nothing more, so the blocks of a dependent launch may now take SMs.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  if (mark.word == nullptr) {
    return;
  }
  team.sync();
  if (!team.is_leader()) {
    return;
  }
  Team::fence_gpu();  // The acquire is the launch of a kernel that LaunchOrder has made wait.
  if (block.count > 1) {
    if (Team::add_global(&mark.scratch->departures, 1) != block.count - 1) {
      return;
    }
    Team::store(&mark.scratch->departures, 0);
    Team::fence_gpu();
  }
  Team::store(mark.word, mark.number);
}

}  // namespace wpl
