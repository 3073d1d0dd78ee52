#include "core/wireup/reachability.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/bytes.hpp"

namespace wpl {
namespace {

/// These bound the wait for a route, and again for an answer. ARP takes a second for each attempt.
constexpr Duration kLeastProbePatience = std::chrono::seconds(1);
constexpr Duration kUsualProbePatience = std::chrono::seconds(5);

/// What each rank tells the others after each step. It goes on the wire.
struct ProbeVerdict {
  std::array<char, 384> obstacle;  ///< It is empty if the step went well.
};
static_assert(sizeof(ProbeVerdict) == 384);

/// One rank's part in the probing. Its exchanges throw Error, and what its NIC throws is a verdict.
class ProbeRun {
 public:
  ProbeRun(Bootstrap& bootstrap, const NetworkInfos& network, std::span<const int> machines,
           const Deadline& deadline)
      : bootstrap_(bootstrap), network_(network), deadline_(deadline) {
    std::vector<std::size_t> counts(machines.size());
    for (const auto& [first, second] : pairs_to_probe(machines)) {
      const std::size_t at_first = counts[static_cast<std::size_t>(first)]++;
      const std::size_t at_second = counts[static_cast<std::size_t>(second)]++;
      if (first == bootstrap.rank) {
        partners_.push_back({second, at_second});
      } else if (second == bootstrap.rank) {
        partners_.push_back({first, at_first});
      }
    }
    most_partners_ = std::ranges::max(counts);
  }

  // The exchange that ends a step also keeps a rank from pinging a QP that is not connected yet,
  // and from destroying one that is still being pinged.
  [[nodiscard]] std::optional<Error> run(NicLink& link, Duration patience) {
    std::unique_ptr<PortProbe> probe;
    std::vector<PortProbe::Address> ours(most_partners_);
    for_each_partner([&](std::size_t index) {
      if (!probe) {
        probe = link.make_probe(patience);
      }
      ours[index] = probe->add();
    });
    std::vector<PortProbe::Address> all(most_partners_ * static_cast<std::size_t>(bootstrap_.size));
    bootstrap_.allgather(std::as_bytes(std::span(ours)), std::as_writable_bytes(std::span(all)),
                         deadline_);
    const Deadline give_up(patience);
    for_each_partner([&](std::size_t index) {
      const Partner& partner = partners_[index];
      const PortProbe::Address& theirs =
          all[static_cast<std::size_t>(partner.rank) * most_partners_ + partner.index];
      if (theirs != PortProbe::Address{}) {  // Otherwise the partner has failed, and will say why.
        probe->connect(index, theirs, give_up);
      }
    });
    if (std::optional<Error> obstacle = exchange_verdicts()) {
      return obstacle;
    }
    for_each_partner([&](std::size_t index) { probe->ping(index); });
    return exchange_verdicts();
  }

 private:
  struct Partner {
    int rank;
    std::size_t index;  ///< Our place among its partners.
  };

  /// Does nothing more after the first failure, which becomes this rank's verdict.
  template <class Step>
  void for_each_partner(Step step) {
    for (std::size_t index = 0; index < partners_.size() && verdict_.obstacle[0] == 0; ++index) {
      try {
        step(index);
      } catch (const Error& error) {
        const int peer = partners_[index].rank;
        fmt::format_to_n(verdict_.obstacle.data(), verdict_.obstacle.size(),
                         "rank {}'s port {} does not reach rank {}'s port {}: {}", bootstrap_.rank,
                         network_.port_of(bootstrap_.rank), peer, network_.port_of(peer),
                         error.what());
      }
    }
  }

  [[nodiscard]] std::optional<Error> exchange_verdicts() {
    std::vector<ProbeVerdict> all(static_cast<std::size_t>(bootstrap_.size));
    bootstrap_.allgather(bytes_of(verdict_), std::as_writable_bytes(std::span(all)), deadline_);
    for (const auto& [text] : all) {
      if (text[0] != 0) {
        return Error(WPL_ERR_UNSUPPORTED, "{}; WARPLINE_NIC can name ports of one network",
                     std::string_view(text.data(), ::strnlen(text.data(), text.size())));
      }
    }
    return std::nullopt;
  }

  Bootstrap& bootstrap_;
  const NetworkInfos& network_;
  const Deadline& deadline_;
  std::vector<Partner> partners_;
  std::size_t most_partners_ = 0;
  ProbeVerdict verdict_{};
};

}  // namespace

// Each rank is paired with the one in its place on the machine before, which tries each rail along
// its length. The first machine's ranks are paired one place back on the second, which joins the
// rails.
std::vector<std::pair<int, int>> pairs_to_probe(std::span<const int> machines) {
  std::map<int, std::vector<int>> by_machine;
  for (int rank = 0; const int machine : machines) {
    by_machine[machine].push_back(rank++);
  }
  std::vector<std::pair<int, int>> pairs;
  const std::vector<int>& first = by_machine.begin()->second;
  const std::vector<int>& second = std::next(by_machine.begin())->second;
  for (std::size_t place = 1; place < first.size(); ++place) {
    pairs.emplace_back(first[place], second[(place - 1) % second.size()]);
  }
  const std::vector<int>* before = nullptr;
  for (const auto& [machine, ranks] : by_machine) {
    for (std::size_t place = 0; before != nullptr && place < ranks.size(); ++place) {
      pairs.emplace_back(ranks[place], (*before)[place % before->size()]);
    }
    before = &ranks;
  }
  return pairs;
}

std::optional<Error> find_unreachable_ports(Bootstrap& bootstrap, NicLink& link,
                                            const NetworkInfos& network,
                                            std::span<const int> machines, Duration network_timeout,
                                            const Deadline& deadline) {
  // A network timeout above its default raises the bound in step, while the comm can still be made.
  const Duration most =
      std::max(kUsualProbePatience, std::min(network_timeout / 12, deadline.left() / 4));
  return ProbeRun(bootstrap, network, machines, deadline)
      .run(link, std::clamp(network_timeout, kLeastProbePatience, most));
}

}  // namespace wpl
