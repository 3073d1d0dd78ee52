#include "transport/ofi/cxi.hpp"

#include "transport/ofi/provider.hpp"

namespace wpl::ofi {
namespace {

/// The start of the provider's fi_cxi_dom_ops, whose header only a build with cxi installs. Each
/// version of that table appends a function, and the third added the one that we call.
struct CxiDomainOps {
  void (*earlier[2])();
  int (*enable_hybrid_mr_desc)(fid* domain, bool enable);
};
constexpr const char* kCxiDomainOpsName = "dom_ops_v3";

}  // namespace

bool try_honour_descriptors(const Domain& domain) {
  if (core_name(domain.info()) != "cxi") {
    return true;
  }
  fid* const handle = &domain.get()->fid;
  void* ops = nullptr;
  return fi_open_ops(handle, kCxiDomainOpsName, 0, &ops, nullptr) == 0 &&
         static_cast<const CxiDomainOps*>(ops)->enable_hybrid_mr_desc(handle, true) == 0;
}

}  // namespace wpl::ofi
