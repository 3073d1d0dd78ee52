#include "coll/device/gpu_reducer.hpp"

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

std::uint64_t GpuReducer::scratch_bytes(const Comm& comm, Space space) noexcept {
  return Workspaces::are_possible(comm) ? Workspaces::pipelined_bytes(comm, space) : kScratchBytes;
}

GpuReducer::GpuReducer(Comm& comm, Space space, Device device, const Workspaces* workspaces)
    : order_(comm.state().collective_order(space)),
      is_for_streams_(space != kCollectiveSpace),
      control_(new (comm.context().accelerator()->allocate_pinned(device, sizeof *control_))
                   ReduceControl{},
               {*comm.context().accelerator(), device}),
      stream_(*comm.context().accelerator(), device) {
  if (workspaces != nullptr && workspaces->own() != nullptr && workspaces->device() == device) {
    scratch_ = workspaces->pipelined_area();
    queue_ = {control_.get(), &workspaces->tail()->reductions};
    return;
  }
  const std::uint64_t bytes = scratch_bytes(comm, space);
  const Allocation& whole =
      memory_.emplace(*comm.context().accelerator(), device, kCountersBytes + bytes).allocation;
  scratch_ = {whole.base + kCountersBytes, bytes, whole};
  queue_ = {control_.get(), reinterpret_cast<ReduceCounters*>(whole.base)};
}

void GpuReducer::start(const Reduce& reduce, const Signature& signature, int ranks) {
  const auto flag = [](const Values& values, std::uint64_t bit) {
    return values.is_partial ? bit : 0;
  };
  ReduceArgs args{};
  args.to = reduce.to.place.address;
  args.own = reduce.own.place.address;
  args.own_place = reduce.own_place;
  args.first_source = reduce.first.place.address;
  args.stride = reduce.stride;
  args.sources = reduce.receives;
  args.count = reduce.count;
  args.flags = flag(reduce.to, ReduceArgs::kToIsPartial) |
               flag(reduce.own, ReduceArgs::kOwnIsPartial) |
               flag(reduce.first, ReduceArgs::kSourcesArePartial);
  args.type = signature.type;
  args.reduction = signature.reduction;
  args.ranks = static_cast<std::uint64_t>(ranks);
  post(args);
}

void GpuReducer::start(const Premultiply& premultiply, const Call& call) {
  ReduceArgs args{};
  args.to = premultiply.to.address;
  args.own = premultiply.from.address;
  args.count = premultiply.count * call.arithmetic->element_bytes;
  args.flags = ReduceArgs::kPremultiplies;
  args.type = call.signature.type;
  args.factor = call.factor;
  post(args);
}

void GpuReducer::post(ReduceArgs args) {
  if (stream_.failure()) {
    throw Error(*stream_.failure());
  }
  const Span all{0, args.count};
  args.tile_elements = std::max(kShortestTileElements,
                                (all.chunks(stream_.launcher().most_blocks()) + 63) / 64 * 64);
  blocks_ = static_cast<unsigned>(all.chunks(args.tile_elements));
  args.first_tile = posted_;
  posted_ += blocks_;
  args.end_tile = posted_;
  control_->args = args;
  // Released to the teams in try_reduce.
  std::atomic_ref(control_->posted).store(posted_, std::memory_order_release);
  order_.awaits_gpu = true;
  unlaunched_since_ = Clock::now();
  if (!is_for_streams_) {
    launch();
  }
}

void GpuReducer::launch() noexcept {
  unlaunched_since_.reset();
  CollectiveLaunch only_reductions{};
  only_reductions.queue = queue_;
  only_reductions.tiles = posted_;
  stream_.run([only_reductions, blocks = blocks_](Launcher& launcher, Stream stream) {
    launcher.launch(stream, only_reductions, blocks);
  });
}

bool GpuReducer::try_finish() {
  const bool has_ended = try_drain();
  if (stream_.failure()) {
    throw Error(*stream_.failure());
  }
  return has_ended;
}

bool GpuReducer::try_drain() noexcept {
  order_.awaits_gpu = !stream_.failure() &&
                      std::atomic_ref(control_->done).load(std::memory_order_acquire) != posted_;
  return !order_.awaits_gpu;
}

void GpuReducer::tend(Clock::time_point now) noexcept {
  if (stream_.failure() ||
      std::atomic_ref(control_->done).load(std::memory_order_relaxed) == posted_) {
    return;
  }
  if (unlaunched_since_ && now - *unlaunched_since_ > kUnservedTimeout) {
    launch();
  }
  stream_.check();
}

}  // namespace wpl::coll
