#include "bench/work/host_arena.hpp"

#include <sys/mman.h>

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

namespace warpline::bench {

HostArena::HostArena(std::size_t bytes) {
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (address == MAP_FAILED) {
    const int reason = errno;
    throw std::system_error(reason, std::generic_category(),
                            "cannot allocate " + std::to_string(bytes) + " bytes of host memory");
  }
  memory_ = {static_cast<std::byte*>(address), bytes};
}

HostArena::~HostArena() { munmap(memory_.data(), memory_.size()); }

void HostArena::report_corruption(std::size_t bytes, std::uint64_t number) {
  throw std::runtime_error("validation failed: message " + std::to_string(number) + " of " +
                           std::to_string(bytes) + " bytes is not what was sent");
}

}  // namespace warpline::bench
