#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "core/peer.hpp"
#include "core/request.hpp"
#include "core/staging.hpp"
#include "memory/copier.hpp"
#include "transport/mover.hpp"

namespace wpl {

/// What the sending and the receiving side of a comm share.
struct Parts {
  Parts(Comm& comm, int own_rank, int ranks, const Settings& values, Accelerator* accelerator)
      : rank(own_rank),
        size(ranks),
        peers(static_cast<std::size_t>(ranks)),
        requests(comm),
        settings(values),
        log(values.log),
        staging(accelerator),
        copier(accelerator, values.burst) {}

  [[nodiscard]] Peer& peer(int other) noexcept { return peers[static_cast<std::size_t>(other)]; }
  [[nodiscard]] const Peer& peer(int other) const noexcept {
    return peers[static_cast<std::size_t>(other)];
  }

  /// Null if this rank does not have it, or it does not serve that peer.
  [[nodiscard]] Mover* mover(MoverId id, int other) const noexcept {
    Mover* found = id < MoverId::kCount ? movers[static_cast<std::size_t>(id)].get() : nullptr;
    return found != nullptr && found->traits.is_local == peer(other).is_local ? found : nullptr;
  }

  void add_mover(std::unique_ptr<Mover> added) {
    const auto id = static_cast<std::size_t>(added->traits.id);
    movers.at(id) = std::move(added);
  }

  const int rank;
  const int size;
  /// Set by whoever leaves work for Comm::progress beyond polling the link.
  bool has_work = false;
  std::vector<Peer> peers;
  Requests requests;
  const Settings& settings;
  const Log log;
  Staging staging;
  Copier copier;
  std::array<std::unique_ptr<Mover>, static_cast<std::size_t>(MoverId::kCount)> movers;
};

}  // namespace wpl
