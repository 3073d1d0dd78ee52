#pragma once

#include <optional>
#include <vector>

#include "abi.hpp"

namespace warpline::nccl {

/// The scalar of a pre-multiplied sum. Each call copies it, so its operator may go at once.
struct Factor {
  /// Returns what wpl_collective's `factor` takes, which may point into this.
  [[nodiscard]] const void* address() const noexcept { return on_gpu != nullptr ? on_gpu : &bits; }

  const void* on_gpu = nullptr;
  std::uint64_t bits = 0;
};

/// A comm's reduction operators: NCCL's own, and those that the program has created. One thread at
/// a time uses it, as NCCL requires of the comm.
class Reductions {
 public:
  [[nodiscard]] ncclRedOp_t create(const void* scalar, ncclDataType_t type,
                                   ncclScalarResidence_t residence);
  void destroy(ncclRedOp_t op);

  /// Sets `factor` too, if the reduction has one.
  [[nodiscard]] wpl_reduction find(ncclRedOp_t op, ncclDataType_t type, Factor& factor) const {
    static constexpr wpl_reduction kBuiltIn[ncclNumOps]{WPL_REDUCTION_SUM, WPL_REDUCTION_PRODUCT,
                                                        WPL_REDUCTION_MAX, WPL_REDUCTION_MIN,
                                                        WPL_REDUCTION_AVERAGE};
    if (op == ncclAvg && type <= ncclUint64) {
      return WPL_REDUCTION_WRAPPED_AVERAGE;
    }
    if (static_cast<unsigned>(op) < ncclNumOps) [[likely]] {
      return kBuiltIn[op];
    }
    factor = factor_of(op, type);
    return WPL_REDUCTION_PREMULTIPLIED_SUM;
  }

 private:
  struct Created {
    ncclDataType_t type;
    Factor factor;
  };

  [[nodiscard]] Factor factor_of(ncclRedOp_t op, ncclDataType_t type) const;
  [[nodiscard]] std::size_t index_of(ncclRedOp_t op) const;

  std::vector<std::optional<Created>> created_;  ///< The first is the operator ncclNumOps.
};

}  // namespace warpline::nccl
