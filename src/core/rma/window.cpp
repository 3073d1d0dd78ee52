#include "core/rma/window.hpp"

#include "bootstrap/launcher_report.hpp"

namespace wpl {

Error region_is_gone(int rank) {
  return {WPL_ERR_INVALID, "rank {} has destroyed the region", rank};
}

Window::Window(Comm& owner, const CommState& state, int first_rank, std::span<const RegionKey> keys)
    : comm(owner),
      state_(state),
      first_rank_(static_cast<unsigned>(first_rank)),
      targets_(keys.size()) {
  for (int rank = first_rank; const RegionKey& key : keys) {
    Target& target = *find(rank);
    target.key = key;
    if (key.magic != 0 || keys.size() != static_cast<std::size_t>(state_.size)) {
      check(key, rank);
      if (state_.peer(rank).is_local) {
        target.owner_life = state_.peer(rank).link->life_of(rank);
        map(target);
      }
    }
    ++rank;
  }
}

void Window::check(const RegionKey& key, int rank) const {
  if (key.magic == RegionKey::kMagic && key.version != kWireVersion) {
    throw Error(WPL_ERR_PROTOCOL, "the key is of wire version {}, and we speak {}", key.version,
                kWireVersion);
  }
  // The address says which words are aligned, and memory that can be mapped starts a page.
  const bool is_misaligned =
      key.pages.number != 0 && key.on_gpu == 0 && key.address % sizeof(std::uint64_t) != 0;
  const bool has_two_addresses =
      key.pages.number != 0 && key.on_gpu != 0 && key.gpu.address != key.address;
  if (key.magic != RegionKey::kMagic || is_misaligned || has_two_addresses ||
      key.bytes > std::uint64_t{1} << 62 || key.address > UINT64_MAX - key.bytes) {
    throw Error(WPL_ERR_INVALID, "that is not a region's key");
  }
  if (key.comm != state_.identity || key.rank != rank || rank < 0 || rank >= state_.size) {
    throw Error(WPL_ERR_INVALID, "the key was made for another comm");
  }
}

void Window::map(Target& target) const {
  const RegionKey& key = target.key;
  if (key.pages.number == 0) {
    return;
  }
  if (key.gpu.obstacle.exists() && !state_.is_in_this_process(key.rank)) {
    target.why_unmapped = key.gpu.obstacle.error();
    return;
  }
  const std::uint64_t bytes = key.on_gpu != 0 ? 0 : key.bytes;
  try {
    target.pages = SharedMapping(FdServer::borrow(key.pages).front(), shared_bytes(bytes));
  } catch (const Error& error) {
    target.is_gone = error.status() == WPL_ERR_INVALID;
    target.why_unmapped = error;
    return;
  }
  target.life = &life_word(target.pages.data(), bytes);
  target.mapped = key.on_gpu != 0 ? nullptr : target.pages.data();
}

Target& Window::target_of(int rank, bool writes) {
  Target* const target = find(rank);
  if (target == nullptr || target->key.magic == 0) {
    throw Error(WPL_ERR_INVALID, "rank {} has no region in the window", rank);
  }
  if (writes && target->key.read_only != 0) {
    throw Error(WPL_ERR_INVALID, "rank {}'s region is read-only", rank);
  }
  return *target;
}

Target& Window::require(int rank, bool writes) {
  Target& target = target_of(rank, writes);
  const Peer& owner = state_.peer(rank);
  if (owner.loss) {
    throw Error(*owner.loss);
  }
  if (target.is_owner_gone()) {
    throw owner.link->explain_departure(rank).about(lost_peer_of(rank, owner.process));
  }
  if (!target.may_live()) {
    throw region_is_gone(rank);
  }
  return target;
}

// A comm hears of a loss only once it has drained the peer's ring, which can be long after it.
wpl_status Window::access_status(const Target& target) const noexcept {
  if (const std::optional<Error>& loss = state_.peer(target.key.rank).loss) {
    return loss->status();
  }
  if (target.is_owner_gone()) {
    return WPL_ERR_PEER_LOST;
  }
  return target.may_live() ? WPL_OK : WPL_ERR_INVALID;
}

bool Window::has_imports() const noexcept {
  return std::ranges::any_of(targets_, [&](const Target& target) {
    return !target.imports.empty() && !state_.is_in_this_process(target.key.rank);
  });
}

const PeerMapping* Target::on_device(const CommState& state, Device device) {
  // What stood in the way, such as an old window at the same address, may have gone by then.
  constexpr Duration kRetryPeriod = std::chrono::seconds(10);
  if (key.on_gpu == 0 || (life == nullptr && !why_unmapped) ||
      (state.settings.transports & kCudaIpc) == 0) {
    return nullptr;
  }
  if (const auto known = imports.find(device); known != imports.end() && known->second.mapped())
      [[likely]] {
    return &known->second;
  }
  const auto [entry, is_new] = imports.try_emplace(
      device, state.context.ipc(), state.peer(key.rank).as_owner(), device, key.gpu, key.bytes);
  PeerMapping& mapping = entry->second;
  if (is_new && why_unmapped) {
    mapping.refuse(*why_unmapped);
  } else if (!why_unmapped) {
    mapping.poll(mapping.try_start(kRetryPeriod) ? NonBlockingAccelerator::kPatience : Duration());
  }
  return &mapping;
}

}  // namespace wpl
