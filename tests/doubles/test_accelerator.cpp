#include "doubles/test_accelerator.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "accel/discovery.hpp"
#include "base/error.hpp"
#include "harness/where.hpp"

namespace suite {
namespace {

constexpr int kDevices = 2;
constexpr int kPollsPerBatch = 4;
constexpr std::size_t kAddressSpaceBytes = std::size_t{16} << 30;
constexpr std::size_t kAlignment = 512;  // As cuMemAlloc packs small allocations.
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr std::uint64_t kExportMagic = 0x7465'7374'2d67'7075;  // "test-gpu"

std::atomic<TestAccelerator*> installed = nullptr;

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

void complain(const std::string& misuse) { Where().fail("the test accelerator saw " + misuse); }

}  // namespace

void write_untorn(std::byte* to, std::span<const std::byte> from) {
  std::uint64_t word = 0;
  if (from.size() != sizeof word || reinterpret_cast<std::uintptr_t>(to) % sizeof word != 0) {
    std::memcpy(to, from.data(), from.size());
    return;
  }
  std::memcpy(&word, from.data(), sizeof word);
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(to)).store(word);
}

void TestAccelerator::refuse(const std::string& misuse) {
  complain(misuse);
  throw wpl::Error(WPL_ERR_DEVICE, "{}", misuse);
}

void TestAccelerator::check_device(wpl::Device device) {
  if (device < 0 || device >= kDevices) {
    refuse(fmt::format("a call for device {}, which does not exist", device));
  }
}

class TestAccelerator::Engine : public wpl::CopyEngine {
 public:
  Engine(TestAccelerator& gpu, wpl::Device device) : gpu_(gpu), device_(device) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  ~Engine() override {
    while (!batches_.empty()) {
      retire_oldest();
    }
  }

  std::uint64_t submit(std::span<const wpl::Copy> copies, std::span<const wpl::WordUpdate> updates,
                       wpl::Destination destination) override {
    gpu_.streams_.enter_driver();
    const std::scoped_lock lock(gpu_.mutex_);
    gpu_.check_alive();
    std::vector<wpl::Copy> batch;
    for (const wpl::Copy& copy : copies) {
      if (copy.bytes != 0) {
        check_range(copy.to, copy.bytes);
        check_range(copy.from, copy.bytes);
        if (destination == wpl::Destination::kOwnMemory) {
          check_own(*gpu_.find(copy.to));
        }
        batch.push_back(copy);
      }
    }
    for (const wpl::Copy& copy : batch) {
      ++gpu_.find(copy.to)->copies_in_flight;
      ++gpu_.find(copy.from)->copies_in_flight;
    }
    for (const wpl::WordUpdate& update : updates) {
      for (const std::uint64_t* word : {update.word, update.before}) {
        if (word != nullptr) {
          check_word(word);
        }
      }
      gpu_.check_atomic(*gpu_.find(reinterpret_cast<const std::byte*>(update.word)));
    }
    batches_.push_back({std::move(batch), {updates.begin(), updates.end()}});
    ++gpu_.batches_in_flight_;
    gpu_.failed_ = gpu_.doomed_.load();
    return completed_ + batches_.size();
  }

  std::uint64_t completed() noexcept override {
    if (!batches_.empty() && !gpu_.held_ && !gpu_.failed_ && ++polls_ % kPollsPerBatch == 0) {
      retire_oldest();
      ++completed_;
    }
    return completed_;
  }

  void check() override {
    gpu_.streams_.enter_driver();
    gpu_.check_alive();
  }

 private:
  void check_own(const Block& block) const {
    if (block.role == Role::kPinned || block.role == Role::kMapping ||
        block.extent.device != device_ || block.extent.kind != wpl::Allocation::Kind::kPlain) {
      refuse("a copy that is said to land in the GPU's own memory, and may not");
    }
  }

  void check_range(const std::byte* address, std::uint64_t bytes) {
    Block* block = gpu_.find(address, bytes);
    if (block == nullptr) {
      refuse(
          fmt::format("a copy of {} bytes at {}, outside any allocation, mapping or pinned block",
                      bytes, fmt::ptr(address)));
    }
    const bool foreign = block->role != Role::kPinned && block->extent.device != device_;
    if (foreign && (block->role == Role::kMapping || !gpu_.peer_access_)) {
      refuse(fmt::format("a copy on device {} of memory that it cannot reach", device_));
    }
    if (block->extent.kind == wpl::Allocation::Kind::kChunks) {
      const std::vector<wpl::Chunk> chunks = block->chunks_for(device_, {address, bytes});
      if (chunks.empty() || chunks.back().end() < address + bytes) {
        refuse(fmt::format("a copy on device {} of addresses not mapped for it", device_));
      }
    }
  }

  void check_word(const std::uint64_t* word) {
    const auto* address = reinterpret_cast<const std::byte*>(word);
    check_range(address, sizeof *word);
    if (reinterpret_cast<std::uintptr_t>(word) % sizeof *word != 0) {
      refuse(fmt::format("an atomic operation on the misaligned address {}", fmt::ptr(address)));
    }
    ++gpu_.find(address)->copies_in_flight;
  }

  void apply(const wpl::WordUpdate& update) {
    const auto finish = [&](const std::uint64_t* word) {
      return reinterpret_cast<std::uint64_t*>(
          finish_with(reinterpret_cast<const std::byte*>(word)));
    };
    std::uint64_t* const word = finish(update.word);
    std::uint64_t* const before = update.before != nullptr ? finish(update.before) : nullptr;
    if (word != nullptr && !gpu_.failed_) {
      const std::uint64_t old = update.apply_on_host(*word);
      if (before != nullptr) {
        *before = old;
      }
    }
  }

  /// Ends a copy's use of `address`, and returns where its bytes are; null if they are gone.
  std::byte* finish_with(const std::byte* address) {
    Block* block = gpu_.find(address);
    if (block == nullptr || block->copies_in_flight == 0) {
      return nullptr;
    }
    --block->copies_in_flight;
    const std::size_t header = block->role == Role::kPinned ? 0 : kHeaderBytes;
    return block->pages.data() + header + (address - block->extent.base);
  }

  void retire_oldest() {
    const std::scoped_lock lock(gpu_.mutex_);
    // Backwards, since the copies of a batch may run in any order.
    for (auto copy = batches_.front().copies.rbegin(); copy != batches_.front().copies.rend();
         ++copy) {
      const Block* const target = gpu_.find(copy->to);
      const bool is_lost = gpu_.peer_stores_lost_ && target != nullptr &&
                           (target->role == Role::kMapping || (target->role == Role::kAllocation &&
                                                               target->extent.device != device_));
      std::byte* to = finish_with(copy->to);
      const std::byte* from = finish_with(copy->from);
      if (to != nullptr && from != nullptr && !gpu_.failed_ && !is_lost) {
        std::memmove(to, from, copy->bytes);
      }
    }
    for (const wpl::WordUpdate& update : batches_.front().updates) {
      apply(update);
    }
    batches_.pop_front();
    --gpu_.batches_in_flight_;
  }

  struct Batch {
    std::vector<wpl::Copy> copies;
    std::vector<wpl::WordUpdate> updates;
  };

  TestAccelerator& gpu_;
  wpl::Device device_;
  std::deque<Batch> batches_;
  std::uint64_t completed_ = 0;
  std::uint64_t polls_ = 0;
};

TestAccelerator::TestAccelerator()
    : addresses_(Pages::reserve(kAddressSpaceBytes)), file_(make_memory_file("test-gpu")) {
  installed = this;
  wpl::substitute_accelerator(this);
}

wpl::Allocation TestAccelerator::allocate_shareable(wpl::Device device, std::size_t bytes,
                                                    std::uint32_t filling) {
  if (allocation_refused_) {
    throw wpl::Error(WPL_ERR_RESOURCE, "the test GPU has no memory left");
  }
  wpl::Allocation made;
  locate(allocate(device, bytes, true), made);
  if (filling != 0) {  // Only the words that a probe reads first, since each costs a page.
    std::fill_n(reinterpret_cast<std::uint32_t*>(contents(made.base)), 16, filling);
    const std::scoped_lock lock(mutex_);
    find(made.base)->origin.is_probe_page = true;
  }
  return made;
}

wpl::GpuId TestAccelerator::identify(wpl::Device device) {
  const std::array<std::int32_t, 4> parts{device, has_own_gpus_ ? getpid() : 0};
  return {std::bit_cast<wpl::GpuId::Uuid>(parts)};
}

bool TestAccelerator::has_atomics(wpl::Device /*device*/, const wpl::GpuId& /*other*/) {
  streams_.enter_driver();
  return gpus_have_atomics();
}

bool TestAccelerator::is_across_bus(const void* address) {
  if (!has_own_gpus_) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  const Block* const block = find(static_cast<const std::byte*>(address));
  return block != nullptr && block->role == Role::kMapping;
}

void TestAccelerator::check_atomic(const void* word) {
  if (has_own_gpus_) {
    const std::scoped_lock lock(mutex_);
    check_atomic(*find(static_cast<const std::byte*>(word)));
  }
}

void TestAccelerator::check_atomic(const Block& block) const {
  if (has_own_gpus_ && block.role == Role::kMapping && !gpus_have_atomics()) {
    complain("an atomic operation on another GPU's memory, over a bus that has none");
  }
}

TestAccelerator::~TestAccelerator() {
  wpl::substitute_accelerator(nullptr);
  installed = nullptr;
  if (const Counts left = counts(); left.mappings + left.pinned_blocks != 0) {
    complain(fmt::format("{} mappings and {} pinned blocks outlive every context", left.mappings,
                         left.pinned_blocks));
  }
  if (std::ranges::any_of(blocks_, [](auto& each) { return each.second.origin.is_probe_page; })) {
    complain("a probe page outlive every context");
  }
}

TestAccelerator& TestAccelerator::current() {
  if (installed == nullptr) {
    throw std::logic_error("this job has no test accelerator");
  }
  return *installed;
}

TestAccelerator* TestAccelerator::if_any() { return installed; }

std::byte* TestAccelerator::allocate(wpl::Device device, std::size_t bytes, bool shareable) {
  const std::scoped_lock lock(mutex_);
  std::byte* base = free_address(bytes);
  const Origin origin{getpid(), file_.get(), file_bytes_, reinterpret_cast<std::uintptr_t>(base),
                      bytes,    ++last_id_};
  // Offsets are never reused, so a stale mapping shows zeros and not the new owner's bytes.
  const std::size_t file_share = kHeaderBytes + round_up(bytes, kHeaderBytes);
  file_bytes_ += static_cast<off_t>(file_share);
  checked(ftruncate(file_.get(), file_bytes_), "ftruncate");
  Pages pages(file_share, kReadWrite, MAP_SHARED, file_.get(), origin.offset);
  std::memcpy(pages.data(), &origin.id, sizeof origin.id);
  const wpl::Allocation extent{device, base, bytes, origin.id, shareable, {}, true};
  blocks_.emplace(base, Block{Role::kAllocation, extent, std::move(pages), origin});
  return base;
}

void TestAccelerator::release(std::byte* base) {
  const std::scoped_lock lock(mutex_);
  // A chunk lives on in whoever has exported or mapped it.
  if (const Block& block = blocks_.at(base); block.chunks.empty()) {
    madvise(block.pages.data(), block.pages.size(), MADV_REMOVE);
  }
  remove(Role::kAllocation, base, "the release of an allocation");
}

std::byte* TestAccelerator::contents(const std::byte* address) {
  const std::scoped_lock lock(mutex_);
  const Block* block = find(address);
  if (block == nullptr) {
    throw std::logic_error("not an address on the test accelerator");
  }
  return block->pages.data() + kHeaderBytes + (address - block->extent.base);
}

std::uint64_t TestAccelerator::newest_id_for_kernel() {
  const std::scoped_lock lock(mutex_);
  return late_memory_forbidden_ ? last_id_ : UINT64_MAX;
}

std::byte* TestAccelerator::reach(const std::byte* address, std::size_t bytes,
                                  std::uint64_t newest_id) {
  if (address < addresses_.data() || address >= addresses_.data() + addresses_.size()) {
    return const_cast<std::byte*>(address);
  }
  const std::scoped_lock lock(mutex_);
  const Block* block = find(address, bytes);
  if (block == nullptr) {
    complain(fmt::format("a kernel touch {} bytes at {}, outside any allocation or mapping", bytes,
                         fmt::ptr(address)));
    std::abort();
  }
  if (block->extent.id > newest_id) {
    complain("a kernel touch memory that was allocated or mapped after it started");
    std::abort();
  }
  return block->pages.data() + kHeaderBytes + (address - block->extent.base);
}

bool TestAccelerator::is_global(const std::byte* address) {
  const std::scoped_lock lock(mutex_);
  return find(address) != nullptr;
}

TestAccelerator::Counts TestAccelerator::counts() {
  const std::scoped_lock lock(mutex_);
  Counts counts{.opens = opens_,
                .batches_in_flight = batches_in_flight_,
                .exports = exports_,
                .flushes = flushes_,
                .chunk_exports = chunk_exports_,
                .attempts = attempts_};
  for (const auto& [base, block] : blocks_) {
    counts.allocations += block.role == Role::kAllocation ? 1 : 0;
    if (block.role == Role::kMapping && !block.origin.is_probe_page) {
      ++counts.mappings;
      counts.mapped_bytes += block.extent.bytes;
    } else if (block.role == Role::kPinned) {
      ++counts.pinned_blocks;
    }
  }
  return counts;
}

std::size_t TestAccelerator::allocated_bytes() {
  const std::scoped_lock lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& [base, block] : blocks_) {
    bytes += block.role == Role::kAllocation ? round_up(block.extent.bytes, 2 << 20) : 0;
  }
  return bytes;
}

void TestAccelerator::read_as_nic(const std::byte* from, std::span<std::byte> to) {
  const std::scoped_lock lock(mutex_);
  while (!to.empty()) {
    const Block& block = find_for_nic(from);
    const auto start = static_cast<std::size_t>(from - block.extent.base);
    const std::size_t bytes = std::min(to.size(), block.extent.bytes - start);
    std::memcpy(to.data(), block.pages.data() + kHeaderBytes + start, bytes);
    for (const NicWrite& write : block.unflushed) {
      const std::size_t first = std::max(start, write.offset);
      const std::size_t end = std::min(start + bytes, write.offset + write.data.size());
      if (first < end) {
        std::memcpy(&to[first - start], &write.data[first - write.offset], end - first);
      }
    }
    from += bytes;
    to = to.subspan(bytes);
  }
}

void TestAccelerator::write_as_nic(std::byte* to, std::span<const std::byte> from) {
  const std::scoped_lock lock(mutex_);
  while (!from.empty()) {
    Block& block = find_for_nic(to);
    const auto start = static_cast<std::size_t>(to - block.extent.base);
    const std::size_t bytes = std::min(from.size(), block.extent.bytes - start);
    // No write overtakes one that still waits.
    if (flush_required_ || !block.unflushed.empty()) {
      block.unflushed.push_back({start, {from.data(), from.data() + bytes}});
    } else {
      write_untorn(block.pages.data() + kHeaderBytes + start, from.first(bytes));
    }
    to += bytes;
    from = from.subspan(bytes);
  }
}

std::optional<TestAccelerator::Export> TestAccelerator::identify_export(int fd) {
  Export source;
  if (pread(fd, &source, sizeof source, 0) < 0 || source.magic != kExportMagic) {
    return std::nullopt;
  }
  return source;
}

bool TestAccelerator::locate(const void* address, wpl::Allocation& found) {
  if (!peek(address, found)) {
    return false;
  }
  if (std::exchange(found.has_async_memops, false)) {
    streams_.check_may_wait();
    const std::scoped_lock lock(mutex_);
    if (Block* const block = find(static_cast<const std::byte*>(address))) {
      block->extent.has_async_memops = false;
    }
  }
  return true;
}

bool TestAccelerator::peek(const void* address, wpl::Allocation& found) {
  streams_.enter_driver();
  return look_up(address, found);
}

bool TestAccelerator::look_up(const void* address, wpl::Allocation& found) {
  const std::scoped_lock lock(mutex_);
  Block* block = find(static_cast<const std::byte*>(address));
  if (block == nullptr || block->role == Role::kPinned) {
    return false;
  }
  found = block->extent;
  if (found.kind == wpl::Allocation::Kind::kChunks) {
    const MappedChunk* chunk = block->chunk_at(static_cast<const std::byte*>(address));
    found.id = chunk != nullptr ? chunk->facts.id : 0;
    return chunk != nullptr;
  }
  return true;
}

wpl::ShareHandle TestAccelerator::share(const wpl::Allocation& allocation) {
  const bool was_held_up = streams_.enter_driver();
  const std::scoped_lock lock(mutex_);
  const Block* block = find(allocation.base);
  if (block == nullptr || block->extent.base != allocation.base ||
      block->extent.id != allocation.id || !block->extent.shareable) {
    if (was_held_up) {  // Its transfer has gone another way, and the memory may well be freed.
      throw wpl::Error(WPL_ERR_DEVICE, "the allocation has gone");
    }
    refuse("the sharing of something that is not a live, shareable allocation");
  }
  static_assert(sizeof(Origin) <= sizeof(wpl::ShareHandle));
  wpl::ShareHandle handle{};
  std::memcpy(handle.data(), &block->origin, sizeof(Origin));
  return handle;
}

std::byte* TestAccelerator::open(wpl::Device device, const wpl::ShareHandle& handle,
                                 std::uint64_t bytes) {
  streams_.enter_driver();
  std::this_thread::sleep_for(std::chrono::milliseconds(suite_gpus() == "slow" ? 150 : 0));
  const std::scoped_lock lock(mutex_);
  check_device(device);
  check_alive();
  ++attempts_;
  Origin origin;
  std::memcpy(static_cast<void*>(&origin), handle.data(), sizeof origin);
  if (origin.id == 0 || origin.pid == getpid()) {
    refuse("the opening of a blank handle, or of one from this same process");
  }
  if (open_refused_ || suite_gpus() == "isolated") {
    throw wpl::Error(WPL_ERR_DEVICE, "the test GPU refuses to open handles");
  }
  if (bytes > origin.bytes) {
    throw wpl::Error(WPL_ERR_PROTOCOL, "the peer's GPU memory is shorter than it named");
  }
  if (Block* block = find_mapping(device, origin)) {
    ++block->references;
    opens_ += origin.is_probe_page ? 0 : 1;
    return block->extent.base;
  }
  const std::string path = fmt::format("/proc/{}/fd/{}", origin.pid, origin.fd);
  const Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  std::uint64_t live_id = 0;
  if (pread(file.get(), &live_id, sizeof live_id, origin.offset) < 0 || live_id != origin.id) {
    throw wpl::Error(WPL_ERR_DEVICE, "the handle's allocation or its process is gone");
  }
  Pages pages =
      suite_gpus() == "dead"
          ? Pages(kHeaderBytes + origin.bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS)
          : Pages(kHeaderBytes + origin.bytes, kReadWrite, MAP_SHARED, file.get(), origin.offset);
  const wpl::Allocation extent{device, free_address(origin.bytes), origin.bytes, ++last_id_, false};
  blocks_.emplace(extent.base, Block{Role::kMapping, extent, std::move(pages), origin});
  opens_ += origin.is_probe_page ? 0 : 1;
  return extent.base;
}

void TestAccelerator::close(wpl::Device device, std::byte* base) noexcept {
  streams_.synchronize_in_driver();
  const std::scoped_lock lock(mutex_);
  if (const Block* block = find(base); block != nullptr && block->extent.device != device) {
    complain("the closing of a mapping on another device than it was opened for");
  }
  remove(Role::kMapping, base, "the closing of a mapping");
}

bool TestAccelerator::reaches(wpl::Device device, wpl::Device other) {
  check_device(device);
  check_device(other);
  return device == other || peer_access_;
}

wpl::Pinned TestAccelerator::find_pinned(std::span<std::byte> range, wpl::Device preferred) {
  streams_.enter_driver();
  const std::scoped_lock lock(mutex_);
  const Block* block = find(range.data(), range.size());
  const bool pinned = block != nullptr && block->role == Role::kPinned;
  if (!pinned) {
    return {};
  }
  // Memory is pinned for every GPU, but registers are mapped for one.
  const bool is_for_all = preferred != wpl::kHost && block->pages.data() == block->extent.base;
  return {is_for_all ? preferred : block->extent.device, range.data()};
}

std::byte* TestAccelerator::allocate_pinned(wpl::Device device, std::size_t bytes) {
  return pin(device, {bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS});
}

std::byte* TestAccelerator::map_pinned(wpl::Device device, const wpl::Fd& shared,
                                       std::size_t bytes) {
  return pin(device, {bytes, kReadWrite, MAP_SHARED, shared.get()});
}

std::byte* TestAccelerator::pin(wpl::Device device, Pages pages) {
  streams_.enter_driver();
  const std::scoped_lock lock(mutex_);
  check_device(device);
  check_alive();
  if (pinned_refused_) {
    throw wpl::Error(WPL_ERR_RESOURCE, "the test GPU has no pinned memory left");
  }
  const wpl::Allocation extent{device, pages.data(), pages.size(), ++last_id_, false};
  blocks_.emplace(extent.base, Block{Role::kPinned, extent, std::move(pages)});
  return extent.base;
}

void TestAccelerator::free_pinned(wpl::Device /*device*/, std::byte* memory) noexcept {
  streams_.synchronize_in_driver();
  const std::scoped_lock lock(mutex_);
  remove(Role::kPinned, memory, "the freeing of pinned memory");
}

std::unique_ptr<wpl::CopyEngine> TestAccelerator::make_copy_engine(wpl::Device device) {
  streams_.enter_driver();
  check_device(device);
  check_alive();
  return std::make_unique<Engine>(*this, device);
}

void TestAccelerator::check_nic_access(wpl::Device device, const std::byte* address) {
  streams_.enter_driver();
  const std::scoped_lock lock(mutex_);
  const Block* block = find(address);
  if (block == nullptr || block->role == Role::kPinned || block->extent.device != device) {
    refuse(fmt::format("a NIC's access checked at {}, which is not memory of device {}",
                       fmt::ptr(address), device));
  }
  if (nic_access_refused_) {
    throw wpl::Error(WPL_ERR_UNSUPPORTED, "the test GPU does not support GPUDirect RDMA");
  }
}

wpl::Fd TestAccelerator::export_dma_buf(wpl::Device device, std::span<std::byte> pages) {
  streams_.enter_driver();
  const std::scoped_lock lock(mutex_);
  if (!has_pages(device, pages)) {
    refuse(
        fmt::format("the export of {} bytes at {}, which are not whole pages of a live "
                    "allocation on device {}",
                    pages.size(), fmt::ptr(pages.data()), device));
  }
  check_alive();
  if (dma_buf_refused_ || nic_access_refused_) {
    throw wpl::Error(WPL_ERR_UNSUPPORTED, "the test GPU's driver has no dma-buf");
  }
  // It has the size of the real thing, but holds only a note of what it stands for.
  wpl::Fd file(checked(memfd_create("test-dma-buf", MFD_CLOEXEC), "memfd_create"));
  checked(ftruncate(file.get(), static_cast<off_t>(pages.size())), "ftruncate");
  const Export source{kExportMagic, reinterpret_cast<std::uintptr_t>(pages.data()), last_id_};
  checked(pwrite(file.get(), &source, sizeof source, 0), "pwrite");
  ++exports_;
  return file;
}

void TestAccelerator::flush_nic_writes(wpl::Device device) {
  const std::scoped_lock lock(mutex_);
  check_device(device);
  check_alive();
  for (auto& [base, block] : blocks_) {
    if (block.extent.device == device) {
      for (const NicWrite& write : std::exchange(block.unflushed, {})) {
        std::memcpy(block.pages.data() + kHeaderBytes + write.offset, write.data.data(),
                    write.data.size());
      }
    }
  }
  ++flushes_;
}

// To a kernel they are as pinned memory, though the block does not own them.
std::byte* TestAccelerator::map_io(wpl::Device device, std::span<std::byte> pages) {
  streams_.enter_driver();
  const std::scoped_lock lock(mutex_);
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if ((reinterpret_cast<std::uintptr_t>(pages.data()) | pages.size()) % page != 0 ||
      find(pages.data()) != nullptr) {
    refuse("the mapping of registers that are not whole pages, or are mapped already");
  }
  if (io_refused_) {
    throw wpl::Error(WPL_ERR_DEVICE, "the test GPU's driver forbids mapping registers");
  }
  const wpl::Allocation extent{device, pages.data(), pages.size(), ++last_id_, false};
  blocks_.emplace(extent.base, Block{Role::kPinned, extent, Pages::reserve(page)});
  return extent.base;
}

TestAccelerator::Block* TestAccelerator::find(const std::byte* address, std::uint64_t bytes) {
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) {
    return nullptr;
  }
  Block& block = std::prev(after)->second;
  const auto offset = static_cast<std::uint64_t>(address - block.extent.base);
  return offset < block.extent.bytes && bytes <= block.extent.bytes - offset ? &block : nullptr;
}

TestAccelerator::Block& TestAccelerator::find_for_nic(const std::byte* address) {
  Block* block = find(address);
  if (block == nullptr || block->role == Role::kPinned) {
    throw std::runtime_error("the GPU allocation was freed during the transfer");
  }
  return *block;
}

bool TestAccelerator::has_pages(wpl::Device device, std::span<const std::byte> pages) const {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<std::uintptr_t>(pages.data());
  if (pages.empty() || start % page != 0 || pages.size() % page != 0) {
    return false;
  }
  return std::any_of(blocks_.begin(), blocks_.end(), [&](const auto& entry) {
    const Block& block = entry.second;
    const auto base = reinterpret_cast<std::uintptr_t>(block.extent.base);
    return block.role == Role::kAllocation && block.extent.device == device &&
           base / page * page <= start &&
           start + pages.size() <= round_up(base + block.extent.bytes, page);
  });
}

TestAccelerator::Block* TestAccelerator::find_mapping(wpl::Device device, const Origin& origin) {
  for (auto& [base, block] : blocks_) {
    const Origin& mapped = block.origin;
    if (block.role != Role::kMapping || block.extent.device != device || mapped.pid != origin.pid) {
      continue;
    }
    if (mapped.id == origin.id) {
      return &block;
    }
    // Not a complaint: another context of this process may hold the old mapping, and then an
    // error is all that the caller has to go by.
    if (mapped.base < origin.base + origin.bytes && origin.base < mapped.base + mapped.bytes) {
      throw wpl::Error(WPL_ERR_DEVICE, "an older allocation at that address is already mapped");
    }
  }
  return nullptr;
}

std::byte* TestAccelerator::free_address(std::uint64_t bytes) const {
  std::byte* candidate = addresses_.data();
  const std::byte* end = candidate + addresses_.size();
  for (auto next = blocks_.lower_bound(candidate);
       next != blocks_.end() && next->first < std::min<const std::byte*>(end, candidate + bytes);
       ++next) {
    candidate = next->second.extent.base + round_up(next->second.extent.bytes, kAlignment);
  }
  if (bytes == 0 || bytes > static_cast<std::uint64_t>(end - candidate)) {
    throw wpl::Error(WPL_ERR_RESOURCE, "the test GPU has no room for {} bytes", bytes);
  }
  return candidate;
}

void TestAccelerator::remove(Role role, std::byte* base, const char* action) {
  const auto found = blocks_.find(base);
  if (found == blocks_.end() || found->second.role != role) {
    complain(fmt::format("{} that does not exist", action));
    return;
  }
  if (--found->second.references != 0) {
    return;
  }
  if (found->second.copies_in_flight != 0 && !failed_) {
    complain(fmt::format("{} that a copy in flight uses", action));
  }
  blocks_.erase(found);
}

void TestAccelerator::check_alive() const {
  if (failed_) {
    throw wpl::Error(WPL_ERR_DEVICE, "the test GPU has failed");
  }
}

}  // namespace suite
