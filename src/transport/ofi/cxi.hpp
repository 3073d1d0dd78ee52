// The extensions of Slingshot's provider, cxi.
#pragma once

#include "transport/ofi/domain.hpp"

namespace wpl::ofi {

/// Makes the domain's later endpoints use the descriptors that reads and writes are given. Only cxi
/// ignores them otherwise: it registers the local buffer again for each operation, which for GPU
/// memory calls CUDA on whichever thread posts. Returns false if the provider will still do that.
[[nodiscard]] bool try_honour_descriptors(const Domain& domain);

}  // namespace wpl::ofi
