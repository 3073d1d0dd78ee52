// The dissemination barrier: in round k each rank signals the one 2^k above it.
#include "coll/barrier.hpp"

#include <array>

#include "coll/collective.hpp"

namespace wpl {
namespace {

/// A rank that has failed goes on signalling, with the bad news, since others wait for it rather
/// than for the cause. Good news is an empty message.
struct BadNews {
  wpl_status status = WPL_OK;
  std::array<char, 252> text{};
};
static_assert(sizeof(BadNews) == 256);

Buffer buffer_of(BadNews& news, std::size_t bytes) {
  return {reinterpret_cast<std::byte*>(&news), bytes, kHost, {}};
}

void record(BadNews& news, const Error& error) {
  news.status = error.status();
  std::string_view(error.what()).copy(news.text.data(), news.text.size() - 1);
}

}  // namespace

void barrier(Comm& comm, Duration timeout) {
  BadNews ours;
  BadNews theirs;
  Collective collective(comm, timeout);
  const int size = comm.size();
  if (const Comm::Pass pass(comm); comm.peer(comm.rank()).loss) {
    throw Error(*comm.peer(comm.rank()).loss);
  }
  for (int distance = 1; distance < size; distance *= 2) {
    const int source = (comm.rank() + size - distance) % size;
    const bool failed = ours.status != WPL_OK;
    const std::size_t sent =
        collective.send((comm.rank() + distance) % size, buffer_of(ours, failed ? sizeof ours : 0));
    // Whether the signal could be delivered matters only to its receiver.
    static_cast<void>(collective.wait(sent));
    if (failed) {
      continue;
    }
    const Collective::Outcome heard =
        collective.wait(collective.receive(source, buffer_of(theirs, sizeof theirs)));
    if (heard.failure && heard.failure->status() != WPL_ERR_TRUNCATED) {
      record(ours, *heard.failure);
    } else if (heard.message_bytes == sizeof theirs && theirs.status < 0) {
      ours = theirs;
      ours.text.back() = '\0';
    } else if (heard.message_bytes != 0) {
      record(ours, Error(WPL_ERR_INVALID, "rank {} called another collective", source));
    }
  }
  if (ours.status != WPL_OK) {
    throw Error(ours.status, "{}", ours.text.data());
  }
}

}  // namespace wpl
