#include "core/rma/region.hpp"

#include <fcntl.h>

#include "accel/discovery.hpp"
#include "accel/locator.hpp"

namespace wpl {
namespace {

void check_dma_buf(const RegionRequest& request) {
  const auto [fd, offset] = *request.dma_buf;
  const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  if (request.on_demand) {
    throw Error(WPL_ERR_INVALID, "a dma-buf cannot be paged on demand");
  }
  if (::fcntl(fd, F_GETFD) < 0) {
    throw Error(WPL_ERR_INVALID, "`dma_buf_fd` is {}, which is not an open descriptor", fd);
  }
  if (offset % page != reinterpret_cast<std::uintptr_t>(request.piece.data) % page) {
    throw Error(WPL_ERR_INVALID,
                "`dma_buf_offset` and the pointer are at different places in a page of {}",
                format_bytes(page));
  }
}

}  // namespace

Region::Region(std::shared_ptr<Context> context, RegionRequest request,
               const std::optional<gdrcopy::Pages>& callers_pages)
    : context_(std::move(context)), read_only_(request.read_only) {
  if (request.piece.bytes != 0) {
    request.piece.allocation = check(request);
  }
  piece_ = request.piece;
  register_memory(request, callers_pages);
}

Region::Region(std::shared_ptr<Context> context, std::uint64_t bytes, bool on_gpu)
    : context_(std::move(context)), piece_{nullptr, bytes, 0, {}} {
  Locator::check_range(this, bytes);
  if (bytes != 0 && !on_gpu) {
    piece_.data = own_pages_.emplace(context_->fd_server(), bytes).mapping.data();
  } else if (bytes != 0) {
    if (context_->accelerator() == nullptr) {
      throw no_accelerator_error();
    }
    piece_.allocation = own_gpu_memory_.emplace(*context_->accelerator(), bytes).allocation;
    piece_.data = piece_.allocation.base;
  }
  register_memory({piece_, false, false, {}}, {});
}

Region::~Region() {
  if (exported_region_) {
    exported_region_->close(true);
  }
}

void Region::abandon() noexcept {
  if (exported_region_) {
    exported_region_->close(false);
  }
}

std::shared_ptr<ExportedRegion> Region::expose() {
  if (piece_.bytes == SIZE_MAX) {
    throw Error(WPL_ERR_INVALID, "peers are never given the whole address space");
  }
  const std::lock_guard lock(exported_region_mutex_);
  if (!exported_region_) {
    exported_region_ = std::make_shared<ExportedRegion>(
        *context_, piece_, read_only_, own_pages_ ? &*own_pages_ : nullptr, on_nic_.get());
  }
  return exported_region_;
}

void Region::register_memory(const RegionRequest& request,
                             const std::optional<gdrcopy::Pages>& callers_pages) {
  find_nic();
  if (piece_.bytes == 0) {
    reason_ = "it is empty";
    return;
  }
  try {
    on_nic_ = nic_ != nullptr ? nic_->add_region(request) : nullptr;
  } catch (const Error& error) {
    // Whoever allocates a region wants memory first of all, and may never use the NIC.
    const bool may_stream = (!request.on_demand && error.status() == WPL_ERR_UNSUPPORTED) ||
                            (own_pages_ && error.status() == WPL_ERR_RESOURCE);
    if (request.dma_buf || (request.piece.allocation.device == kHost && !may_stream)) {
      throw;
    }
    reason_ = error.what();
    Log(context_->settings().log).warn("a region will be streamed or staged: {}", reason_);
  }
  gdrcopy_.open(context_->gdrcopy(), request.piece, !request.read_only, callers_pages);
}

Region::Region(std::shared_ptr<Context> context) : context_(std::move(context)) {
  find_nic();
  if (nic_ != nullptr) {
    on_nic_ = nic_->add_address_space();
  }
}

void Region::find_nic() {
  std::optional<Error> why_not;
  nic_ = context_->nic(why_not);
  reason_ = why_not ? why_not->what() : nic_->why_no_transfers();
}

Allocation Region::check(const RegionRequest& request) const {
  const Piece& piece = request.piece;
  Accelerator* const accelerator = context_->accelerator();
  if (request.dma_buf) {
    check_dma_buf(request);
  }
  if (request.on_demand) {  // It need not be mapped yet.
    if (Allocation found; accelerator != nullptr && accelerator->locate(piece.data, found)) {
      throw Error(WPL_ERR_UNSUPPORTED, "on-demand paging is for host memory, and {} is a GPU's",
                  fmt::ptr(piece.data));
    }
    Locator::check_range(piece.data, piece.bytes);
    return {};
  }
  const Buffer buffer =
      Locator(accelerator)
          .locate(piece.data, piece.bytes, request.read_only ? Access::kRead : Access::kWrite,
                  WPL_MEMORY_AUTO);
  return buffer.allocation();
}

void Region::prefetch(std::span<std::byte> range) const {
  const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(range.data()) -
                               reinterpret_cast<std::uintptr_t>(piece_.data);
  if (!range.empty() && (offset >= piece_.bytes || range.size() > piece_.bytes - offset)) {
    throw Error(WPL_ERR_INVALID, "the {} bytes at {} are not all in the region", range.size(),
                fmt::ptr(range.data()));
  }
  if (on_nic_) {
    on_nic_->prefetch(range);
  }
}

}  // namespace wpl
