// The direct allgather: each rank sends its part to every rank, so it works in any kind of memory
// and no rank depends on another's success.
#include "coll/allgather.hpp"

#include "coll/collective.hpp"

namespace wpl {
namespace {

Buffer part_of(const Buffer& whole, int rank, std::size_t bytes) {
  Buffer part = whole;
  part.data += static_cast<std::size_t>(rank) * bytes;
  part.bytes = bytes;
  if (!part.plain()) {
    part.pieces.front().data = part.data;
    part.pieces.front().bytes = bytes;
  }
  return part;
}

}  // namespace

void allgather(Comm& comm, const void* mine, void* all, std::size_t bytes, wpl_memory memory,
               Duration timeout) {
  const int size = comm.size();
  Buffer from;
  Buffer to;
  {
    const Comm::Pass pass(comm);
    from = comm.locator().locate(mine, bytes, Access::kRead, memory);
    to = comm.locator().locate(all, bytes * static_cast<std::size_t>(size), Access::kWrite, memory);
  }
  const bool in_place = bytes != 0 && from.data == part_of(to, comm.rank(), bytes).data;

  struct Exchange {
    int source;
    std::size_t receive;
    std::size_t send;
  };
  std::vector<Exchange> exchanges;
  Collective collective(comm, timeout);
  for (int distance = in_place ? 1 : 0; distance < size; ++distance) {
    const int source = (comm.rank() + size - distance) % size;
    exchanges.push_back({source, collective.receive(source, part_of(to, source, bytes)),
                         collective.send((comm.rank() + distance) % size, from)});
  }

  // Every message is seen through, even after a failure, because the other ranks wait for ours.
  std::optional<Error> failure;
  for (const Exchange& exchange : exchanges) {
    Collective::Outcome received = collective.wait(exchange.receive);
    const bool arrived = !received.failure || received.failure->status() == WPL_ERR_TRUNCATED;
    if (arrived && received.message_bytes != bytes) {
      received.failure = Error(WPL_ERR_INVALID, "rank {} gave {} bytes, and rank {} gave {}",
                               exchange.source, received.message_bytes, comm.rank(), bytes);
    }
    const Collective::Outcome sent = collective.wait(exchange.send);
    if (!failure) {
      failure = received.failure ? received.failure : sent.failure;
    }
  }
  if (failure) {
    throw Error(*failure);
  }
}

}  // namespace wpl
