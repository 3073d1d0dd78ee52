// Connects every pair of ranks on a machine, and has them exchange their segments.
#pragma once

#include <sys/types.h>

#include <span>
#include <vector>

#include "base/deadline.hpp"
#include "sys/fd.hpp"
#include "sys/secret.hpp"
#include "sys/shared_memory.hpp"

namespace wpl::shm {

/// How to reach a rank. It travels through the bootstrap, so only the comm's ranks see it.
struct Address {
  Secret name;
  Secret password;
};
static_assert(sizeof(Address) == 32);

/// A rank that shares our memory. Lanes and segments go by its place in the list of those.
struct Member {
  int rank;
  Address address;
};

struct Neighbour {
  int rank = 0;
  SharedMapping segment;
  Fd socket;  ///< The doorbell, and by closing, the news of the peer's end. None for ourselves.
  Fd process_watch;  ///< The same news when a forked child keeps the socket open. May be none.
  pid_t process = 0;
};

class Mesh {
 public:
  /// Listens, so that the address can be published.
  Mesh();

  [[nodiscard]] const Address& address() const noexcept { return address_; }

  /// Returns a Neighbour for each member, ourselves included.
  [[nodiscard]] std::vector<Neighbour> connect(int rank, std::span<const Member> members,
                                               const Deadline& deadline) &&;

 private:
  Address address_;
  Fd listener_;
};

}  // namespace wpl::shm
