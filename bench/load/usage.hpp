#pragma once

namespace load {

/// What the calling process holds.
struct Usage {
  [[nodiscard]] static Usage now();

  double memory_kib;  ///< Resident. Each shared page is divided among those that map it.
  double page_tables_kib;
  double heap_kib;  ///< In use, from malloc.
  long descriptors;
  long mappings;
  long threads;
};

}  // namespace load
