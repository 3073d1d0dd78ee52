// How ranks find each other before they have a link.
#pragma once

#include <warpline/warpline.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/deadline.hpp"
#include "sys/secret.hpp"

namespace wpl {

inline constexpr int kMostRanks = 1024;

class Bootstrap {
 public:
  /// Refuses a rank or a size that is out of range.
  Bootstrap(int own_rank, int ranks);
  virtual ~Bootstrap() = default;

  /// `all` holds `size` times the bytes of `mine`. Called once. Throws Error.
  virtual void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                         const Deadline& deadline) = 0;

  const int rank;
  const int size;
};

/// What a wpl_comm_id holds.
struct CommId {
  Secret name;  ///< Visible to other users of the machine.
  Secret password;

  [[nodiscard]] static CommId create();
  [[nodiscard]] static CommId parse(std::string_view text);
  [[nodiscard]] std::string text() const;
};

/// The ranks meet at a socket on which rank 0 listens.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_id(const CommId& id, int rank, int size);

[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_allgather(wpl_allgather_fn allgather,
                                                                  void* user, int rank, int size);

/// The job that the launcher describes, or this process alone.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_environment();

}  // namespace wpl
