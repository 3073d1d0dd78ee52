#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "memory/copier.hpp"
#include "transport/cuda_ipc/mapping_cache.hpp"
#include "transport/mover.hpp"

namespace wpl::cuda_ipc {

/// Copies from a peer's GPU memory to ours, through a mapping of the peer's allocation.
class IpcMover final : public Mover {
 public:
  /// `processes` has each rank's process_identity().
  IpcMover(int rank, std::vector<Secret> processes, Accelerator& accelerator, MappingCache& cache,
           Copier& copier);

  void describe(int peer, const Piece& piece, Claim* claim, std::byte* key) override;
  [[nodiscard]] bool can_deliver(int peer, Device device) const noexcept override;
  [[nodiscard]] bool move(int peer, Device device, std::span<const Move> moves, Claim* claim,
                          Completion& completion) override;
  void forget(int peer) noexcept override;

 private:
  /// Holds a read's mappings open until its copies have ended.
  struct Read final : Completion {
    void complete(const Error* failure) override;
    void recycle() noexcept;

    Hook<Read> hook{};
    IpcMover* mover = nullptr;
    Completion* caller = nullptr;
    std::vector<MappingCache::Mapping*> mappings;
  };

  [[nodiscard]] bool is_this_process(int peer) const noexcept;
  [[nodiscard]] const std::byte* resolve(int peer, Device device, const Move& move, Read& read);

  int rank_;
  std::vector<Secret> processes_;
  std::vector<bool> mapped_;
  Accelerator& accelerator_;
  MappingCache& cache_;
  Copier& copier_;
  std::unordered_map<std::uint64_t, ShareHandle> handles_;  ///< By allocation id.
  std::deque<Read> reads_;
  List<Read, &Read::hook> spare_reads_;
  std::vector<Copy> copies_;
};

}  // namespace wpl::cuda_ipc
