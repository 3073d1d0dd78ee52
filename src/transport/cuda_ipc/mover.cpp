#include "transport/cuda_ipc/mover.hpp"

#include <cstring>

namespace wpl::cuda_ipc {
namespace {

/// Nothing tells us when an allocation is freed, so the exported handles are dropped at this many.
constexpr std::size_t kMostHandles = 4096;

}  // namespace

IpcMover::IpcMover(int rank, std::vector<Secret> processes, Accelerator& accelerator,
                   MappingCache& cache, Copier& copier)
    : Mover({MoverId::kCudaIpc, "cuda_ipc/direct", sizeof(Key), UINT64_MAX}),
      rank_(rank),
      processes_(std::move(processes)),
      mapped_(processes_.size()),
      accelerator_(accelerator),
      cache_(cache),
      copier_(copier) {}

bool IpcMover::is_this_process(int peer) const noexcept {
  return processes_[static_cast<std::size_t>(peer)] == processes_[static_cast<std::size_t>(rank_)];
}

void IpcMover::describe(int peer, const Piece& piece, Claim* /*claim*/, std::byte* key) {
  const Allocation& allocation = piece.allocation;
  Key described{
      reinterpret_cast<std::uintptr_t>(allocation.base), allocation.bytes, allocation.id, {}};
  if (!is_this_process(peer)) {
    if (!allocation.shareable) {
      throw Error(WPL_ERR_UNSUPPORTED, "only memory from cudaMalloc can be mapped by a peer");
    }
    auto known = handles_.find(allocation.id);
    if (known == handles_.end()) {
      if (handles_.size() == kMostHandles) {
        handles_.clear();
      }
      known = handles_.emplace(allocation.id, accelerator_.share(allocation)).first;
    }
    described.handle = known->second;
  }
  std::memcpy(key, &described, sizeof described);
}

bool IpcMover::can_deliver(int /*peer*/, Device device) const noexcept { return device != kHost; }

const std::byte* IpcMover::resolve(int peer, Device device, const Move& move, Read& read) {
  Key key{};
  std::memcpy(&key, move.key, sizeof key);
  const std::uint64_t offset = move.remote - key.base;
  if (offset >= key.bytes || move.bytes > key.bytes - offset) {
    throw Error(WPL_ERR_PROTOCOL, "its buffer lies outside the GPU allocation that it named");
  }
  if (is_this_process(peer)) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* source = reinterpret_cast<const std::byte*>(move.remote);
    Allocation now;
    if (!accelerator_.locate(source, now) || now.id != key.id) {
      throw Error(WPL_ERR_DEVICE, "its GPU buffer has been freed");
    }
    if (!accelerator_.reaches(device, now.device)) {
      throw Error(WPL_ERR_UNSUPPORTED, "its buffer is on another GPU or in another CUDA context");
    }
    return source;
  }
  read.mappings.reserve(read.mappings.size() + 1);
  MappingCache::Mapping& mapping =
      cache_.acquire(accelerator_, processes_[static_cast<std::size_t>(peer)], device, key);
  read.mappings.push_back(&mapping);
  mapped_[static_cast<std::size_t>(peer)] = true;
  return mapping.base + offset;
}

bool IpcMover::move(int peer, Device device, std::span<const Move> moves, Claim* /*claim*/,
                    Completion& completion) {
  Read& read = spare_reads_.empty() ? reads_.emplace_back() : *spare_reads_.pop_front();
  read.mover = this;
  read.caller = &completion;
  try {
    copies_.clear();
    for (const Move& move : moves) {
      copies_.push_back({move.local, resolve(peer, device, move, read), move.bytes});
    }
    copier_.add(device, copies_, read);
  } catch (...) {
    read.recycle();
    throw;
  }
  return false;
}

void IpcMover::Read::recycle() noexcept {
  for (MappingCache::Mapping* mapping : mappings) {
    mover->cache_.release(*mapping);
  }
  mappings.clear();
  mover->spare_reads_.push_back(*this);
}

void IpcMover::Read::complete(const Error* failure) {
  Completion& waiting = *caller;
  recycle();
  waiting.complete(failure);
}

void IpcMover::forget(int peer) noexcept {
  if (mapped_[static_cast<std::size_t>(peer)]) {
    cache_.forget(processes_[static_cast<std::size_t>(peer)]);
  }
}

}  // namespace wpl::cuda_ipc
