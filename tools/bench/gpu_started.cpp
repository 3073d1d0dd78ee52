#include "bench/gpu_started.hpp"

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>
#include <warpline/stream.hpp>

#include "bench/gpu_stream.hpp"
#include "bench/watchdog.hpp"

namespace warpline::bench {
namespace {

/// The messages that a rank sends, or receives, in one step.
struct Leg {
  bool sends = false;
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t messages = 1;
  std::size_t buffers = 1;  ///< One for each message, or one for them all in a kernel.
  std::size_t stride = 0;
  Ledger* ledger = nullptr;       ///< Null if it is not validated.
  std::vector<Channel> channels;  ///< None, or one for each buffer.
  std::optional<Group> group;     ///< For a window on a stream.

  [[nodiscard]] std::byte* buffer(std::size_t slot) const { return data + slot * stride; }

  /// All its buffers as one.
  [[nodiscard]] Payload payload() const {
    return {reinterpret_cast<unsigned char*>(data), (buffers - 1) * stride + bytes, ledger};
  }
};

/// A step is the leader's message or window and the follower's answer, or a graph of several.
class GpuExchange {
 public:
  GpuExchange(const Team<WarplineMessenger>& team, Comm& comm, GpuStream& stream,
              const Settings& settings, std::span<std::byte> message)
      : comm_(comm),
        stream_(stream),
        settings_(settings),
        partner_(team.partner()),
        leads_(team.leads()) {
    lay_out(message);
    if (settings.channel) {
      make_channels();
    }
    if (settings.starter == Starter::kKernel) {
      describe_loop();
      return;
    }
    if (first_leg().messages > 1) {
      make_group(first_leg());
    }
    if (settings.starter == Starter::kGraph) {
      graph_ = stream_.capture([this] { enqueue_steps(settings_.graph_steps); });
    }
  }

  [[nodiscard]] std::size_t window() const { return std::max(out_.messages, in_.messages); }

  [[nodiscard]] std::size_t messages_per_step() const {
    return (is_latency() ? 2 : window()) * (graph_ ? settings_.graph_steps : 1);
  }

  /// The port does not say which way it took a message.
  [[nodiscard]] std::string path() const {
    return settings_.channel ? out_.channels.front().query_path().path : "port";
  }

  void run(std::size_t steps) {
    watchdog_.arm();
    if (settings_.starter == Starter::kKernel) {
      loop_.steps = steps;
      stream_.run_loop(loop_, settings_.channel);
    } else if (graph_) {
      for (std::size_t done = 0; done < steps; ++done) {
        stream_.replay(graph_.get());
      }
    } else {
      enqueue_steps(steps);
    }
    stream_.sleep_until_done();
    watchdog_.disarm();
    comm_.check_port();
    if (validates()) {
      stream_.require_valid();
    }
  }

 private:
  [[nodiscard]] bool is_latency() const { return settings_.plan.test == Test::kLatency; }
  [[nodiscard]] bool validates() const { return settings_.plan.handling == Handling::kValidated; }
  [[nodiscard]] Leg& first_leg() { return leads_ ? out_ : in_; }
  [[nodiscard]] Leg& second_leg() { return leads_ ? in_ : out_; }

  void lay_out(std::span<std::byte> message) {
    out_.sends = true;
    for (Leg* leg : {&out_, &in_}) {
      leg->data = message.data();
      leg->bytes = message.size();
      leg->ledger = validates() ? stream_.ledger() : nullptr;
    }
    if (is_latency()) {
      in_.data += inbox_offset(message.size());
      return;
    }
    Leg& window = first_leg();
    window.messages = window_for(settings_.plan, message.size());
    window.buffers = settings_.starter == Starter::kKernel ? 1 : window.messages;
    window.stride = stride_for(settings_.plan, message.size());
    // A channel needs a buffer on the GPU to be mapped, so its reply has a byte.
    Leg& reply = second_leg();
    reply.bytes = std::min<std::size_t>(message.size(), settings_.channel ? 1 : 0);
    reply.ledger = nullptr;
  }

  void make_channels() {
    std::vector<End> ends;
    for (std::size_t slot = 0; slot < out_.buffers; ++slot) {
      ends.push_back(End::send({out_.buffer(slot), out_.bytes}, partner_, kDataTag));
    }
    for (std::size_t slot = 0; slot < in_.buffers; ++slot) {
      ends.push_back(End::recv({in_.buffer(slot), in_.bytes}, partner_, kDataTag));
    }
    for (Channel& made : Channel::create(comm_, ends, kOperationTimeout)) {
      (out_.channels.size() < out_.buffers ? out_ : in_).channels.push_back(std::move(made));
    }
  }

  void describe_loop() {
    constexpr auto kTimeoutUs = std::chrono::microseconds(kOperationTimeout).count();
    const auto describe = [](Leg& leg, KernelLeg& described) {
      described.payload = leg.payload();
      described.messages = leg.messages;
      if (!leg.channels.empty()) {
        described.channel = device_handle(leg.channels.front());
        described.channel.set_timeout_us(kTimeoutUs);
      }
    };
    describe(out_, loop_.out);
    describe(in_, loop_.in);
    loop_.port = device_handle(comm_);
    loop_.port.set_timeout_us(kTimeoutUs);
    loop_.compute_ns = to_nanoseconds(settings_.compute_s.value_or(0));
    loop_.tag = kDataTag;
    loop_.partner = partner_;
    loop_.leads = leads_;
  }

  /// `target` is a Group or a Stream.
  template <class Target>
  void add_message(Target& target, const Leg& leg, std::size_t slot) const {
    const StreamOptions options{.timeout = kOperationTimeout};
    if (settings_.channel) {
      target.fire(leg.channels[slot], options);
    } else if (leg.sends) {
      target.send({leg.buffer(slot), leg.bytes}, partner_, kDataTag, options);
    } else {
      target.recv({leg.buffer(slot), leg.bytes}, partner_, kDataTag, options);
    }
  }

  void make_group(Leg& leg) {
    Group& group = leg.group.emplace(comm_);
    for (std::size_t slot = 0; slot < leg.messages; ++slot) {
      add_message(group, leg, slot);
    }
    group.prepare();
  }

  void enqueue_steps(std::size_t steps) {
    for (std::size_t done = 0; done < steps; ++done) {
      enqueue(first_leg());
      enqueue(second_leg());
    }
  }

  void enqueue(Leg& leg) {
    if (leg.sends) {
      if (settings_.compute_s) {
        stream_.compute(*settings_.compute_s);
      }
      stream_.write(leg.payload());
    }
    if (leg.group) {
      leg.group->enqueue(stream_.handle());
    } else {
      warpline::Stream target(comm_, stream_.handle());
      add_message(target, leg, 0);
    }
    if (!leg.sends) {
      stream_.check(leg.payload());
    }
  }

  Comm& comm_;
  GpuStream& stream_;
  const Settings& settings_;
  int partner_;
  bool leads_;
  /// It outlives the channels and groups, whose end waits for what a failed batch has left.
  Watchdog watchdog_{comm_.handle(), kBatchLimit};
  Leg out_;
  Leg in_;
  KernelLoop loop_{};
  CudaOwner<CUgraphExec> graph_;
};

}  // namespace

void sweep_from_gpu(Team<WarplineMessenger>& team, Comm& comm, std::byte* memory,
                    const Settings& settings, const RowSink& sink) {
  Probe probe(team);
  GpuStream stream(team.rank() / 2);
  // Opening allocates, so it must not be left to an operation that is being captured.
  comm.open_port();
  for (const std::size_t size : settings.plan.sizes) {
    GpuExchange exchange(team, comm, stream, settings, {memory, size});
    Row row = measure_exchange(team, probe, exchange, settings.plan);
    row.size = size;
    row.path = exchange.path();
    if (team.rank() == 0) {
      sink(row);
    }
  }
}

}  // namespace warpline::bench
