// How ranks find each other before they have a link.
#pragma once

#include <warpline/warpline.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/deadline.hpp"
#include "sys/network.hpp"
#include "sys/secret.hpp"

namespace wpl {

inline constexpr int kMostRanks = 65536;

class Bootstrap {
 public:
  /// Refuses a rank or a size that is out of range.
  Bootstrap(int own_rank, int ranks);
  virtual ~Bootstrap() = default;

  /// `all` holds `size` times the bytes of `mine`. Throws Error.
  virtual void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                         const Deadline& deadline) = 0;

  const int rank;
  const int size;
};

/// What a wpl_comm_id holds.
struct CommId {
  Secret name;  ///< Visible to other users of the machine.
  Secret password;

  /// Where rank 0 listens. With none, it is on a Unix socket that `name` names.
  std::vector<Endpoint> endpoints;

  /// For ranks on this machine.
  [[nodiscard]] static CommId create();

  /// For ranks anywhere. This process listens from now on, and must hold rank 0.
  [[nodiscard]] static CommId create_listening(std::span<const std::string> interfaces);

  [[nodiscard]] static CommId parse(std::string_view text);
  [[nodiscard]] std::string text() const;
};

[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_id(const CommId& id, int rank, int size);

/// The ranks meet at rank 0, which has `listener` if the id has endpoints. If it may not be
/// listening yet, the others keep calling.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_at_rank_0(const CommId& id, int rank, int size,
                                                             Fd listener, bool keep_calling);

[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_pmix();

[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_allgather(wpl_allgather_fn allgather,
                                                                  void* user, int rank, int size);

/// The job that the launcher describes, or this process alone.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_environment();

}  // namespace wpl
