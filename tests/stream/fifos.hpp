// How a test brings two ranks to the point at which their GPUs match each other's messages.
#pragma once

#include "gpu/port.hpp"
#include "stream/stage.hpp"

namespace suite {

inline wpl::Comm& inner_comm(Stage& stage) {
  return *reinterpret_cast<wpl::Comm*>(stage.comm.handle());
}

/// Whether both this rank's gates are open.
inline bool are_gates_open(Stage& stage) {
  const wpl::PeerTable& peers = wpl::Port::of(inner_comm(stage)).peers();
  return peers.is_open(true, stage.peer) && peers.is_open(false, stage.peer);
}

/// Exchanges messages until all four gates are open, and then enough that the offload has paid for
/// itself, so that it is followed by no pause. Both ranks call it. The job's deadline bounds it.
inline void open_gates(Stage& stage) {
  constexpr Tag kTag = 0xf1f0;
  Payload out = Payload::of(1, 8, stage.gpu);
  Payload in(8, stage.gpu);
  Group exchange(stage.comm);
  exchange.recv(in, stage.peer, kTag).send(out, stage.peer, kTag).prepare();
  stage.self.sync();
  for (std::array<bool, 2> are_open{}; !are_open[0] || !are_open[1];) {
    const bool was_open = are_gates_open(stage);
    for (int i = 0; i < 32; ++i) {
      exchange.enqueue(stage.app_stream.handle());
    }
    stage.finish_well();
    const bool is_open = was_open && are_gates_open(stage);
    stage.self.gather(&is_open, are_open.data(), sizeof is_open);
  }
  in.expect(1);
}

}  // namespace suite
