#include "coll/element_type.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

namespace wpl::coll {
namespace {

/// By wpl_type.
constexpr std::array kTypeNames{"bytes",       "int8",      "uint8",     "int32",
                                "uint32",      "int64",     "uint64",    "float16",
                                "bfloat16",    "float32",   "float64",   "float8_e4m3fn",
                                "float8_e5m2", "complex64", "complex128"};

/// Hashes the name with FNV-1a. The size is added afterwards, so that types of one name and of
/// different sizes do not collide.
constexpr std::uint16_t digest_of(std::string_view name, std::uint64_t bytes) noexcept {
  std::uint32_t hash = 2'166'136'261U;
  for (const char letter : name) {
    hash = (hash ^ static_cast<unsigned char>(letter)) * 16'777'619U;
  }
  return static_cast<std::uint16_t>(1 + (hash + bytes) % UINT16_MAX);
}

struct WellKnownType {
  std::string_view name;
  std::uint64_t bytes;

  [[nodiscard]] constexpr std::uint16_t digest() const noexcept { return digest_of(name, bytes); }
};

/// The names are NumPy's and PyTorch's, which the C++ interface uses too.
constexpr auto kWellKnownTypes = std::to_array<WellKnownType>({
    {"bool", 1},
    {"int16", 2},
    {"uint16", 2},
    {"complex32", 4},
    {"float4_e2m1fn_x2", 1},
    {"float8_e3m4", 1},
    {"float8_e4m3", 1},
    {"float8_e4m3b11fnuz", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
});
static_assert(std::ranges::all_of(kWellKnownTypes, [](const WellKnownType& type) {
  return std::ranges::count(kWellKnownTypes, type.digest(), &WellKnownType::digest) == 1;
}));

const WellKnownType* find_well_known(std::uint16_t digest) noexcept {
  const auto* const found = std::ranges::find(kWellKnownTypes, digest, &WellKnownType::digest);
  return found != kWellKnownTypes.end() ? found : nullptr;
}

}  // namespace

void ElementType::assign_name(const char* name) noexcept {
  constexpr std::string_view kEllipsis = "...";
  const std::string_view whole = name;
  digest_ = digest_of(whole, bytes_);
  const std::size_t kept = whole.copy(name_.data(), name_.size() - 1);
  name_[kept] = '\0';
  if (kept != whole.size()) {
    kEllipsis.copy(&name_[kept - kEllipsis.size()], kEllipsis.size());
  }
}

std::string ElementType::describe() const {
  if (digest_ == 0) {
    return kTypeNames[type_];
  }
  const std::string_view name = name_.data();
  if (const WellKnownType* const known = find_well_known(digest_);
      known != nullptr && known->name == name) {
    return std::string(name);
  }
  return fmt::format("{} of {} bytes", name.empty() ? "elements" : name, bytes_);
}

std::string ElementType::describe_remote(wpl_type type, std::uint16_t digest) {
  if (digest == 0) {
    return type < kTypeNames.size() ? kTypeNames[type] : "unknown";
  }
  const WellKnownType* const known = find_well_known(digest);
  return std::string(known != nullptr ? known->name : "a type of another name or size");
}

}  // namespace wpl::coll
