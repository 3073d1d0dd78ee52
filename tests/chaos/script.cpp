#include "chaos/script.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "harness/transports.hpp"

namespace suite::chaos {
namespace {

class Author {
 public:
  Author(std::uint64_t seed, const Theatre& theatre) : random_(seed), theatre_(theatre) {}

  [[nodiscard]] int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  [[nodiscard]] Era write_era(const std::vector<int>& members, bool has_faults) {
    era_ = {};
    counters_.clear();
    const std::string transport = choose_transport();
    for (const int member : members) {
      era_.parts.push_back({.member = member,
                            .settings = transport + choose_settings(),
                            .is_thread_safe = one_in(3),
                            .region_memory = choose_memory(),
                            .is_region_allocated = one_in(2)});
    }
    signals_.assign(members.size(), kSignalsOffset);
    for (int rounds = 1 + below(3); rounds != 0; --rounds) {
      era_.rounds.push_back(write_round());
    }
    era_.rounds.emplace_back().manners.resize(members.size());
    add_messages(era_.rounds.back());
    if (has_faults) {
      add_faults();
      add_exit();
    }
    if (one_in(2)) {
      const auto [stayer, leaver] = choose_pair();
      era_.parts[stayer].outstays = leaver;
    }
    return era_;
  }

 private:
  [[nodiscard]] bool one_in(int chances) { return below(chances) == 0; }

  template <class Value>
  [[nodiscard]] Value one_of(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }

  /// From 0, with each power of two as likely as the next.
  [[nodiscard]] std::size_t up_to(std::size_t most) {
    const double power = std::uniform_real_distribution(0.0, std::log2(most))(random_);
    return static_cast<std::size_t>(std::exp2(power)) - 1;
  }

  [[nodiscard]] std::size_t choose_bytes(std::size_t most) {
    return one_in(3) ? below(most) : up_to(most);
  }

  [[nodiscard]] bool has_gpu() const { return theatre_.gpu != Gpu::kNone; }
  [[nodiscard]] Kind gpu() const {
    return theatre_.gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble;
  }
  [[nodiscard]] Kind choose_memory() { return has_gpu() && !one_in(3) ? gpu() : Kind::kHost; }

  [[nodiscard]] std::string choose_transport() {
    if (theatre_.has_two_hosts) {
      return "network_timeout = 2 s";
    }
    return transports()[one_in(3) ? 0 : below(transports().size())].settings();
  }

  // The timeout only makes a hang say what was awaited. No operation is allowed to time out.
  [[nodiscard]] std::string choose_settings() {
    return fmt::format(
        "; timeout = 15 s; spin = {}; single_copy = {}; eager_limit = {}; unexpected_limit = {}",
        one_of({"0", "30 us", "1 ms"}), one_of({"auto", "on", "off"}),
        one_of({"256K", "256K", "1K"}), one_of({"256K", "8M"}));
  }

  [[nodiscard]] std::pair<int, int> choose_pair() {
    const int from = below(era_.size());
    return {from, (from + 1 + below(era_.size() - 1)) % era_.size()};
  }

  [[nodiscard]] Round write_round() {
    Round round;
    for (int rank = 0; rank < era_.size(); ++rank) {
      round.manners.push_back(
          {has_gpu() ? one_of({Starter::kHost, Starter::kStream, Starter::kGraph}) : Starter::kHost,
           one_in(3), one_in(3)});
    }
    add_messages(round);
    for (int accesses = below(2 * era_.size()); accesses != 0; --accesses) {
      add_access(round);
    }
    if (!one_in(3)) {
      round.collective = Case{.kind = kKindsWithData.at(below(kKindsWithData.size())),
                              .count = up_to(20'000),
                              .root = below(era_.size()),
                              .memory = choose_memory(),
                              .in_place = one_in(2)};
      // The first few go by the port, and the later ones by workspace.
      round.runs_on_stream = has_gpu() && !one_in(3) ? 1 + below(8) : 0;
      if (round.runs_on_stream != 0) {
        vary_on_stream(round);
      }
    }
    if (has_gpu()) {
      add_duets(round);
    }
    return round;
  }

  void vary_on_stream(Round& round) {
    Case& what = *round.collective;
    const int variant = below(8);
    if (variant == 0) {
      what.kind = WPL_COLLECTIVE_ALLTOALLV;
      what.memory = what.list_memory = gpu();
    } else if (variant == 1) {
      what.kind = one_of<wpl_collective_kind>(
          {WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_REDUCE_SCATTER});
      what.type = WPL_TYPE_FLOAT32;
      what.reduction = WPL_REDUCTION_PREMULTIPLIED_SUM;
      what.memory = gpu();
      what.factor_memory = choose_memory();
    } else if (variant == 2) {  // Only the pipelined algorithm is zero-copy, so this is long.
      what = {.count = theatre_.gpu == Gpu::kCuda ? 6'000'004UL : 600'004UL,
              .type = WPL_TYPE_FLOAT32,
              .memory = gpu(),
              .in_place = true};
      round.is_in_window = true;
      round.runs_on_stream = std::min(round.runs_on_stream, 3);
    }
    if (one_in(3)) {
      round.bounded = below(era_.size());
    }
  }

  // They come in runs with one tag, which only their order tells apart.
  void add_messages(Round& round) {
    for (int runs = era_.size() + below(era_.size()); runs != 0; --runs) {
      const auto [from, to] = choose_pair();
      const auto is_host = [&](int rank) { return round.manners[rank].starter == Starter::kHost; };
      const bool is_flood = is_host(from) && is_host(to) && one_in(16);
      const int count = is_flood ? 300 : 1 + below(3);
      const Tag tag = ++number_;
      for (int i = 0; i < count; ++i) {
        round.messages.push_back(
            {.from = from,
             .to = to,
             .tag = tag,
             .number = ++number_,
             .bytes = choose_bytes(is_flood ? 2 * kKiB : 600 * kKiB),
             .protocol = one_of({Protocol::kAuto, Protocol::kBuffered, Protocol::kDirect}),
             .from_memory = is_flood ? Kind::kHost : choose_memory(),
             .to_memory = is_flood ? Kind::kHost : choose_memory(),
             .is_from_any = count == 1 && is_host(to) && one_in(2)});
      }
    }
  }

  void add_access(Round& round) {
    const auto [from, to] = choose_pair();
    Access access{.verb = one_of({Access::kPut, Access::kGet, Access::kAdd}),
                  .from = from,
                  .to = to,
                  .number = ++number_,
                  .bytes = 1 + choose_bytes(kPatternBytes),
                  .memory = choose_memory()};
    const auto adds_too = [&](const Access& other) {
      return other.verb == Access::kAdd && other.from == access.from && other.to == access.to;
    };
    if (access.verb == Access::kPut) {
      std::uint64_t& end = era_.parts[to].region_bytes;
      access.offset = std::exchange(end, end + access.bytes);
      access.signal_offset = std::exchange(signals_[to], signals_[to] + 8);
    } else if (access.verb == Access::kGet) {
      access.offset = kPatternOffset + below(kPatternBytes - access.bytes + 1);
    } else if (std::ranges::any_of(round.accesses, adds_too)) {
      return;  // Two would not be ordered.
    } else {
      access.offset = 8UL * from;
      access.number = counters_[{from, to}]++;
    }
    round.accesses.push_back(access);
  }

  [[nodiscard]] std::vector<int> shuffled_ranks() {
    std::vector<int> ranks(era_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::shuffle(ranks.begin(), ranks.end(), random_);
    return ranks;
  }

  void add_duets(Round& round) {
    const std::vector<int> ranks = shuffled_ranks();
    for (std::size_t i = 0; i + 1 < ranks.size(); i += 2) {
      round.duets.push_back(
          {ranks[i], ranks[i + 1], number_ += kMostRanks, 1 + up_to(200 * kKiB),
           one_of({Duet::kByProxy, Duet::kByChannel, Duet::kByFifo, Duet::kByFifo})});
    }
  }

  /// Two ranks at least survive. Only one fault an era harms links, so that the ledger can tell
  /// which.
  void add_faults() {
    int survivors = era_.size();
    bool harms_links = false;
    for (const int rank : shuffled_ranks()) {
      Fault::Kind kind = one_of(
          {Fault::kKill, Fault::kKill, Fault::kStop, Fault::kCut, Fault::kCut, Fault::kAbort});
      kind = kind == Fault::kCut && theatre_.has_two_hosts && one_in(2) ? Fault::kUnplug : kind;
      const bool is_on_link = kind == Fault::kCut || kind == Fault::kUnplug;
      if (one_in(2) || (kind == Fault::kKill && survivors == 2) || (is_on_link && harms_links)) {
        continue;
      }
      survivors -= kind == Fault::kKill ? 1 : 0;
      harms_links |= is_on_link;
      const bool is_early = kind != Fault::kAbort && one_in(8);
      const bool is_for_good = kind == Fault::kUnplug && one_in(4);
      era_.parts[rank].fault = {
          .kind = kind,
          .round = is_early ? Fault::kInStartUp : below(era_.rounds.size()),
          .steps = is_early ? 0 : below(16),
          .gpu_waits = !is_early && has_gpu() && !one_in(4) ? 1 + below(5) : 0,
          .delay = std::chrono::microseconds(1 + up_to(2000)),
          .length = std::chrono::microseconds(is_for_good ? 0 : 200 + below(10'000)),
          .choice = static_cast<unsigned>(random_())};
    }
  }

  /// An exit on an unplugged host would rightly complain, and the test accelerator's threads do not
  /// survive the static destructors.
  void add_exit() {
    const auto count = [&](Fault::Kind kind) {
      return std::ranges::count_if(era_.parts, [&](const Era::Part& part) {
        return part.fault && part.fault->kind == kind;
      });
    };
    Era::Part& part = era_.parts[below(era_.size())];
    part.exits = one_in(2) && !has_gpu() && !part.fault && count(Fault::kUnplug) == 0 &&
                 era_.size() - count(Fault::kKill) > 2;
  }

  std::mt19937_64 random_;
  Theatre theatre_;
  Era era_;
  std::uint64_t number_ = 100;
  std::vector<std::uint64_t> signals_;
  std::map<std::pair<int, int>, std::uint64_t> counters_;
};

}  // namespace

bool Era::may_fail_to_start() const {
  return std::ranges::any_of(parts, [](const Part& part) {
    return part.fault && part.fault->round == Fault::kInStartUp && part.fault->kind != Fault::kStop;
  });
}

Script::Script(std::uint64_t seed, const Theatre& theatre) {
  Author author(seed, theatre);
  ranks = kMostRanks - author.below(3);
  std::vector<int> members(ranks);
  std::iota(members.begin(), members.end(), 0);
  for (bool goes_on = true; goes_on;) {
    goes_on = members.size() > 2 && eras.size() + 1 < kMostEras;
    for (const Era::Part& part : eras.emplace_back(author.write_era(members, goes_on)).parts) {
      if (part.exits || (part.fault && part.fault->kind == Fault::kKill)) {
        victims.push_back(part.member);
        std::erase(members, part.member);
      }
    }
  }
}

}  // namespace suite::chaos
