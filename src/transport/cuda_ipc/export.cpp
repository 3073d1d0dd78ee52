#include "transport/cuda_ipc/export.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "transport/chunk_run.hpp"

namespace wpl::cuda_ipc {
namespace {

const char* why_unshareable(Allocation::Kind kind) {
  switch (kind) {
    case Allocation::Kind::kManaged:
      return "CUDA lets no other process map managed memory; use cudaMalloc";
    case Allocation::Kind::kPool:
      return "CUDA lets no other process map memory from this cudaMallocAsync pool; use cudaMalloc";
    case Allocation::Kind::kExportablePool:
      return "a peer that maps memory from a cudaMallocAsync pool must free it first, and an "
             "operation that fails or is abandoned cannot wait for that; use cudaMalloc";
    default:
      return "the driver lets no other process map this allocation; use cudaMalloc";
  }
}

MemoryKey key_of_run(std::span<const Chunk> chunks) {
  MemoryKey key{};
  key.base = reinterpret_cast<std::uintptr_t>(chunks.front().base);
  key.chunks = static_cast<std::uint32_t>(chunks.size());
  for (const Chunk& chunk : chunks) {
    key.bytes += chunk.bytes;
  }
  key.id = digest_of(chunks);
  return key;
}

/// Throws Error if some of the chunks are no longer mapped.
std::vector<Chunk> chunks_under(DeviceMemory& accelerator, const Piece& piece) {
  std::vector<Chunk> chunks =
      accelerator.list_chunks(piece.allocation.device, {piece.data, piece.bytes});
  if (chunks.empty() || chunks.back().end() < piece.data + piece.bytes) {
    throw Error(WPL_ERR_INVALID, "a part of the GPU buffer has been unmapped");
  }
  return chunks;
}

}  // namespace

MemoryKey local_key(DeviceMemory& accelerator, const Piece& piece) {
  const Allocation& whole = piece.allocation;
  if (whole.kind == Allocation::Kind::kChunks) {
    return key_of_run(chunks_under(accelerator, piece));
  }
  return {reinterpret_cast<std::uintptr_t>(whole.base), whole.bytes, whole.id, 0, 0, {}};
}

bool try_find(DeviceMemory& accelerator, const MemoryKey& key, Allocation& found) {
  const auto* base = reinterpret_cast<const std::byte*>(key.base);  // NOLINT(*-no-int-to-ptr)
  if (key.bytes > PTRDIFF_MAX || !accelerator.locate(base, found)) {
    return false;
  }
  if (found.kind != Allocation::Kind::kChunks) {
    return found.id == key.id && found.base == base && found.bytes == key.bytes;
  }
  const std::vector<Chunk> chunks = accelerator.list_chunks(found.device, {base, key.bytes});
  if (chunks.empty()) {
    return false;
  }
  const MemoryKey now = key_of_run(chunks);
  return now.id == key.id && now.base == key.base && now.bytes == key.bytes;
}

Export::Export(Exporter& exporter, const Piece& piece) {
  const Allocation& allocation = piece.allocation;
  if (allocation.kind == Allocation::Kind::kChunks) {
    export_chunks(exporter, piece);
  } else if (allocation.shareable) {
    key_ = local_key(exporter.accelerator, piece);
    key_.handle = exporter.accelerator.share(allocation);
  } else {
    throw Error(WPL_ERR_UNSUPPORTED, "{}", why_unshareable(allocation.kind));
  }
  key_.probe = exporter.probes.publish(allocation.device);
}

std::uint64_t Export::most_chunks() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / 4;
}

void Export::export_chunks(Exporter& exporter, const Piece& piece) {
  const std::vector<Chunk> chunks = chunks_under(exporter.accelerator, piece);
  if (std::ranges::any_of(chunks, [](auto& chunk) { return !chunk.exportable; })) {
    throw Error(WPL_ERR_UNSUPPORTED,
                "its chunks cannot be exported; ask cuMemCreate for "
                "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or in PyTorch do not set "
                "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC to 0");
  }
  if (const std::uint64_t most = most_chunks(); chunks.size() > most) {
    throw Error(WPL_ERR_RESOURCE,
                "each of its {} chunks needs a descriptor, and {} can be spared; raise ulimit -n",
                chunks.size(), most);
  }
  std::vector<Fd> descriptors;
  std::vector<std::uint64_t> sizes;
  for (const Chunk& chunk : chunks) {
    descriptors.push_back(exporter.accelerator.export_chunk(piece.allocation.device, chunk));
    sizes.push_back(chunk.bytes);
  }
  loan_.emplace(exporter.fd_server, std::move(descriptors), std::move(sizes));
  key_ = key_of_run(chunks);
  static_assert(sizeof(Ticket) <= sizeof(ShareHandle));
  std::memcpy(key_.handle.data(), &loan_->ticket(), sizeof(Ticket));
}

}  // namespace wpl::cuda_ipc
