#include "gpu/graphs.hpp"

namespace wpl {

Graphs::~Graphs() { port_.job_queue().count_graphs(-static_cast<int>(graphs_.size())); }

Graphs::Graph* Graphs::capturing(Stream stream) {
  const std::optional<std::uint64_t> capture = port_.launcher().capture_of(stream);
  if (!capture) [[likely]] {
    return nullptr;
  }
  std::unique_lock lock(mutex_);
  if (const auto known = graphs_.find(*capture); known != graphs_.end()) {
    return &known->second;
  }
  std::shared_ptr<void> life(
      nullptr, [any_destroyed = any_destroyed_](void* /*null*/) { *any_destroyed = true; });
  Graph& graph = graphs_.emplace(*capture, Graph{life, {}, {}, {}, {}}).first->second;
  port_.job_queue().count_graphs(1);
  lock.unlock();
  port_.launcher().keep_with_graph(stream, std::move(life));
  return &graph;
}

void* Graphs::add_words(Graph& graph, std::size_t bytes) {
  std::unique_lock lock(mutex_);
  if (auto spare = spare_words_.extract(bytes)) {
    return graph.words.insert(std::move(spare))->second.as<void>();
  }
  lock.unlock();
  Pool::Lease fresh = port_.gpu_memory().take_fresh(bytes);
  lock.lock();
  return graph.words.emplace(bytes, std::move(fresh))->second.as<void>();
}

void Graphs::keep(Graph& graph, std::shared_ptr<void> object) {
  const std::lock_guard lock(mutex_);
  graph.kept.push_back(std::move(object));
}

std::vector<std::weak_ptr<void>> Graphs::list_live() {
  std::vector<std::weak_ptr<void>> live;
  const std::lock_guard lock(mutex_);
  for (const auto& [capture, graph] : graphs_) {
    if (!graph.life.expired()) {
      live.push_back(graph.life);
    }
  }
  return live;
}

void Graphs::forget_destroyed() {
  if (!any_destroyed_->load(std::memory_order_relaxed) || !any_destroyed_->exchange(false))
      [[likely]] {
    return;
  }
  const std::lock_guard lock(mutex_);
  for (auto next = graphs_.begin(); next != graphs_.end();) {
    if (!next->second.life.expired()) {
      ++next;
      continue;
    }
    auto gone = graphs_.extract(next++);
    port_.job_queue().count_graphs(-1);
    for (const std::uint64_t id : gone.mapped().proxied) {
      proxy_.forget(id);
    }
    spare_words_.merge(gone.mapped().words);
  }
}

}  // namespace wpl
