// The tests of collectives, from a stream or a graph.
#pragma once

#include <warpline/warpline.hpp>

#include "bench/cuda_arena.hpp"
#include "bench/messenger.hpp"
#include "bench/settings.hpp"
#include "bench/work/sweep.hpp"

namespace warpline::bench {

/// As sweep().
void sweep_collectives_from_gpu(Team<WarplineMessenger>& team, Comm& comm, CudaArena& arena,
                                const Settings& settings, const RowSink& sink);

}  // namespace warpline::bench
