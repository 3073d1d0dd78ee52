// What happens in one job of a chaos run. It depends only on the seed and the theatre, so every
// rank knows what the others do, and what each of its own operations must give.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "collective/trial.hpp"
#include "harness/job.hpp"

namespace suite::chaos {

inline constexpr int kMostRanks = 6;
inline constexpr int kMostEras = 12;

/// What the job runs on.
struct Theatre {
  Gpu gpu = Gpu::kNone;
  bool has_two_hosts = false;  ///< A rank's host is its number in the job modulo 2.
};

struct Message {
  int from = 0;
  int to = 0;
  Tag tag = 0;
  std::uint64_t number = 0;
  std::size_t bytes = 0;
  Protocol protocol = Protocol::kAuto;
  Kind from_memory = Kind::kHost;
  Kind to_memory = Kind::kHost;
  bool is_from_any = false;  ///< Then no other message has its tag.
};

/// A region holds a counter for each rank, then a word for each put, then a pattern for gets, and
/// then a place for each put.
inline constexpr std::uint64_t kSignalsOffset = 8 * kMostRanks;
inline constexpr std::uint64_t kPatternOffset = 4 * kKiB;
inline constexpr std::uint64_t kPatternBytes = 256 * kKiB;

struct Access {
  enum Verb { kPut, kGet, kAdd };
  Verb verb = kPut;
  int from = 0;
  int to = 0;
  std::uint64_t number = 0;  ///< For an addition, what the counter holds before it adds 1.
  std::size_t bytes = 0;
  std::uint64_t offset = 0;
  std::uint64_t signal_offset = 0;
  Kind memory = Kind::kHost;
};

/// Two ranks' GPUs swap buffers.
struct Duet {
  enum Way {
    kByProxy,    ///< Once, from a kernel.
    kByChannel,  ///< A few times, from a kernel.
    kByFifo,     ///< On a stream, and often enough that the GPUs take the matching over.
  };

  int first = 0;
  int second = 0;
  std::uint64_t number = 0;  ///< Each adds its rank. It is also the tag.
  std::size_t bytes = 0;
  Way way = kByProxy;
};

enum class Starter { kHost, kStream, kGraph };

/// A rank starts all its messages and accesses of a round, and then waits for them.
struct Round {
  struct Manner {
    Starter starter = Starter::kHost;
    bool receives_late = false;
    bool goes_away = false;  ///< It makes no call until the operations that it started have ended.
  };
  std::vector<Manner> manners;  ///< By rank.
  std::vector<Message> messages;
  std::vector<Access> accesses;
  std::optional<Case> collective;
  int runs_on_stream = 0;      ///< Of that collective, or 0 if the host runs it.
  std::optional<int> bounded;  ///< On a stream, this rank gives the collective only one SM.
  bool is_in_window = false;   ///< The collective's buffer is, so that it can be zero-copy.
  std::vector<Duet> duets;
};

struct Fault {
  enum Kind {
    kKill,
    kStop,   ///< And resume.
    kCut,    ///< One of the rank's connections is reset.
    kAbort,  ///< From another thread.
    kUnplug  ///< Its host's cable, for a moment or until the era ends.
  };
  static constexpr int kKinds = 5;
  static constexpr int kInStartUp = -1;

  Kind kind = kKill;
  /// It comes `delay` after the rank has reached that round and taken `steps` in it.
  int round = kInStartUp;
  int steps = 0;
  int gpu_waits = 0;  ///< If not 0, it counts from its so-manyth wait for the GPU instead.
  std::chrono::microseconds delay{};
  std::chrono::microseconds length{};  ///< Of a stop or an unplugging. Zero is for good.
  unsigned choice = 0;

  /// It must harm no connection that has been made.
  [[nodiscard]] bool is_blip() const {
    return kind == kUnplug && length.count() != 0 && round != kInStartUp;
  }
};

/// The life of one comm, which the survivors of the last one form. Its ranks are the comm's. Each
/// destroys it as soon as it has finished the last round.
struct Era {
  struct Part {
    int member = 0;  ///< Its rank in the job.
    std::string settings;
    bool is_thread_safe = false;
    Kind region_memory = Kind::kHost;
    bool is_region_allocated = false;
    std::uint64_t region_bytes = kPatternOffset + kPatternBytes;
    std::optional<Fault> fault = {};
    bool exits = false;  ///< It calls exit() in place of destroying the comm, and is then gone.
    /// After the last round it only sends to this rank, until it hears that the rank has left.
    std::optional<int> outstays = {};
  };
  std::vector<Part> parts;
  std::vector<Round> rounds;

  [[nodiscard]] int size() const { return static_cast<int>(parts.size()); }
  [[nodiscard]] bool may_fail_to_start() const;
};

struct Script {
  Script(std::uint64_t seed, const Theatre& theatre);

  int ranks = 0;
  std::vector<int> victims;
  std::vector<Era> eras;
};

}  // namespace suite::chaos
