// A pretend machine with two GPUs, so that the GPU routes are tested where there is none.
//
// A device address faults when the CPU touches it; the bytes live in a memory file, mapped
// elsewhere. Copies run only after the engine has been polled a few times, so a completion that is
// reported early, or a staging buffer that is reused early, shows as wrong data. Whatever CUDA
// refuses or leaves undefined fails the current test.
//
// Processes share those GPUs, unless harness/gpus.hpp gives each its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "accel/accelerator.hpp"
#include "doubles/test_streams.hpp"
#include "harness/gpus.hpp"
#include "harness/system.hpp"

namespace suite {

/// As a NIC writes: an aligned word on its own lands whole, so that it can be polled.
void write_untorn(std::byte* to, std::span<const std::byte> from);

class TestAccelerator : public wpl::Accelerator {
 public:
  struct Counts {
    /// Successful calls of open() and open_chunks(), ever. These three leave out probe pages.
    std::size_t opens = 0;
    std::size_t mappings = 0;
    std::size_t mapped_bytes = 0;
    std::size_t pinned_blocks = 0;
    std::size_t batches_in_flight = 0;
    std::size_t exports = 0;        ///< Successful calls of export_dma_buf(), ever.
    std::size_t flushes = 0;        ///< The same for flush_nic_writes().
    std::size_t chunk_exports = 0;  ///< And for export_chunk().
    std::size_t attempts = 0;       ///< All calls of open(), ever.
    std::size_t allocations = 0;
  };

  /// What a descriptor from export_dma_buf stands for.
  struct Export {
    std::uint64_t magic = 0;
    std::uintptr_t address = 0;
    std::uint64_t newest_id = 0;  ///< Allocations with higher ids came later, and are not in it.
  };

  /// Contexts that are created during its life use it, and must not outlive it.
  TestAccelerator();
  TestAccelerator(const TestAccelerator&) = delete;
  TestAccelerator& operator=(const TestAccelerator&) = delete;
  /// Fails the test if a mapping or pinned block is left.
  ~TestAccelerator() override;

  [[nodiscard]] static TestAccelerator& current();
  [[nodiscard]] static TestAccelerator* if_any();

  /// Takes the lowest free address, so a freed one comes back at once, under a new id.
  [[nodiscard]] std::byte* allocate(wpl::Device device, std::size_t bytes, bool shareable);
  void release(std::byte* base);
  /// Addresses for chunks, whose sizes are multiples of 64 KiB. release() frees all.
  [[nodiscard]] std::byte* reserve(wpl::Device device, std::size_t bytes);
  void map_chunk(std::span<std::byte> range, bool exportable = true, bool writable = true);
  void unmap_chunk(std::byte* base);
  /// Where the test may touch the bytes behind a device address.
  [[nodiscard]] std::byte* contents(const std::byte* address);

  /// While held, no batch completes.
  void hold_copies(bool held) { held_ = held; }
  void refuse_open(bool refused) { open_refused_ = refused; }
  void refuse_pinned(bool refused) { pinned_refused_ = refused; }
  void refuse_allocation(bool refused) { allocation_refused_ = refused; }
  void allow_peer_access(bool allowed) { peer_access_ = allowed; }
  /// Stores to another GPU's memory then vanish, while loads work.
  void lose_peer_stores(bool lost) { peer_stores_lost_ = lost; }
  /// The next batch is accepted but never completes, and the GPU refuses all work after it.
  void fail_gpu_at_next_batch() { doomed_ = true; }
  void refuse_nic_access(bool refused) { nic_access_refused_ = refused; }
  void refuse_dma_buf(bool refused) { dma_buf_refused_ = refused; }
  /// While required, a NIC's writes reach contents() and copies only at flush_nic_writes.
  void require_flush(bool required) { flush_required_ = required; }
  /// Whether it says that they need no flush.
  void order_nic_writes(bool ordered) { nic_writes_ordered_ = ordered; }
  void refuse_io_mapping(bool refused) { io_refused_ = refused; }
  /// As under compute-sanitizer, a kernel that starts from now on then fails the test if it touches
  /// GPU memory that was allocated or mapped after its start.
  void forbid_late_memory(bool forbidden) { late_memory_forbidden_ = forbidden; }
  [[nodiscard]] Counts counts();
  /// The GPU memory that is allocated, counted in the 2 MiB granules of a shareable allocation.
  [[nodiscard]] std::size_t allocated_bytes();

  [[nodiscard]] TestStreams& streams() { return streams_; }

  // For kernels. An address that is not the accelerator's is left as it is.
  [[nodiscard]] std::byte* reach(const std::byte* address, std::size_t bytes,
                                 std::uint64_t newest_id = UINT64_MAX);
  /// The id of the newest memory that a kernel which starts now may touch.
  [[nodiscard]] std::uint64_t newest_id_for_kernel();
  [[nodiscard]] bool is_global(const std::byte* address);
  /// Whether it is in a mapping of a GPU that is not one of this process's.
  [[nodiscard]] bool is_across_bus(const void* address);
  /// Fails the test if that is so, and the bus has no atomic operations.
  void check_atomic(const void* word);

  // For the test NIC. A read sees the writes that await a flush, and leaves them waiting.
  bool look_up(const void* address, wpl::Allocation& found);
  void read_as_nic(const std::byte* from, std::span<std::byte> to);
  void write_as_nic(std::byte* to, std::span<const std::byte> from);
  [[nodiscard]] static std::optional<Export> identify_export(int fd);

  bool locate(const void* address, wpl::Allocation& found) override;
  bool peek(const void* address, wpl::Allocation& found) override;
  wpl::ShareHandle share(const wpl::Allocation& allocation) override;
  std::byte* open(wpl::Device device, const wpl::ShareHandle& handle, std::uint64_t bytes) override;
  void close(wpl::Device device, std::byte* base) noexcept override;
  std::vector<wpl::Chunk> list_chunks(wpl::Device device,
                                      std::span<const std::byte> range) override;
  wpl::Fd export_chunk(wpl::Device device, const wpl::Chunk& chunk) override;
  std::byte* open_chunks(wpl::Device device, std::span<const wpl::Fd> chunks,
                         std::span<const std::uint64_t> sizes) override;
  void close_chunks(wpl::Device device, std::span<std::byte> range) noexcept override;
  bool reaches(wpl::Device device, wpl::Device other) override;
  void grant_access(wpl::Device device, const wpl::Allocation& allocation,
                    std::span<const std::byte> range) override;
  wpl::Pinned find_pinned(std::span<std::byte> range, wpl::Device preferred) override;
  std::byte* allocate_pinned(wpl::Device device, std::size_t bytes) override;
  std::byte* map_pinned(wpl::Device device, const wpl::Fd& shared, std::size_t bytes) override;
  void free_pinned(wpl::Device device, std::byte* memory) noexcept override;
  wpl::Allocation allocate_shareable(wpl::Device device, std::size_t bytes,
                                     std::uint32_t filling) override;
  void free_shareable(const wpl::Allocation& allocation) noexcept override {
    streams_.synchronize_in_driver();
    release(allocation.base);
  }
  std::unique_ptr<wpl::CopyEngine> make_copy_engine(wpl::Device device) override;
  wpl::Device current_device() override { return 0; }
  std::unique_ptr<wpl::Launcher> make_launcher(wpl::Device /*device*/) override {
    return streams_.make_launcher();
  }
  wpl::GpuId identify(wpl::Device device) override;
  bool has_atomics(wpl::Device device, const wpl::GpuId& other) override;
  std::string current_bus_id() override { return bus_id_of_thread; }
  /// A test sets it to give a thread a GPU that has a place in the machine.
  static inline thread_local const char* bus_id_of_thread = "";
  void check_nic_access(wpl::Device device, const std::byte* address) override;
  wpl::Fd export_dma_buf(wpl::Device device, std::span<std::byte> pages) override;
  bool needs_flush(wpl::Device /*device*/) const noexcept override { return !nic_writes_ordered_; }
  void flush_nic_writes(wpl::Device device) override;
  std::byte* map_io(wpl::Device device, std::span<std::byte> pages) override;
  void unmap_io(wpl::Device device, std::byte* pages) noexcept override {
    free_pinned(device, pages);
  }

 private:
  class Engine;

  static constexpr std::size_t kHeaderBytes = 64 << 10;  // Whole pages on any processor.

  enum class Role { kAllocation, kMapping, kPinned };

  /// An allocation as its owner knows it. A share handle holds one.
  struct Origin {
    std::int32_t pid = 0;
    std::int32_t fd = -1;
    off_t offset = 0;
    std::uintptr_t base = 0;
    std::uint64_t bytes = 0;
    std::uint64_t id = 0;
    bool is_probe_page = false;
  };

  struct NicWrite {
    std::size_t offset;  ///< In its block.
    std::vector<std::byte> data;
  };

  struct MappedChunk {
    wpl::Chunk facts;
    Descriptor file;
    unsigned devices;  ///< A bit for each that may use it.
  };

  /// A range of addresses that copies may use.
  struct Block {
    [[nodiscard]] MappedChunk* chunk_at(const std::byte* address);
    [[nodiscard]] std::vector<wpl::Chunk> chunks_for(wpl::Device device,
                                                     std::span<const std::byte> range);

    Role role;
    wpl::Allocation extent;
    Pages pages;  ///< For GPU memory, a page that holds the id while it lives, then the contents.
    Origin origin = {};
    int references = 1;
    int copies_in_flight = 0;
    std::vector<NicWrite> unflushed = {};  ///< Oldest first.
    std::map<const std::byte*, MappedChunk> chunks = {};
  };

  /// Fails the test, and throws.
  [[noreturn]] static void refuse(const std::string& misuse);
  static void check_device(wpl::Device device);

  [[nodiscard]] std::byte* pin(wpl::Device device, Pages pages);

  // The caller holds the mutex.
  [[nodiscard]] Block* find(const std::byte* address, std::uint64_t bytes = 1);
  [[nodiscard]] Block& find_for_nic(const std::byte* address);
  [[nodiscard]] bool has_pages(wpl::Device device, std::span<const std::byte> pages) const;
  [[nodiscard]] Block* find_mapping(wpl::Device device, const Origin& origin);
  [[nodiscard]] std::byte* free_address(std::uint64_t bytes) const;
  Block& add_reservation(Role role, wpl::Device device, std::size_t bytes);
  void add_chunk(Block& block, wpl::Chunk chunk, Descriptor file);
  void remove(Role role, std::byte* base, const char* action);
  void check_alive() const;
  void check_atomic(const Block& block) const;

  std::mutex mutex_;
  Pages addresses_;
  Descriptor file_;
  off_t file_bytes_ = 0;
  std::uint64_t last_id_ = 0;
  std::map<const std::byte*, Block> blocks_;
  std::size_t opens_ = 0;
  std::size_t attempts_ = 0;
  std::size_t chunk_exports_ = 0;
  std::size_t batches_in_flight_ = 0;
  std::size_t exports_ = 0;
  std::size_t flushes_ = 0;
  std::atomic<bool> held_ = false;
  std::atomic<bool> open_refused_ = false;
  std::atomic<bool> pinned_refused_ = false;
  std::atomic<bool> allocation_refused_ = false;
  std::atomic<bool> nic_access_refused_ = false;
  std::atomic<bool> dma_buf_refused_ = false;
  std::atomic<bool> flush_required_ = false;
  std::atomic<bool> nic_writes_ordered_ = false;
  std::atomic<bool> io_refused_ = false;
  std::atomic<bool> peer_access_ = true;
  std::atomic<bool> peer_stores_lost_ = false;
  std::atomic<bool> late_memory_forbidden_ = false;
  std::atomic<bool> doomed_ = false;
  std::atomic<bool> failed_ = false;
  const bool has_own_gpus_ = have_own_gpus();
  TestStreams streams_;
};

}  // namespace suite
