#pragma once

#include <array>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "accel/copier.hpp"
#include "base/log.hpp"
#include "core/collective_order.hpp"
#include "core/peer.hpp"
#include "core/requests.hpp"
#include "core/tag/offload.hpp"
#include "core/tag/staging.hpp"
#include "transport/mover.hpp"

namespace wpl {

/// Whether leaving a path for this reason counts as a fallback. WPL_ERR_CANCELLED does not: it is a
/// passing obstacle, such as a reset that another transfer caused.
[[nodiscard]] inline bool is_fallback(const Error& why) noexcept {
  return why.status() != WPL_ERR_CANCELLED;
}

[[nodiscard]] inline Error strict_refusal(int strict_rank, std::string_view what,
                                          const Error& why) {
  return {WPL_ERR_UNSUPPORTED, "rank {}'s WARPLINE_STRICT forbids a fallback in which {}: {}",
          strict_rank, what, why.what()};
}

/// The state that all of a comm's protocol engines share. The comm lock protects it.
struct CommState {
  CommState(Comm& owner, ProgressFlags& flags, int own_rank, int ranks)
      : rank(own_rank),
        size(ranks),
        peers(static_cast<std::size_t>(ranks)),
        progress_flags(flags),
        context(flags.context),
        locator(context.accelerator()),
        requests(owner, flags, peers, locator),
        settings(context.settings()),
        log(settings.log),
        accelerator(context.accelerator()),
        staging(accelerator),
        copier(accelerator, settings.burst),
        gdrcopy(context.gdrcopy()) {}

  [[nodiscard]] Peer& peer(int other) noexcept { return peers[static_cast<std::size_t>(other)]; }
  [[nodiscard]] const Peer& peer(int other) const noexcept {
    return peers[static_cast<std::size_t>(other)];
  }

  [[nodiscard]] bool is_in_this_process(int other) const noexcept {
    return peer(other).process == peer(rank).process;
  }

  /// Why the comm has ended, if it has. The rank is then lost to itself.
  [[nodiscard]] const std::optional<Error>& aborted() const noexcept { return peer(rank).loss; }

  /// Null if this rank lacks that mover, or the mover does not reach that peer.
  [[nodiscard]] Mover* mover(MoverId id, int other) const noexcept {
    Mover* found = id < MoverId::kCount ? movers[static_cast<std::size_t>(id)].get() : nullptr;
    const Peer& to = peer(other);
    return found != nullptr && found->traits.is_local == to.is_local && to.why_no_rdma == nullptr
               ? found
               : nullptr;
  }

  [[nodiscard]] CollectiveOrder& collective_order(Space space) noexcept {
    return collective_orders[space - kCollectiveSpace];
  }

  void add_mover(std::unique_ptr<Mover> added) {
    const auto id = static_cast<std::size_t>(added->traits.id);
    movers.at(id) = std::move(added);
  }

  /// Call it when an operation with `other` is about to take a slower path because of `why`. `what`
  /// is like "a put to rank 1 is staged, not verbs/put". Throws WPL_ERR_UNSUPPORTED if either rank
  /// is strict, and otherwise warns, once for each cause.
  void check_fallback_or_throw(int other, std::string_view what, const Error& why);

  /// Like check_fallback_or_throw(), but it returns the error.
  [[nodiscard]] std::optional<Error> check_fallback(int other, std::string_view what,
                                                    const Error& why);

  /// Warns of a fallback that must not fail even in strict mode.
  void warn_of_fallback(std::string_view what, const Error& why);

  /// False if a fallback would neither fail nor warn, so that a caller need not format its text.
  [[nodiscard]] bool checks_fallbacks(int other) const noexcept {
    return settings.strict || peer(other).is_strict || settings.log != LogLevel::kOff;
  }

  const int rank;
  const int size;
  /// Code that leaves work pending must set this. While it is clear, a poll only reads the links.
  bool has_work = false;
  bool has_network = false;
  /// There are more ranks than processors, so spinning would delay the rank that is awaited.
  bool is_crowded = false;
  std::uint64_t identity = 0;  ///< Equal on all the comm's ranks, and on no other comm.
  std::vector<Peer> peers;
  ProgressFlags& progress_flags;
  ContextServices& context;
  Locator locator;
  Requests requests;
  std::array<CollectiveOrder, kSpaces - kCollectiveSpace> collective_orders;
  const Settings& settings;
  const Log log;
  Accelerator* const accelerator;  ///< Null if there is none.
  Staging staging;
  Copier copier;
  std::array<std::unique_ptr<Mover>, static_cast<std::size_t>(MoverId::kCount)> movers;
  gdrcopy::Table& gdrcopy;
  /// It is set unless a WorkQueue, which is on the rank's first port, can reach every remote peer.
  std::optional<Error> why_no_rdma;
  std::list<Error> peers_obstacles;  ///< Each Peer::why_no_rdma points to one of these.
  const char* rdma_name = "verbs";   ///< The transport that those obstacles are about.
  bool is_tcp_a_fallback = false;
  TagOffload* offload = nullptr;  ///< Null until the comm has a port.

 private:
  std::vector<std::string> causes_warned_of_;
};

}  // namespace wpl
