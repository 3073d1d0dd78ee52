// Collectives.
#include "api/boundary.hpp"
#include "coll/allgather.hpp"
#include "coll/barrier.hpp"

namespace wpl {
namespace {

wpl_op_options checked_collective_options(const wpl_op_options* options) {
  const wpl_op_options checked = checked_op_options(options);
  if (checked.protocol != WPL_PROTOCOL_AUTO || checked.pieces != nullptr ||
      checked.piece_count != 0 || checked.queue != nullptr) {
    throw Error(WPL_ERR_INVALID, "a collective takes no `protocol`, `pieces` or `queue` option");
  }
  return checked;
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_barrier(wpl_comm* comm, const wpl_op_options* options) {
  return guarded("barrier", [&] {
    barrier(required(unwrap(comm), "comm"),
            checked_option_timeout(checked_collective_options(options).timeout_us));
    return WPL_OK;
  });
}

wpl_status wpl_allgather(wpl_comm* comm, const void* mine, void* all, size_t bytes,
                         const wpl_op_options* options) {
  return guarded("allgather", [&] {
    const wpl_op_options how = checked_collective_options(options);
    allgather(required(unwrap(comm), "comm"), mine, all, bytes, how.memory,
              checked_option_timeout(how.timeout_us));
    return WPL_OK;
  });
}
