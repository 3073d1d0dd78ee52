// Chooses the algorithm of a collective on a stream, and its number of blocks. The choice depends
// only on what the ranks' signatures and workspaces agree on, so all make the same.
#pragma once

#include "coll/call.hpp"
#include "coll/device/workspace.hpp"
#include "gpu/port.hpp"

namespace wpl::coll {

/// How many blocks a collective's kernel may have.
[[nodiscard]] unsigned most_blocks(const Port& port) noexcept;

/// The blocks of a call that is pipelined, or that goes to the proxy.
[[nodiscard]] unsigned blocks_for(const Call& call, const Port& port) noexcept;

/// Fills in all of the plan but its workspace. `blocks` is from blocks_for(), and a short
/// collective changes it. The plan's signature is 0 if the workspaces cannot take the call.
[[nodiscard]] WorkspacePlan select_algorithm(const Call& call, const Port& port,
                                             unsigned& blocks) noexcept;

}  // namespace wpl::coll
