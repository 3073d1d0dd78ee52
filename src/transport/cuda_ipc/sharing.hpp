// The two ends of sharing GPU memory on one machine.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "base/bytes.hpp"
#include "transport/cuda_ipc/key.hpp"
#include "transport/cuda_ipc/mapping_cache.hpp"
#include "transport/lender.hpp"

namespace wpl::cuda_ipc {

/// Lets other processes map a piece of our GPU memory. They see all of its allocation, or all of
/// the chunks that it touches. Those stay alive, and each holds a descriptor, while this lives.
class Export {
 public:
  /// Throws Error, saying why not. Memory that is refused still has a local_key().
  Export(Accelerator& accelerator, Lender& lender, const Piece& piece);

  /// Good while this lives.
  [[nodiscard]] std::span<const std::byte> key() const noexcept { return bytes_of(key_); }

  /// The most chunks to export at a time. The other descriptors are left to the application.
  [[nodiscard]] static std::uint64_t most_chunks() noexcept;

 private:
  void lend_chunks(Accelerator& accelerator, Lender& lender, const Piece& piece);

  Key key_{};
  std::optional<Lender::Loan> loan_;
};

/// Makes a range of a rank's GPU memory readable and writable by one device's copies.
class Import {
 public:
  /// `key` is an Export's, or a local_key() if the owner is this process. Throws Error, saying why
  /// not.
  Import(Accelerator& accelerator, MappingCache& cache, const Secret& owner_process, Device device,
         std::span<const std::byte> key, std::uint64_t remote_address, std::uint64_t bytes);
  Import(Import&& other) noexcept
      : cache_(other.cache_),
        mapping_(std::exchange(other.mapping_, nullptr)),
        data_(other.data_) {}
  Import& operator=(Import&&) = delete;
  /// The copies that use it must have ended.
  ~Import();

  /// Keeps the mapping out of the cache, where it would keep the owner's memory alive.
  void close_afterwards() noexcept {
    if (mapping_ != nullptr) {
      cache_.mark_unwanted(*mapping_);
    }
  }

  /// Where the device's copies find `remote_address`.
  [[nodiscard]] std::byte* data() const noexcept { return data_; }

 private:
  MappingCache& cache_;
  MappingCache::Mapping* mapping_ = nullptr;  ///< Null within one process.
  std::byte* data_ = nullptr;
};

}  // namespace wpl::cuda_ipc
