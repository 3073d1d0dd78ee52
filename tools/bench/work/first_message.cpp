#include "bench/work/first_message.hpp"

#include <cstdio>
#include <memory>
#include <stdexcept>

namespace warpline::bench {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

// It sums smaps because the kernel's running totals may lag by many pages. It avoids iostreams,
// whose set-up would itself be counted.
std::size_t resident_bytes() {
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen("/proc/self/smaps", "re"));
  if (!file) {
    throw std::runtime_error("cannot read /proc/self/smaps to find the resident memory");
  }
  std::size_t total_kib = 0;
  char line[256];
  while (std::fgets(line, sizeof line, file.get()) != nullptr) {
    std::size_t kib = 0;
    if (std::sscanf(line, "Rss: %zu", &kib) == 1) {
      total_kib += kib;
    }
  }
  return total_kib * 1024;
}

}  // namespace warpline::bench
