// Tests from the host, with --channel or --compute.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <vector>
#include <warpline/stream.hpp>

#include "bench/messenger.hpp"
#include "bench/settings.hpp"
#include "bench/work/sweep.hpp"

namespace warpline::bench {

/// What comes before each send, if anything. It returns with its GPU work finished.
using Compute = std::function<void()>;

/// A step is a round trip of blocking calls.
template <class P>
class HostPingPong {
 public:
  HostPingPong(const Team<WarplineMessenger>& team, Comm& comm, P& payloads,
               const Settings& settings, const Compute& compute, std::size_t bytes)
      : comm_(comm),
        payloads_(payloads),
        compute_(compute),
        options_{.protocol = static_cast<Protocol>(settings.protocol)},
        partner_(team.partner()),
        leads_(team.leads()),
        bytes_(bytes),
        outbox_(payloads.memory()),
        inbox_(outbox_ + inbox_offset(bytes)) {
    if (settings.channel) {
      const std::array ends{End::send({outbox_, bytes}, partner_, kDataTag),
                            End::recv({inbox_, bytes}, partner_, kDataTag)};
      channels_ = Channel::create(comm, ends, kOperationTimeout);
    }
  }

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return 2; }

  /// That of the last receive.
  [[nodiscard]] const char* path() const { return path_; }

  void step() {
    if (leads_) {
      send();
      receive();
    } else {
      receive();
      send();
    }
  }

 private:
  void send() {
    if (compute_) {
      compute_();
    }
    payloads_.prepare(outbox_, bytes_);
    if (channels_.empty()) {
      comm_.send({outbox_, bytes_}, partner_, kDataTag, options_);
    } else {
      channels_.front().fire(kOperationTimeout);
    }
  }

  void receive() {
    const Completion arrival = channels_.empty() ? comm_.recv({inbox_, bytes_}, partner_, kDataTag)
                                                 : channels_.back().fire(kOperationTimeout);
    path_ = arrival.path;
    payloads_.accept(inbox_, bytes_);
  }

  Comm& comm_;
  P& payloads_;
  const Compute& compute_;
  Options options_;
  int partner_;
  bool leads_;
  std::size_t bytes_;
  std::byte* outbox_;
  std::byte* inbox_;
  std::vector<Channel> channels_;  ///< None, or the sending end and the receiving one.
  const char* path_ = "";
};

template <Handling kHandling, class Arena>
void sweep_from_host_with(Team<WarplineMessenger>& team, Comm& comm, Arena& arena,
                          const Settings& settings, const Compute& compute, const RowSink& sink) {
  Probe probe(team);
  Payloads<Arena, kHandling> payloads(arena, team.rank() / 2);
  for (const std::size_t size : settings.plan.sizes) {
    Row row;
    if (settings.plan.test == Test::kHalo) {
      row = measure_exchange(team, probe, Halo(team, payloads, size, compute), settings.plan);
    } else {
      HostPingPong exchange(team, comm, payloads, settings, compute, size);
      row = measure_exchange(team, probe, exchange, settings.plan);
      row.path = exchange.path();
    }
    row.size = size;
    if (team.rank() == 0) {
      sink(row);
    }
  }
}

/// As sweep().
template <class Arena>
void sweep_from_host(Team<WarplineMessenger>& team, Comm& comm, Arena& arena,
                     const Settings& settings, const Compute& compute, const RowSink& sink) {
  switch (settings.plan.handling) {
    case Handling::kUntouched:
      return sweep_from_host_with<Handling::kUntouched>(team, comm, arena, settings, compute, sink);
    case Handling::kTouched:
      return sweep_from_host_with<Handling::kTouched>(team, comm, arena, settings, compute, sink);
    case Handling::kValidated:
      return sweep_from_host_with<Handling::kValidated>(team, comm, arena, settings, compute, sink);
  }
}

}  // namespace warpline::bench
