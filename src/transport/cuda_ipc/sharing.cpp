#include "transport/cuda_ipc/sharing.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "base/error.hpp"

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

Key read_key(std::span<const std::byte> bytes) {
  Key key{};
  if (bytes.size() != sizeof key) {
    throw Error(WPL_ERR_PROTOCOL, "its key to GPU memory has {} bytes, not {}", bytes.size(),
                sizeof key);
  }
  std::memcpy(&key, bytes.data(), sizeof key);
  return key;
}

std::byte* reach_own(Accelerator& accelerator, Device device, const Key& key) {
  Allocation found;
  if (!try_find(accelerator, key, found)) {
    throw Error(WPL_ERR_DEVICE, "its GPU buffer has been freed");
  }
  auto* const base = reinterpret_cast<std::byte*>(key.base);  // NOLINT(*-no-int-to-ptr)
  if (found.device != device) {
    if (!accelerator.reaches(device, found.device)) {
      throw Error(WPL_ERR_UNSUPPORTED,
                  "its buffer is on a GPU to which ours has no peer access; nvidia-smi topo -p2p r "
                  "shows the pairs that have");
    }
    accelerator.admit(device, found, {base, key.bytes});
  }
  return base;
}

}  // namespace

Export::Export(Accelerator& accelerator, Lender& lender, const Piece& piece) {
  const Allocation& allocation = piece.allocation;
  if (allocation.kind == Allocation::Kind::kChunks) {
    lend_chunks(accelerator, lender, piece);
    return;
  }
  if (!allocation.shareable) {
    throw Error(WPL_ERR_UNSUPPORTED, "{}", why_unshareable(allocation.kind));
  }
  key_ = local_key(accelerator, piece);
  key_.handle = accelerator.share(allocation);
}

std::uint64_t Export::most_chunks() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / 4;
}

void Export::lend_chunks(Accelerator& accelerator, Lender& lender, const Piece& piece) {
  const std::vector<Chunk> chunks = chunks_under(accelerator, piece);
  if (std::any_of(chunks.begin(), chunks.end(), [](auto& chunk) { return !chunk.exportable; })) {
    throw Error(WPL_ERR_UNSUPPORTED,
                "its chunks cannot be exported as descriptors; ask cuMemCreate for "
                "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or in PyTorch set "
                "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1 or turn expandable_segments off");
  }
  if (const std::uint64_t most = most_chunks(); chunks.size() > most) {
    throw Error(WPL_ERR_RESOURCE,
                "each of its {} chunks needs a descriptor, and {} can be spared; raise ulimit -n",
                chunks.size(), most);
  }
  std::vector<Fd> descriptors;
  std::vector<std::uint64_t> sizes;
  for (const Chunk& chunk : chunks) {
    descriptors.push_back(accelerator.export_chunk(piece.allocation.device, chunk));
    sizes.push_back(chunk.bytes);
  }
  loan_.emplace(lender, std::move(descriptors), std::move(sizes));
  key_ = local_key(chunks);
  static_assert(sizeof(Ticket) <= sizeof(ShareHandle));
  std::memcpy(key_.handle.data(), &loan_->ticket(), sizeof(Ticket));
}

Import::Import(Accelerator& accelerator, MappingCache& cache, const Secret& owner_process,
               Device device, std::span<const std::byte> key, std::uint64_t remote_address,
               std::uint64_t bytes)
    : cache_(cache) {
  const Key named = read_key(key);
  const std::uint64_t offset = remote_address - named.base;
  if (offset >= named.bytes || bytes > named.bytes - offset) {
    throw Error(WPL_ERR_PROTOCOL, "its buffer lies outside the GPU allocation that it named");
  }
  if (owner_process == cache.process()) {
    data_ = reach_own(accelerator, device, named) + offset;
    return;
  }
  mapping_ = &cache.acquire(accelerator, owner_process, device, named);
  data_ = mapping_->base + offset;
}

Import::~Import() {
  if (mapping_ != nullptr) {
    cache_.release(*mapping_);
  }
}

}  // namespace wpl::cuda_ipc
