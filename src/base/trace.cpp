#include "base/trace.hpp"

#include <nvtx3/nvToolsExt.h>

namespace wpl {
namespace {

/// NVTX loads the profiler that the environment names at its first call. Without one this is null.
nvtxDomainHandle_t trace_domain() noexcept {
  static const nvtxDomainHandle_t domain = nvtxDomainCreateA("Warpline");
  return domain;
}

}  // namespace

void look_for_profiler() noexcept {
  if (trace_domain() != nullptr) {
    is_profiled.store(true, std::memory_order_relaxed);
  }
}

void tell_profiler(TraceEvent event, const char* text) noexcept {
  if (event == TraceEvent::kPop) {
    nvtxDomainRangePop(trace_domain());
    return;
  }
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = text;
  if (event == TraceEvent::kPush) {
    nvtxDomainRangePushEx(trace_domain(), &attributes);
  } else {
    nvtxDomainMarkEx(trace_domain(), &attributes);
  }
}

}  // namespace wpl
