// Device code is written against a Team: threads that call together with the same arguments (one
// thread, a warp or a block), and the primitives with which they touch memory. Thread 0 is the
// team's leader. cuda_teams.cuh has the real teams and documents each member. The tests have a
// team of CPU threads, so these headers must also compile as plain C++17.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define WPL_ON_GPU __device__ __forceinline__
#define WPL_ON_BOTH __host__ __device__ __forceinline__
#define WPL_OUT_OF_LINE __device__ __noinline__
#define WPL_ROLLED _Pragma("unroll 1")
#define WPL_UNROLLED _Pragma("unroll")
#else
#define WPL_ON_GPU inline
#define WPL_ON_BOTH inline
#define WPL_OUT_OF_LINE
#define WPL_ROLLED
#define WPL_UNROLLED
#endif

/// It has the compiler put the code that it guards out of the way, which spares cache misses.
#define WPL_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

namespace warpline::device::detail {

/// Whatever one side changes while another polls it is a Word, which is loaded and stored whole.
using Word = std::uint64_t;

template <class Pointee>
WPL_ON_GPU Pointee* as_pointer(Word address) {
  return reinterpret_cast<Pointee*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class Team>
WPL_ON_GPU void fence_for(bool same_gpu) {
  same_gpu ? Team::fence_gpu() : Team::fence_system();
}

/// A team's place among several teams that do one operation together.
struct Share {
  std::uint32_t index;
  std::uint32_t count;
  Word* arrivals;  ///< The counter for arrive(). It is zero between operations.
};

/// The range of `bytes` that one team of a Share copies.
struct ShareRange {
  WPL_ON_GPU ShareRange(const Share& share, Word bytes) : end(bytes) {
    if (share.count > 1 && bytes != 0) {
      constexpr Word kGrainBytes = 512;
      const Word each = ((bytes - 1) / kGrainBytes / share.count + 1) * kGrainBytes;
      first = share.index * each < bytes ? share.index * each : bytes;
      end = each < bytes - first ? first + each : bytes;
    }
  }

  Word first = 0;
  Word end;
};

enum BarrierResult : Word { kEarly, kLastToArrive, kLastAfterFailure };

/// A barrier at which nobody waits. Each team's leader calls it once, and learns whether it is the
/// last and whether any team failed. The last sees all that the others did before they arrived.
template <class Team>
WPL_ON_GPU BarrierResult arrive(const Share& share, bool has_failed) {
  Word all = has_failed ? (Word{1} << 32) + 1 : 1;
  if (share.count > 1) {
    Team::fence_gpu();
    all += Team::add(share.arrivals, all);
    if (static_cast<std::uint32_t>(all) != share.count) {
      return kEarly;
    }
    Team::store(share.arrivals, 0);
    Team::fence_gpu();
  }
  return all == share.count ? kLastToArrive : kLastAfterFailure;
}

}  // namespace warpline::device::detail
