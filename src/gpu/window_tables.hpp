#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "base/completion.hpp"
#include "core/rma/window.hpp"
#include "gpu/kernels/ops.hpp"
#include "gpu/port_resources.hpp"

namespace wpl {

/// The windows that a port's GPU may use, each with a table of its regions in GPU memory.
///
/// A kernel stores straight into a mapped region, and cannot see the owner deregister it. So we
/// raise the region's count of uninformed GPUs, and then read its life word; the owner clears the
/// life word, and then waits for the count to be 0. One of the two sees the other. When tend()
/// finds the word cleared, it writes an abort status into the table, and only then lowers the
/// count. Otherwise a kernel could start writing memory that the owner's application has reused.
class WindowTables final : private Completion {
 public:
  explicit WindowTables(PortResources& port) : port_(port) {}

  // The caller of these two holds no comm lock.

  /// Makes the window's table at the first call.
  [[nodiscard]] on_gpu::WindowHandle handle_of(Window& window, bool may_block);

  /// If the window has a table, this waits for all the GPU's work, and returns true.
  bool forget(Window& window) noexcept;

  /// Throws if the window has been destroyed.
  [[nodiscard]] Window& find(std::uint64_t id) const;

  /// Returns the host's copy of the rank's entry in the table.
  [[nodiscard]] const on_gpu::Target& described(std::uint64_t id, int rank) const;

  /// Tells the GPU of the mapped regions that have gone. True if there were any.
  bool tend();

  [[nodiscard]] bool empty() const noexcept { return tables_.empty(); }

 private:
  struct Inform {
    void operator()(std::byte* pages) const noexcept { --uninformed_gpus(pages); }
  };

  /// A mapped region that the GPU believes alive. This holds one count of its uninformed GPUs.
  struct Watched {
    int rank;
    std::unique_ptr<std::byte, Inform> pages;
  };

  struct Table {
    Window* window = nullptr;
    on_gpu::WindowHandle handle{};
    Pool::Lease memory;
    std::vector<on_gpu::Target> targets;
    std::vector<Watched> watched;
  };

  void complete(const Error* /*failure*/) override { being_informed_.pop_front(); }
  [[nodiscard]] const Table* find(const Window& window) const noexcept;
  [[nodiscard]] const PeerMapping* mapping_of(const Window& window, Target& target) const;
  void map_regions(Window& window, Duration patience);
  void describe(Target& target, Table& table);

  PortResources& port_;
  std::map<std::uint64_t, Table> tables_;
  std::uint64_t last_id_ = 0;
  std::deque<Watched> being_informed_;  ///< Their abort statuses are on the way to the GPU.
};

}  // namespace wpl
