// The bootstrap under mpirun and srun, through the PMIx library that is found at run time.
#include "base/error.hpp"
#include "bootstrap/bootstrap.hpp"

#ifdef WARPLINE_HAS_PMIX

#include <pmix.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "sys/library.hpp"

namespace wpl {
namespace {

/// The process's one connection to its launcher. It ends when the process does, because a launcher
/// takes an exit without PMIx_Finalize for a failure, and not every version can start twice.
class PmixClient {
 public:
  PmixClient() {
    check(init_(&self_, nullptr, 0), "connect to the launcher");
    pmix_proc_t job = self_;
    job.rank = PMIX_RANK_WILDCARD;
    const Value size = get(job, PMIX_JOB_SIZE, "learn the job's size");
    size_ = static_cast<int>(size->data.uint32);
  }
  PmixClient(const PmixClient&) = delete;
  PmixClient& operator=(const PmixClient&) = delete;
  ~PmixClient() {
    if (process_ == ::getpid()) {
      finalize_(nullptr, 0);
    }
  }

  [[nodiscard]] int rank() const { return static_cast<int>(self_.rank); }
  [[nodiscard]] int size() const { return size_; }

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) {
    const std::string key = fmt::format("warpline.{}", exchanges_++);
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {const_cast<char*>(reinterpret_cast<const char*>(mine.data())), mine.size()};
    check(put_(PMIX_GLOBAL, key.c_str(), &value), "publish our address");
    check(commit_(), "publish our address");
    fence(deadline);
    for (int other = 0; other < size_; ++other) {
      pmix_proc_t process = self_;
      process.rank = static_cast<pmix_rank_t>(other);
      const Value part = get(process, key.c_str(), fmt::format("get rank {}'s address", other));
      if (part->type != PMIX_BYTE_OBJECT || part->data.bo.size != mine.size()) {
        throw Error(WPL_ERR_PROTOCOL, "rank {} runs another version of Warpline", other);
      }
      std::memcpy(&all[static_cast<std::size_t>(other) * mine.size()], part->data.bo.bytes,
                  mine.size());
    }
  }

 private:
  /// PMIx allocates values with malloc, and ours hold nothing but a number or bytes.
  struct FreeValue {
    void operator()(pmix_value_t* value) const noexcept {
      if (value->type == PMIX_BYTE_OBJECT) {
        std::free(value->data.bo.bytes);
      }
      std::free(value);
    }
  };
  using Value = std::unique_ptr<pmix_value_t, FreeValue>;

  /// Outlives a fence that we stop waiting for.
  struct Fence {
    pmix_info_t collect{};
    std::atomic<pmix_status_t> status{PMIX_OPERATION_IN_PROGRESS};
    Bell done;
  };

  void fence(const Deadline& deadline) {
    const auto fence = std::make_shared<Fence>();
    std::string_view(PMIX_COLLECT_DATA).copy(fence->collect.key, PMIX_MAX_KEYLEN);
    fence->collect.value.type = PMIX_BOOL;
    fence->collect.value.data.flag = true;
    const auto on_done = [](pmix_status_t status, void* share) {
      const std::unique_ptr<std::shared_ptr<Fence>> own(
          static_cast<std::shared_ptr<Fence>*>(share));
      (*own)->status = status;
      (*own)->done.ring();
    };
    auto* share = new std::shared_ptr<Fence>(fence);
    if (const pmix_status_t status = fence_(nullptr, 0, &fence->collect, 1, on_done, share);
        status != PMIX_SUCCESS) {
      on_done(status == PMIX_OPERATION_SUCCEEDED ? PMIX_SUCCESS : status, share);
    }
    while (fence->status == PMIX_OPERATION_IN_PROGRESS) {
      if (deadline.passed()) {
        throw Error(WPL_ERR_TIMEOUT, "not all {} ranks of the PMIx job joined within {}", size_,
                    deadline.describe());
      }
      pollfd done{fence->done.fd(), POLLIN, 0};
      poll_for({&done, 1}, deadline.left());
    }
    check(fence->status, "wait for the other ranks");
  }

  [[nodiscard]] Value get(const pmix_proc_t& process, const char* key,
                          std::string_view action) const {
    pmix_value_t* value = nullptr;
    check(get_(&process, key, nullptr, 0, &value), action);
    return Value(value);
  }

  void check(pmix_status_t status, std::string_view action) const {
    if (status != PMIX_SUCCESS) {
      throw Error(WPL_ERR_SYSTEM, "cannot {} through PMIx: {}", action, error_string_(status));
    }
  }

  Library library_{"libpmix.so.2"};
  decltype(PMIx_Init)* init_ = library_.find<decltype(PMIx_Init)>("PMIx_Init");
  decltype(PMIx_Finalize)* finalize_ = library_.find<decltype(PMIx_Finalize)>("PMIx_Finalize");
  decltype(PMIx_Put)* put_ = library_.find<decltype(PMIx_Put)>("PMIx_Put");
  decltype(PMIx_Commit)* commit_ = library_.find<decltype(PMIx_Commit)>("PMIx_Commit");
  decltype(PMIx_Fence_nb)* fence_ = library_.find<decltype(PMIx_Fence_nb)>("PMIx_Fence_nb");
  decltype(PMIx_Get)* get_ = library_.find<decltype(PMIx_Get)>("PMIx_Get");
  decltype(PMIx_Error_string)* error_string_ =
      library_.find<decltype(PMIx_Error_string)>("PMIx_Error_string");
  const pid_t process_ = ::getpid();
  pmix_proc_t self_{};
  int size_ = 0;
  std::atomic<int> exchanges_{0};
};

class PmixBootstrap final : public Bootstrap {
 public:
  explicit PmixBootstrap(PmixClient& client)
      : Bootstrap(client.rank(), client.size()), client_(client) {}

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) override {
    client_.allgather(mine, all, deadline);
  }

 private:
  PmixClient& client_;
};

}  // namespace

std::unique_ptr<Bootstrap> bootstrap_from_pmix() {
  static PmixClient client;
  return std::make_unique<PmixBootstrap>(client);
}

}  // namespace wpl

#else

std::unique_ptr<wpl::Bootstrap> wpl::bootstrap_from_pmix() {
  throw Error(WPL_ERR_UNSUPPORTED,
              "a PMIx launcher started this process, but Warpline was built without PMIx; install "
              "libpmix-dev and build again, or set WARPLINE_ROOT");
}

#endif
