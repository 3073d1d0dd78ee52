#pragma once

#include "core/comm.hpp"

namespace wpl {

/// Throws Error, on every rank that depends on one that is lost or late.
void barrier(Comm& comm, Duration timeout);

}  // namespace wpl
