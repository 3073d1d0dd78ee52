// It is only compiled, to show that the installed device header is complete.
#include <warpline/device.cuh>

__global__ void greet(warpline::device::Port port, const char* text, std::size_t bytes) {
  port.send(warpline::device::Block(), text, bytes, /*dest=*/1, /*tag=*/7);
}
