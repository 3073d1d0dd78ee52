#pragma once

#include "core/comm.hpp"

namespace wpl {

/// Throws Error.
void allgather(Comm& comm, const void* mine, void* all, std::size_t bytes, wpl_memory memory,
               Duration timeout);

}  // namespace wpl
