#include "core/rma/exported_region.hpp"

#include <thread>

#include "core/rma/plan.hpp"

namespace wpl {
namespace {

/// Waits until the peers' GPUs have heard that a region has gone, which takes a few milliseconds.
/// A peer that has died never answers, for any region, so only the first of a series waits long.
void await_peer_gpus(std::byte* pages) noexcept {
  using namespace std::chrono_literals;
  static std::atomic<Clock::time_point> last_silence{Clock::time_point::min()};
  const Deadline deadline(last_silence.load() > Clock::now() - 1s ? 100ms : 1000ms);
  for (; uninformed_gpus(pages).load() != 0; std::this_thread::sleep_for(100us)) {
    if (deadline.passed()) {
      last_silence = Clock::now();
      return;
    }
  }
}

}  // namespace

SharedPages::SharedPages(FdServer& fd_server, std::uint64_t bytes) {
  std::vector<Fd> memory;
  memory.push_back(create_shared_memory(shared_bytes(bytes)));
  mapping = SharedMapping(memory.front(), shared_bytes(bytes));
  life_word(mapping.data(), bytes) = 1;
  loan.emplace(fd_server, std::move(memory));
}

ExportedRegion::ExportedRegion(ContextServices& context, const Piece& memory, bool is_read_only,
                               const SharedPages* own_pages, const NicRegion* on_nic)
    : piece(memory), read_only(is_read_only) {
  key_.magic = RegionKey::kMagic;
  key_.version = kWireVersion;
  key_.id = Secret::random().words[0] | 1;
  key_.address = as_address(piece.data);
  key_.bytes = piece.bytes;
  key_.on_gpu = piece.allocation.device != kHost ? 1 : 0;
  key_.read_only = read_only ? 1 : 0;
  key_.nic = on_nic != nullptr ? on_nic->key() : NicKey{};
  if (own_pages != nullptr) {
    key_.pages = own_pages->loan->ticket();
    life_word_ = &life_word(own_pages->mapping.data(), piece.bytes);
  } else if (key_.on_gpu != 0 && (context.settings().transports & kCudaIpc) != 0) {
    export_ = context.ipc().export_range(piece, /*is_for_other_processes*/ true);
    key_.gpu = export_->range;
    life_word_ = &life_word(word_pages_.emplace(context.fd_server(), 0).mapping.data(), 0);
    key_.pages = word_pages_->loan->ticket();
  }
}

void ExportedRegion::close(bool awaits_peer_gpus) noexcept {
  {
    const std::lock_guard lock(mutex);
    if (!std::exchange(is_open, false)) {
      return;
    }
  }
  if (life_word_ != nullptr) {
    std::atomic_ref(*life_word_).store(0);
  }
  // A comm that has given out a key is always served, by its owner or by the progress thread.
  while (gpu_copies.load() != 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  if (word_pages_ && awaits_peer_gpus) {
    await_peer_gpus(word_pages_->mapping.data());
  }
  export_.reset();
  word_pages_.reset();
}

}  // namespace wpl
