#include "api/boundary.hpp"
#include "core/rma/region.hpp"

namespace wpl {
namespace {

Region* unwrap_region(wpl_region* region) { return reinterpret_cast<Region*>(region); }

RegionRequest read_request(const void* data, std::size_t bytes, const wpl_region_options& options) {
  check_flags(options.flags, WPL_REGION_READ_ONLY | WPL_REGION_ON_DEMAND | WPL_REGION_DMA_BUF);
  if (options.reserved != 0) {
    throw Error(WPL_ERR_INVALID, "the options' `reserved` is not zero");
  }
  RegionRequest request{.piece = {static_cast<std::byte*>(const_cast<void*>(data)), bytes, 0, {}},
                        .read_only = (options.flags & WPL_REGION_READ_ONLY) != 0,
                        .on_demand = (options.flags & WPL_REGION_ON_DEMAND) != 0,
                        .dma_buf = {}};
  if ((options.flags & WPL_REGION_DMA_BUF) != 0) {
    request.dma_buf = {options.dma_buf_fd, options.dma_buf_offset};
  } else if (options.dma_buf_fd != 0 || options.dma_buf_offset != 0) {
    throw Error(WPL_ERR_INVALID, "the options give a dma-buf, but not the flag WPL_REGION_DMA_BUF");
  }
  return request;
}

std::optional<gdrcopy::Pages> read_gdrcopy_mapping(const wpl_region_options* options) {
  if (options == nullptr || options->next == nullptr) {
    return std::nullopt;
  }
  const auto* given = static_cast<const wpl_gdrcopy_mapping*>(options->next);
  if (given->kind != WPL_EXTENSION_GDRCOPY_MAPPING) {
    throw Error(WPL_ERR_INVALID, "the options' `next` is an extension of the unknown kind {}",
                given->kind);
  }
  const wpl_gdrcopy_mapping mapping = checked_options(given);
  if (mapping.handle == 0 || mapping.cpu_address == nullptr) {
    throw Error(WPL_ERR_INVALID, "the GDRCopy mapping lacks its `handle` or its `cpu_address`");
  }
  return gdrcopy::Pages{{mapping.handle},
                        mapping.device_address,
                        static_cast<std::byte*>(mapping.cpu_address),
                        mapping.bytes};
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_region_create(wpl_context* context, const void* data, size_t bytes,
                             const wpl_region_options* options, wpl_region** region) {
  return guarded("create a region", [&] {
    required(region, "region") = nullptr;
    const RegionRequest request = read_request(data, bytes, checked_options(options));
    *region = reinterpret_cast<wpl_region*>(
        new Region(shared(context), request, read_gdrcopy_mapping(options)));
  });
}

wpl_status wpl_region_allocate(wpl_context* context, size_t bytes, uint64_t flags, void** data,
                               wpl_region** region) {
  return guarded("allocate a region", [&] {
    required(region, "region") = nullptr;
    required(data, "data") = nullptr;
    check_flags(flags, WPL_ALLOCATE_GPU);
    auto* const made = new Region(shared(context), bytes, flags != 0);
    *data = made->data();
    *region = reinterpret_cast<wpl_region*>(made);
  });
}

wpl_status wpl_region_create_whole_address_space(wpl_context* context, wpl_region** region) {
  return guarded("create a region", [&] {
    required(region, "region") = nullptr;
    *region = reinterpret_cast<wpl_region*>(new Region(shared(context)));
  });
}

void wpl_region_destroy(wpl_region* region) {
  if (region != nullptr && !unwrap_region(region)->is_inherited()) {
    delete unwrap_region(region);
  }
}

void wpl_region_abandon(wpl_region* region) {
  if (region != nullptr && !unwrap_region(region)->is_inherited()) {
    unwrap_region(region)->abandon();
    delete unwrap_region(region);
  }
}

wpl_status wpl_region_prefetch(wpl_region* region, const void* data, size_t bytes) {
  return guarded("prefetch", [&] {
    required(unwrap_region(region), "region")
        .prefetch({static_cast<std::byte*>(const_cast<void*>(data)), bytes});
  });
}

wpl_status wpl_region_query(const wpl_region* region, wpl_region_info* info) {
  return guarded("query a region", [&] {
    const Region& known = required(reinterpret_cast<const Region*>(region), "region");
    check_info(required(info, "info"));
    *info = {info->struct_bytes, known.registration(),   known.gdrcopy().kind(),
             known.nic_name(),   known.reason().c_str(), known.gdrcopy().reason().c_str()};
  });
}
