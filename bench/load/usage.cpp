#include "usage.hpp"

#include <malloc.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

#include "load.hpp"

namespace load {
namespace {

double read_field(const char* path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) {
      return std::stod(line.substr(name.size()));
    }
  }
  throw std::runtime_error(std::string(path) + " has no " + name);
}

long count_entries(const char* path) {
  return std::distance(std::filesystem::directory_iterator(path), {});
}

}  // namespace

Usage Usage::now() {
  constexpr const char* kRollup = "/proc/self/smaps_rollup";
  const struct mallinfo2 heap = mallinfo2();
  std::ifstream maps("/proc/self/maps");
  return {.memory_kib = read_field(kRollup, "Pss_Anon:") + read_field(kRollup, "Pss_Shmem:"),
          .page_tables_kib = read_field("/proc/self/status", "VmPTE:"),
          .heap_kib = static_cast<double>(heap.uordblks + heap.hblkhd) / 1024,
          .descriptors = count_entries("/proc/self/fd"),
          .mappings = std::count(std::istreambuf_iterator<char>(maps), {}, '\n'),
          .threads = count_entries("/proc/self/task")};
}

}  // namespace load
