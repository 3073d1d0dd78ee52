#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "memory/cuda/driver.hpp"

namespace wpl::cuda {

/// Pinned memory for the lists that do not fit in a launch's parameters. It is kept, since pinning
/// takes milliseconds and freeing waits for every kernel of the application. The engine's context
/// must be current in the members that are not const, and in the destructor if there is memory.
class ListPool {
 public:
  explicit ListPool(const Driver& driver) : driver_(driver) {}
  ListPool(const ListPool&) = delete;
  ListPool& operator=(const ListPool&) = delete;
  ~ListPool() { clear(); }

  /// Memory that is `batch`'s until it has completed. Null if the pool is full, and a batch in
  /// flight has memory that will do. Throws Error.
  [[nodiscard]] std::byte* try_take(std::size_t bytes, std::uint64_t batch,
                                    std::uint64_t completed);

  /// For memory that its batch did not use after all. Null is ignored.
  void give_back(const std::byte* data) noexcept;

  /// No batch may be in flight.
  void clear() noexcept;

  /// Holds eight lists of 65,536 copies. It is passed only for a list that is longer than any
  /// before.
  static constexpr std::size_t kKeptBytes = std::size_t{16} << 20;

 private:
  struct Area {
    std::byte* data;
    std::size_t bytes;
    std::uint64_t batch;
  };

  const Driver& driver_;
  std::vector<Area> areas_;  ///< Smallest first.
  std::size_t bytes_ = 0;
};

}  // namespace wpl::cuda
