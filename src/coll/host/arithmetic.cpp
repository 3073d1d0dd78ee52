#include "coll/host/arithmetic.hpp"

#include <algorithm>

#include "coll/elements.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// An output is either one of the inputs or apart from them.
#ifdef __clang__
#define WPL_INDEPENDENT_STEPS _Pragma("clang loop vectorize(assume_safety)")
#else
#define WPL_INDEPENDENT_STEPS _Pragma("GCC ivdep")
#endif

namespace wpl::coll {
namespace {

template <class Value>
[[gnu::always_inline]] inline Value load(const std::byte* array, std::size_t index) noexcept {
  Value value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return value;
}

template <class Value>
[[gnu::always_inline]] inline void store(std::byte* array, std::size_t index,
                                         Value value) noexcept {
  std::memcpy(array + index * sizeof value, &value, sizeof value);
}

// The compiler vectorises these four for the instructions of the function that it inlines them in.

template <class Partial, wpl_reduction kReduction>
struct Combining {
  [[gnu::always_inline]] static void loop(std::byte* to, const std::byte* a, const std::byte* b,
                                          std::size_t count) noexcept {
    WPL_INDEPENDENT_STEPS
    for (std::size_t i = 0; i < count; ++i) {
      store(to, i, combine(kReduction, load<Partial>(a, i), load<Partial>(b, i)));
    }
  }
};

template <class ReduceTypes>
struct Widening {
  [[gnu::always_inline]] static void loop(std::byte* to, const std::byte* from, std::size_t count,
                                          int /*ranks*/) noexcept {
    WPL_INDEPENDENT_STEPS
    for (std::size_t i = 0; i < count; ++i) {
      store(to, i, ReduceTypes::widen(load<typename ReduceTypes::Element>(from, i)));
    }
  }
};

template <class ReduceTypes, bool kDivides, bool kWraps = false>
struct Finishing {
  [[gnu::always_inline]] static void loop(std::byte* to, const std::byte* from, std::size_t count,
                                          int ranks) noexcept {
    using Partial = typename ReduceTypes::Partial;
    WPL_INDEPENDENT_STEPS
    for (std::size_t i = 0; i < count; ++i) {
      const auto sum = load<Partial>(from, i);
      store(to, i, kDivides ? ReduceTypes::divide(sum, ranks, kWraps) : ReduceTypes::narrow(sum));
    }
  }
};

template <class ReduceTypes>
struct Premultiplying {
  [[gnu::always_inline]] static void loop(std::byte* to, const std::byte* from, std::size_t count,
                                          std::uint64_t factor_bits) noexcept {
    using Element = typename ReduceTypes::Element;
    const auto factor = same_bits<Element>(factor_bits);
    WPL_INDEPENDENT_STEPS
    for (std::size_t i = 0; i < count; ++i) {
      store(to, i, ReduceTypes::multiply(load<Element>(from, i), factor));
    }
  }
};

// Each run() starts a cache line, so its loop's speed does not depend on where it is linked.
struct Portable {
  template <class Loop, class... Arguments>
  [[gnu::aligned(64)]] static void run(Arguments... arguments) noexcept {
    Loop::loop(arguments...);
  }
};

#if defined(__x86_64__)

// The compiler does not find the F16C conversions by itself.
template <class Loop>
struct WithF16c : Loop {};

template <>
struct WithF16c<Widening<ReduceTypes<Half, float>>> {
  [[gnu::target("avx2,f16c")]] static void loop(std::byte* to, const std::byte* from,
                                                std::size_t count, int ranks) noexcept {
    for (; count >= 8; count -= 8, to += 32, from += 16) {
      _mm256_storeu_ps(reinterpret_cast<float*>(to),
                       _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
    }
    Portable::run<Widening<ReduceTypes<Half, float>>>(to, from, count, ranks);
  }
};

template <bool kDivides>
struct WithF16c<Finishing<ReduceTypes<Half, float>, kDivides>> {
  [[gnu::target("avx2,f16c")]] static void loop(std::byte* to, const std::byte* from,
                                                std::size_t count, int ranks) noexcept {
    const __m256 divisor = _mm256_set1_ps(static_cast<float>(ranks));
    for (; count >= 8; count -= 8, to += 16, from += 32) {
      const __m256 sums = _mm256_loadu_ps(reinterpret_cast<const float*>(from));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                       _mm256_cvtps_ph(kDivides ? _mm256_div_ps(sums, divisor) : sums,
                                       _MM_FROUND_TO_NEAREST_INT));
    }
    Portable::run<Finishing<ReduceTypes<Half, float>, kDivides>>(to, from, count, ranks);
  }
};

template <>
struct WithF16c<Premultiplying<ReduceTypes<Half, float>>> {
  [[gnu::target("avx2,f16c")]] static void loop(std::byte* to, const std::byte* from,
                                                std::size_t count,
                                                std::uint64_t factor_bits) noexcept {
    const __m256 factor = _mm256_set1_ps(to_float(same_bits<Half>(factor_bits)));
    for (; count >= 8; count -= 8, to += 16, from += 16) {
      const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                       _mm256_cvtps_ph(wide * factor, _MM_FROUND_TO_NEAREST_INT));
    }
    Portable::run<Premultiplying<ReduceTypes<Half, float>>>(to, from, count, factor_bits);
  }
};

struct Avx2 {
  template <class Loop, class... Arguments>
  [[gnu::target("avx2,f16c"), gnu::aligned(64)]] static void run(Arguments... arguments) noexcept {
    WithF16c<Loop>::loop(arguments...);
  }
};

struct Avx512 {
  template <class Loop, class... Arguments>
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c"), gnu::aligned(64)]] static void run(
      Arguments... arguments) noexcept {
    WithF16c<Loop>::loop(arguments...);
  }
};

#endif

/// Sums and products of signed integers are those of unsigned ones.
template <class Partial>
using Wrapping =
    typename std::conditional_t<std::is_integral_v<Partial> && sizeof(Partial) <= 8,
                                std::make_unsigned<Partial>, std::type_identity<Partial>>::type;

template <class Set, class Partial>
constexpr Arithmetic::Combine* combiner(wpl_reduction reduction) {
  switch (reduction) {
    case WPL_REDUCTION_PRODUCT:
      return &Set::template run<Combining<Wrapping<Partial>, WPL_REDUCTION_PRODUCT>>;
    case WPL_REDUCTION_MIN:
      return &Set::template run<Combining<Partial, WPL_REDUCTION_MIN>>;
    case WPL_REDUCTION_MAX:
      return &Set::template run<Combining<Partial, WPL_REDUCTION_MAX>>;
    default:
      return &Set::template run<Combining<Wrapping<Partial>, WPL_REDUCTION_SUM>>;
  }
}

template <class Set, class ReduceTypes>
constexpr Arithmetic arithmetic_for(wpl_type type, wpl_reduction reduction) {
  using Element = typename ReduceTypes::Element;
  using Partial = typename ReduceTypes::Partial;
  Arithmetic made{is_complex(type) ? 2U : 1U,
                  sizeof(Element),
                  sizeof(Partial),
                  combiner<Set, Partial>(reduction),
                  nullptr,
                  nullptr,
                  nullptr};
  if constexpr (sizeof(Element) != sizeof(Partial)) {
    made.widen = &Set::template run<Widening<ReduceTypes>>;
    made.finish = &Set::template run<Finishing<ReduceTypes, false>>;
  }
  if (reduction == WPL_REDUCTION_AVERAGE) {
    made.finish = &Set::template run<Finishing<ReduceTypes, true>>;
  }
  if (reduction == WPL_REDUCTION_WRAPPED_AVERAGE) {
    made.finish = &Set::template run<Finishing<ReduceTypes, true, std::is_integral_v<Element>>>;
  }
  if (reduction == WPL_REDUCTION_PREMULTIPLIED_SUM) {
    made.premultiply = &Set::template run<Premultiplying<ReduceTypes>>;
  }
  return made;
}

using Table =
    std::array<std::array<Arithmetic, WPL_REDUCTION_WRAPPED_AVERAGE + 1>, WPL_TYPE_COMPLEX128 + 1>;

template <class Set>
constexpr Table make_table() {
  Table table{};
  for (wpl_type type = 0; type < table.size(); ++type) {
    for (wpl_reduction reduction = 0; reduction < table[type].size(); ++reduction) {
      table[type][reduction] = visit_types(type, reduction, [&](auto types) {
        return arithmetic_for<Set, decltype(types)>(type, reduction);
      });
    }
  }
  return table;
}

#if defined(__x86_64__)
constexpr std::array kTables{make_table<Portable>(), make_table<Avx2>(), make_table<Avx512>()};
#else
constexpr std::array kTables{make_table<Portable>()};
#endif

}  // namespace

Instructions best_instructions() noexcept {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Instructions::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) {  // F16C is older.
    return Instructions::kAvx2;
  }
#endif
  return Instructions::kPortable;
}

const Arithmetic& Arithmetic::of(wpl_type type, wpl_reduction reduction,
                                 Instructions instructions) noexcept {
  return kTables[static_cast<std::size_t>(instructions)][type][reduction];
}

void Arithmetic::reduce(Operand<std::byte> to, Operand<const std::byte> a,
                        Operand<const std::byte> b, std::size_t count, int ranks) const noexcept {
  const bool finishes = finish != nullptr && !to.is_partial;
  if (widen == nullptr && !finishes) {
    combine(to.data, a.data, b.data, count);
    return;
  }
  // The conversions go through blocks that stay in L1.
  constexpr std::size_t kBlockBytes = 2048;
  alignas(64) std::array<std::array<std::byte, kBlockBytes>, 2> blocks;
  const std::size_t most = kBlockBytes / partial_bytes;
  for (std::size_t at = 0; at < count; at += most) {
    const std::size_t now = std::min(most, count - at);
    const auto as_partial = [&](Operand<const std::byte> from, std::byte* block) {
      if (widen == nullptr || from.is_partial) {
        return from.data + at * partial_bytes;
      }
      widen(block, from.data + at * element_bytes, now, ranks);
      return static_cast<const std::byte*>(block);
    };
    combine(finishes ? blocks[0].data() : to.data + at * partial_bytes,
            as_partial(a, blocks[0].data()), as_partial(b, blocks[1].data()), now);
    if (finishes) {
      finish(to.data + at * element_bytes, blocks[0].data(), now, ranks);
    }
  }
}

}  // namespace wpl::coll
