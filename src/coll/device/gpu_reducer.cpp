#include "coll/device/gpu_reducer.hpp"

#include <thread>

#include "coll/device/fallback.hpp"

namespace wpl::coll {
namespace {

/// The fewest elements in a tile, whose fixed cost is a few PCIe round trips.
constexpr std::uint64_t kShortestTileElements = 16 * 1024;

/// A stream's kernel exits if this process is stopped for long past the deadline. So a reduction
/// that has waited this long gets a kernel of its own.
constexpr Duration kUnservedTimeout = std::chrono::milliseconds(100);

constexpr std::size_t kCountersBytes = (sizeof(ReduceCounters) + 255) / 256 * 256;

}  // namespace

GpuReducer::GpuReducer(NonBlockingAccelerator& gpu, Device device,
                       CollectiveOrder& collective_order, bool is_for_streams)
    : gpu_(gpu),
      device_(device),
      order_(collective_order),
      is_for_streams_(is_for_streams),
      launcher_(gpu.make_launcher(device)),
      memory_(gpu, device, kCountersBytes + kScratchBytes),
      control_(new (gpu.allocate_pinned(device, sizeof *control_)) ReduceControl{}, {gpu, device}),
      stream_(launcher_->create_stream(), {*launcher_}),
      scratch_{memory_.allocation.base + kCountersBytes, kScratchBytes, memory_.allocation},
      queue_{control_.get(), reinterpret_cast<ReduceCounters*>(memory_.allocation.base)} {}

GpuReducer::~GpuReducer() {
  while (launches_.use_count() != 1) {
    std::this_thread::yield();
  }
}

void GpuReducer::start(const Reduce& reduce, const Signature& signature, int ranks) {
  if (failure_) {
    throw Error(*failure_);
  }
  const Span all{0, reduce.count};
  const std::uint64_t tile_elements =
      std::max(kShortestTileElements, (all.chunks(launcher_->most_blocks()) + 63) / 64 * 64);
  const auto flag = [](const Values& values, std::uint64_t bit) {
    return values.is_partial ? bit : 0;
  };
  blocks_ = static_cast<unsigned>(all.chunks(tile_elements));
  control_->args = {reduce.to.place.address,
                    reduce.own.place.address,
                    reduce.own_place,
                    reduce.first.place.address,
                    reduce.stride,
                    reduce.receives,
                    reduce.count,
                    flag(reduce.to, ReduceArgs::kToIsPartial) |
                        flag(reduce.own, ReduceArgs::kOwnIsPartial) |
                        flag(reduce.first, ReduceArgs::kSourcesArePartial),
                    signature.type,
                    signature.reduction,
                    static_cast<std::uint64_t>(ranks),
                    posted_,
                    posted_ + blocks_,
                    tile_elements};
  posted_ += blocks_;
  // Released to the teams in try_reduce.
  std::atomic_ref(control_->posted).store(posted_, std::memory_order_release);
  order_.awaits_gpu = true;
  unlaunched_since_ = Clock::now();
  if (!is_for_streams_) {
    launch();
  }
}

JobQueue* GpuReducer::deferring_job_queue() const noexcept {
  return gpu_.forbids_calls() ? gpu_.find_job_queue(device_) : nullptr;
}

void GpuReducer::launch() {
  unlaunched_since_.reset();
  CollectiveLaunch only_reductions{};
  only_reductions.queue = queue_;
  only_reductions.tiles = posted_;
  const auto call = [this, only_reductions, blocks = blocks_, held = launches_] {
    launcher_->launch(stream_.get(), only_reductions, blocks);
  };
  try {
    JobQueue* const job_queue = deferring_job_queue();
    job_queue != nullptr ? job_queue->call_later(call) : call();
  } catch (...) {
    failure_ = current_error();
  }
}

bool GpuReducer::try_finish() {
  const bool has_ended = try_drain();
  if (failure_) {
    throw Error(*failure_);
  }
  return has_ended;
}

bool GpuReducer::try_drain() noexcept {
  order_.awaits_gpu =
      !failure_ && std::atomic_ref(control_->done).load(std::memory_order_acquire) != posted_;
  return !order_.awaits_gpu;
}

void GpuReducer::tend(Clock::time_point now) noexcept {
  if (failure_ || std::atomic_ref(control_->done).load(std::memory_order_relaxed) == posted_) {
    return;
  }
  try {
    if (unlaunched_since_ && now - *unlaunched_since_ > kUnservedTimeout) {
      launch();
    }
    JobQueue* const job_queue = deferring_job_queue();
    job_queue != nullptr ? job_queue->check() : launcher_->check(stream_.get());
  } catch (...) {
    failure_ = current_error();
  }
}

}  // namespace wpl::coll
