#include "gpu/window_tables.hpp"

#include "core/progress/waiter.hpp"

namespace wpl {

const WindowTables::Table* WindowTables::find(const Window& window) const noexcept {
  const auto found = std::ranges::find_if(
      tables_, [&](const auto& entry) { return entry.second.window == &window; });
  return found != tables_.end() ? &found->second : nullptr;
}

Window& WindowTables::find(std::uint64_t id) const {
  const auto found = tables_.find(id);
  if (found == tables_.end()) {
    throw Error(WPL_ERR_INVALID, "its window has been destroyed");
  }
  return *found->second.window;
}

const on_gpu::Target& WindowTables::described(std::uint64_t id, int rank) const {
  const Table& table = tables_.at(id);
  return table.targets.at(static_cast<std::size_t>(rank - table.window->first_rank()));
}

const PeerMapping* WindowTables::mapping_of(const Window& window, Target& target) const {
  Comm& comm = port_.comm();
  const RegionKey& key = target.key;
  const bool is_within_reach =
      key.magic != 0 && comm.peer(key.rank).is_local && window.access_status(target) == WPL_OK;
  return is_within_reach ? target.on_device(comm.state(), port_.device()) : nullptr;
}

// If mapping fails, each operation goes through the proxy, which reports the fallback.
void WindowTables::describe(Target& target, Table& table) {
  on_gpu::Target& described = table.targets.emplace_back(on_gpu::Target{
      0, nullptr, target.key.bytes, target.key.read_only == 0 ? on_gpu::Target::kWritable : 0U});
  const PeerMapping* const mapping = mapping_of(*table.window, target);
  if (mapping == nullptr || mapping->mapped() == nullptr) {
    return;
  }
  ++uninformed_gpus(target.pages.data());
  Watched watched{target.key.rank, {target.pages.data(), {}}};
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (target.may_live()) {
    table.watched.push_back(std::move(watched));
    const PeerAccess& access = mapping->mapped()->access;
    described.mapped = reinterpret_cast<char*>(mapping->mapped()->data);
    described.flags |= (access.is_same_gpu ? on_gpu::Target::kSameGpu : 0) |
                       (access.has_atomics ? on_gpu::Target::kHasAtomics : 0);
  }
}

// A table's mappings never change, so this waits for each, without the comm lock.
void WindowTables::map_regions(Window& window, Duration patience) {
  for (Target& target : window.targets()) {
    MemorySharing::Attempt pending;
    {
      const Comm::Lock comm_lock(port_.comm());
      if (const PeerMapping* const mapping = mapping_of(window, target)) {
        pending = mapping->attempt();
      }
    }
    if (pending.valid() && pending.wait_for(patience) != std::future_status::ready) {
      return;
    }
  }
}

on_gpu::WindowHandle WindowTables::handle_of(Window& window, bool may_block) {
  {
    Comm::Lock comm_lock(port_.comm());
    comm_lock.changed_nothing();
    if (const Table* known = find(window)) [[likely]] {
      return known->handle;
    }
  }
  map_regions(window, may_block ? kForever : NonBlockingAccelerator::kLongPatience);
  Table table;
  table.window = &window;
  {
    const Comm::Lock comm_lock(port_.comm());
    for (Target& target : window.targets()) {
      describe(target, table);
    }
  }
  table.memory = port_.upload(std::as_bytes(std::span(table.targets)));
  const Comm::Lock comm_lock(port_.comm());
  if (const Table* known = find(window)) {
    return known->handle;
  }
  table.handle = {table.memory.as<on_gpu::Target>(), ++last_id_,
                  static_cast<std::uint32_t>(window.first_rank()),
                  static_cast<std::uint32_t>(table.targets.size())};
  return tables_.emplace(last_id_, std::move(table)).first->second.handle;
}

bool WindowTables::forget(Window& window) noexcept {
  std::uint64_t id = 0;
  {
    const Comm::Lock comm_lock(port_.comm());
    const Table* const table = find(window);
    if (table == nullptr) {
      return false;
    }
    id = table->handle.id;
  }
  port_.launcher().synchronize_to_free();
  drive_until(port_.comm(), [&] { return being_informed_.empty() && tables_.erase(id) != 0; });
  return true;
}

bool WindowTables::tend() {
  Comm& comm = port_.comm();
  const std::size_t before = being_informed_.size();
  for (auto& [id, table] : tables_) {
    for (auto next = table.watched.begin(); next != table.watched.end();) {
      const int rank = next->rank;
      const wpl_status status = table.window->access_status(*table.window->find(rank));
      if (status == WPL_OK) {
        ++next;
        continue;
      }
      on_gpu::Target& target = table.memory.as<on_gpu::Target>()[rank - table.window->first_rank()];
      const WordUpdate update{WordUpdate::Kind::kSwap, &target.abort_status,
                              on_gpu::as_abort_status(status), 0, nullptr};
      being_informed_.push_back(std::move(*next));
      next = table.watched.erase(next);
      comm.state().copier.add(port_.device(), {}, *this, &update);
      comm.state().has_work = true;
    }
  }
  return being_informed_.size() != before;
}

}  // namespace wpl
