#include "coll/device/mapped_windows.hpp"

#include "base/bytes.hpp"
#include "coll/device/sum_loop.hpp"

namespace wpl::coll {
namespace {

void write_to_gpu(Port& port, void* to, std::span<const std::byte> content) {
  const Pool::Lease from = port.pinned_memory().take(content.size());
  std::ranges::copy(content, from.piece().data);
  port.copy(std::array{Copy{static_cast<std::byte*>(to), from.piece().data, content.size()}});
}

}  // namespace

// A region's id is random, so the ids of two different sets of regions have different sums.
void MappedWindows::add(Window& window) {
  std::uint64_t digest = 0;
  for (const Target& target : window.targets()) {
    if (target.key.magic == 0 || target.key.on_gpu == 0) {
      return;
    }
    digest += target.key.id;
  }
  const std::lock_guard lock(mutex_);
  entries_.push_back({&window, digest | 1});
}

// A kernel that has found the digest reads the table later, so it is spare only once that has
// ended.
void MappedWindows::forget(Window& window) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, &window, &Entry::window);
  if (found == entries_.end()) {
    return;
  }
  Entry entry = std::move(*found);
  entries_.erase(found);
  lock.unlock();
  if (entry.table) {
    write_to_gpu(*entry.port, &entry.table->as<MappedWindow>()->digest, bytes_of(on_gpu::Word{0}));
    entry.port->launcher().synchronize_to_free();
    lock.lock();
    spare_tables_.push_back(*std::move(entry.table));
  }
}

void MappedWindows::place_buffers(WorkspacePlan& plan, const Call& call, Port& port) {
  const Signature& signature = call.signature;
  const bool is_suited =
      signature.kind == WPL_COLLECTIVE_ALLGATHER ||
      ((plan.are_all_gathering || signature.kind == WPL_COLLECTIVE_REDUCE_SCATTER) &&
       has_sum_loop(plan.type, plan.reduction) &&
       plan.reduction != WPL_REDUCTION_PREMULTIPLIED_SUM);
  const std::uintptr_t all_bits = reinterpret_cast<std::uintptr_t>(plan.input) |
                                  reinterpret_cast<std::uintptr_t>(plan.output) | call.part_bytes();
  if (plan.signature == 0 || plan.algorithm != DeviceAlgorithm::kPipelined || !is_suited ||
      all_bits % 16 != 0) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (plan.whole_bytes == 0 ||
      (plan.output_place = place_of(call.output, port)).window != nullptr) {
    plan.input_place = place_of(call.input, port);
  }
}

WindowPlace MappedWindows::place_of(const Range& range, Port& port) {
  Comm& comm = port.comm();
  for (Entry& entry : entries_) {
    const Target& own = *entry.window->find(comm.rank());
    const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(range.data) - own.key.address;
    if (offset > own.key.bytes || range.bytes > own.key.bytes - offset) {
      continue;
    }
    // Once the region is gone, other memory may have its addresses.
    if (const Comm::QuietLock comm_lock(comm); entry.window->access_status(own) != WPL_OK) {
      continue;
    }
    if (entry.port == nullptr) {
      map(entry, port);
    }
    if (entry.table) {
      return {entry.table->as<MappedWindow>(), entry.digest, offset};
    }
  }
  return {};
}

void MappedWindows::map(Entry& entry, Port& port) {
  entry.port = &port;
  const std::uint64_t id = port.windows().handle_of(*entry.window, false).id;
  MappedWindow table{};
  for (int rank = 0; rank < port.comm().size(); ++rank) {
    const Comm::QuietLock comm_lock(port.comm());
    const on_gpu::Target& target = port.windows().described(id, rank);
    if (target.mapped == nullptr && rank != port.comm().rank()) {
      return;
    }
    table.regions[rank] = target.mapped;
    table.bytes[rank] = target.bytes;
  }
  if (spare_tables_.empty()) {
    spare_tables_.push_back(port.gpu_memory().take_fresh(sizeof table));
  }
  // The digest comes last, since a graph may be looking for it.
  auto* const on_device = spare_tables_.back().as<MappedWindow>();
  write_to_gpu(port, on_device, bytes_of(table));
  write_to_gpu(port, &on_device->digest, bytes_of(entry.digest));
  entry.table = std::move(spare_tables_.back());
  spare_tables_.pop_back();
}

}  // namespace wpl::coll
