#include "config.hpp"

namespace warpline::nccl {
namespace {

std::uint32_t checked_max_sms(int min_ctas, int max_ctas) {
  if (min_ctas != kUndefined && min_ctas <= 0) {
    fail(ncclInvalidArgument, "the config's minCTAs is ", min_ctas, ", and must be positive");
  }
  if (max_ctas == kUndefined) {
    return 0;
  }
  if (max_ctas < std::max(min_ctas, 1)) {
    fail(ncclInvalidArgument, "the config's maxCTAs is ", max_ctas,
         ", and must be positive and at least minCTAs");
  }
  return static_cast<std::uint32_t>(max_ctas);
}

}  // namespace

Config Config::read(const ncclConfig_t* given) {
  if (given == nullptr) {
    return {};
  }
  const ncclConfig_t known = read_by_size(*given, "NCCL_CONFIG_INITIALIZER");
  if (known.blocking != kUndefined && known.blocking != 0 && known.blocking != 1) {
    fail(ncclInvalidArgument, "the config's blocking is ", known.blocking, ", and must be 0 or 1");
  }
  if (known.trafficClass > UINT8_MAX) {
    fail(ncclInvalidArgument, "the config's trafficClass is ", known.trafficClass,
         ", and must be at most 255");
  }
  return {
      .is_blocking = known.blocking != 0,
      .max_sms = checked_max_sms(known.minCTAs, known.maxCTAs),
      .traffic_class = known.trafficClass >= 0 ? std::optional(known.trafficClass) : std::nullopt,
      .network = known.netName != nullptr ? known.netName : "",
      .name = known.commName != nullptr ? known.commName : ""};
}

std::uint32_t read_max_sms(const ncclCollConfig_t& given) {
  const ncclCollConfig_t known = read_by_size(given, "NCCL_COLLCONFIG_INITIALIZER");
  if (known.launchCompletionEvent != nullptr) {
    throw_unsupported("a config's launchCompletionEvent");
  }
  if (known.algSelection != nullptr && *known.algSelection != '\0' &&
      known.forceAlgSelection != 0) {
    throw_unsupported("forcing one of NCCL's algorithms by a config's algSelection");
  }
  return checked_max_sms(known.minCTAs, known.maxCTAs);
}

}  // namespace warpline::nccl
