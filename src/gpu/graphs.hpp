#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "gpu/proxy.hpp"

namespace wpl {

/// What a port keeps for the graphs that have captured its operations, until they are destroyed.
class Graphs {
 public:
  /// Its address is stable for as long as the graph exists.
  struct Graph {
    std::weak_ptr<void> life;
    LaunchOrder::GraphTail last_collective;
    std::multimap<std::size_t, Pool::Lease> words;
    std::vector<std::shared_ptr<void>> kept;
    std::vector<std::uint64_t> proxied;  ///< Its ids in the Proxy. Needs the comm lock.
    bool has_collective = false;
  };

  Graphs(PortResources& port, Proxy& proxy) : port_(port), proxy_(proxy) {}
  ~Graphs();

  // The caller of these three holds no comm lock.

  /// Returns the graph that is capturing the stream, or null.
  [[nodiscard]] Graph* capturing(Stream stream);

  /// Gives one launch of the graph GPU memory that starts as zeros, and that each launch leaves fit
  /// for the next. A destroyed graph's is used again, for the same size and so the same type.
  template <class Words>
  [[nodiscard]] Words* add_words(Graph& graph) {
    return static_cast<Words*>(add_words(graph, sizeof(Words)));
  }

  void keep(Graph& graph, std::shared_ptr<void> object);

  /// Needs the comm lock.
  void forget_destroyed();

  /// Returns the `life` of each graph that still exists.
  [[nodiscard]] std::vector<std::weak_ptr<void>> list_live();

 private:
  [[nodiscard]] void* add_words(Graph& graph, std::size_t bytes);

  PortResources& port_;
  Proxy& proxy_;
  /// A thread of the GPU's driver sets it when a graph is destroyed, perhaps after the port.
  const std::shared_ptr<std::atomic<bool>> any_destroyed_ = std::make_shared<std::atomic<bool>>();
  std::mutex mutex_;                       ///< Never held across a call of the driver.
  std::map<std::uint64_t, Graph> graphs_;  ///< By the id of their capture.
  std::multimap<std::size_t, Pool::Lease> spare_words_;  ///< By their size.
};

}  // namespace wpl
