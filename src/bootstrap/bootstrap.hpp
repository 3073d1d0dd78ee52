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
#include "base/settings.hpp"
#include "sys/network.hpp"
#include "sys/secret.hpp"
#include "sys/stdio_guard.hpp"

namespace wpl {

inline constexpr int kMostRanks = 65536;

/// An out-of-band allgather among the ranks. It lives only while their comm is being made.
class Bootstrap {
 public:
  /// Refuses a rank or a size that is out of range, and makes room for the comm's descriptors.
  Bootstrap(int own_rank, int ranks);
  virtual ~Bootstrap() = default;

  /// Fills `all` with every rank's `mine`, in the order of their ranks. Throws Error.
  virtual void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                         const Deadline& deadline) = 0;

  /// Every bootstrap carries two exchanges of up to kSureExchangeBytes, and that of a split carries
  /// no more. This says whether others may follow.
  [[nodiscard]] virtual bool has_more_exchanges() const noexcept { return false; }
  static constexpr std::size_t kSureExchangeBytes = 1016;

  const int rank;
  const int size;

 private:
  StdioGuard stdio_guard_;  ///< Making a comm opens NICs, whose libraries have descriptors.
};

/// What a wpl_comm_id holds.
struct CommId {
  Secret name;  ///< Other users of the machine can see it.
  Secret password;

  /// Where rank 0 listens. With none, it is on a Unix socket that `name` names.
  std::vector<Endpoint> endpoints;

  /// Makes an id for ranks on this machine.
  [[nodiscard]] static CommId create();

  /// Makes an id for ranks anywhere. This process listens from now on, and must hold rank 0.
  [[nodiscard]] static CommId create_listening(const Settings& settings);

  /// Makes an id for ranks anywhere, whose rank 0 has `listener`.
  [[nodiscard]] static CommId create_for(const Fd& listener, const Settings& settings);

  /// A job has one id, and each of its comms meets under a name of its own.
  [[nodiscard]] CommId for_comm(std::uint64_t number) const;

  [[nodiscard]] static CommId parse(std::string_view text);
  [[nodiscard]] std::string text() const;
};

[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_id(const CommId& id, int rank, int size);

/// The job's comm of that number, under mpirun or srun. Only the first call talks to the launcher.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_pmix(std::uint64_t comm_number,
                                                             const Settings& settings,
                                                             const Deadline& deadline);

[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_allgather(wpl_allgather_fn allgather,
                                                                  void* user, int rank, int size);

/// The job that the launcher describes, or this process alone.
[[nodiscard]] std::unique_ptr<Bootstrap> bootstrap_from_environment(const Settings& settings,
                                                                    const Deadline& deadline);

}  // namespace wpl
