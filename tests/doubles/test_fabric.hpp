// A pretend libfabric with one provider, for ranks that are threads. It is written from fi_mr(3),
// fi_endpoint(3) and the providers' own pages, and whatever those forbid fails the current test.
//
// Nothing moves until its initiator polls, some operations get FI_EAGAIN, neighbouring completions
// swap places, and there is no descriptor to sleep on. Where the provider picks keys, it gives that
// of the latest closed registration to the next.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace suite {

struct FabricFeatures {
  const char* name = "test";
  std::uint64_t mode = 0;
  int mr_mode = 0;
  std::size_t inject_bytes = 64;
  std::size_t key_bytes = 8;
  bool has_hmem = true;
  bool copies_by_cuda = false;  ///< It refuses to do without CUDA's calls.
  bool emulates_reads = false;  ///< These two are what EFA's options report.
  bool emulates_writes = false;
  /// The provider named "cxi" ignores the descriptors of reads and writes, unless this extension of
  /// its domain has been enabled before the endpoint was opened.
  bool has_hybrid_descriptors = true;
};

class TestFabric {
 public:
  /// Contexts that are created during its life use it, and must not outlive it.
  explicit TestFabric(const FabricFeatures& features);
  TestFabric(const TestFabric&) = delete;
  TestFabric& operator=(const TestFabric&) = delete;
  ~TestFabric();

  struct Counts {
    std::size_t injects = 0;
    std::size_t sends = 0;
    std::size_t refusals = 0;
    std::size_t open_objects = 0;
    std::size_t own_registrations = 0;  ///< The provider made these for single reads and writes.
    std::size_t reused_keys = 0;
    std::size_t blocked_closes = 0;     ///< Ever.
    std::size_t gpu_registrations = 0;  ///< Open now.
  };
  [[nodiscard]] static Counts counts();

  /// It sees each send as it is posted, and may change it.
  static void intercept(std::function<void(std::vector<std::byte>& message)> interceptor);

  /// To every endpoint that receives.
  static void send_as_stranger(std::span<const std::byte> message);

  /// While this holds, closing an endpoint blocks, as EFA's does behind a stopped peer. The
  /// endpoint goes on with its transfers, and keeps the lock that polling and posting in its domain
  /// need.
  static void block_closes(bool blocked);

  static void hold_transfers(bool held);
  static void fail_transfers(bool failed);
  static void fail_sends(bool failed);
  static void refuse_sends(bool refused);
  static void refuse_endpoints(bool refused);
};

}  // namespace suite
