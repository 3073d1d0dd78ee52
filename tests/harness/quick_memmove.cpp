// The sanitizer's memmove copies a byte at a time, and every copy of a vector calls it. Its memcpy
// makes the same checks at full speed. The linker sends the suite's calls here.
#include <cstdint>
#include <cstring>

extern "C" {

// NOLINTBEGIN(readability-identifier-naming): the linker chooses these names.
void* __real_memmove(void* to, const void* from, std::size_t bytes);

void* __wrap_memmove(void* to, const void* from, std::size_t bytes) {
  const std::uintptr_t ahead =
      reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  const bool is_apart = bytes != 0 && ahead >= bytes && -ahead >= bytes;
  return is_apart ? std::memcpy(to, from, bytes) : __real_memmove(to, from, bytes);
}
// NOLINTEND(readability-identifier-naming)
}
