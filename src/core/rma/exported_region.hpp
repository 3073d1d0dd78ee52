#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "core/context_services.hpp"
#include "core/rma/wire.hpp"
#include "memory/buffer.hpp"
#include "sys/shared_memory.hpp"

namespace wpl {

/// Host memory that local peers can map. It ends in the region's life word: see rma/wire.hpp.
struct SharedPages {
  SharedPages(FdServer& fd_server, std::uint64_t bytes);

  SharedMapping mapping;
  std::optional<FdServer::Loan> loan;
};

/// A region as peers see it. The region and each comm that has given out its key share it.
class ExportedRegion {
 public:
  /// `own_pages` are the memory itself, if the library allocated it on the host.
  ExportedRegion(ContextServices& context, const Piece& memory, bool is_read_only,
                 const SharedPages* own_pages, const NicRegion* on_nic);

  /// The key's `comm` and `rank` are left for Comm::expose to fill in.
  [[nodiscard]] const RegionKey& key() const noexcept { return key_; }

  /// Shuts the peers out, and waits for the GPU copies that are serving them. With
  /// `awaits_peer_gpus`, it also waits until the peers' streams and kernels have been told. A
  /// second call does nothing.
  void close(bool awaits_peer_gpus) noexcept;

  /// A SoftRmaTarget may touch the memory, or count a GPU copy, only with `mutex` and while
  /// `is_open`. close() clears that and then waits for `gpu_copies`, so the owner can free the
  /// memory.
  std::mutex mutex;
  bool is_open = true;
  std::atomic<int> gpu_copies{0};

  const Piece piece;
  const bool read_only;

 private:
  RegionKey key_{};
  std::optional<SharedPages> word_pages_;
  std::uint64_t* life_word_ = nullptr;
  std::optional<ExportedRange> export_;
};

}  // namespace wpl
