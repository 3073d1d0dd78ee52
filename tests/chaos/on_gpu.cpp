// What streams, graphs and kernels do in a round.
#include "chaos/player.hpp"
#include "gpu/port.hpp"
#include "stream/stage.hpp"

namespace suite::chaos {
namespace {

constexpr std::uint64_t kBounces = 3;

wpl_channel_options channel_end(std::uint64_t flags, int peer, Tag tag, const Payload& buffer) {
  wpl_channel_options end{};
  end.struct_bytes = sizeof end;
  end.flags = flags;
  end.tag = tag;
  end.peer = peer;
  end.data = buffer.data();
  end.bytes = buffer.size();
  return end;
}

wpl_operation message(wpl_verb verb, int peer, Tag tag, const Payload& buffer) {
  wpl_operation operation{};
  operation.struct_bytes = sizeof operation;
  operation.verb = verb;
  operation.peer = peer;
  operation.tag = tag;
  operation.data = buffer.data();
  operation.bytes = buffer.size();
  return operation;
}

wpl_status enqueue_batch(wpl_comm* comm, std::span<const wpl_operation> operations,
                         wpl_stream stream) {
  std::vector<wpl_batch_entry> entries;
  for (const wpl_operation& operation : operations) {
    entries.push_back({sizeof(wpl_batch_entry), comm, stream, &operation, nullptr, 0});
  }
  return wpl_enqueue_batch(entries.data(), entries.size());
}

template <class Handle, class Opaque>
Handle as_handle(const Opaque& opaque) {
  Handle handle{};
  static_assert(sizeof handle <= sizeof opaque);
  std::memcpy(static_cast<void*>(&handle), &opaque, sizeof handle);
  return handle;
}

}  // namespace

Kind Player::gpu() const { return theatre_.gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble; }

void Player::run_on_stream(const std::vector<Task*>& tasks, bool in_graph, Batch& meanwhile) {
  const OnGpu<DeviceCompletion> results(gpu(), tasks.size());
  std::vector<wpl_operation> operations;
  for (const Task* task : tasks) {
    wpl_device_completion* const result = results.at(operations.size());
    operations.emplace_back(task->operation).completion = result;
    saboteur_.step();
  }
  wpl_group* group = nullptr;
  wpl_status status = wpl_group_create(comm_, operations.data(), operations.size(), &group);
  AppStream::Graph replay;
  const auto enqueue = [&] {
    status = wpl_group_enqueue(group, WPL_GROUP_START | WPL_GROUP_WAIT, app_stream_->handle());
  };
  if (status == WPL_OK) {
    in_graph ? (replay = app_stream_->capture(enqueue))() : enqueue();
  }
  {
    const Saboteur::During waiting(saboteur_, kStreamWaits);
    saboteur_.await_gpu();
    await_all(meanwhile);
    app_stream_->synchronize();
  }
  if (status == WPL_OK) {
    wpl_port_status(comm_, WPL_PORT_CLEAR);
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    judge(*tasks[i], status != WPL_OK ? status : results.get(i).status);
  }
  wpl_group_destroy(group);
}

void Player::put_in_window(const Trial& trial) {
  const wpl_collective& of = trial.collective();
  const Region& region = trial_regions_.emplace_back(
      std::span(static_cast<std::byte*>(of.output), of.output_count * width_of(of.type)),
      warpline::RegionOptions{.context = &context_});
  saboteur_.step();
  const Saboteur::During collecting(saboteur_, kInCollective);
  wpl_window* window = nullptr;
  judge("making a window", wpl_window_create(comm_, region.handle(), WPL_DEFAULT_TIMEOUT, &window),
        kAnySource);
}

void Player::run_on_stream(Trial& trial, bool is_bounded) {
  wpl_collective collective = trial.collective();
  collective.max_sms = is_bounded ? 1 : 0;
  trial.reset();
  saboteur_.step();
  const Saboteur::During waiting(saboteur_, kStreamWaits);
  const Saboteur::During collecting(saboteur_, kInCollective);
  const wpl_status refusal = wpl_collective_enqueue(comm_, &collective, app_stream_->handle());
  saboteur_.await_gpu();
  app_stream_->synchronize();
  const wpl_status status = wpl_port_status(comm_, WPL_PORT_CLEAR);
  if (judge("a collective on a stream", refusal != WPL_OK ? refusal : status, kAnySource)) {
    ++tally_.successes;
    trial.check();
  }
}

wpl_status Player::run_kernel(Act act) {
  const OnGpu<DeviceCompletion> result(gpu(), 1);
  wpl_device_port port{};
  if (const wpl_status status = wpl_port_device_handle(comm_, WPL_DEVICE_VERSION, &port);
      status != WPL_OK) {
    return status;
  }
  act.port = as_handle<warpline::device::Port>(port);
  act.out = result.at();
  saboteur_.step();
  const Saboteur::During waiting(saboteur_, kKernelWaits);
  app_stream_->launch(act);
  saboteur_.await_gpu();
  app_stream_->synchronize();
  wpl_port_status(comm_, WPL_PORT_CLEAR);
  return result.get().status;
}

// Steps take turns among messages with one tag, so a receive that got another step's would show.
// Each goes by its group or as a one-shot batch, and the two ranks do not choose alike.
void Player::swap_on_stream(const Duet& duet, int peer) {
  constexpr int kBatches = 3;
  constexpr std::size_t kSteps = 24;
  std::array<wpl_group*, 3> groups{};
  std::array<Payload*, groups.size()> ins{};
  std::array<std::array<wpl_operation, 2>, groups.size()> operations{};
  const auto number_of = [&](int rank, std::size_t i) { return duet.number + rank + (i << 32); };
  wpl_status status = WPL_OK;
  for (std::size_t i = 0; i < groups.size() && status == WPL_OK; ++i) {
    const std::size_t bytes = duet.bytes >> 4 * i;
    const Payload& out = buffers_.emplace_back(Payload::of(number_of(rank_, i), bytes, gpu()));
    ins.at(i) = &buffers_.emplace_back(bytes, gpu());
    auto& both = operations.at(i);
    both = {message(WPL_VERB_SEND, peer, duet.number, out),
            message(WPL_VERB_RECV, peer, duet.number, *ins.at(i))};
    status = wpl_group_create(comm_, both.data(), both.size(), &groups.at(i));
  }
  for (int batch = 0; batch < kBatches && status == WPL_OK; ++batch) {
    saboteur_.step();
    const Saboteur::During waiting(saboteur_, kStreamWaits);
    const wpl::PeerTable& peers = wpl::Port::of(*reinterpret_cast<wpl::Comm*>(comm_)).peers();
    tally_.offloads += peers.is_open(true, peer) && peers.is_open(false, peer) ? 1 : 0;
    for (std::size_t i = 0; i < kSteps && status == WPL_OK; ++i) {
      const std::size_t which = i % groups.size();
      status = (i + rank_) % 4 == 0
                   ? enqueue_batch(comm_, operations.at(which), app_stream_->handle())
                   : wpl_group_enqueue(groups.at(which), WPL_GROUP_START | WPL_GROUP_WAIT,
                                       app_stream_->handle());
    }
    saboteur_.await_gpu();
    app_stream_->synchronize();
    const wpl_status failure = wpl_port_status(comm_, WPL_PORT_CLEAR);
    status = failure != WPL_OK ? failure : status;
  }
  if (judge("a stream's exchanges", status, peer)) {
    ++tally_.successes;
    for (std::size_t i = 0; i < ins.size(); ++i) {
      ins.at(i)->expect(number_of(peer, i));
    }
  }
  std::ranges::for_each(groups, wpl_group_destroy);
}

void Player::play(const Duet& duet) {
  const bool leads = duet.first == rank_;
  const int peer = leads ? duet.second : duet.first;
  if (duet.way == Duet::kByFifo) {
    return swap_on_stream(duet, peer);
  }
  const bool is_by_channel = duet.way == Duet::kByChannel;
  const Payload& out = buffers_.emplace_back(Payload::of(duet.number + rank_, duet.bytes, gpu()));
  Payload& in = buffers_.emplace_back(duet.bytes, gpu());
  Act act{.kind = is_by_channel ? Act::kBounce : Act::kExchange,
          .data = chars(in),
          .bytes = duet.bytes,
          .from = chars(out),
          .peer = peer,
          .tag = duet.number,
          .value = kBounces};
  std::array<wpl_channel*, 2> channels{};
  std::array<wpl_device_channel, 2> handles{};
  wpl_status status = WPL_OK;
  if (is_by_channel) {
    saboteur_.step();
    const Saboteur::During pairing(saboteur_, kPairingChannels);
    const std::array ends{channel_end(WPL_CHANNEL_SEND, peer, duet.number, out),
                          channel_end(WPL_CHANNEL_RECV, peer, duet.number, in)};
    status = wpl_channels_create(comm_, ends.data(), 2, WPL_DEFAULT_TIMEOUT, channels.data());
    for (std::size_t i = 0; i < 2 && status == WPL_OK; ++i) {
      status = wpl_channel_device_handle(channels.at(i), WPL_DEVICE_VERSION, &handles.at(i));
    }
    act.channel = as_handle<warpline::device::Channel>(handles.at(leads ? 0 : 1));
    act.second = as_handle<warpline::device::Channel>(handles.at(leads ? 1 : 0));
  }
  const char* const what = is_by_channel ? "a kernel's channels" : "a kernel's messages";
  if (judge(what, status == WPL_OK ? run_kernel(act) : status, peer)) {
    ++tally_.successes;
    in.expect(duet.number + peer);
  }
  std::ranges::for_each(channels, wpl_channel_destroy);
}

}  // namespace suite::chaos
