// A pretend RDMA NIC after the pattern of mlx5, so that the verbs transport is tested where there
// is none, and on what Soft-RoCE lacks: GPU memory, implicit ODP and failures on demand.
//
// It has one device, "test_nic0", or several, each with one port, and connects the RC queue pairs
// of one process. A thread of its own does the work after the post has returned, so a buffer that
// is reused early shows as wrong data. It refuses what the real NIC refuses, with the same errno or
// status, and fails the current test for what would crash, hang or be undefined. Where mlx5 is more
// generous than verbs promises, it is not: queues get just the size asked for, and an lkey is no
// rkey. Like the mlx5 driver, it gives the keys of the latest deregistration to the next
// registration.
//
// With mlx5dv.h it also stands in for libmlx5. A queue pair in a parent domain then has a send
// ring, a doorbell and a completion ring in memory, and the thread decodes and executes its
// entries.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace suite {

namespace nic {
struct Nic;
}

inline constexpr std::size_t kMostTestNics = 8;

/// How one device differs from the others.
struct NicDevice {
  int network = 0;       ///< It reaches only the devices of the same network.
  bool is_slow = false;  ///< It has 56 Gb/s in place of 100.
  bool is_bond =
      false;  ///< It is named "test_nic_bond_0", and deals its two cables to QPs in turn.
};

struct NicFeatures {
  enum Provider { kMlx5, kOtherDevice, kNoLibmlx5 };
  enum Fork {
    kCopiesPinnedPages,  ///< Linux does so from 5.12 on.
    kNeedsForkInit,
    kTooLateForForkInit,  ///< Another library has registered memory without ibv_fork_init.
  };

  bool infiniband = false;  ///< With a LID. Otherwise RoCE, with v2 over IPv4 at GID index 3.
  /// On InfiniBand, the port then plays a port of three subnets. The GIDs 1 and 2 have FLIDs, and
  /// a packet from another subnet arrives only by those. GID 3 has none.
  bool routers = false;
  std::array<std::uint16_t, 4> pkeys = {0xffff};
  bool xdr = false;  ///< Its lanes then have 200 Gb/s, which only active_speed_ex can express.
  std::uint32_t vendor = 0x02c9;
  Fork fork = kCopiesPinnedPages;
  bool dma_buf = true;
  bool peer_memory = false;  ///< ibv_reg_mr accepts GPU pointers.
  bool odp = false;
  bool implicit_odp = false;         ///< Counts only together with `odp`.
  bool relaxes_implicit_odp = true;  ///< A ConnectX-6 under Linux 5.x does not.
  std::uint32_t odp_operations = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV |
                                 IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                                 IBV_ODP_SUPPORT_ATOMIC | IBV_ODP_SUPPORT_SRQ_RECV;
  bool prefetch = true;
  std::uint32_t max_inline = 220;
  std::uint32_t max_message_bytes = 1 << 30;
  std::uint64_t max_region_bytes = UINT64_MAX;
  std::uint64_t locked_limit_bytes = UINT64_MAX;  ///< In whole pages; overlaps count twice.
  std::uint64_t bar_bytes = UINT64_MAX;           ///< For the sum of the GPU regions' lengths.
  int max_qp_wr = 32768;
  int max_srq_wr = 32767;
  int max_cqe = 4194303;
  bool resizes_cq = true;  ///< Some providers, such as hns, lack ibv_resize_cq.
  Provider mlx5 = kMlx5;
  std::uint32_t completion_bytes = 64;
  bool atomics = true;          ///< Only a send ring can post one, and only a fetch-and-add.
  bool pinned_doorbell = true;  ///< So that a real GPU can ring it.
  std::size_t device_count = 1;
  std::array<NicDevice, kMostTestNics> devices = {};
  const char* sysfs = "/sys";  ///< The devices claim to have their folders under it.
};

/// Thread-safe. It does not survive a fork.
class TestNic {
 public:
  using Features = NicFeatures;

  /// Work requests are counted when they are posted, and bytes as they move.
  struct Counts {
    std::size_t registrations = 0;  ///< Successful ones, ever.
    std::size_t live_registrations = 0;
    std::size_t gpu_registrations = 0;  ///< Ever.
    std::size_t live_gpu_registrations = 0;
    std::size_t implicit_registrations = 0;       ///< Live.
    std::size_t implicit_with_remote_access = 0;  ///< Ever.
    std::size_t reused_keys = 0;
    std::size_t fork_inits = 0;
    std::size_t prefetches = 0;  ///< Successful calls of ibv_advise_mr.
    std::size_t sends = 0;       ///< This and the next two count IBV_WR_SEND only.
    std::size_t inline_sends = 0;
    std::size_t signalled_sends = 0;
    std::size_t reads = 0;
    std::size_t writes = 0;
    std::size_t transfer_doorbells =
        0;  ///< The calls of ibv_post_send that begin with a read or a write.
    std::size_t signalled_transfers = 0;
    std::size_t pending_transfers =
        0;                            ///< The reads and writes that are posted and have not ended.
    std::size_t shared_receives = 0;  ///< The buffers that are posted to the fullest SRQ now.
    std::size_t queue_pairs = 0;      ///< Ever.
    unsigned service_levels = 0;      ///< It has a bit for each that a path has had.
    std::size_t route_timeouts = 0;
    std::size_t held_routes = 0;  ///< The steps to RTR that are blocked now.
    std::uint64_t read_bytes = 0;
    std::uint64_t written_bytes = 0;
    /// The bytes of the reads and writes that were posted on each device, by its cable.
    std::array<std::array<std::uint64_t, 2>, kMostTestNics> transferred_bytes = {};

    // Of the send rings.
    std::size_t entries = 0;
    std::size_t pending_entries = 0;
    std::size_t data_segments = 0;
    std::size_t wrapped_entries = 0;  ///< They go on at the start of the ring.
    std::size_t wrapped_indices = 0;  ///< The times that an index has passed 16 bits.
    std::size_t running_rings = 0;    ///< Whose queue pairs are ready to send.
  };

  /// Stands in for libibverbs during its life. GPU memory is the test accelerator's if there is
  /// one, and else CUDA's.
  explicit TestNic(const Features& features = {});
  TestNic(const TestNic&) = delete;
  TestNic& operator=(const TestNic&) = delete;
  /// Fails the test if any verbs object is left.
  ~TestNic();

  [[nodiscard]] static TestNic& current();

  /// While held, RDMA reads and writes stand still, and so does what follows them in their queue.
  /// They still run out of retries if their peer goes.
  void hold_transfers(bool held);
  /// The next RDMA operation to move takes a slow route, as under adaptive routing, and arrives
  /// only at end_detours(). If it is a write, the writes that follow it in its queue are placed
  /// meanwhile. Any other operation waits for all before it, and completions keep their order.
  void detour_next_transfer();
  void end_detours();
  /// On RoCE, the next `count` steps to RTR get no answer to ARP. As in the kernel, each fails with
  /// ETIMEDOUT and leaves its queue pair in INIT. While `held`, it blocks before it does so.
  void miss_routes(std::size_t count, bool held = false);
  /// Raises the port's event. While the link is down, work ends by running out of retries.
  void set_link_up(bool up, std::size_t device = 0);
  /// While a device is cut off beyond its switch, its port stays up but its packets are lost.
  void cut_off(std::size_t device, bool is_cut_off = true);
  /// The next RDMA read or write to move ends with `status`, and its queue pair goes to ERR.
  void fail_next_transfer(ibv_wc_status status);
  /// Raises IBV_EVENT_DEVICE_FATAL on every context of every device. Nothing completes afterwards,
  /// not even as flushed, and calls that create or connect something fail with EIO.
  void fail_device();
  [[nodiscard]] Counts counts();

 private:
  std::unique_ptr<nic::Nic> nic_;
};

}  // namespace suite
