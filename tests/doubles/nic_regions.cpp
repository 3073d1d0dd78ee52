// The test NIC's memory regions: pinned, paged on demand, or on a GPU.
#include <fcntl.h>

#include "doubles/nic_state.hpp"
#include "doubles/test_accelerator.hpp"

namespace suite::nic {
namespace {

constexpr unsigned kRemoteChanges = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
constexpr unsigned kRemoteAccess = kRemoteChanges | IBV_ACCESS_REMOTE_READ;
constexpr unsigned kDmaBufAccess =
    IBV_ACCESS_LOCAL_WRITE | kRemoteAccess | IBV_ACCESS_RELAXED_ORDERING;
constexpr unsigned kKnownAccess = kDmaBufAccess | IBV_ACCESS_MW_BIND | IBV_ACCESS_ON_DEMAND |
                                  IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;

Region describe(Nic& nic, ibv_pd* domain, std::uint64_t iova, std::size_t bytes, unsigned access) {
  check_handle(nic, domain);
  require(!nic.failed, EIO);
  require((access & ~kKnownAccess) == 0, EINVAL);
  require((access & kRemoteChanges) == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0, EINVAL);
  Region region{};
  region.context = domain->context;
  region.pd = domain;
  region.length = bytes;
  region.iova = iova;
  region.access = access;
  return region;
}

void check_extent(const Nic& nic, const Region& region, std::uint64_t start) {
  require(region.length != 0 && region.length <= nic.features.max_region_bytes, EINVAL);
  require(region.length <= PTRDIFF_MAX && start <= UINT64_MAX - page_bytes() - region.length,
          EINVAL);
  require(region.iova % page_bytes() == start % page_bytes(), EINVAL);
}

// The driver has a stack of keys for each size class. One stack for all reuses them sooner still.
std::uint32_t take_key(Nic& nic) {
  if (nic.free_keys.empty()) {
    return nic.last_key += 2;
  }
  ++nic.counts.reused_keys;
  const std::uint32_t key = nic.free_keys.back();
  nic.free_keys.pop_back();
  return key;
}

ibv_mr* admit(Nic& nic, Region&& region) {
  const std::uint64_t bar_bytes = region.on_gpu() ? region.length : 0;
  require(region.locked_bytes <= nic.features.locked_limit_bytes - nic.locked_bytes, ENOMEM);
  require(bar_bytes <= nic.features.bar_bytes - nic.bar_bytes, ENOMEM);
  nic.locked_bytes += region.locked_bytes;
  nic.bar_bytes += bar_bytes;
  ++nic.counts.registrations;
  nic.counts.gpu_registrations += region.on_gpu() ? 1 : 0;
  if (region.implicit() && (region.access & kRemoteAccess) != 0) {
    ++nic.counts.implicit_with_remote_access;
  }
  ++object<Domain>(nic, region.pd).users;
  const std::uint32_t key = take_key(nic);
  region.lkey = key;
  region.rkey = key + 1;
  ibv_mr* handle = &nic.regions.emplace(key, std::move(region)).first->second;
  nic.handles.insert(handle);
  return handle;
}

void pin(const Nic& nic, Region& region) {
  const std::span range(region.memory, region.length);
  if (nic.features.peer_memory) {
    region.gpu_parts = find_gpu_parts(range);
  }
  if (!region.on_gpu()) {
    const bool writing = (region.access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0;
    require(!is_gpu_address(region.memory) && host_allows(range, writing), EFAULT);
    region.locked_bytes = spanned_bytes(range);
  }
}

ibv_mr* register_memory(Nic& nic, ibv_pd* domain, void* address, std::size_t bytes,
                        std::uint64_t iova, unsigned access) {
  Region region = describe(nic, domain, iova, bytes, access);
  region.addr = address;
  region.memory = static_cast<std::byte*>(address);
  require(!region.on_demand() || nic.features.odp, EOPNOTSUPP);
  if (region.on_demand() && region.implicit()) {
    require(address == nullptr && iova == 0 && nic.features.implicit_odp, EINVAL);
    require(nic.features.relaxes_implicit_odp || (access & IBV_ACCESS_RELAXED_ORDERING) == 0,
            EOPNOTSUPP);
    return admit(nic, std::move(region));
  }
  check_extent(nic, region, reinterpret_cast<std::uintptr_t>(address));
  if (region.on_demand()) {
    require(!is_gpu_address(address), EFAULT);
  } else {
    pin(nic, region);
  }
  return admit(nic, std::move(region));
}

/// The test accelerator's dma-buf says where it came from. A real one does not, so its memory is
/// found by the low bits of the iova.
void find_exported_memory(Region& region, int fd, std::uint64_t offset) {
  std::uint64_t newest_id = UINT64_MAX;
  if (TestAccelerator::if_any() != nullptr) {
    const std::optional<TestAccelerator::Export> source = TestAccelerator::identify_export(fd);
    require(source.has_value(), EINVAL);
    region.memory = to_pointer(source->address + offset);
    newest_id = source->newest_id;
  } else {
    region.memory = find_gpu_address(region.iova, region.length);
  }
  region.gpu_parts = find_gpu_parts({region.memory, region.length}, newest_id);
  if (region.gpu_parts.empty()) {
    forbid("a dma-buf registered for memory that is not, or no longer, allocated on the GPU");
  }
}

ibv_mr* register_dma_buf(Nic& nic, ibv_pd* domain, std::uint64_t offset, std::size_t bytes,
                         std::uint64_t iova, int fd, int access) {
  require(nic.features.dma_buf, EOPNOTSUPP);
  Region region = describe(nic, domain, iova, bytes, static_cast<unsigned>(access));
  require((region.access & ~kDmaBufAccess) == 0, EINVAL);
  // Before the length, since the usual probe passes zero with its descriptor of -1.
  require(fcntl(fd, F_GETFD) >= 0, EBADF);
  check_extent(nic, region, offset);
  const off_t exported_bytes = lseek(fd, 0, SEEK_END);
  require(exported_bytes > 0 && offset + bytes <= static_cast<std::uint64_t>(exported_bytes),
          EINVAL);
  region.addr = to_pointer(offset);  // As libibverbs has it.
  find_exported_memory(region, fd, offset);
  return admit(nic, std::move(region));
}

int deregister(Nic& nic, ibv_mr* handle) {
  const Region& region = object<Region>(nic, handle);
  nic.locked_bytes -= region.locked_bytes;
  nic.bar_bytes -= region.on_gpu() ? region.length : 0;
  --object<Domain>(nic, region.pd).users;
  nic.handles.erase(handle);
  nic.free_keys.push_back(region.lkey);
  nic.regions.erase(std::uint32_t{region.lkey});
  return 0;
}

int advise(Nic& nic, ibv_pd* domain, ibv_advise_mr_advice advice, std::uint32_t flags,
           ibv_sge* list, std::uint32_t count) {
  check_handle(nic, domain);
  require(nic.features.odp && nic.features.prefetch, EOPNOTSUPP);
  require(advice <= IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, EOPNOTSUPP);
  require((flags & ~IBV_ADVISE_MR_FLAG_FLUSH) == 0 && count != 0, EINVAL);
  require(!nic.failed, EIO);
  const bool writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
  // Without the flag the faults happen later, and nobody hears of a failure.
  const bool faults_now = flags != 0 && advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT;
  for (const ibv_sge& part : std::span(list, count)) {
    const auto found = nic.regions.find(part.lkey);
    require(found != nic.regions.end(), ENOENT);
    const Region& region = found->second;
    require(region.pd == domain, EPERM);
    require(region.on_demand(), EINVAL);
    require(!writing || (region.access & IBV_ACCESS_LOCAL_WRITE) != 0, EPERM);
    require(region.covers(part), EFAULT);
    require(!faults_now || host_allows({region.at(part.addr), part.length}, writing), EFAULT);
  }
  ++nic.counts.prefetches;
  return 0;
}

// A provider registers its own buffers as soon as a device is in use, and then it is too late.
int start_fork_support(Nic& nic) {
  ++nic.counts.fork_inits;
  require(nic.has_fork_support ||
              (!nic.was_opened && nic.features.fork != NicFeatures::kTooLateForForkInit),
          EINVAL);
  nic.has_fork_support = true;
  return 0;
}

wpl::verbs::ForkStatus query_fork_support(Nic& nic) {
  using wpl::verbs::ForkStatus;
  if (nic.features.fork == NicFeatures::kCopiesPinnedPages) {
    return ForkStatus::kUnneeded;
  }
  return nic.has_fork_support ? ForkStatus::kEnabled : ForkStatus::kDisabled;
}

}  // namespace

void add_region_verbs(Nic& nic) {
  nic.api.fork_init = Verb<start_fork_support>::call;
  nic.api.is_fork_initialized = Verb<query_fork_support>::call;
  nic.api.reg_mr_iova2 = Verb<register_memory>::call;
  nic.api.reg_dmabuf_mr = Verb<register_dma_buf>::call;
  nic.api.dereg_mr = Verb<deregister>::call;
  nic.operations.advise_mr = Verb<advise>::call;
}

}  // namespace suite::nic
