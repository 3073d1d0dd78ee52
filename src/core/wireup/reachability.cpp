#include "core/wireup/reachability.hpp"

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "base/bytes.hpp"
#include "core/wireup/trial_plan.hpp"
#include "sys/thread.hpp"

namespace wpl {
namespace {

/// These bound the wait for a route, and again for an answer. ARP takes a second for each attempt.
constexpr Duration kLeastProbePatience = std::chrono::seconds(1);
constexpr Duration kUsualProbePatience = std::chrono::seconds(5);

/// What each rank tells the others after each step. It goes on the wire.
struct ProbeVerdict {
  std::uint64_t failed;          ///< It has a bit for each of the rank's trials, in their order.
  std::array<char, 248> reason;  ///< It says why the first of those failed.
};
static_assert(sizeof(ProbeVerdict) == 256);

/// One rank's part in a round of trials. Its exchanges throw Error, and what its NIC throws is a
/// verdict.
class ProbeRound {
 public:
  ProbeRound(Bootstrap& bootstrap, std::span<const PortTrial> trials, const Deadline& deadline)
      : bootstrap_(bootstrap), deadline_(deadline) {
    std::vector<std::size_t> counts(static_cast<std::size_t>(bootstrap.size));
    for (const PortTrial& trial : trials) {
      const End first{trial.first, counts[static_cast<std::size_t>(trial.first.rank)]++};
      const End second{trial.second, counts[static_cast<std::size_t>(trial.second.rank)]++};
      if (first.at.rank == bootstrap.rank) {
        own_.push_back({attempts_.size(), first.at.port, second});
      } else if (second.at.rank == bootstrap.rank) {
        own_.push_back({attempts_.size(), second.at.port, first});
      }
      attempts_.push_back({first, second});
    }
    most_for_a_rank_ = std::ranges::max(counts);
  }

  // The exchange that ends a step also keeps a rank from pinging a QP that is not connected yet,
  // and from destroying one that is still being pinged.
  void run(NicLink* link, Duration patience, PortMap& map) {
    const std::unique_ptr<PortProbe> probe = own_.empty() ? nullptr : link->make_probe(patience);
    const std::vector<PortProbe::Address> addresses = exchange_addresses(probe.get());
    const Deadline give_up(patience);
    in_parallel([&](const OwnTrial& own) {
      const PortProbe::Address& theirs =
          addresses[static_cast<std::size_t>(own.partner.at.rank) * most_for_a_rank_ +
                    own.partner.place];
      if (theirs != PortProbe::Address{}) {  // Otherwise the partner has failed, and will say why.
        probe->connect(own.connection, theirs, give_up);
      }
    });
    exchange_verdicts(map);
    in_parallel([&](const OwnTrial& own) { probe->ping(own.connection); });
    exchange_verdicts(map);
    for (const Attempt& attempt : attempts_) {
      if (!attempt.has_failed) {
        map.note_success({attempt.first.at, attempt.second.at});
      }
    }
  }

 private:
  struct End {
    RankPort at;
    std::size_t place;  ///< The trial's place among those of this rank.
  };
  struct Attempt {
    End first;
    End second;
    bool has_failed = false;
  };
  struct OwnTrial {
    std::size_t attempt;
    std::size_t port;
    End partner;
    std::size_t connection = 0;  ///< Its number in the PortProbe.
    std::optional<Error> failure = {};
  };

  [[nodiscard]] std::vector<PortProbe::Address> exchange_addresses(PortProbe* probe) {
    std::vector<PortProbe::Address> ours(most_for_a_rank_);
    for (std::size_t place = 0, made = 0; place < own_.size(); ++place) {
      try {
        ours[place] = probe->add(own_[place].port);
        own_[place].connection = made++;
      } catch (const Error& error) {
        own_[place].failure = error;
      }
    }
    std::vector<PortProbe::Address> all(most_for_a_rank_ *
                                        static_cast<std::size_t>(bootstrap_.size));
    bootstrap_.allgather(std::as_bytes(std::span(ours)), std::as_writable_bytes(std::span(all)),
                         deadline_);
    return all;
  }

  /// Takes a step in each trial that has not failed. A step that fails takes all its patience, so
  /// each has a thread.
  template <class Step>
  void in_parallel(Step step) {
    std::vector<std::thread> threads;
    threads.reserve(own_.size());
    for (OwnTrial& own : own_) {
      if (own.failure || attempts_[own.attempt].has_failed) {
        continue;
      }
      const auto take = [&step, &own] {
        try {
          step(own);
        } catch (...) {
          own.failure = current_error();
        }
      };
      try {
        threads.push_back(start_thread("warpline-route", take));
      } catch (const std::exception&) {
        take();
      }
    }
    for (std::thread& thread : threads) {
      thread.join();
    }
  }

  void exchange_verdicts(PortMap& map) {
    ProbeVerdict ours{};
    for (std::size_t place = 0; place < own_.size(); ++place) {
      if (const std::optional<Error> failure = std::exchange(own_[place].failure, std::nullopt)) {
        if (ours.failed == 0) {
          std::string_view(failure->what()).copy(ours.reason.data(), ours.reason.size());
        }
        ours.failed |= std::uint64_t{1} << place;
      }
    }
    std::vector<ProbeVerdict> all(static_cast<std::size_t>(bootstrap_.size));
    bootstrap_.allgather(bytes_of(ours), std::as_writable_bytes(std::span(all)), deadline_);
    for (Attempt& attempt : attempts_) {
      for (const auto& [from, to] :
           {std::pair(attempt.first, attempt.second), std::pair(attempt.second, attempt.first)}) {
        const ProbeVerdict& verdict = all[static_cast<std::size_t>(from.at.rank)];
        if ((verdict.failed >> from.place & 1) != 0) {
          const bool is_first = std::cmp_equal(std::countr_zero(verdict.failed), from.place);
          map.note_failure({from.at, to.at}, std::string(is_first ? text_in(verdict.reason) : ""));
          attempt.has_failed = true;
        }
      }
    }
  }

  Bootstrap& bootstrap_;
  const Deadline& deadline_;
  std::vector<Attempt> attempts_;
  std::vector<OwnTrial> own_;
  std::size_t most_for_a_rank_ = 0;
};

}  // namespace

// A network timeout above its default raises the bound in step, while the comm can still be made.
Duration probe_patience(Duration network_timeout, Duration left) noexcept {
  const Duration most = std::max(kUsualProbePatience, std::min(network_timeout / 12, left / 4));
  return std::clamp(network_timeout, kLeastProbePatience, most);
}

void probe_ports(Bootstrap& bootstrap, NicLink* link, PortMap& map, Duration network_timeout,
                 const Deadline& deadline) {
  plan_trials(map, [&](std::span<const PortTrial> trials) {
    ProbeRound(bootstrap, trials, deadline)
        .run(link, probe_patience(network_timeout, deadline.left()), map);
  });
}

}  // namespace wpl
