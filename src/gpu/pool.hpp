#pragma once

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "accel/kept_allocation.hpp"
#include "memory/buffer.hpp"

namespace wpl {

/// Allocates small pieces of a port's GPU or pinned memory. Nothing goes back to the driver until
/// the pool is destroyed, since freeing waits for the GPU. Thread-safe.
class Pool {
 public:
  enum class Kind { kGpu, kPinned };

  static constexpr std::size_t kChunkBytes = std::size_t{2} << 20;

  class Lease {
   public:
    Lease() = default;
    Lease(Pool& pool, const Piece& piece) : pool_(&pool), piece_(piece) {}
    Lease(Lease&& other) noexcept
        : pool_(std::exchange(other.pool_, nullptr)), piece_(other.piece_) {}
    Lease& operator=(Lease other) noexcept {
      std::swap(pool_, other.pool_);
      std::swap(piece_, other.piece_);
      return *this;
    }
    ~Lease();

    [[nodiscard]] const Piece& piece() const noexcept { return piece_; }

    template <class Content>
    [[nodiscard]] Content* as() const noexcept {
      return reinterpret_cast<Content*>(piece_.data);
    }

   private:
    Pool* pool_ = nullptr;
    Piece piece_{};
  };

  Pool(std::shared_ptr<Accelerator> accelerator, Device device, Kind kind)
      : accelerator_(std::move(accelerator)), device_(device), kind_(kind) {}
  ~Pool();

  // These two may call the driver, so the caller holds no comm lock. They align to 128 bytes.

  [[nodiscard]] Lease take(std::size_t bytes);

  /// Returns memory that has never been used, which on the GPU is zero.
  [[nodiscard]] Lease take_fresh(std::size_t bytes);

  /// Keeps GPU memory, which may be another pool's, for as long as this lives.
  void keep(std::shared_ptr<KeptAllocation> memory);

 private:
  [[nodiscard]] Allocation allocate_chunk(std::size_t bytes);

  const std::shared_ptr<Accelerator> accelerator_;
  const Device device_;
  const Kind kind_;
  std::mutex growth_mutex_;
  std::vector<Allocation> chunks_;
  std::size_t used_bytes_ = 0;  ///< How much of the last chunk is handed out.
  std::mutex spare_mutex_;      ///< Never held across a call of the driver.
  std::multimap<std::size_t, Piece> spare_;
  std::set<std::shared_ptr<KeptAllocation>> kept_;  ///< Under `spare_mutex_`.
};

}  // namespace wpl
