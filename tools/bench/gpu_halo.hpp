// The halo test from a stream or a graph.
#pragma once

#include <cstddef>
#include <warpline/warpline.hpp>

#include "bench/messenger.hpp"
#include "bench/settings.hpp"
#include "bench/work/sweep.hpp"

namespace warpline::bench {

/// As sweep(). `memory` is the arena's, on the calling thread's GPU.
void sweep_halo_from_gpu(Team<WarplineMessenger>& team, Comm& comm, std::byte* memory,
                         const Settings& settings, const RowSink& sink);

}  // namespace warpline::bench
