// A relay lets a process that does not hold rank 0 make a comm's id. It is a thread of that
// process, to which every rank connects. Rank 0 makes a network id and leaves it there, the other
// ranks fetch it, and all then meet at rank 0 as usual.
#pragma once

#include <memory>

#include "bootstrap/bootstrap.hpp"

namespace wpl {

/// Returns where the new relay listens. It ends when it has served one comm.
[[nodiscard]] CommId start_relay(const Settings& settings);

/// `settings` must outlive the result.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_relay(const CommId& relay, int rank,
                                                              int size, const Settings& settings);

}  // namespace wpl
