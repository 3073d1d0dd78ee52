#include "bench/gpu_halo.hpp"

#include <string>
#include <vector>
#include <warpline/stream.hpp>

#include "bench/gpu_stream.hpp"
#include "bench/watchdog.hpp"

namespace warpline::bench {
namespace {

/// A step is one group with all the messages, or a graph of several.
class GpuHalo {
 public:
  GpuHalo(int partner, Comm& comm, GpuStream& stream, const Settings& settings, std::byte* memory,
          std::size_t cells)
      : comm_(comm), stream_(stream), settings_(settings) {
    const bool validates = settings.plan.handling == Handling::kValidated;
    const std::size_t bytes = halo_bytes(cells);
    out_ = {reinterpret_cast<unsigned char*>(memory), bytes, validates ? stream.ledger() : nullptr};
    in_ = {out_.data + inbox_offset(bytes), bytes, validates ? stream.second_ledger() : nullptr};
    make_group(partner, cells);
    if (settings.starter == Starter::kGraph) {
      graph_ = stream_.capture([this] { enqueue_steps(settings_.graph_steps); });
    }
  }

  [[nodiscard]] std::size_t window() const { return kHaloSides; }
  [[nodiscard]] std::size_t messages_per_step() const { return graph_ ? settings_.graph_steps : 1; }

  [[nodiscard]] std::string path() const {
    return channels_.empty() ? "port" : channels_.front().query_path().path;
  }

  void run(std::size_t steps) {
    watchdog_.arm();
    for (std::size_t done = 0; done < steps; ++done) {
      graph_ ? stream_.replay(graph_.get()) : enqueue_steps(1);
    }
    stream_.sleep_until_done();
    watchdog_.disarm();
    comm_.check_port();
    if (in_.ledger != nullptr) {
      stream_.require_valid();
    }
  }

 private:
  void make_group(int partner, std::size_t cells) {
    const StreamOptions options{.timeout = kOperationTimeout};
    std::vector<End> ends;
    for (std::size_t i = 0; const HaloSide& side : halo_sides(cells)) {
      const Buffer in(in_.data + side.offset, side.bytes);
      const ConstBuffer out(out_.data + side.offset, side.bytes);
      const int tag = own_tag(i++);
      if (settings_.channel) {
        ends.insert(ends.end(), {End::recv(in, partner, tag), End::send(out, partner, tag)});
      } else {
        group_.recv(in, partner, tag, options).send(out, partner, tag, options);
      }
    }
    channels_ = Channel::create(comm_, ends, kOperationTimeout);
    for (const Channel& channel : channels_) {
      group_.fire(channel, options);
    }
    group_.prepare();
  }

  void enqueue_steps(std::size_t steps) {
    for (std::size_t done = 0; done < steps; ++done) {
      if (settings_.compute_s) {
        stream_.compute(*settings_.compute_s);
      }
      stream_.write(out_);
      group_.enqueue(stream_.handle());
      stream_.check(in_);
    }
  }

  Comm& comm_;
  GpuStream& stream_;
  const Settings& settings_;
  /// It outlives the channels and the group, whose end waits for what a failed batch has left.
  Watchdog watchdog_{comm_.handle(), kBatchLimit};
  Payload out_{};
  Payload in_{};
  std::vector<Channel> channels_;
  Group group_{comm_};
  CudaOwner<CUgraphExec> graph_;
};

}  // namespace

void sweep_halo_from_gpu(Team<WarplineMessenger>& team, Comm& comm, std::byte* memory,
                         const Settings& settings, const RowSink& sink) {
  Probe probe(team);
  GpuStream stream(team.rank() / 2);
  comm.open_port();
  for (const std::size_t cells : settings.plan.sizes) {
    GpuHalo halo(team.partner(), comm, stream, settings, memory, cells);
    Row row = measure_exchange(team, probe, halo, settings.plan);
    row.size = cells;
    row.path = halo.path();
    if (team.rank() == 0) {
      sink(row);
    }
  }
}

}  // namespace warpline::bench
