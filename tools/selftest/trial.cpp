#include "selftest/trial.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <warpline/collectives.hpp>

#include "bench/work/pattern.hpp"

namespace warpline::selftest {
namespace {

/// More than any trial has.
constexpr std::uint64_t kMostRounds = 1024;

bool is_unchanged(const Counter& earlier, const Counter& now) {
  return earlier.peer == now.peer && std::string_view(earlier.path) == now.path &&
         earlier.sends == now.sends && earlier.receives == now.receives;
}

}  // namespace

Trial::Trial(const Context& owner, Comm& ring, const Transfer& what, Place& from, Place& to,
             std::uint64_t serial)
    : context(owner),
      comm(ring),
      transfer(what),
      source(from),
      destination(to),
      next((ring.rank() + 1) % ring.size()),
      previous((ring.rank() + ring.size() - 1) % ring.size()),
      out(from.slot(Place::kOut, what.bytes)),
      in(to.slot(Place::kIn, what.bytes)),
      round_(serial * kMostRounds) {}

std::uint64_t Trial::fill() {
  ++round_;
  std::vector<std::byte> pattern(out.size());
  bench::write_pattern(pattern, 0, number_of(comm.rank()));
  source.upload(out, pattern.data());
  return number_of(comm.rank());
}

std::uint64_t Trial::number_of(int rank) const {
  return round_ * static_cast<std::uint64_t>(comm.size()) + static_cast<std::uint64_t>(rank);
}

void Trial::check(Bytes landed, int rank) {
  std::vector<std::byte> found(landed.size());
  destination.download(found.data(), landed);
  bench::check_pattern(found, 0, number_of(rank));
}

void Trial::require(const std::string& why_not) {
  std::array<std::int32_t, 1> lacking{why_not.empty() ? 0 : 1};
  comm.run(allreduce(lacking));
  if (lacking[0] != 0) {
    throw Skipped{why_not};
  }
}

void Trial::begin() {
  comm.barrier();
  before_ = comm.counters();
}

void Trial::end(const PathInfo& foreseen) {
  for (const Counter& now : comm.counters()) {
    if (std::none_of(before_.begin(), before_.end(),
                     [&](const Counter& earlier) { return is_unchanged(earlier, now); })) {
      paths_.insert(now.path);
    }
  }
  if (paths_.empty() && !foreseen.path.empty()) {
    paths_.insert(foreseen.path);
  }
  if (foreseen.is_fallback) {
    remark("a fallback from " + foreseen.rejected.substr(foreseen.rejected.rfind('\n') + 1));
  }
  comm.barrier();
}

void Trial::remark(const std::string& text) { remarks_ += (remarks_.empty() ? "" : "; ") + text; }

void require_value(std::uint64_t found, std::uint64_t expected) {
  if (found != expected) {
    throw std::runtime_error("validation failed: a value is " + std::to_string(found) + ", not " +
                             std::to_string(expected));
  }
}

std::vector<Channel> make_channels(Trial& trial) {
  const std::array ends{End::send(trial.out, trial.next), End::recv(trial.in, trial.previous)};
  return Channel::create(trial.comm, ends);
}

}  // namespace warpline::selftest
