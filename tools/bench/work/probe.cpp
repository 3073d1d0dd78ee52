#include "bench/work/probe.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "bench/work/clock.hpp"

namespace warpline::bench {
namespace {

constexpr std::size_t kMappedBytes = 4096;

// The fastest of several short bursts counts, since an interrupt can only slow one down.
constexpr std::uint64_t kBursts = 5;
constexpr std::uint64_t kTrips = 128;
constexpr std::uint64_t kValuesPerBurst = 2 * kTrips;

/// Thirty times what a probe needs. It runs out when the two ranks share a core, or one has died.
constexpr double kPatienceS = 0.01;
constexpr unsigned kSpinsPerClockRead = 1 << 14;

}  // namespace

SharedLine::~SharedLine() {
  unlink();
  if (word_ != nullptr) {
    munmap(word_, kMappedBytes);
  }
}

std::string SharedLine::create() {
  const std::string name =
      "/warpline-probe-" + std::to_string(getpid()) + "-" + std::to_string(std::random_device()());
  const int fd = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (fd < 0) {
    return {};
  }
  created_name_ = name;
  if (posix_fallocate(fd, 0, kMappedBytes) == 0) {
    map(fd);
  }
  close(fd);
  return word_ != nullptr ? name : std::string();
}

void SharedLine::open(const std::string& name) {
  const int fd = shm_open(name.c_str(), O_RDWR, 0);
  if (fd >= 0) {
    map(fd);
    close(fd);
  }
}

void SharedLine::unlink() {
  if (!created_name_.empty()) {
    shm_unlink(created_name_.c_str());
    created_name_.clear();
  }
}

void SharedLine::map(int fd) {
  void* const address = mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address != MAP_FAILED) {
    word_ = static_cast<std::atomic<std::uint64_t>*>(address);
  }
}

std::optional<double> SharedLine::bounce_ns(bool leads) {
  if (word_ == nullptr) {
    return std::nullopt;
  }
  // Each call has values of its own, so one that gave up does not confuse the next.
  const std::uint64_t first = 1 + calls_++ * kBursts * kValuesPerBurst;
  const double deadline_s = now_s() + kPatienceS;
  std::optional<double> fastest_ns;
  for (std::uint64_t burst = 0; burst < kBursts; ++burst) {
    const double start_s = now_s();
    if (!bounce(leads, first + burst * kValuesPerBurst, deadline_s)) {
      break;
    }
    const double one_way_ns = (now_s() - start_s) * 1e9 / kValuesPerBurst;
    fastest_ns = std::min(one_way_ns, fastest_ns.value_or(one_way_ns));
  }
  return fastest_ns;
}

// The word guards no other memory, so relaxed order is enough.
bool SharedLine::bounce(bool leads, std::uint64_t first, double deadline_s) {
  for (std::uint64_t ping = first; ping < first + kValuesPerBurst; ping += 2) {
    const std::uint64_t pong = ping + 1;
    if (leads) {
      word_->store(ping, std::memory_order_relaxed);
    }
    if (!await(leads ? pong : ping, deadline_s)) {
      return false;
    }
    if (!leads) {
      word_->store(pong, std::memory_order_relaxed);
    }
  }
  return true;
}

bool SharedLine::await(std::uint64_t value, double deadline_s) const {
  for (unsigned spins = 1; word_->load(std::memory_order_relaxed) != value; ++spins) {
    if (spins % kSpinsPerClockRead == 0 && now_s() > deadline_s) {
      return false;
    }
  }
  return true;
}

}  // namespace warpline::bench
