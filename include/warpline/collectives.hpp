// Warpline's C++20 interface for collectives. Each function here describes one, for Comm::run,
// Comm::start or Stream::run to carry out; see wpl_collective. A form with one buffer is in place.
#pragma once

#include <cxxabi.h>

#include <array>
#include <complex>
#include <cstdlib>
#include <string_view>
#include <typeinfo>
#include <warpline/warpline.hpp>

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): CUDA's names.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

namespace warpline {

using Collective = wpl_collective;

enum class Type : wpl_type {
  kByte = WPL_TYPE_BYTE,
  kInt8 = WPL_TYPE_INT8,
  kUint8 = WPL_TYPE_UINT8,
  kInt32 = WPL_TYPE_INT32,
  kUint32 = WPL_TYPE_UINT32,
  kInt64 = WPL_TYPE_INT64,
  kUint64 = WPL_TYPE_UINT64,
  kFloat16 = WPL_TYPE_FLOAT16,
  kBfloat16 = WPL_TYPE_BFLOAT16,
  kFloat32 = WPL_TYPE_FLOAT32,
  kFloat64 = WPL_TYPE_FLOAT64,
  kFloat8E4m3 = WPL_TYPE_FLOAT8_E4M3,
  kFloat8E5m2 = WPL_TYPE_FLOAT8_E5M2,
  kComplex64 = WPL_TYPE_COMPLEX64,
  kComplex128 = WPL_TYPE_COMPLEX128,
};

/// For a pre-multiplied sum, see premultiplied().
enum class Reduction : wpl_reduction {
  kSum = WPL_REDUCTION_SUM,
  kProduct = WPL_REDUCTION_PRODUCT,
  kMin = WPL_REDUCTION_MIN,
  kMax = WPL_REDUCTION_MAX,
  kAverage = WPL_REDUCTION_AVERAGE,
};

namespace detail {

template <class Value>
constexpr Type type_of() {
  if constexpr (std::same_as<Value, __half> || std::same_as<Value, __nv_bfloat16>) {
    return std::same_as<Value, __half> ? Type::kFloat16 : Type::kBfloat16;
  } else if constexpr (std::same_as<Value, float> || std::same_as<Value, double>) {
    return std::same_as<Value, float> ? Type::kFloat32 : Type::kFloat64;
  } else if constexpr (std::same_as<Value, __nv_fp8_e4m3> || std::same_as<Value, __nv_fp8_e5m2>) {
    return std::same_as<Value, __nv_fp8_e4m3> ? Type::kFloat8E4m3 : Type::kFloat8E5m2;
  } else if constexpr (std::same_as<Value, std::complex<float>> ||
                       std::same_as<Value, std::complex<double>>) {
    return std::same_as<Value, std::complex<float>> ? Type::kComplex64 : Type::kComplex128;
  } else if constexpr (!std::integral<Value> || std::same_as<Value, char> ||
                       std::same_as<Value, bool> || sizeof(Value) == 2 || sizeof(Value) > 8) {
    return Type::kByte;
  } else if constexpr (std::is_signed_v<Value>) {
    return sizeof(Value) == 1 ? Type::kInt8 : sizeof(Value) == 4 ? Type::kInt32 : Type::kInt64;
  } else {
    return sizeof(Value) == 1 ? Type::kUint8 : sizeof(Value) == 4 ? Type::kUint32 : Type::kUint64;
  }
}

/// Returns a type's name from its mangled one, on which compilers agree. A type that NumPy or
/// PyTorch has too gets their name for it, so that ranks in C++ and in Python agree.
inline std::string common_name(const char* mangled) {
  constexpr std::array<std::pair<std::string_view, const char*>, 2> kShared{{
      {"short", "int16"},
      {"unsigned short", "uint16"},
  }};
  const auto release = [](char* text) { std::free(text); };
  const std::unique_ptr<char, decltype(release)> readable(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), release);
  const char* const name = readable ? readable.get() : mangled;
  for (const auto& [own, shared] : kShared) {
    if (own == name) {
      return shared;
    }
  }
  return name;
}

/// Returns static text for wpl_collective's `type_name`. It is null for what a Type describes, and
/// in a program that is compiled without run-time type information.
template <class Value>
const char* name_of() {
#ifdef __cpp_rtti
  if constexpr (type_of<Value>() == Type::kByte && !std::same_as<Value, char> &&
                !std::same_as<Value, std::byte>) {
    static const std::string& name = *new std::string(common_name(typeid(Value).name()));
    return name.c_str();
  }
#endif
  return nullptr;
}

}  // namespace detail

/// A view of elements in host or GPU memory: a contiguous range, such as a std::span, or a pointer
/// with a count and a type. A temporary container is refused. Elements that have no Type, such as
/// structs, can be moved and not reduced. Ranks must agree on those too.
template <class Void>
struct BasicElements {
  BasicElements() = default;
  BasicElements(Void* first, std::size_t elements, Type of)
      : data(first), count(elements), type(of) {}

  template <std::ranges::contiguous_range Range, class Value = std::ranges::range_value_t<Range>>
  requires(std::ranges::borrowed_range<Range>&&
               std::convertible_to<decltype(std::ranges::data(std::declval<Range&>())), Void*> &&
           (std::is_trivially_copyable_v<Value> || detail::type_of<Value>() != Type::kByte))
      BasicElements(Range&& range)
      : data(std::ranges::data(range)),
        count(std::ranges::size(range)),
        type(detail::type_of<Value>()),
        element_bytes(type == Type::kByte && sizeof(Value) != 1 ? sizeof(Value) : 0),
        type_name(detail::name_of<Value>()) {}

  Void* data = nullptr;
  std::size_t count = 0;
  Type type = Type::kByte;
  std::size_t element_bytes = 0;  ///< This and `type_name` are as in wpl_collective.
  const char* type_name = nullptr;
};
using Elements = BasicElements<void>;
using ConstElements = BasicElements<const void>;

namespace detail {

inline bool have_one_type(const ConstElements& input, const Elements& output) {
  const auto text = [](const char* name) { return std::string_view(name != nullptr ? name : ""); };
  return input.type == output.type && input.element_bytes == output.element_bytes &&
         (input.type_name == output.type_name || text(input.type_name) == text(output.type_name));
}

[[noreturn, gnu::noinline]] inline void refuse_two_types() {
  throw Error(WPL_ERR_INVALID, "a collective's input and output must have one type");
}

[[gnu::always_inline]] inline Collective describe(wpl_collective_kind kind, ConstElements input,
                                                  Elements output, int root = 0,
                                                  Reduction op = Reduction::kSum) {
  // An empty range has no address, but it has a type, which the other ranks will compare.
  const bool has_input = input.data != nullptr || !have_one_type(input, {});
  if (has_input && output.data != nullptr && !have_one_type(input, output)) [[unlikely]] {
    refuse_two_types();
  }
  Collective made{};
  made.struct_bytes = sizeof made;
  made.kind = kind;
  made.type = static_cast<wpl_type>(has_input ? input.type : output.type);
  made.element_bytes = has_input ? input.element_bytes : output.element_bytes;
  made.type_name = has_input ? input.type_name : output.type_name;
  made.op = static_cast<wpl_reduction>(op);
  made.root = root;
  made.input = input.data;
  made.input_count = input.count;
  made.output = output.data;
  made.output_count = output.count;
  return made;
}

constexpr Type factor_type_for(Type elements) {
  if (elements == Type::kComplex64 || elements == Type::kComplex128) {
    return elements == Type::kComplex64 ? Type::kFloat32 : Type::kFloat64;
  }
  return elements;
}

inline Collective in_place(Collective made) {
  made.flags = WPL_IN_PLACE;
  return made;
}

}  // namespace detail

[[nodiscard]] inline Collective barrier() {
  return detail::describe(WPL_COLLECTIVE_BARRIER, {}, {});
}

[[nodiscard]] inline Collective broadcast(ConstElements input, Elements output, int root) {
  return detail::describe(WPL_COLLECTIVE_BROADCAST, input, output, root);
}
[[nodiscard]] inline Collective broadcast(Elements both, int root) {
  return detail::in_place(broadcast({}, both, root));
}

[[nodiscard]] inline Collective reduce(ConstElements input, Elements output, int root,
                                       Reduction op = Reduction::kSum) {
  return detail::describe(WPL_COLLECTIVE_REDUCE, input, output, root, op);
}
[[nodiscard]] inline Collective reduce(Elements both, int root, Reduction op = Reduction::kSum) {
  return detail::in_place(reduce({}, both, root, op));
}

[[nodiscard]] inline Collective allreduce(ConstElements input, Elements output,
                                          Reduction op = Reduction::kSum) {
  return detail::describe(WPL_COLLECTIVE_ALLREDUCE, input, output, 0, op);
}
[[nodiscard]] inline Collective allreduce(Elements both, Reduction op = Reduction::kSum) {
  return detail::in_place(allreduce({}, both, op));
}

[[nodiscard]] inline Collective reduce_scatter(ConstElements input, Elements output,
                                               Reduction op = Reduction::kSum) {
  return detail::describe(WPL_COLLECTIVE_REDUCE_SCATTER, input, output, 0, op);
}
[[nodiscard]] inline Collective reduce_scatter(Elements both, Reduction op = Reduction::kSum) {
  return detail::in_place(reduce_scatter({}, both, op));
}

[[nodiscard]] inline Collective gather(ConstElements input, Elements output, int root) {
  return detail::describe(WPL_COLLECTIVE_GATHER, input, output, root);
}
[[nodiscard]] inline Collective gather(Elements both, int root) {
  return detail::in_place(gather({}, both, root));
}

[[nodiscard]] inline Collective allgather(ConstElements input, Elements output) {
  return detail::describe(WPL_COLLECTIVE_ALLGATHER, input, output);
}
[[nodiscard]] inline Collective allgather(Elements both) {
  return detail::in_place(allgather({}, both));
}

[[nodiscard]] inline Collective scatter(ConstElements input, Elements output, int root) {
  return detail::describe(WPL_COLLECTIVE_SCATTER, input, output, root);
}
[[nodiscard]] inline Collective scatter(Elements both, int root) {
  return detail::in_place(scatter({}, both, root));
}

[[nodiscard]] inline Collective alltoall(ConstElements input, Elements output) {
  return detail::describe(WPL_COLLECTIVE_ALLTOALL, input, output);
}
[[nodiscard]] inline Collective alltoall(Elements both) {
  return detail::in_place(alltoall({}, both));
}

/// Each list has an entry for each rank, in host or GPU memory, and counts the buffers' elements.
/// The last three may be null.
struct Counts {
  const std::uint64_t* input_counts = nullptr;
  const std::uint64_t* output_counts = nullptr;
  const std::uint64_t* input_offsets = nullptr;
  const std::uint64_t* output_offsets = nullptr;
  std::uint64_t* received_counts = nullptr;
};

[[nodiscard]] inline Collective alltoallv(ConstElements input, Elements output,
                                          const Counts& counts) {
  Collective made = detail::describe(WPL_COLLECTIVE_ALLTOALLV, input, output);
  made.input_counts = counts.input_counts;
  made.input_offsets = counts.input_offsets;
  made.output_counts = counts.output_counts;
  made.output_offsets = counts.output_offsets;
  made.received_counts = counts.received_counts;
  return made;
}
[[nodiscard]] inline Collective alltoallv(Elements both, const Counts& counts) {
  return detail::in_place(alltoallv({}, both, counts));
}

/// Has each rank multiply its elements by its own `*factor` before a reduce, an allreduce or a
/// reduce-scatter sums them. The factor has the elements' type, or that of a complex number's
/// reals; a pointer to void is not checked. It must be valid when the collective is run or started,
/// and if it is on the buffers' GPU, until the collective has ended.
template <class Value>
[[nodiscard]] Collective premultiplied(Collective sum, const Value* factor) {
  if (sum.op != WPL_REDUCTION_SUM) {
    throw Error(WPL_ERR_INVALID, "only a sum can be pre-multiplied");
  }
  if constexpr (!std::is_void_v<Value>) {
    if (detail::type_of<Value>() != detail::factor_type_for(static_cast<Type>(sum.type))) {
      throw Error(
          WPL_ERR_INVALID,
          "a factor must have the elements' type, or for complex elements that of their reals");
    }
  }
  sum.op = WPL_REDUCTION_PREMULTIPLIED_SUM;
  sum.factor = factor;
  return sum;
}

}  // namespace warpline
