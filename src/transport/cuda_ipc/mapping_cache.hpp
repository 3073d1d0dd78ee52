#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "base/list.hpp"
#include "memory/accelerator.hpp"
#include "sys/identity.hpp"
#include "sys/secret.hpp"
#include "transport/cuda_ipc/key.hpp"

namespace wpl::cuda_ipc {

/// Keeps peers' allocations mapped between messages, because mapping one takes about 0.2 ms.
/// A mapping keeps its memory alive after the owner frees it, so idle ones are bounded in number
/// and in bytes. All comms of a context share it. Thread-safe.
class MappingCache {
 public:
  /// The owning process, our device, the id if it is a run of chunks, and the base in the owner's
  /// address space. Runs may overlap, and allocations may not.
  using Place =
      std::tuple<std::uint64_t, std::uint64_t, Device, std::optional<std::uint64_t>, std::uint64_t>;

  struct Mapping {
    Hook<Mapping> hook;
    Place place;
    std::uint64_t id;
    std::uint64_t bytes;
    std::byte* base;
    int users;
    bool unwanted;  ///< To be closed when its last user is done.
  };

  MappingCache(std::uint64_t most_idle, std::uint64_t most_idle_bytes)
      : most_idle_(most_idle), most_idle_bytes_(most_idle_bytes) {}
  MappingCache(const MappingCache&) = delete;
  MappingCache& operator=(const MappingCache&) = delete;
  ~MappingCache();

  /// process_identity(), at no cost.
  [[nodiscard]] const Secret& process() const noexcept { return process_; }

  /// The mapping stays open until it is released. Throws Error.
  [[nodiscard]] Mapping& acquire(Accelerator& accelerator, const Secret& owner, Device device,
                                 const Key& key);
  void release(Mapping& mapping) noexcept;
  void mark_unwanted(Mapping& mapping) noexcept;

  /// Closes the mappings of a process that may be gone.
  void forget(const Secret& owner) noexcept;

 private:
  void close_overlapping(const Place& place, std::uint64_t bytes);
  void close_replaced(const Place& place, std::uint64_t bytes) noexcept;
  [[nodiscard]] std::byte* open_evicting(Device device, const Key& key);
  [[nodiscard]] std::byte* open(Device device, const Key& key);
  void close_idle(Mapping& mapping) noexcept;
  void leave_idle(Mapping& mapping) noexcept;

  const Secret process_ = process_identity();
  Accelerator* accelerator_ = nullptr;
  std::uint64_t most_idle_;
  std::uint64_t most_idle_bytes_;
  std::mutex mutex_;
  std::map<Place, Mapping> mappings_;
  List<Mapping, &Mapping::hook> idle_;  ///< Least recently used first.
  std::uint64_t idle_count_ = 0;
  std::uint64_t idle_bytes_ = 0;
};

}  // namespace wpl::cuda_ipc
