#include "reductions.hpp"

#include <algorithm>
#include <cstring>

#include "elements.hpp"
#include "gpu.hpp"

namespace warpline::nccl {

ncclRedOp_t Reductions::create(const void* scalar, ncclDataType_t type,
                               ncclScalarResidence_t residence) {
  const Element element = element_of(type);
  if (scalar == nullptr) {
    fail(ncclInvalidArgument, "the scalar is NULL");
  }
  Factor factor;
  if (residence == ncclScalarHostImmediate) {
    std::memcpy(&factor.bits, scalar, element.bytes);
  } else if (residence != ncclScalarDevice) {
    fail(ncclInvalidArgument, "there is no residence ", static_cast<int>(residence));
  } else if (is_gpu_memory(scalar)) {
    factor.on_gpu = scalar;
  } else {  // Warpline would read it at the call, and not when the collective runs.
    throw_unsupported("ncclScalarDevice for a scalar in host memory, even if that is pinned");
  }
  auto place = std::ranges::find_if(created_, [](const auto& each) { return !each; });
  if (place == created_.end()) {
    place = created_.emplace(place);
  }
  *place = Created{type, factor};
  return static_cast<ncclRedOp_t>(ncclNumOps + (place - created_.begin()));
}

void Reductions::destroy(ncclRedOp_t op) { created_[index_of(op)].reset(); }

Factor Reductions::factor_of(ncclRedOp_t op, ncclDataType_t type) const {
  const Created& created = *created_[index_of(op)];
  if (created.type != type) {
    fail(ncclInvalidArgument, "the operator was created for the data type ",
         static_cast<int>(created.type), ", and the call has ", static_cast<int>(type));
  }
  return created.factor;
}

std::size_t Reductions::index_of(ncclRedOp_t op) const {
  const std::size_t index = static_cast<std::size_t>(op) - ncclNumOps;
  if (index >= created_.size() || !created_[index]) {
    fail(ncclInvalidArgument, "the operator ", static_cast<int>(op),
         " was not created for this comm, or has been destroyed");
  }
  return index;
}

}  // namespace warpline::nccl
