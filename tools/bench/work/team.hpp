// The ranks of a benchmark, in pairs, and the little that they need to stay in step.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <string>

#include "bench/work/clock.hpp"
#include "bench/work/plan.hpp"

namespace warpline::bench {

/// A message-passing library as the workloads see it. Every member throws on failure.
template <class M>
concept Messenger = requires(M messenger, void* data, std::size_t count, int peer, int tag,
                             typename M::Request* requests) {
  { messenger.rank() } -> std::same_as<int>;
  { messenger.size() } -> std::same_as<int>;
  // The messages that are measured.
  messenger.send(data, count, peer, tag);
  messenger.recv(data, count, peer, tag);
  messenger.isend(data, count, peer, tag, requests);
  messenger.irecv(data, count, peer, tag, requests);
  messenger.wait(requests);
  messenger.wait_all(requests, count);
  messenger.run(CollectiveCall{});
  // Replies and bookkeeping: always in host memory, and by the default protocol.
  messenger.tell(data, count, peer, tag);
  messenger.hear(data, count, peer, tag);
  // While it watches, the messenger notes which path the measured messages take.
  messenger.watch(true);
  { messenger.path() } -> std::convertible_to<std::string>;
};

enum Tag : int { kTeamTag, kDataTag, kReplyTag, kFirstOwnTag };

/// For the tests that give each message a tag of its own.
inline int own_tag(std::size_t message) { return kFirstOwnTag + static_cast<int>(message); }

/// Rank 2n leads a pair and rank 2n+1 follows. Members that exchange messages are called by every
/// rank that has a partner, in the same order. They use no collective, so that a rank without a
/// partner can sleep through the run. For the tests of collectives, every rank takes part.
template <Messenger M>
class Team {
 public:
  explicit Team(M& messenger, bool has_everyone = false)
      : messenger_(messenger),
        rank_(messenger.rank()),
        size_(has_everyone ? messenger.size() : messenger.size() / 2 * 2),
        has_everyone_(has_everyone) {}

  [[nodiscard]] M& messenger() const { return messenger_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int partner() const { return rank_ ^ 1; }
  [[nodiscard]] bool takes_part() const { return rank_ < size_; }
  [[nodiscard]] bool leads() const { return rank_ % 2 == 0; }

  /// The largest of the ranks' values, for all of them.
  double largest(double value) { return spread(gather(value, 1)); }

  /// Seconds from when the ranks are told to start `work` until the last leader has finished it.
  /// One clock times all pairs, so pairs that take turns on a core do not count as parallel.
  template <class Work>
  double timed(Work work) {
    gather(0, 1);
    const double start = now_s();
    spread(0);
    work();
    if (leads() || has_everyone_) {
      gather(0, has_everyone_ ? 1 : 2);
    }
    return spread(now_s() - start);
  }

  /// Gives a pair's leader the short text that its follower passes.
  std::string from_follower(const std::string& text) {
    std::array<char, 64> buffer{};
    text.copy(buffer.data(), buffer.size() - 1);
    if (partner() >= size_) {
      return text;
    }
    if (leads()) {
      messenger_.hear(buffer.data(), buffer.size(), partner(), kTeamTag);
    } else {
      messenger_.tell(buffer.data(), buffer.size(), partner(), kTeamTag);
    }
    return buffer.data();
  }

 private:
  /// At rank 0, the largest value of every `step`th rank.
  double gather(double value, int step) {
    if (rank_ != 0) {
      messenger_.tell(&value, sizeof value, 0, kTeamTag);
      return value;
    }
    for (int rank = step; rank < size_; rank += step) {
      double theirs = 0;
      messenger_.hear(&theirs, sizeof theirs, rank, kTeamTag);
      value = std::max(value, theirs);
    }
    return value;
  }

  /// Rank 0's value. Each follower gets it before its leader, and so is ready first.
  double spread(double value) {
    if (rank_ != 0) {
      messenger_.hear(&value, sizeof value, 0, kTeamTag);
      return value;
    }
    for (int rank = size_ - 1; rank > 0; --rank) {
      messenger_.tell(&value, sizeof value, rank, kTeamTag);
    }
    return value;
  }

  M& messenger_;
  int rank_;
  int size_;
  bool has_everyone_;
};

}  // namespace warpline::bench
