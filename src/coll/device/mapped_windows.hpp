#pragma once

#include <list>
#include <mutex>

#include "coll/call.hpp"
#include "coll/device/workspace.hpp"
#include "gpu/port.hpp"

namespace wpl::coll {

/// A comm's windows that have GPU memory on every rank, in which a zero-copy collective's buffers
/// may lie. Thread-safe. The callers hold no comm lock.
class MappedWindows {
 public:
  void add(Window& window);

  /// Hides the window from later kernels, a graph's too. If any was given it, this waits for the
  /// GPU.
  void forget(Window& window);

  /// Gives the plan the places of its buffers, if it can be zero-copy. A window's first use maps
  /// it.
  void place_buffers(WorkspacePlan& plan, const Call& call, Port& port);

 private:
  struct Entry {
    Window* window;
    std::uint64_t digest;
    Port* port = nullptr;                ///< It is set once mapping has been tried.
    std::optional<Pool::Lease> table{};  ///< A MappedWindow, if all the regions are mapped.
  };

  [[nodiscard]] WindowPlace place_of(const Range& range, Port& port);
  void map(Entry& entry, Port& port);

  std::mutex mutex_;
  std::list<Entry> entries_;
  /// A graph may still read the digest of a destroyed window's table, so it never holds other data.
  std::vector<Pool::Lease> spare_tables_;
};

}  // namespace wpl::coll
