#include "transport/chunk_run.hpp"

#include <algorithm>

namespace wpl {
namespace {

/// The driver counts its own ids from 1, so none of them has this bit.
constexpr std::uint64_t kChunkRunBit = std::uint64_t{1} << 63;

/// This is one-to-one in each argument, so runs that differ in one chunk never share a digest.
std::uint64_t mix(std::uint64_t digest, std::uint64_t id) {
  constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
  digest = (digest ^ id) * kOdd;
  digest = (digest ^ (digest >> 29)) * kOdd;
  return digest ^ (digest >> 32);
}

}  // namespace

std::uint64_t digest_of(std::span<const Chunk> chunks) noexcept {
  std::uint64_t digest = 0;
  for (const Chunk& chunk : chunks) {
    digest = mix(digest, chunk.id);
  }
  return digest;
}

std::optional<Allocation> find_chunk_run(DeviceMemory& memory, const Piece& piece) {
  const std::vector<Chunk> chunks =
      memory.list_chunks(piece.allocation.device, {piece.data, piece.bytes});
  if (chunks.empty() || chunks.back().end() < piece.data + piece.bytes ||
      !std::ranges::all_of(chunks, &Chunk::writable)) {
    return std::nullopt;
  }
  Allocation run = piece.allocation;
  run.base = chunks.front().base;
  run.bytes = static_cast<std::uint64_t>(chunks.back().end() - run.base);
  run.id = digest_of(chunks) | kChunkRunBit;
  return run;
}

bool is_chunk_run_live(DeviceMemory& memory, const Allocation& run) {
  Allocation first;
  if (!memory.locate(run.base, first) || first.kind != Allocation::Kind::kChunks) {
    return false;
  }
  const std::optional<Allocation> now = find_chunk_run(memory, {run.base, run.bytes, 0, first});
  return now && now->id == run.id && now->base == run.base;
}

}  // namespace wpl
