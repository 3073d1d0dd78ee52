#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/completion.hpp"
#include "memory/accelerator.hpp"

namespace wpl {

/// Runs one comm's GPU copies. Those added between two polls become one batch, and so one launch.
class Copier {
 public:
  Copier(Accelerator* accelerator, Switch burst) : accelerator_(accelerator), burst_(burst) {}

  /// Creates what `device` needs, so that a failure can be reported before anything is started.
  void prepare(Device device);

  /// A later poll tells `completion` when the copies have ended. An update comes after all copies
  /// that were added with it or before it. Needs prepare().
  void add(Device device, std::span<const Copy> copies, Completion& completion,
           const WordUpdate* update = nullptr);

  /// As CopyEngine::reserve_list, for the very next add(). Needs prepare().
  [[nodiscard]] std::span<Copy> reserve_list(Device device, std::size_t copies);

  /// Starts what was added and reports what has ended. True if it did either.
  bool poll();

  /// Asks the driver whether the GPU has failed, which no poll would show.
  void check_devices();

  [[nodiscard]] bool busy() const noexcept { return waiting_ != 0; }

 private:
  static constexpr std::uint64_t kUnsubmitted = UINT64_MAX;

  struct Waiting {
    Completion* completion;
    std::uint64_t batch;
    std::unique_ptr<Error> failure;
  };

  struct Lane {
    std::unique_ptr<CopyEngine> engine;
    std::vector<Copy> batch;
    std::vector<WordUpdate> updates;
    std::deque<Waiting> waiting;
  };

  static void submit(Lane& lane, std::span<const Copy> copies);
  bool report(Lane& lane);

  Accelerator* accelerator_;
  Switch burst_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::size_t waiting_ = 0;
};

}  // namespace wpl
