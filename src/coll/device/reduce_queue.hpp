// The reduce queue, by which the host (GpuReducer) has a kernel (try_reduce) reduce GPU memory.
//
// The host writes the arguments of one reduction, and then releases `posted`. Blocks claim its
// tiles as they do jobs, so none depends on another being resident. The block that first sees the
// new `posted` copies the arguments to GPU memory before any tile can be claimed. The block that
// finishes the last tile fences and stores `done`. Only then may the host overwrite the arguments.
#pragma once

#include "accel/kernel.hpp"
#include "coll/device/premultiply.hpp"

namespace wpl {

/// One reduction: `to` becomes the sources combined in order, with `own` at `own_place` among them.
struct ReduceArgs {
  enum Flag : on_gpu::Word {
    kToIsPartial = 1,
    kOwnIsPartial = 2,
    kSourcesArePartial = 4,
    kOverwritesSources = 8,  ///< The result is also stored over each source.
    /// For the reduce queue only: `to` becomes `own` times `factor`, and the elements that `count`
    /// and `tile_elements` count are bytes.
    kPremultiplies = 16,
  };

  /// Returns the address of an operand. `place` counts `own` too.
  [[nodiscard]] WPL_ON_GPU on_gpu::Word operand(on_gpu::Word place) const {
    return place == own_place ? own : first_source + (place - (place > own_place ? 1 : 0)) * stride;
  }

  on_gpu::Word to;
  on_gpu::Word own;
  on_gpu::Word own_place;
  on_gpu::Word first_source;
  on_gpu::Word stride;
  on_gpu::Word sources;
  on_gpu::Word count;
  on_gpu::Word flags;
  on_gpu::Word type;
  on_gpu::Word reduction;
  on_gpu::Word ranks;
  on_gpu::Word first_tile;  ///< Tiles are numbered across reductions.
  on_gpu::Word end_tile;
  on_gpu::Word tile_elements;  ///< The length of a tile, a multiple of 16.
  Factor factor;
};

/// The part of a reduce queue that is in pinned host memory.
struct ReduceControl {
  alignas(128) on_gpu::Word posted;  ///< This and `done` count tiles.
  alignas(128) on_gpu::Word done;
  alignas(128) ReduceArgs args;
};

/// The part of a reduce queue that is in GPU memory.
struct ReduceCounters {
  on_gpu::ClaimCounters claims;
  on_gpu::Word finished;
  ReduceArgs args;  ///< A copy of the host's, so that only one block crosses PCIe for it.
};

struct ReduceQueue {
  ReduceControl* control;
  ReduceCounters* counters;
};

}  // namespace wpl
