// What the ranks of a chaos job tell each other without the library, in memory that they share.
#pragma once

#include <warpline/warpline.h>

#include <array>
#include <atomic>

#include "chaos/script.hpp"

namespace suite::chaos {

/// What a rank may be doing when its fault comes. It is often several at once.
enum Doing {
  kStartingUp,
  kSendIsHeldBack,
  kSendIsOffered,
  kReceiveIsPosted,
  kReceiveIsUnderWay,
  kAccessing,
  kInCollective,
  kPairingChannels,
  kStreamWaits,
  kKernelWaits,
  kShuttingDown,
  kDoings
};

inline constexpr std::array<const char*, kDoings> kDoingNames{
    "starting up",      "a send held back", "a send offered", "a receive posted",
    "a receive begun",  "an access",        "a collective",   "pairing channels",
    "a stream waiting", "a kernel waiting", "shutting down"};

inline constexpr std::array<const char*, Fault::kKinds> kFaultNames{"kill", "stop", "cut", "abort",
                                                                    "unplug"};

/// Of a whole run.
struct Tally {
  std::array<std::atomic<long>, Fault::kKinds> faults;
  std::array<std::array<std::atomic<long>, Fault::kKinds>, kDoings> faults_while;
  std::atomic<long> absences;   ///< Rounds that ended while their rank made no call,
  std::atomic<long> outstays;   ///< departures that a rank heard of by sending,
  std::atomic<long> exits;      ///< and exits with the comm open.
  std::atomic<long> offloads;   ///< Batches of exchanges that began with their gates open.
  std::atomic<long> successes;  ///< Operations whose bytes were checked,
  std::atomic<long> failures;   ///< and those that a fault excused.
};

/// Of one era. A fault is noted before it happens.
struct Ledger {
  static constexpr int kNobody = -1;

  struct Entry {
    wpl_region_key key;
    std::atomic<bool> has_key;
    std::atomic<bool> is_quiet;  ///< It has no more use for its peers' regions.
    std::atomic<bool> is_out;    ///< It was killed, has aborted or could not start.
    std::atomic<bool> has_left;  ///< It has destroyed the comm.
  };

  wpl_comm_id id;
  std::atomic<bool> has_id;
  std::array<Entry, kMostRanks> ranks;
  std::atomic<int> cutter = kNobody;
  std::atomic<int> cut_off = kNobody;  ///< The cutter's other end, once a failure has shown it.
  std::atomic<bool> is_unplugged;
};

}  // namespace suite::chaos
