#include "transport/ofi/api.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "sys/library.hpp"
#include "transport/ofi/side_effects.hpp"

namespace wpl::ofi {
namespace {

constexpr std::uint32_t kOldestVersion = FI_VERSION(1, 14);

/// From this one on, EFA uses its RDMA unasked. Later ones have structures that older headers lack.
constexpr std::uint32_t kPreferredVersion = FI_VERSION(1, 18);

std::atomic<const Api*> substitute{nullptr};

// libfabric reads its variables once, for all its users in the process. So none is set here that
// takes a feature from them: FI_HMEM would take GPU memory, and with FI_MR_CACHE_MAX_COUNT=0 the
// shm provider cannot open a domain where there is a GPU.
template <bool kForVerbs>
Api load() {
  // The first keeps libinfinipath from handling signals, and the second keeps cxi from calling CUDA
  // on the progress thread.
  TemporaryDefaults defaults{"IPATH_NO_BACKTRACE=1", "FI_CXI_DISABLE_HOST_REGISTER=1"};
  // When cxi matches only in hardware, it aborts the process if unexpected messages use up the
  // NIC's list entries, as many peers' frames could.
  defaults.add("FI_CXI_RX_MATCH_MODE=hybrid");
  // Without FI_EFA_FORK_SAFE, efa aborts a process that forks on an older kernel; on newer kernels
  // efa ignores it. With it, efa would not start for anybody who has asked for huge pages.
  if (std::getenv("FI_EFA_USE_HUGE_PAGE") == nullptr &&
      std::getenv("RDMAV_HUGEPAGES_SAFE") == nullptr) {
    defaults.add("FI_EFA_FORK_SAFE=1");
  }
  // The verbs provider's MR cache would patch munmap and its kin, and keep a closed MR's key good.
  if (kForVerbs) {
    defaults.add("FI_MR_CACHE_MONITOR=disabled");
  }
  const SignalKeeper keeper;
  const Library library("libfabric.so.1");
  const Api table{library.find<decltype(::fi_version)>("fi_version"),
                  library.find<decltype(::fi_getinfo)>("fi_getinfo"),
                  library.find<decltype(::fi_dupinfo)>("fi_dupinfo"),
                  library.find<decltype(::fi_freeinfo)>("fi_freeinfo"),
                  library.find<decltype(::fi_fabric)>("fi_fabric"),
                  library.find<decltype(::fi_strerror)>("fi_strerror")};
  if (const std::uint32_t version = table.version(); version < kOldestVersion) {
    throw Error(WPL_ERR_UNSUPPORTED, "libfabric {}.{} is too old: 1.14 or later is needed",
                FI_MAJOR(version), FI_MINOR(version));
  }
  // This call starts libfabric, which then reads its variables. It looks for no device.
  fi_info* providers = nullptr;
  table.getinfo(kOldestVersion, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &providers);
  table.freeinfo(providers);
  return table;
}

}  // namespace

const Api& load_api(bool for_verbs) {
  if (const Api* table = substitute.load()) {
    return *table;
  }
  return load_once(for_verbs ? load<true> : load<false>);
}

void substitute_api(const Api* table) { substitute = table; }

std::uint32_t api_version() { return std::min(api().version(), kPreferredVersion); }

Owned<fi_info> copy_of(const fi_info* info) {
  Owned<fi_info> copy(api().dupinfo(info));
  if (!copy) {
    throw std::bad_alloc();
  }
  return copy;
}

}  // namespace wpl::ofi
