#pragma once

namespace load {

/// What the calling process holds.
struct Usage {
  [[nodiscard]] static Usage now();

  double memory_kib;  ///< Resident, without code. A shared page is divided among its users.
  double page_tables_kib;
  double heap_kib;  ///< In use, from malloc.
  long descriptors;
  long mappings;
  long threads;
};

}  // namespace load
