#include "run/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "run/descriptor.hpp"
#include "run/report.hpp"

namespace warpline::tool {
namespace {

/// Room for 8192 threads, the most that Linux can be built for.
using Mask = std::array<cpu_set_t, 8192 / CPU_SETSIZE>;

std::vector<Threads> allowed_cores(const Mask& allowed) {
  std::vector<Threads> cores = discover_cores();
  for (Threads& core : cores) {
    std::erase_if(core, [&](unsigned thread) {
      return !CPU_ISSET_S(thread, sizeof allowed, allowed.data());
    });
  }
  std::erase_if(cores, [](const Threads& core) { return core.empty(); });
  return cores;
}

/// Halves the last of the widest cores, so that the low ranks keep whole ones longest.
void split_one(std::vector<Threads>& cores) {
  const auto widest =
      std::max_element(cores.rbegin(), cores.rend(),
                       [](const Threads& a, const Threads& b) { return a.size() < b.size(); });
  if (widest == cores.rend() || widest->size() < 2) {
    throw std::runtime_error("hwloc finds fewer hardware threads than the kernel allows");
  }
  const auto middle = widest->begin() + std::ssize(*widest) / 2;
  Threads second_half(middle, widest->end());
  widest->erase(middle, widest->end());
  cores.insert(widest.base(), std::move(second_half));
}

std::vector<Threads> divide(std::vector<Threads> cores, std::size_t ranks) {
  while (cores.size() < ranks) {
    split_one(cores);
  }
  std::vector<Threads> shares(ranks);
  for (std::size_t i = 0; i < cores.size(); ++i) {
    Threads& share = shares[i * ranks / cores.size()];
    share.insert(share.end(), cores[i].begin(), cores[i].end());
  }
  return shares;
}

}  // namespace

std::vector<Threads> share_cores(std::size_t ranks) {
  try {
    Mask allowed{};
    checked(sched_getaffinity(0, sizeof allowed, allowed.data()), "cannot read the affinity mask");
    const auto threads = static_cast<std::size_t>(CPU_COUNT_S(sizeof allowed, allowed.data()));
    if (ranks == 1 || ranks > threads) {
      return {};
    }
    return divide(allowed_cores(allowed), ranks);
  } catch (const std::runtime_error& error) {
    report("the ranks are not bound to cores: {}", error.what());
    return {};
  }
}

void bind_to(const Threads& threads) {
  Mask mask{};
  for (const unsigned thread : threads) {
    CPU_SET_S(thread, sizeof mask, mask.data());
  }
  sched_setaffinity(0, sizeof mask, mask.data());
}

}  // namespace warpline::tool
