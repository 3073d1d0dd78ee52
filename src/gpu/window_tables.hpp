#pragma once

#include <map>
#include <vector>

#include "base/completion.hpp"
#include "core/window/window.hpp"
#include "gpu/pool.hpp"
#include "memory/steps.hpp"

namespace wpl {

class Port;

/// The windows that a port's GPU may use, each with a table of its regions in GPU memory.
class WindowTables final : private Completion {
 public:
  explicit WindowTables(Port& port) : port_(port) {}

  // The caller of these two holds no Pass.

  /// Makes the table at the first call.
  [[nodiscard]] on_gpu::WindowHandle handle_of(Window& window, bool may_block);

  /// If the window has a table, this waits for all the GPU's work, and returns true.
  bool forget(Window& window) noexcept;

  /// Throws if it has been destroyed.
  [[nodiscard]] Window& find(std::uint64_t id) const;

  /// Whether the GPU reaches the rank's region without the port.
  [[nodiscard]] bool is_mapped(std::uint64_t id, int rank) const;

  /// Tells the GPU of the mapped regions that have gone. True if there were any.
  bool tend();

  [[nodiscard]] bool empty() const noexcept { return tables_.empty(); }

 private:
  struct Table {
    Window* window = nullptr;
    on_gpu::WindowHandle handle{};
    Pool::Lease memory;
    std::vector<int> mapped;   ///< The ranks,
    std::vector<int> watched;  ///< and those of them that the GPU takes to be there.
  };

  void complete(const Error* /*failure*/) override { --updates_in_flight_; }
  [[nodiscard]] const Table* find(const Window& window) const noexcept;
  void map_regions(Window& window);
  [[nodiscard]] on_gpu::Target describe(Target& target);

  Port& port_;
  std::map<std::uint64_t, Table> tables_;
  std::uint64_t last_id_ = 0;
  int updates_in_flight_ = 0;
};

}  // namespace wpl
