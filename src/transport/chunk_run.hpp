// Treats adjacent chunks of GPU memory (CUDA's virtual memory management) as one allocation, so
// that their registration or export can be cached. PyTorch's expandable segments are made of such
// chunks.
#pragma once

#include <optional>
#include <span>

#include "accel/device_memory.hpp"
#include "memory/buffer.hpp"

namespace wpl {

/// Combines the ids of chunks into one for their run.
[[nodiscard]] std::uint64_t digest_of(std::span<const Chunk> chunks) noexcept;

/// Returns the whole chunks under a piece, as an allocation whose id changes when any of them is
/// replaced. There is none unless all of them are mapped and writable. Throws Error.
[[nodiscard]] std::optional<Allocation> find_chunk_run(DeviceMemory& memory, const Piece& piece);

/// Whether the chunks of a run are still mapped where they were. Throws Error.
[[nodiscard]] bool is_chunk_run_live(DeviceMemory& memory, const Allocation& run);

}  // namespace wpl
