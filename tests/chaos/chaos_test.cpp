// Random traffic, checked against its script, while ranks are killed, stopped and aborted and their
// links are cut. CHAOS_FAULTS says how many faults each test waits for, and CHAOS_SEED where it
// starts. A seed repeats a job's script, but not its timing.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "chaos/player.hpp"
#include "harness/hosts.hpp"

namespace suite::chaos {
namespace {

long from_environment(const char* name, long otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::stol(text) : otherwise;
}

template <class Value>
class Shared {
 public:
  Value& operator*() const { return *value_; }

 private:
  Pages pages_{sizeof(Value), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS};
  Value* value_ = new (pages_.data()) Value{};
};

struct Books {
  std::array<Ledger, kMostEras> ledgers;
  std::array<std::atomic<int>, kMostRanks> eras_ended;
};

void play_script(Rank& self, const Script& script, const Theatre& theatre, Books& books,
                 Tally& tally) {
  const std::unique_ptr<AppStream> app_stream =
      theatre.gpu != Gpu::kNone ? AppStream::make() : nullptr;
  for (int number = 0; const Era& era : script.eras) {
    const auto part = std::ranges::find(era.parts, self.rank(), &Era::Part::member);
    const auto rank = static_cast<int>(part - era.parts.begin());
    const Step step(self, fmt::format("era {} as {}, {}", number, rank, part->settings));
    Ledger& ledger = books.ledgers.at(number);
    for (const Era::Part& other : era.parts) {
      sleep_until([&] { return books.eras_ended.at(other.member) >= number; });
    }
    Player(era, rank, theatre, app_stream.get(), ledger, tally).play(self);
    if (part->exits || (part->fault && part->fault->kind == Fault::kKill)) {
      die();  // Its time did not come, so this one does not count.
    }
    books.eras_ended.at(self.rank()) = ++number;
  }
}

void run_script(std::uint64_t seed, const Theatre& theatre, Tally& tally) {
  SCOPED_TRACE(fmt::format("CHAOS_SEED={}", seed));
  const Script script(seed, theatre);
  const Shared<Books> books;
  const Job job{.ranks = script.ranks,
                .gpu = theatre.gpu,
                .connected = false,
                .victims = script.victims,
                .deadline = 100s};
  const Body body = [&](Rank& self) { play_script(self, script, theatre, *books, tally); };
  if (!theatre.has_two_hosts) {
    run(job, body);
    return;
  }
  std::vector<int> placement;
  for (int rank = 0; rank < script.ranks; ++rank) {
    placement.push_back(rank % 2);
  }
  on_cabled_hosts([&](const Hosts& hosts) {
    // Else a search for an unplugged host goes on, and fails a call that is made once it is back.
    for (const int host : {0, 1}) {
      hosts.shell(host, "echo 1 >/proc/sys/net/ipv4/conf/eth0/arp_notify || true");
    }
    hosts.run(placement, job, body);
  });
}

long count_faults(const Tally& tally) {
  return std::accumulate(tally.faults.begin(), tally.faults.end(), 0L);
}

void print(const Tally& tally, long jobs) {
  const auto row = [](std::string_view title, const auto& cells) {
    fmt::print("{:<18}", title);
    for (const auto& cell : cells) {
      fmt::print("{:>8}", +cell);
    }
    fmt::print("\n");
  };
  fmt::print("{} faults in {} jobs; {} results were right and {} calls failed with a cause\n",
             count_faults(tally), jobs, +tally.successes, +tally.failures);
  fmt::print("{} ranks were away, {} only sent, and {} exited without closing\n", +tally.absences,
             +tally.outstays, +tally.exits);
  fmt::print("{} batches of exchanges began with the GPUs matching them\n", +tally.offloads);
  row("", kFaultNames);
  row("all", tally.faults);
  for (int doing = 0; doing < kDoings; ++doing) {
    row(kDoingNames.at(doing), tally.faults_while.at(doing));
  }
}

void run_chaos(const Theatre& theatre, long usual_faults) {
  const long faults = from_environment("CHAOS_FAULTS", is_slow() ? usual_faults / 4 : usual_faults);
  const long first_seed = from_environment("CHAOS_SEED", 1);
  const Shared<Tally> tally;
  long jobs = 0;
  while (count_faults(*tally) < faults && !testing::Test::HasFailure()) {
    run_script(first_seed + jobs++, theatre, *tally);
    if (testing::Test::IsSkipped()) {
      return;
    }
    ASSERT_LE(jobs, 10 + 2 * faults) << "the faults do not land";
  }
  EXPECT_GT((*tally).successes, 0);
  print(*tally, jobs);
}

TEST(Chaos, InHostMemory) { run_chaos({}, 200); }
TEST(Chaos, OnTheTestAccelerator) { run_chaos({.gpu = Gpu::kDouble}, 40); }
TEST(Chaos, OnTwoHosts) { run_chaos({.has_two_hosts = true}, 20); }
TEST(Chaos, OnCuda) { run_chaos({.gpu = Gpu::kCuda}, 20); }

}  // namespace
}  // namespace suite::chaos
