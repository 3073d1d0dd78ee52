// Chooses the algorithm of a collective's kernel, and its number of blocks. The choice depends
// only on what the ranks' signatures and workspaces agree on, so all make the same.
#pragma once

#include "coll/call.hpp"
#include "coll/device/workspace.hpp"

namespace wpl::coll {

/// What the choice needs to know of a rank and its GPU.
struct Placement {
  int rank;
  int size;
  unsigned gpu_blocks;            ///< The result of Launcher::most_blocks.
  std::uint64_t workspace_bytes;  ///< Where a workspace's pipelined area ends.
};

/// How many blocks a collective's kernel may have.
[[nodiscard]] unsigned most_blocks(const Placement& place) noexcept;

/// The blocks of a call that is pipelined, or that goes to the proxy.
[[nodiscard]] unsigned blocks_for(const Call& call, const Placement& place) noexcept;

/// Fills in all of the plan but its workspace. `blocks` is from blocks_for(), and a short
/// collective changes it. The plan's signature is 0 if the workspaces cannot take the call, as
/// for an all-to-all-v with no `lists`.
[[nodiscard]] WorkspacePlan select_algorithm(const Call& call, const Placement& place,
                                             unsigned& blocks, const PartLists* lists) noexcept;

}  // namespace wpl::coll
