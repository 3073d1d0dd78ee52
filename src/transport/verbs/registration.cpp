#include "transport/verbs/registration.hpp"

#include <unistd.h>

#include <algorithm>

#include "base/error.hpp"

namespace wpl::verbs {
namespace {

// Without relaxed ordering some processors take a NIC's writes at a fraction of its speed. Only
// CQEs and reads tell us that data has landed, and neither overtakes a relaxed write.
unsigned access_for(unsigned uses) {
  unsigned access =
      (uses & kAddedToByPeer) != 0 ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_RELAXED_ORDERING;
  if ((uses & kReadByPeer) != 0) {
    access |= IBV_ACCESS_REMOTE_READ;
  }
  if ((uses & kWrittenByPeer) != 0) {  // The peer ends its writes with a read.
    access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  }
  if ((uses & kReadInto) != 0) {
    access |= IBV_ACCESS_LOCAL_WRITE;
  }
  return access;
}

unsigned uses_on_demand(const Domain& domain) {
  const ibv_odp_caps& caps = domain.port.limits.odp_caps;
  if ((caps.general_caps & IBV_ODP_SUPPORT) == 0) {
    return 0;
  }
  const bool reads = (caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_READ) != 0;
  const bool writes = (caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_WRITE) != 0;
  return (reads ? kReadByPeer | kReadInto : 0) | (writes ? kWrittenFrom : 0U) |
         (reads && writes ? kWrittenByPeer : 0U);
}

std::string registering(std::uint64_t bytes) {
  return fmt::format("register {}", format_bytes(bytes));
}

std::byte* start_of(const Registration::Extent& extent) {
  return reinterpret_cast<std::byte*>(extent.start);  // NOLINT(performance-no-int-to-ptr)
}

// Some drivers silently truncate an MR that is too long.
void check_length(const Domain& domain, std::uint64_t bytes) {
  if (bytes > domain.limits().max_mr_size) {
    throw Error(WPL_ERR_RESOURCE, "cannot {} with {}: it takes at most {} at a time",
                registering(bytes), domain.port.name, format_bytes(domain.limits().max_mr_size));
  }
}

std::uint64_t choose_iova(const Domain& domain, const Registration::Extent& extent) {
  if ((extent.uses & kLasting) == 0) {
    return extent.start;
  }
  const bool on_demand = extent.kind == WPL_REGISTRATION_ON_DEMAND;
  return domain.take_iova(extent.start, extent.bytes, on_demand).value_or(extent.start);
}

/// Returns null, with errno set, on failure.
RegionPin try_register_at(const Domain& domain, const Registration::Extent& extent,
                          std::uint64_t iova) {
  const unsigned paging = extent.kind == WPL_REGISTRATION_ON_DEMAND ? IBV_ACCESS_ON_DEMAND : 0;
  check_length(domain, extent.bytes);
  Owned<ibv_mr> mr(api().reg_mr_iova2(domain.pd(), start_of(extent), extent.bytes, iova,
                                      access_for(extent.uses) | paging));
  return mr ? std::make_shared<MemoryRegion>(domain, std::move(mr), extent, iova) : nullptr;
}

/// Returns null, with errno set, on failure.
RegionPin try_register(const Domain& domain, std::span<std::byte> range, unsigned uses,
                       wpl_registration kind, std::uint64_t allocation_id = 0) {
  const auto start = reinterpret_cast<std::uintptr_t>(range.data());
  const Registration::Extent extent{kind, uses, start, range.size(), allocation_id};
  check_length(domain, extent.bytes);
  return try_register_at(domain, extent, choose_iova(domain, extent));
}

Registration::Extent dma_buf_extent(const Piece& piece, unsigned uses) {
  return {WPL_REGISTRATION_DMA_BUF, uses, reinterpret_cast<std::uintptr_t>(piece.data), piece.bytes,
          piece.allocation.id};
}

RegionPin register_dma_buf_at(const Domain& domain, const Registration::Extent& extent,
                              std::uint64_t iova, RegionRequest::DmaBuf dma_buf) {
  check_length(domain, extent.bytes);
  Owned<ibv_mr> mr(api().reg_dmabuf_mr(domain.pd(), dma_buf.offset, extent.bytes, iova, dma_buf.fd,
                                       static_cast<int>(access_for(extent.uses))));
  if (!mr) {
    const int code = errno;
    const std::string action = registering(extent.bytes) + " of a dma-buf";
    if (code == ENOMEM) {  // It is not counted as locked memory.
      throw Error(WPL_ERR_RESOURCE, "cannot {} with {}: the GPU's BAR1 window may be full", action,
                  domain.port.name);
    }
    domain.fail(action, code);
  }
  return std::make_shared<MemoryRegion>(domain, std::move(mr), extent, iova);
}

RegionPin register_by_export(const Domain& domain, Accelerator& accelerator, Device device,
                             const Registration::Extent& extent, std::uint64_t iova) {
  const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  const std::uint64_t before = extent.start % page;
  const std::uint64_t pages = (before + extent.bytes + page - 1) / page;
  const Fd exported = accelerator.export_dma_buf(device, {start_of(extent) - before, pages * page});
  return register_dma_buf_at(domain, extent, iova, {exported.get(), before});
}

}  // namespace

void MemoryRegion::prefetch(std::span<std::byte> range) const {
  constexpr std::size_t kSliceBytes = std::size_t{1} << 30;  // A length has 32 bits.
  while (extent.kind == WPL_REGISTRATION_ON_DEMAND && !range.empty()) {
    const std::span<std::byte> slice = range.first(std::min(range.size(), kSliceBytes));
    const bool writable = (extent.uses & kTargetUses) != 0;
    int code = advise(slice, writable);
    if (code != 0 && writable && extent.bytes == SIZE_MAX) {
      code = advise(slice, false);
    }
    if (code == EOPNOTSUPP || code == ENOSYS) {
      return;
    }
    if (code != 0) {
      domain_.fail(fmt::format("prefetch {}", format_bytes(slice.size())), code);
    }
    range = range.subspan(slice.size());
  }
}

int MemoryRegion::advise(std::span<std::byte> slice, bool for_writing) const {
  ibv_sge sge{iova_of(slice.data()), static_cast<std::uint32_t>(slice.size()), lkey};
  return ibv_advise_mr(
      domain_.pd(),
      for_writing ? IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE : IBV_ADVISE_MR_ADVICE_PREFETCH,
      IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
}

RegionPin register_pinned(const Domain& domain, std::span<std::byte> range, unsigned uses) {
  if (RegionPin pin = try_register(domain, range, uses, WPL_REGISTRATION_PINNED)) {
    return pin;
  }
  const int code = errno;
  if (code == EFAULT) {
    throw Error(WPL_ERR_INVALID, "cannot {} with {}: not all of it is {} memory that can be pinned",
                registering(range.size()), domain.port.name,
                (uses & kTargetUses) != 0 ? "writable" : "readable");
  }
  domain.fail_to_pin(registering(range.size()), code);
}

RegionPin register_on_demand(const Domain& domain, std::span<std::byte> range, unsigned uses) {
  uses &= uses_on_demand(domain) | kLasting;
  if ((uses & kAllUses) == 0) {
    throw Error(WPL_ERR_UNSUPPORTED, "{} has no on-demand paging for RDMA reads or writes",
                domain.port.name);
  }
  if (RegionPin pin = try_register(domain, range, uses, WPL_REGISTRATION_ON_DEMAND)) {
    return pin;
  }
  const int code = errno;
  domain.fail(registering(range.size()) + " on demand", code);
}

RegionPin register_address_space(const Domain& domain) {
  const unsigned uses = uses_on_demand(domain) & (kReadInto | kWrittenFrom);
  if (uses == 0 || (domain.port.limits.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT) == 0) {
    throw Error(WPL_ERR_UNSUPPORTED, "{} has no implicit on-demand paging", domain.port.name);
  }
  const auto try_with = [&](unsigned access) {
    return api().reg_mr_iova2(domain.pd(), nullptr, SIZE_MAX, 0, access | IBV_ACCESS_ON_DEMAND);
  };
  ibv_mr* made = try_with(access_for(uses));
  // Before ConnectX-7, the mlx5 driver of Linux 5.x refuses relaxed ordering on an implicit MR.
  if (made == nullptr && errno == EOPNOTSUPP) {
    made = try_with(access_for(uses) & ~unsigned{IBV_ACCESS_RELAXED_ORDERING});
  }
  Owned<ibv_mr> mr = domain.checked(made, "register the whole address space");
  return std::make_shared<MemoryRegion>(
      domain, std::move(mr), Registration::Extent{WPL_REGISTRATION_ON_DEMAND, uses, 0, SIZE_MAX, 0},
      0);
}

RegionPin register_dma_buf(const Domain& domain, const Piece& piece, unsigned uses,
                           RegionRequest::DmaBuf dma_buf) {
  const Registration::Extent extent = dma_buf_extent(piece, uses);
  return register_dma_buf_at(domain, extent, choose_iova(domain, extent), dma_buf);
}

RegionPin register_gpu(const Domain& domain, Accelerator& accelerator, const Piece& piece,
                       unsigned uses) {
  accelerator.check_nic_access(piece.allocation.device, piece.data);
  try {
    const Registration::Extent extent = dma_buf_extent(piece, uses);
    return register_by_export(domain, accelerator, piece.allocation.device, extent,
                              choose_iova(domain, extent));
  } catch (const Error& error) {
    // Only a trial proves that the module is there and works.
    if (RegionPin pin = try_register(domain, {piece.data, piece.bytes}, uses,
                                     WPL_REGISTRATION_PEER_MEMORY, piece.allocation.id)) {
      return pin;
    }
    const int code = errno;
    const bool full = code == ENOMEM || error.status() == WPL_ERR_RESOURCE;
    throw Error(
        full ? WPL_ERR_RESOURCE : WPL_ERR_UNSUPPORTED,
        "{}; and the peer-memory module, nvidia_peermem, {}", error.what(),
        code == EFAULT ? "is not loaded or does not take it" : "failed: " + explain_pinning(code));
  }
}

RegionPin register_again(const Domain& domain, const MemoryRegion& first,
                         const MemorySource& source) {
  const Registration::Extent& extent = first.extent;
  const bool on_demand = extent.kind == WPL_REGISTRATION_ON_DEMAND;
  if ((first.shift != 0 && !domain.translates_iovas(on_demand)) ||
      (on_demand && (extent.uses & kAllUses & ~uses_on_demand(domain)) != 0)) {
    throw Error(WPL_ERR_UNSUPPORTED, "{} cannot register the memory as the first port did",
                domain.port.name);
  }
  if (extent.bytes == SIZE_MAX) {
    return register_address_space(domain);
  }
  const std::uint64_t iova = extent.start + first.shift;
  if (source.dma_buf) {
    return register_dma_buf_at(domain, extent, iova, {source.dma_buf.get(), source.dma_buf_offset});
  }
  if (extent.kind == WPL_REGISTRATION_DMA_BUF) {
    return register_by_export(domain, *source.accelerator, source.device, extent, iova);
  }
  if (RegionPin pin = try_register_at(domain, extent, iova)) {
    return pin;
  }
  const int code = errno;
  domain.fail_to_pin(registering(extent.bytes), code);
}

}  // namespace wpl::verbs
