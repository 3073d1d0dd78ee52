#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <random>
#include <vector>
#include <warpline/stream.hpp>

#include "load.hpp"
#include "usage.hpp"

namespace load {
namespace {

constexpr std::size_t kLongestBytes = 1 << 20;

/// Every rank draws the same numbers, and talks to its neighbours in a ring.
class Traffic {
 public:
  void run_on(warpline::Comm& comm, const warpline::Context& context) {
    for (int turn = 0; turn < 4; ++turn) {
      send_messages(comm);
      reduce(comm);
    }
    use_window(comm, context);
    fire_channels(comm);
    give_up(comm);
  }

  [[nodiscard]] std::size_t below(std::size_t limit) { return random_() % limit; }

 private:
  static int next(const warpline::Comm& comm) { return (comm.rank() + 1) % comm.size(); }
  static int previous(const warpline::Comm& comm) {
    return (comm.rank() + comm.size() - 1) % comm.size();
  }

  /// Gives both buffers a new length, and `out_` new contents.
  void refill() {
    const std::size_t bytes = 1 + below(kLongestBytes >> below(18));
    out_.assign(bytes, static_cast<char>(1 + below(100)));
    in_.assign(bytes, 0);
  }

  void send_messages(warpline::Comm& comm) {
    refill();
    const warpline::Tag tag = random_() >> 1;
    warpline::Queue queue;
    comm.isend(out_, next(comm), tag, queue, nullptr);
    comm.recv(in_, below(2) == 0 ? warpline::kAnySource : previous(comm), tag);
    std::array<warpline::Completion, 1> sent{};
    require(queue.wait(sent)[0].status == WPL_OK && in_ == out_, "a message is wrong");
  }

  void reduce(warpline::Comm& comm) {
    std::vector<std::int32_t> ones(1 + below(100'000 >> below(16)), 1);
    comm.run(warpline::allreduce(ones));
    require(std::ranges::count(ones, comm.size()) == std::ssize(ones), "a sum is wrong");
  }

  void use_window(warpline::Comm& comm, const warpline::Context& context) {
    refill();
    std::vector<char> own(out_.size());
    const warpline::Region region =
        below(2) == 0 ? warpline::Region::allocate(own.size(), {.context = &context})
                      : warpline::Region(own, {.context = &context});
    warpline::Window window(comm, &region);
    window.iput(out_, next(comm), 0).wait();
    window.iget(in_, next(comm), 0).wait();
    require(in_ == out_, "a get is wrong");
    comm.barrier();
  }

  void fire_channels(warpline::Comm& comm) {
    refill();
    const std::array ends{warpline::End::send(out_, next(comm)),
                          warpline::End::recv(in_, previous(comm))};
    std::vector<warpline::Channel> channels = warpline::Channel::create(comm, ends);
    warpline::Request sent = channels[0].start();
    channels[1].start().wait();
    sent.wait();
    require(in_ == out_, "a firing is wrong");
    comm.barrier();
  }

  /// Failures must leave nothing behind either.
  void give_up(warpline::Comm& comm) {
    refill();
    const warpline::Request abandoned = comm.irecv(in_, previous(comm), random_() >> 1);
    const warpline::Request withdrawn =
        comm.isend(out_, next(comm), random_() >> 1, {.protocol = warpline::Protocol::kDirect});
    comm.barrier();
  }

  std::mt19937_64 random_{1};
  std::vector<char> out_;
  std::vector<char> in_;
};

void print_usage(double seconds, std::uint64_t laps) {
  const Usage usage = Usage::now();
  fmt::print("{:7.0f} {:9} {:10.0f} {:9.0f} {:4} {:8} {:7}\n", seconds, laps, usage.memory_kib,
             usage.heap_kib, usage.descriptors, usage.mappings, usage.threads);
  std::fflush(stdout);
}

}  // namespace

void soak(std::size_t seconds) {
  constexpr int kReports = 15;
  const std::array contexts{warpline::Context(""), warpline::Context("transport = tcp")};
  std::array lasting{warpline::Comm::world({.context = &contexts[0]}),
                     warpline::Comm::world({.context = &contexts[1]})};
  require(lasting[0].size() > 1, "it takes two ranks or more");
  const bool reports = lasting[0].rank() == 0;
  if (reports) {
    fmt::print("seconds      laps memory_KiB  heap_KiB  fds mappings threads\n");
  }
  Traffic traffic;
  const Clock::time_point start = Clock::now();
  std::uint64_t laps = 0;
  for (int report = 1; report <= kReports; ++laps) {
    const std::size_t which = traffic.below(contexts.size());
    traffic.run_on(lasting.at(which), contexts.at(which));
    if (traffic.below(4) == 0) {
      const warpline::Context passing(which == 0 ? "" : "transport = tcp");
      warpline::Comm comm = warpline::Comm::world({.context = &passing});
      traffic.run_on(comm, passing);
    } else {
      warpline::Comm part = lasting.at(which).split(0).value();
      traffic.run_on(part, contexts.at(which));
    }
    std::array elapsed{seconds_since(start)};
    lasting[0].run(warpline::allreduce(elapsed, warpline::Reduction::kMax));
    if (elapsed[0] * kReports >= static_cast<double>(seconds) * report) {
      ++report;
      if (reports) {
        print_usage(elapsed[0], laps + 1);
      }
    }
  }
}

}  // namespace load
