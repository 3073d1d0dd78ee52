// NCCL's data types as Warpline's.
#pragma once

#include <array>

#include "error.hpp"

namespace warpline::nccl {

struct Element {
  wpl_type type;
  std::uint32_t bytes;
};

[[nodiscard]] inline Element element_of(ncclDataType_t type) {
  static constexpr std::array<Element, ncclNumTypes> kElements{{{WPL_TYPE_INT8, 1},
                                                                {WPL_TYPE_UINT8, 1},
                                                                {WPL_TYPE_INT32, 4},
                                                                {WPL_TYPE_UINT32, 4},
                                                                {WPL_TYPE_INT64, 8},
                                                                {WPL_TYPE_UINT64, 8},
                                                                {WPL_TYPE_FLOAT16, 2},
                                                                {WPL_TYPE_FLOAT32, 4},
                                                                {WPL_TYPE_FLOAT64, 8},
                                                                {WPL_TYPE_BFLOAT16, 2},
                                                                {WPL_TYPE_FLOAT8_E4M3, 1},
                                                                {WPL_TYPE_FLOAT8_E5M2, 1}}};
  if (static_cast<unsigned>(type) >= kElements.size()) [[unlikely]] {
    fail(ncclInvalidArgument, "there is no data type ", static_cast<int>(type));
  }
  return kElements[type];
}

/// Returns the length of `count` elements. Even a part for each of a comm's ranks cannot overflow.
[[nodiscard]] inline std::size_t bytes_of(std::size_t count, Element element) {
  constexpr std::size_t kMostElements = std::size_t{1} << 44;
  if (count >= kMostElements) [[unlikely]] {
    fail(ncclInvalidArgument, "the count is ", count, ", which is more than any buffer holds");
  }
  return count * element.bytes;
}

}  // namespace warpline::nccl
