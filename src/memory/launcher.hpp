#pragma once

#include "memory/mark.hpp"

namespace wpl {

using Stream = wpl_stream;

struct SingleLaunch;
struct GroupLaunch;
struct SweepLaunch;
struct CollectiveLaunch;

/// Puts the kernels of steps.hpp and attendant.hpp on one GPU's streams. Thread-safe. Any member
/// may block in the driver, and those that are not noexcept throw Error.
class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual void launch(Stream stream, const SingleLaunch& launch, unsigned blocks) = 0;
  virtual void launch(Stream stream, const GroupLaunch& launch, unsigned blocks) = 0;
  virtual void launch(Stream stream, const SweepLaunch& launch, unsigned blocks) = 0;
  virtual void launch(Stream stream, const CollectiveLaunch& launch, unsigned blocks) = 0;

  /// So many blocks all run at once, and leave room for other kernels.
  [[nodiscard]] virtual unsigned most_blocks() const noexcept = 0;

  [[nodiscard]] virtual bool is_capturing(Stream stream) = 0;

  /// The same for the same stream, even if its handle means another one on each thread.
  [[nodiscard]] virtual std::uint64_t identify(Stream stream) const noexcept = 0;

  /// One that waits for no other. Destroying it waits for its work.
  [[nodiscard]] virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;

  /// Throws if the GPU has failed. `stream` is from create_stream().
  virtual void check(Stream stream) = 0;

  /// Waits for all the GPU's work, the application's included.
  virtual void synchronize() noexcept = 0;
};

}  // namespace wpl
