// Real CUDA memory, to run the same tests as on the test accelerator. The tests load the driver
// themselves, as an application would, and share no code with the library's use of it.
#pragma once

#include <string>

#include "harness/memory.hpp"

namespace suite {

/// Initialises CUDA, and makes the first GPU's primary context current on this thread. Returns the
/// reason for a skip, which starts with "needs a GPU", or nothing on success.
[[nodiscard]] std::string start_cuda();

/// Creates a second context on that GPU, and makes it current on this thread.
void start_another_cuda_context();

/// Needs start_cuda() on the thread that uses it.
[[nodiscard]] Memory& cuda_memory(Kind kind);

/// A copy for the test NIC, which must not wait behind the streams that wait for it. One side is
/// host memory. Needs start_cuda() on this thread.
void copy_aside(std::byte* to, const std::byte* from, std::size_t bytes, bool is_to_gpu);

enum class CudaState { kAbsent, kNotInitialised, kNoCurrentContext, kContextCurrent };

/// As the calling thread sees it. Asking does not initialise CUDA.
[[nodiscard]] CudaState cuda_state();

}  // namespace suite
