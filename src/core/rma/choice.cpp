#include "core/rma/choice.hpp"

#include "core/rma/plan.hpp"

namespace wpl {
namespace {

/// A put this short goes with its signal by software RMA, in one trip where RDMA would take three.
constexpr std::uint64_t kShortSignalledBytes = 8000;

constexpr const char* kGpuPath = "cuda_ipc/direct";

class RmaRouteChooser {
 public:
  RmaRouteChooser(CommState& state, const RmaParams& params, std::vector<Copy>& copies,
                  PathQuery* query)
      : state_(state),
        params_(params),
        target_(params.window->require(params.peer, params.verb != Verb::kGet)),
        copies_(copies),
        query_(query) {
    route_.target = &target_;
  }

  RmaRoute choose() && {
    if (params_.change) {
      check_word(*params_.change);
    }
    const bool is_local = state_.peer(params_.peer).is_local;
    std::byte* region = nullptr;
    if (params_.buffer.device != kHost) {
      state_.copier.prepare(params_.buffer.device);
    }
    if (is_local) {
      region = target_.key.on_gpu != 0 ? try_on_gpu() : try_on_host();
    }
    plan(region != nullptr ? as_address(region) : target_.key.address);
    if (!is_local) {
      try_mover();
    }
    if (route_.kind == RmaRoute::Kind::kSoftware) {
      route_.path = software_path(state_, params_.peer, params_.buffer, target_);
    }
    return std::move(route_);
  }

 private:
  void reject(const char* path, std::string_view why) {
    if (query_ != nullptr) {
      query_->rejected.add(path, why);
    }
  }

  void fall_back(const char* path, const Error& why) {
    if (query_ != nullptr) {
      query_->is_fallback |= is_fallback(why);
      reject(path, why.what());
    } else if (state_.checks_fallbacks(params_.peer)) {
      state_.check_fallback_or_throw(params_.peer, software_instead_of(path), why);
    }
  }

  void plan(std::uint64_t remote_base) {
    if (params_.verb == Verb::kAtomic) {
      copies_.clear();
      route_.bytes = sizeof(std::uint64_t);
      return;
    }
    const Buffer& buffer = params_.buffer;
    const Area local{"the buffer", params_.local_layout, as_address(buffer.data), buffer.bytes, 0,
                     false};
    const Area remote{"the window",      params_.remote_layout, remote_base,
                      target_.key.bytes, params_.offset,        true};
    const Area& to = params_.verb == Verb::kPut ? remote : local;
    const Area& from = params_.verb == Verb::kPut ? local : remote;
    // The GPU waits while a list is written, so a long one is written only once.
    const std::size_t pages =
        route_.kind == RmaRoute::Kind::kOnGpu ? count_paired_pages(to, from) : 0;
    if (pages != 0 && query_ == nullptr) {
      route_.gpu_list = try_plan_pages(to, from, state_.copier.reserve_list(buffer.device, pages));
    }
    route_.bytes =
        !route_.gpu_list.empty() ? pages * to.layout->bytes : plan_copies(to, from, copies_);
  }

  // try_on_host() and try_on_gpu() return where the region is mapped, or null.

  std::byte* try_on_host() {
    if (params_.buffer.device != kHost) {
      reject(kMappedPath, "the buffer is in GPU memory");
    } else if (target_.why_unmapped) {
      fall_back(kMappedPath, *target_.why_unmapped);
    } else if (target_.mapped == nullptr) {
      reject(kMappedPath, "the region is not from the library's allocator");
    } else {
      route_.kind = RmaRoute::Kind::kOnHost;
      route_.path = kMappedPath;
      return target_.mapped;
    }
    return nullptr;
  }

  std::byte* try_on_gpu() {
    const Device device = params_.buffer.device;
    if (device == kHost) {
      reject(kGpuPath, "the buffer is in host memory");
      return nullptr;
    }
    const PeerMapping* const mapping = target_.on_device(state_, device);
    if (mapping == nullptr) {
      reject(kGpuPath, "a rank's WARPLINE_TRANSPORT does not allow it");
      return nullptr;
    }
    if (mapping->mapped() == nullptr) {
      fall_back(kGpuPath,
                mapping->refusal()
                    ? *mapping->refusal()
                    : Error(WPL_ERR_CANCELLED, "the GPU's driver is still mapping the region"));
      return nullptr;
    }
    route_.kind = RmaRoute::Kind::kOnGpu;
    route_.path = kGpuPath;
    // Between two GPUs, atomic operations need a bus that has them. The owner's GPU always can.
    const std::optional<RmaAtomic>& change = params_.change;
    const PeerMapping* const signalled =
        change ? change->target->on_device(state_, device) : nullptr;
    const MappedRange* const word = signalled != nullptr ? signalled->mapped() : nullptr;
    if (word != nullptr && word->access.has_atomics) {
      route_.gpu_signal = {change->kind, change->word_in(word->data), change->operand, 0, nullptr};
    }
    return mapping->mapped()->data;
  }

  void try_mover() {
    const bool is_put = params_.verb == Verb::kPut;
    const Buffer& buffer = params_.buffer;
    const RegionKey& key = target_.key;
    Mover* const mover = rma_mover(state_, is_put, params_.peer);
    const Error* const why_no_rdma = state_.peer(params_.peer).why_no_rdma;
    if (query_ != nullptr && why_no_rdma != nullptr) {
      reject(fmt::format("{}/{}", state_.rdma_name, is_put ? "put" : "get").c_str(),
             why_no_rdma->what());
    }
    if (mover == nullptr || copies_.empty()) {
      return;
    }
    const char* const path = mover->traits.path;
    const bool on_host = buffer.device == kHost && key.on_gpu == 0;
    if (is_put && params_.change && on_host && route_.bytes <= kShortSignalledBytes) {
      return reject(path, "a short put and its signal arrive sooner in one frame each");
    }
    if ((is_put ? key.nic.writable : key.nic.readable) == 0) {
      return fall_back(path, Error(WPL_ERR_UNSUPPORTED,
                                   "its owner's NIC could not register the region for that"));
    }
    const Side side = is_put ? Side::kSource : Side::kDestination;
    const Mover::Cost cost = mover->cost(buffer, buffer.bytes, side);
    // All of the buffer would be registered, however little of it the layout takes.
    const bool sparse = buffer.device == kHost && route_.bytes < buffer.bytes / 2;
    if (cost == Mover::Cost::kMore || (cost == Mover::Cost::kLess && sparse)) {
      return reject(path,
                    "registering the buffer would cost more than copying it; make it a region");
    }
    try {
      route_.claim = mover->claim(params_.peer, buffer, buffer.bytes, side);
    } catch (const Error& error) {
      return fall_back(path, error);
    }
    route_.kind = RmaRoute::Kind::kByMover;
    route_.path = path;
  }

  CommState& state_;
  const RmaParams& params_;
  Target& target_;
  std::vector<Copy>& copies_;
  PathQuery* const query_;
  RmaRoute route_;
};

}  // namespace

void check_word(const RmaAtomic& change) {
  const RegionKey& key = change.target->key;
  if (change.offset > key.bytes || key.bytes - change.offset < sizeof(std::uint64_t)) {
    throw Error(WPL_ERR_INVALID, "the word at offset {} is outside the window, which has {} bytes",
                change.offset, key.bytes);
  }
  if ((key.address + change.offset) % sizeof(std::uint64_t) != 0) {
    throw Error(WPL_ERR_INVALID, "the word at offset {} is not aligned to 8 bytes", change.offset);
  }
}

RmaRoute choose_rma_route(CommState& state, const RmaParams& params, std::vector<Copy>& copies,
                          PathQuery* query) {
  return RmaRouteChooser(state, params, copies, query).choose();
}

Mover* rma_mover(const CommState& state, bool is_put, int peer) noexcept {
  return state.mover(is_put ? MoverId::kNicPut : MoverId::kNicGet, peer);
}

const char* software_path(const CommState& state, int peer, const Buffer& buffer,
                          const Target& target) noexcept {
  const Link::Traits& link = state.peer(peer).link->traits;
  return buffer.device != kHost || target.key.on_gpu != 0 ? link.staged_path : link.streamed_path;
}

std::string software_instead_of(const char* path) {
  return fmt::format("a one-sided operation is relayed, not {}", path);
}

}  // namespace wpl
