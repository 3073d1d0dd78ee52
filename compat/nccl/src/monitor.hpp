// The monitor is a thread that asks each comm for its failure, since many programs never do, and a
// graph's replay makes no call at all. It ends the process if a comm that holds a stream is not
// aborted.
#pragma once

namespace warpline::nccl {

/// Starts the thread unless it is running. It sleeps while there is no comm.
void start_monitor();

}  // namespace warpline::nccl
