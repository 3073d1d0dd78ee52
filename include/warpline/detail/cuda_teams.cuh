// The teams of a CUDA GPU, and how they touch memory.
#pragma once

#include <warpline/detail/abi.hpp>
#include <warpline/detail/copy_loop.hpp>

namespace warpline::device::detail {

struct CudaMemory {
  /// load() and store() are relaxed and at system scope, so they bypass L1 and order nothing.
  static WPL_ON_GPU Word load(const Word* word) {
    Word value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }
  static WPL_ON_GPU void store(Word* word, Word value) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
  }

  /// These two move both words with one instruction. Only each word by itself is never torn.
  static WPL_ON_GPU LlPair load_pair(const LlPair* from) {
    LlPair pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(__cvta_generic_to_global(from))
                 : "memory");
    return pair;
  }
  static WPL_ON_GPU void store_pair(LlPair* to, LlPair pair) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
                 "l"(pair.low), "l"(pair.high)
                 : "memory");
  }

  static WPL_ON_GPU Word load_acquire(const Word* word) {
    Word value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }

  /// These three are atomic, and return the old value. The word must be in the memory of this
  /// GPU, or of one with which it has atomic operations.
  static WPL_ON_GPU Word add(Word* word, Word operand) {
    return atomicAdd_system(reinterpret_cast<unsigned long long*>(word), operand);
  }
  static WPL_ON_GPU Word swap(Word* word, Word value) {
    return atomicExch_system(reinterpret_cast<unsigned long long*>(word), value);
  }
  static WPL_ON_GPU Word compare_swap(Word* word, Word expected, Word value) {
    return atomicCAS_system(reinterpret_cast<unsigned long long*>(word), expected, value);
  }

  /// These three are for a word that only this GPU changes, which may therefore be in pinned
  /// memory.
  static WPL_ON_GPU Word set_own_bits(Word* word, Word bits) {
    Word old;
    asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(__cvta_generic_to_global(word)), "l"(bits)
                 : "memory");
    return old;
  }
  static WPL_ON_GPU void clear_own_bits(Word* word, Word bits) {
    atomicAnd(reinterpret_cast<unsigned long long*>(word), ~bits);
  }
  static WPL_ON_GPU Word compare_swap_own(Word* word, Word expected, Word value) {
    return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, value);
  }

  /// An add() for a word in global memory. The thread does not stall until it uses the result.
  static WPL_ON_GPU Word add_global(Word* word, Word operand) {
    Word old;
    asm volatile("atom.relaxed.sys.global.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(__cvta_generic_to_global(word)), "l"(operand)
                 : "memory");
    return old;
  }

  /// A fence orders what this thread has done or seen before what it does next.
  static WPL_ON_GPU void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
  static WPL_ON_GPU void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

  /// The reads and writes are plain accesses, for memory that nobody else is changing.
  template <class Value>
  static WPL_ON_GPU const Value& read(const Value* from) {
    return *from;
  }
  template <class Value>
  static WPL_ON_GPU void write(Value* to, const Value& value) {
    *to = value;
  }
  static WPL_ON_GPU std::uint32_t read_four(const char* aligned) {
    std::uint32_t four;
    memcpy(&four, __builtin_assume_aligned(aligned, 4), 4);
    return four;
  }
  static WPL_ON_GPU void write_four(char* aligned, std::uint32_t four) {
    memcpy(__builtin_assume_aligned(aligned, 4), &four, 4);
  }

  static WPL_ON_GPU Word now_ns() {
    Word now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  /// Called between two polls. On a GPU, the load's own latency is pause enough.
  static WPL_ON_GPU void pause() {}

  /// Whether other blocks can reach the address.
  static WPL_ON_GPU bool is_global(const void* address) { return __isGlobal(address) != 0; }

  /// Returns a number that other threads are unlikely to have.
  static WPL_ON_GPU Word spread() { return blockIdx.x * 37U + blockIdx.y * 11U + threadIdx.x; }
};

/// A team's copies. All its threads call with the same arguments, and do not wait for each other.
template <class Team, unsigned kEarlyLoads = 4>
struct CudaTeam : CudaMemory, DirectReach {
  /// How many 16-byte units a thread can hold in its registers while it waits.
  static constexpr unsigned kHeldUnits = kEarlyLoads;

  [[nodiscard]] WPL_ON_GPU bool is_leader() const { return Team::thread() == 0; }

  /// The scouts are the team's first threads, which can compare notes without the others. They all
  /// call the two functions below together.
  [[nodiscard]] WPL_ON_GPU unsigned scouts() const {
    return Team::threads() < 32 ? Team::threads() : 32;
  }

  /// Returns how many scouts come before the first whose value is false.
  [[nodiscard]] WPL_ON_GPU unsigned count_leading(bool mine) const {
    return scouts() == 1 ? mine : __clz(__brev(~__ballot_sync(scout_lanes(), mine)));
  }
  [[nodiscard]] WPL_ON_GPU Word read_scout(Word mine, unsigned scout) const {
    return scouts() == 1 ? mine
                         : __shfl_sync(scout_lanes(), static_cast<unsigned long long>(mine), scout);
  }

  WPL_ON_GPU void copy(char* to, const char* from, Word bytes) const {
    copy_bytes<CacheHint::kNone>(to, from, bytes);
  }

  /// Copies from global memory that somebody else may have written since this kernel began.
  WPL_ON_GPU void copy_fresh(char* to, const char* from, Word bytes) const {
    copy_bytes<CacheHint::kFresh>(to, from, bytes);
  }

  /// Copies, and changes the late-write word after each step. See Mailbox::writer_threads. With
  /// half the loads in flight, it takes no more of the calling kernel's registers than copy() does.
  static WPL_OUT_OF_LINE void copy_in_steps(char* to, const char* from, Word bytes,
                                            Word* late_write) {
    const CopyLoop<kLoads / 2, unsigned, CacheHint::kNone> loop{{Team::thread(), Team::threads()}};
    WPL_ROLLED
    while (bytes != 0) {
      const unsigned most = kBytesPerProgress * Team::threads();
      const unsigned step = bytes < most ? static_cast<unsigned>(bytes) : most;
      loop.template copy<Edges::kLooped>(to, from, step);
      to += step;
      from += step;
      bytes -= step;
      if (Team::thread() == 0) {
        store(late_write, bytes << kProgressShift | Team::threads());
      }
    }
  }

  /// Copies if `may_store`, which all threads call, returns true. The first loads are in flight
  /// during that call. The addresses and the length must be multiples of 16.
  template <class Ask>
  WPL_ON_GPU bool copy_if(char* to, const char* from, unsigned bytes, Ask may_store) const {
    Batch<kEarlyLoads, unsigned> batch{Team::thread(), Team::threads(), bytes / 16};
    Pack16 units[kEarlyLoads] = {};
    batch.template load<CacheHint::kNone>(units, reinterpret_cast<const Pack16*>(from));
    if (!may_store()) {
      return false;
    }
    WPL_ROLLED
    for (;;) {
      batch.template store<CacheHint::kNone>(reinterpret_cast<Pack16*>(to), units);
      if ((batch.first += kEarlyLoads * batch.step) >= batch.end) {
        return true;
      }
      batch.template load<CacheHint::kNone>(units, reinterpret_cast<const Pack16*>(from));
    }
  }

 private:
  static constexpr unsigned kLoads = 4;  ///< In flight at once, for each thread.

  [[nodiscard]] WPL_ON_GPU unsigned scout_lanes() const { return 0xffffffff >> (32 - scouts()); }

  /// Not inlined: a wait has several copies, which would take the calling kernel's registers.
  template <CacheHint kLoadHint>
  static WPL_OUT_OF_LINE void copy_bytes(char* to, const char* from, Word bytes) {
    const CopyLoop<kLoads, Word, kLoadHint> loop{{Team::thread(), Team::threads()}};
    loop.template copy<Edges::kLooped>(to, from, bytes);
  }
};

WPL_ON_GPU unsigned thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// In each team, sync() waits for all its threads and orders their memory. broadcast() also returns
// the leader's value, and all() also returns whether every thread's value is true.

struct CudaThread : CudaTeam<CudaThread> {
  static WPL_ON_GPU unsigned thread() { return 0; }
  static WPL_ON_GPU unsigned threads() { return 1; }
  WPL_ON_GPU void sync() const {}
  WPL_ON_GPU Word broadcast(Word value) const { return value; }
  WPL_ON_GPU bool all(bool mine) const { return mine; }
};

struct CudaWarp : CudaTeam<CudaWarp> {
  static constexpr unsigned kAllLanes = 0xffffffff;

  static WPL_ON_GPU unsigned thread() { return thread_in_block() % 32; }
  static WPL_ON_GPU unsigned threads() { return 32; }
  WPL_ON_GPU void sync() const { __syncwarp(); }
  WPL_ON_GPU Word broadcast(Word value) const {
    sync();
    return __shfl_sync(kAllLanes, static_cast<unsigned long long>(value), 0);
  }
  WPL_ON_GPU bool all(bool mine) const {
    sync();
    return __all_sync(kAllLanes, mine) != 0;
  }
};

/// `kThreads` is the size of a one-dimensional block if that is known, or else 0. Only the
/// library's own kernels give it, and they have registers to spare for more loads in flight.
template <unsigned kThreads>
struct CudaBlock : CudaTeam<CudaBlock<kThreads>, kThreads != 0 ? 8 : 4> {
  static WPL_ON_GPU unsigned thread() { return kThreads != 0 ? threadIdx.x : thread_in_block(); }
  static WPL_ON_GPU unsigned threads() {
    return kThreads != 0 ? kThreads : blockDim.x * blockDim.y * blockDim.z;
  }
  WPL_ON_GPU void sync() const { __syncthreads(); }
  WPL_ON_GPU Word broadcast(Word value) const {
    __shared__ Word shared;
    if (thread() == 0) {
      shared = value;
    }
    __syncthreads();
    value = shared;
    __syncthreads();
    return value;
  }
  WPL_ON_GPU bool all(bool mine) const { return __syncthreads_and(mine) != 0; }

  /// Returns the block's one Value, in shared memory.
  template <class Value>
  static WPL_ON_GPU Value& of_block() {
    __shared__ Value value;
    return value;
  }
};

}  // namespace warpline::device::detail
