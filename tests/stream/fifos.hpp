// How a test brings two ranks to the point at which their GPUs match each other's messages.
#pragma once

#include "gpu/port.hpp"
#include "harness/gpus.hpp"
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

inline constexpr std::size_t kEagerBytes = wpl::on_gpu::kFifoEagerBytes;

class FifoTest : public StageTest {
 protected:
  /// The payloads are made first, since freeing one waits for the GPU.
  static std::vector<Payload> payloads_for(Stage& stage, const std::vector<std::size_t>& sizes) {
    std::vector<Payload> payloads;
    for (const std::size_t bytes : sizes) {
      Payload& made = payloads.emplace_back(bytes, stage.gpu);
      stage.is_first() ? made.fill(payloads.size()) : made.blank();
    }
    return payloads;
  }

  static void expect_all(const std::vector<Payload>& payloads, Where where = {}) {
    for (std::size_t i = 0; i < payloads.size(); ++i) {
      payloads[i].expect(i + 1, where);
    }
  }

  /// Rank 0 sends, and rank 1 receives.
  static void move(Stage& stage, From from, std::span<std::byte> buffer, Tag tag) {
    stage.is_first() ? stage.send(from, buffer, tag) : stage.recv(from, buffer, tag);
  }

  /// Replays what `enqueue` captures while neither rank's host can touch its comm.
  static void run_without_host(Stage& stage, const std::function<void()>& enqueue) {
    const AppStream::Graph graph = stage.app_stream.capture(enqueue);
    {
      const wpl::Comm::Lock comm_lock(inner_comm(stage));
      stage.self.sync();
      graph();
      stage.app_stream.synchronize();
      stage.self.sync();
    }
    stage.finish_well();
    EXPECT_TRUE(are_gates_open(stage));
    stage.self.sync();
  }
};

}  // namespace suite
