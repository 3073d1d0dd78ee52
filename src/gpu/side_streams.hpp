#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "accel/launcher.hpp"

namespace wpl {

/// The library's streams, on which a batch runs launches beside those on the application's stream.
/// While a side stream has work, or is in a capture, it serves only the stream that waits for that
/// work anyway. So batches on different streams never wait for each other. Thread-safe.
class SideStreams {
 public:
  /// A stream outside any capture, by its id, or else a capture's id and a stream in it.
  struct Owner {
    bool operator==(const Owner&) const = default;

    bool is_captured;
    std::uint64_t id;
    Stream stream;
  };

  struct Side {
    OwnedStream stream;
    Owner owner;
    bool is_taken = false;
  };

  struct GiveBack {
    void operator()(Side* side) const noexcept;

    SideStreams* to;
  };
  using Lease = std::unique_ptr<Side, GiveBack>;

  explicit SideStreams(Launcher& launcher) : launcher_(launcher) {}

  /// The caller must have `stream` wait for the side stream before it drops the lease.
  [[nodiscard]] Lease take_beside(Stream stream);

 private:
  [[nodiscard]] Lease take(Side& side) noexcept;

  Launcher& launcher_;
  std::mutex mutex_;  ///< Never held across a call of the driver.
  std::list<Side> sides_;
};

}  // namespace wpl
