#pragma once

#include <warpline/detail/layout.hpp>

namespace wpl {

namespace on_gpu = warpline::device::detail;

/// Where a kernel says that it has run. Null for nowhere.
struct Mark {
  on_gpu::Word* word;
  on_gpu::Word number;
  on_gpu::Scratch* scratch;  ///< Where its blocks find out which is the last.
};

}  // namespace wpl
