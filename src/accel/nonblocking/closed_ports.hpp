#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "accel/launcher.hpp"

namespace wpl {

/// The ports that were closed while a graph, or a kernel of the application's, may have been using
/// them. Only a wait for all the GPU's work shows that those have ended. Closing leaves that wait
/// to the call that frees the ports' memory. Thread-safe.
class ClosedPorts {
 public:
  struct Entry {
    Launcher& launcher;
    std::vector<std::weak_ptr<void>> graphs;  ///< Each expires when its graph is destroyed.
    std::function<void()> report_failure;     ///< Any thread may call it, any number of times.
  };

  void add(Entry entry);

  [[nodiscard]] bool have_live_graphs() noexcept;

  /// Reports the operations that have failed since their ports were closed.
  void report_failures() noexcept;

  /// If there is any entry, this waits for all the GPU's work as cudaFree does, and forgets it.
  void await_all() noexcept;

 private:
  std::mutex mutex_;  ///< It is never held during a driver call.
  std::vector<std::shared_ptr<const Entry>> entries_;
};

}  // namespace wpl
