#pragma once

#include "accel/kernel.hpp"

namespace wpl {

/// The arguments of the kernel that copies a batch's table from pinned memory. A copy engine would
/// be slower, and its queue could hold up other streams' copies while this stream waits.
struct UploadLaunch {
  static constexpr KernelId kKernel = KernelId::kUpload;
  static constexpr on_gpu::Word kBytesPerBlock = 16 * 1024;

  LaunchCounter mark;  ///< It is null, so the kernel overlaps no earlier one.
  char* to;
  const char* from;
  on_gpu::Word bytes;
};

template <class Team>
WPL_ON_GPU void run(Team team, const UploadLaunch& launch, BlockPlace block) {
  constexpr on_gpu::Word kStep = UploadLaunch::kBytesPerBlock;
  for (on_gpu::Word at = block.index * kStep; at < launch.bytes; at += block.count * kStep) {
    const on_gpu::Word rest = launch.bytes - at;
    team.copy_fresh(launch.to + at, launch.from + at, rest < kStep ? rest : kStep);
  }
}

}  // namespace wpl
