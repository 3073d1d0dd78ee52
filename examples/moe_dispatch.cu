// The layers of a mixture of experts, each a replay of one graph: warpline run -n 4 moe_dispatch
//
// A kernel routes each token by its values, so only the GPU knows how many go to a rank, and often
// none do. The sender's GPU writes a selection for the channel, and the receiver's reads the length
// that arrived from a completion. The CPU learns neither. A token for a rank's own experts would
// need no message, so here all go to other ranks.
#include <cstdint>
#include <cstdio>
#include <vector>

#include "gpu.cuh"

namespace {

using Value = std::uint32_t;  // Whole numbers, so that the CPU's answer is exactly the GPU's.

constexpr int kTokens = 64;  // Of each rank.
constexpr int kWidth = 256;  // Values in a token, and threads in a block.
constexpr int kExperts = 2;  // Of each rank.
constexpr int kLayers = 40;
constexpr int kNoExpert = -1;

enum Phase : warpline::Tag { kDispatch, kCombine };

// ---- The model ---------------------------------------------------------------------------------

/// Counts the experts of the other ranks. Each rank sits out one layer in four.
__host__ __device__ int choose_expert(Value first, int layer, int rank, int peers) {
  const Value choice = (first * 2654435761U >> 16) % (peers * kExperts);
  return (layer + rank) % 4 == 0 ? kNoExpert : static_cast<int>(choice);
}

__host__ __device__ Value apply_expert(Value value, int owner, int expert) {
  return value * (2 * (owner * kExperts + expert) + 3) + 1;
}

int peer_of(const warpline::Comm& comm, int lane) { return (comm.rank() + 1 + lane) % comm.size(); }

std::vector<Value> run_on_cpu(const warpline::Comm& comm, std::vector<Value> values) {
  for (int layer = 0; layer < kLayers; ++layer) {
    for (int token = 0; token < kTokens; ++token) {
      Value* const row = &values[token * kWidth];
      const int choice = choose_expert(row[0], layer, comm.rank(), comm.size() - 1);
      for (int i = 0; choice != kNoExpert && i < kWidth; ++i) {
        row[i] = apply_expert(row[i], peer_of(comm, choice / kExperts), choice % kExperts);
      }
    }
  }
  return values;
}

// ---- The GPU's side ----------------------------------------------------------------------------

struct alignas(16) Token {
  int index;  ///< At the rank that it came from.
  int expert;
  Value values[kWidth];
};

/// All that a rank keeps for one peer, in GPU memory.
struct Lane {
  Token outbox[kExperts][kTokens];
  Token inbox[kTokens];  ///< The experts work in place, and it is sent back from here.
  Token returned[kTokens];
  warpline::Selection to_dispatch;  ///< A slice of the outbox for each expert.
  warpline::Selection to_combine;
  warpline::DeviceCompletion arrived;
  warpline::DeviceCompletion came_back;
};

struct Counters {
  int layer;
  unsigned tokens;  ///< That this rank's experts have served.
  unsigned empty_messages;
};

/// A block for each lane, and a thread for each value.
__global__ void route(const Value* values, Lane* lanes, const Counters* counters, int rank) {
  Lane& lane = lanes[blockIdx.x];
  for (int expert = 0; expert < kExperts; ++expert) {
    const int wanted = blockIdx.x * kExperts + expert;
    int count = 0;
    for (int index = 0; index < kTokens; ++index) {
      const Value* const row = values + index * kWidth;
      if (choose_expert(row[0], counters->layer, rank, gridDim.x) == wanted) {
        Token& token = lane.outbox[expert][count++];
        token.values[threadIdx.x] = row[threadIdx.x];
        if (threadIdx.x == 0) {
          token.index = index;
          token.expert = expert;
        }
      }
    }
    if (threadIdx.x == 0) {
      lane.to_dispatch.slices[expert] = {0, expert * sizeof lane.outbox[0], count * sizeof(Token)};
      lane.to_dispatch.count = expert + 1;
    }
  }
}

__global__ void serve(Lane* lanes, Counters* counters, int rank) {
  Lane& lane = lanes[blockIdx.x];
  const auto count = static_cast<unsigned>(lane.arrived.bytes / sizeof(Token));
  for (unsigned i = 0; i < count; ++i) {
    Token& token = lane.inbox[i];
    token.values[threadIdx.x] = apply_expert(token.values[threadIdx.x], rank, token.expert);
  }
  if (threadIdx.x == 0) {
    lane.to_combine.slices[0] = {0, 0, lane.arrived.bytes};
    lane.to_combine.count = 1;
    atomicAdd(&counters->tokens, count);
    atomicAdd(&counters->empty_messages, count == 0 ? 1U : 0U);
  }
}

__global__ void collect(Value* values, const Lane* lanes, Counters* counters) {
  const Lane& lane = lanes[blockIdx.x];
  for (unsigned i = 0; i < lane.came_back.bytes / sizeof(Token); ++i) {
    const Token& token = lane.returned[i];
    values[token.index * kWidth + threadIdx.x] = token.values[threadIdx.x];
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    ++counters->layer;
  }
}

// ---- The host's side ---------------------------------------------------------------------------

constexpr int kEndsInLane = 4;

/// The host only takes addresses in `lanes`. All ends are made in one call, because each rank
/// lists its peers in another order.
std::vector<warpline::Channel> make_channels(warpline::Comm& comm, Lane* lanes) {
  using warpline::End;
  std::vector<End> ends;
  for (int i = 0; i < comm.size() - 1; ++i) {
    Lane& lane = lanes[i];
    const int peer = peer_of(comm, i);
    ends.push_back(End::send(lane.outbox, peer, kDispatch).selecting(kExperts));
    ends.push_back(End::recv(lane.inbox, peer, kDispatch));
    ends.push_back(End::send(lane.inbox, peer, kCombine).selecting(1));
    ends.push_back(End::recv(lane.returned, peer, kCombine));
  }
  return warpline::Channel::create(comm, ends);
}

void run_layers(warpline::Comm& comm, cudaStream_t stream, Value* values, Lane* lanes,
                Counters* counters) {
  const int peers = comm.size() - 1;
  const std::vector<warpline::Channel> channels = make_channels(comm, lanes);
  warpline::Group dispatch(comm);
  warpline::Group combine(comm);
  for (int i = 0; i < peers; ++i) {
    const warpline::Channel* const ends = &channels[i * kEndsInLane];
    dispatch.fire(ends[0], {.selection = &lanes[i].to_dispatch})
        .fire(ends[1], {.completion = &lanes[i].arrived});
    combine.fire(ends[2], {.selection = &lanes[i].to_combine})
        .fire(ends[3], {.completion = &lanes[i].came_back});
  }
  dispatch.prepare();  // These allocate, so they come before the capture.
  combine.prepare();

  const auto layer = capture(stream, [&] {
    route<<<peers, kWidth, 0, stream>>>(values, lanes, counters, comm.rank());
    dispatch.enqueue(stream);
    serve<<<peers, kWidth, 0, stream>>>(lanes, counters, comm.rank());
    combine.enqueue(stream);
    collect<<<peers, kWidth, 0, stream>>>(values, lanes, counters);
  });
  for (int i = 0; i < kLayers; ++i) {
    check(cudaGraphLaunch(layer.get(), stream));
  }
  finish(comm, stream);
  comm.barrier();  // Destroying a channel would end a firing that still waits at its other end.
}

void run_model(warpline::Comm& comm, cudaStream_t stream) {
  std::vector<Value> start(kTokens * kWidth);
  for (Value i = 0; i < start.size(); ++i) {
    start[i] = (i + 1) * 40503U + comm.rank();
  }
  const OnGpu<Value> values = allocate<Value>(start.size());
  const OnGpu<Lane> lanes = allocate<Lane>(comm.size() - 1);
  const OnGpu<Counters> counters = allocate<Counters>();
  Counters counted{};
  copy(values.get(), start.data(), start.size(), stream);
  copy(counters.get(), &counted, 1, stream);

  run_layers(comm, stream, values.get(), lanes.get(), counters.get());
  comm.barrier();  // No rank frees its lanes while another still maps them.

  std::vector<Value> found(start.size());
  copy(found.data(), values.get(), found.size(), stream);
  copy(&counted, counters.get(), 1, stream);
  if (found != run_on_cpu(comm, start)) {
    throw std::runtime_error("the GPU's answer is not the CPU's");
  }
  std::printf("rank %d served %u tokens in %d layers, and %u of its %d messages were empty\n",
              comm.rank(), counted.tokens, counted.layer, counted.empty_messages,
              kLayers * (comm.size() - 1));
}

}  // namespace

int main() { return run_on_gpu(run_model); }
