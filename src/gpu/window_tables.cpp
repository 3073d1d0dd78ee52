#include "gpu/window_tables.hpp"

#include "core/waiter.hpp"
#include "gpu/port.hpp"

namespace wpl {

const WindowTables::Table* WindowTables::find(const Window& window) const noexcept {
  const auto found = std::find_if(tables_.begin(), tables_.end(), [&](const auto& entry) {
    return entry.second.window == &window;
  });
  return found != tables_.end() ? &found->second : nullptr;
}

Window& WindowTables::find(std::uint64_t id) const {
  const auto found = tables_.find(id);
  if (found == tables_.end()) {
    throw Error(WPL_ERR_INVALID, "its window has been destroyed");
  }
  return *found->second.window;
}

bool WindowTables::is_mapped(std::uint64_t id, int rank) const {
  const std::vector<int>& mapped = tables_.at(id).mapped;
  return std::binary_search(mapped.begin(), mapped.end(), rank);
}

on_gpu::Target WindowTables::describe(Target& target) {
  Comm& comm = port_.comm();
  const RegionKey& key = target.key;
  on_gpu::Target described{0, nullptr, key.bytes,
                           key.read_only == 0 ? on_gpu::Target::kWritable : 0U};
  if (key.magic == 0 || !comm.peer(key.rank).is_local || comm.peer(key.rank).loss ||
      !target.may_live()) {
    return described;
  }
  // Where mapping fails, each operation goes by the host's route, which reports the fallback.
  const Target::Imported* const imported = target.on_device(comm, port_.device());
  if (imported != nullptr && imported->import) {
    described.mapped = reinterpret_cast<char*>(imported->import->data());
    described.flags |= imported->is_same_gpu ? on_gpu::Target::kSameGpu : 0;
  }
  return described;
}

// An old mapping at the same address, whose closing was put off, makes the first attempt fail.
void WindowTables::map_regions(Window& window) {
  Comm& comm = port_.comm();
  bool is_refused = false;
  {
    const Comm::Pass pass(comm);
    for (Target& target : window.targets()) {
      static_cast<void>(describe(target));
      is_refused |=
          std::erase_if(target.imports, [](const auto& each) { return !each.import; }) != 0;
    }
  }
  if (is_refused) {
    comm.context().accelerator()->catch_up();
  }
}

on_gpu::WindowHandle WindowTables::handle_of(Window& window, bool may_block) {
  {
    Comm::Pass pass(port_.comm());
    pass.changed_nothing();
    if (const Table* known = find(window)) [[likely]] {
      return known->handle;
    }
  }
  const Guard::Unhurried unhurried;
  if (may_block) {
    map_regions(window);
  }
  Table table;
  std::vector<on_gpu::Target> targets;
  {
    const Comm::Pass pass(port_.comm());
    for (Target& target : window.targets()) {
      targets.push_back(describe(target));
      if (targets.back().mapped != nullptr) {
        table.mapped.push_back(target.key.rank);
      }
    }
  }
  table.window = &window;
  table.watched = table.mapped;
  table.memory = port_.upload(std::as_bytes(std::span(targets)));
  const Comm::Pass pass(port_.comm());
  if (const Table* known = find(window)) {
    return known->handle;
  }
  table.handle = {table.memory.as<on_gpu::Target>(), ++last_id_,
                  static_cast<std::uint32_t>(window.first_rank()),
                  static_cast<std::uint32_t>(targets.size())};
  return tables_.emplace(last_id_, std::move(table)).first->second.handle;
}

bool WindowTables::forget(Window& window) noexcept {
  std::uint64_t id = 0;
  {
    const Comm::Pass pass(port_.comm());
    const Table* const table = find(window);
    if (table == nullptr) {
      return false;
    }
    id = table->handle.id;
  }
  port_.launcher().synchronize();
  drive_until(port_.comm(), [&] { return updates_in_flight_ == 0 && tables_.erase(id) != 0; });
  return true;
}

bool WindowTables::tend() {
  Comm& comm = port_.comm();
  const int before = updates_in_flight_;
  for (auto& entry : tables_) {
    Table& table = entry.second;
    std::erase_if(table.watched, [&](int rank) {
      const std::optional<Error>& loss = comm.peer(rank).loss;
      if (!loss && table.window->find(rank)->may_live()) {
        return false;
      }
      on_gpu::Target& target = table.memory.as<on_gpu::Target>()[rank - table.window->first_rank()];
      const WordUpdate update{WordUpdate::Kind::kSwap, &target.ending,
                              on_gpu::as_ending(loss ? loss->status() : WPL_ERR_INVALID), 0,
                              nullptr};
      comm.parts().copier.add(port_.device(), {}, *this, &update);
      comm.parts().has_work = true;
      ++updates_in_flight_;
      return true;
    });
  }
  return updates_in_flight_ != before;
}

}  // namespace wpl
