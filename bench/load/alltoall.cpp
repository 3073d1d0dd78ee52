#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <span>

#include "load.hpp"
#include "usage.hpp"

namespace load {
namespace {

/// Unlike the heap's, these pages are gone afterwards, and are not taken for the library's.
class Pages {
 public:
  explicit Pages(std::size_t length)
      : bytes(static_cast<std::uint8_t*>(mmap(nullptr, length, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
              length) {
    require(bytes.data() != MAP_FAILED, "there is no memory for the buffers");
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { munmap(bytes.data(), bytes.size()); }

  const std::span<std::uint8_t> bytes;
};

}  // namespace

void alltoall(std::size_t part_bytes) {
  constexpr int kRounds = 3;
  require(part_bytes != 0, "a part must have a byte or more");
  const Usage before = Usage::now();
  const Clock::time_point start = Clock::now();
  warpline::Comm comm = warpline::Comm::world();
  comm.barrier();
  const double joining_s = seconds_since(start);
  const auto size = static_cast<std::size_t>(comm.size());
  const auto rank = static_cast<std::size_t>(comm.rank());
  double exchange_s = 0;
  for (int round = 0; round < kRounds; ++round) {
    const auto mark = [&](std::size_t from, std::size_t to) {
      return static_cast<std::uint8_t>(from * 7 + to * 3 + round);
    };
    const Pages buffers(2 * size * part_bytes);
    const std::span out = buffers.bytes.first(size * part_bytes);
    const std::span in = buffers.bytes.last(size * part_bytes);
    for (std::size_t peer = 0; peer < size; ++peer) {
      std::fill_n(&out[peer * part_bytes], part_bytes, mark(rank, peer));
    }
    comm.barrier();
    const Clock::time_point begun = Clock::now();
    comm.run(warpline::alltoall(out, in));
    comm.barrier();
    exchange_s = seconds_since(begun);
    for (std::size_t peer = 0; peer < size; ++peer) {
      const auto part = in.subspan(peer * part_bytes, part_bytes);
      require(std::ranges::count(part, mark(peer, rank)) == std::ssize(part), "a part is wrong");
    }
  }
  comm.barrier();
  const Usage after = Usage::now();
  std::array means{after.memory_kib - before.memory_kib,
                   after.page_tables_kib - before.page_tables_kib};
  std::array most{means[0]};
  comm.run(warpline::allreduce(means, warpline::Reduction::kAverage));
  comm.run(warpline::allreduce(most, warpline::Reduction::kMax));
  if (rank == 0) {
    fmt::print(
        "{:4} ranks, parts of {:6} B: {:5.0f} KiB a rank (most {:5.0f}), {:5.0f} KiB of page "
        "tables, {:4} fds; joining {:.3f} s, an exchange {:.4f} s\n",
        size, part_bytes, means[0], most[0], means[1], after.descriptors - before.descriptors,
        joining_s, exchange_s);
  }
}

}  // namespace load
