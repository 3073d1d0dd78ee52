// One Jacobi solver, with its halos exchanged by the host, a stream, a graph and a running kernel:
//
//   warpline run -n 4 jacobi
//
// The field wraps round both ways, and each rank has a slab of its rows. A slab is so small that
// the times are mostly those of the exchange. Ranks that share a GPU are quick only under MPS.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>
#include <warpline/device.cuh>

#include "gpu.cuh"

namespace {

namespace device = warpline::device;

constexpr int kColumns = 256;
constexpr int kRows = 16;  // Of a slab, which also has a ghost row above and one below.
constexpr int kCells = kRows * kColumns;
constexpr int kSlabCells = kCells + 2 * kColumns;
constexpr int kIterations = 100;  // Even, so that the answer is in the first of the two slabs.
constexpr int kThreads = 1024;

// With two ranks the same peer is above and below, and only the tag tells the halos apart.
enum Direction : warpline::Tag { kUpwards, kDownwards };

// ---- The solver --------------------------------------------------------------------------------

/// The new value of a cell of `row`. The GPU and the CPU round it alike.
__host__ __device__ float average(const float* above, const float* row, const float* below, int x) {
  return 0.25F *
         ((above[x] + below[x]) + (row[(x + kColumns - 1) % kColumns] + row[(x + 1) % kColumns]));
}

__device__ void relax_slab(const float* from, float* to) {
  for (int cell = threadIdx.x; cell < kCells; cell += blockDim.x) {
    const float* const row = from + (cell / kColumns + 1) * kColumns;
    to[kColumns + cell] = average(row - kColumns, row, row + kColumns, cell % kColumns);
  }
}

__global__ void __launch_bounds__(kThreads) relax(const float* from, float* to) {
  relax_slab(from, to);
}

std::vector<float> initial_field(int ranks) {
  std::vector<float> field(ranks * kCells);
  for (unsigned cell = 0; cell < field.size(); ++cell) {
    field[cell] = static_cast<float>(cell * 2654435761U >> 22);
  }
  return field;
}

std::vector<float> solve_on_cpu(std::vector<float> field) {
  const int rows = static_cast<int>(field.size()) / kColumns;
  const auto row = [&](int y) { return &field[(y + rows) % rows * kColumns]; };
  std::vector<float> next(field.size());
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    for (int y = 0; y < rows; ++y) {
      for (int x = 0; x < kColumns; ++x) {
        next[y * kColumns + x] = average(row(y - 1), row(y), row(y + 1), x);
      }
    }
    field.swap(next);
  }
  return field;
}

/// One rank's part. Iteration i exchanges the halos of slab(i), and relaxes it into slab(i + 1).
struct Problem {
  warpline::Comm& comm;
  cudaStream_t stream;
  const int up = (comm.rank() + comm.size() - 1) % comm.size();
  const int down = (comm.rank() + 1) % comm.size();
  const std::vector<float> start = initial_field(comm.size());
  const std::vector<float> answer = solve_on_cpu(start);
  const OnGpu<float> slabs = allocate<float>(2 * kSlabCells);

  float* slab(int i) const { return slabs.get() + i % 2 * kSlabCells; }
  std::span<float> row(int i, int y) const { return {slab(i) + y * kColumns, kColumns}; }
  std::span<float> ghost_above(int i) const { return row(i, 0); }
  std::span<float> top(int i) const { return row(i, 1); }
  std::span<float> bottom(int i) const { return row(i, kRows); }
  std::span<float> ghost_below(int i) const { return row(i, kRows + 1); }

  void enqueue_relax(int i) const { relax<<<1, kThreads, 0, stream>>>(slab(i), slab(i + 1)); }

  /// The receiving ends of slab(i), and then its sending ends.
  std::vector<warpline::Channel> make_channels(int i) const {
    using warpline::End;
    const std::array ends{End::recv(ghost_above(i), up, kDownwards),
                          End::recv(ghost_below(i), down, kUpwards),
                          End::send(top(i), up, kUpwards), End::send(bottom(i), down, kDownwards)};
    return warpline::Channel::create(comm, ends);
  }

  /// Solves it twice, since the first time loads kernels and connects ranks, and times the second.
  template <class Solve>
  void measure(const std::string& style, Solve solve) const {
    const int first_cell = comm.rank() * kCells;
    std::chrono::duration<double, std::micro> took{};
    for (int run = 0; run < 2; ++run) {
      check(cudaMemsetAsync(slabs.get(), 0, 2 * kSlabCells * sizeof(float), stream));
      copy(top(0).data(), &start[first_cell], kCells, stream);
      comm.barrier();
      const auto began = std::chrono::steady_clock::now();
      solve();
      finish(comm, stream);
      comm.barrier();
      took = std::chrono::steady_clock::now() - began;

      std::vector<float> found(kCells);
      copy(found.data(), top(0).data(), kCells, stream);
      if (!std::equal(found.begin(), found.end(), &answer[first_cell])) {
        throw std::runtime_error("the answer from the " + style + " is not the CPU's");
      }
    }
    if (comm.rank() == 0) {
      std::printf("%-6s %8.2f us an iteration\n", style.c_str(), took.count() / kIterations);
      std::fflush(stdout);
    }
  }
};

// ---- From the host: the CPU waits for each kernel, and for each exchange -----------------------

void solve_from_host(const Problem& problem) {
  warpline::Comm& comm = problem.comm;
  problem.measure("host", [&] {
    for (int i = 0; i < kIterations; ++i) {
      std::array requests{comm.irecv(problem.ghost_above(i), problem.up, kDownwards),
                          comm.irecv(problem.ghost_below(i), problem.down, kUpwards),
                          comm.isend(problem.top(i), problem.up, kUpwards),
                          comm.isend(problem.bottom(i), problem.down, kDownwards)};
      warpline::wait_all(requests);
      problem.enqueue_relax(i);
      check(cudaStreamSynchronize(problem.stream));
    }
  });
}

// ---- From a stream: the same tagged messages, and the CPU only enqueues ------------------------

void solve_from_stream(const Problem& problem) {
  std::array halos{warpline::Group(problem.comm), warpline::Group(problem.comm)};
  for (int i = 0; i < 2; ++i) {
    halos[i]
        .recv(problem.ghost_above(i), problem.up, kDownwards)
        .recv(problem.ghost_below(i), problem.down, kUpwards)
        .send(problem.top(i), problem.up, kUpwards)
        .send(problem.bottom(i), problem.down, kDownwards)
        .prepare();
  }
  problem.measure("stream", [&] {
    for (int i = 0; i < kIterations; ++i) {
      halos[i % 2].enqueue(problem.stream);
      problem.enqueue_relax(i);
    }
  });
}

// ---- From a graph: channels are matched once, and the whole solver is one launch ---------------

void solve_from_graph(const Problem& problem) {
  const std::array channels{problem.make_channels(0), problem.make_channels(1)};
  std::array halos{warpline::Group(problem.comm), warpline::Group(problem.comm)};
  for (int i = 0; i < 2; ++i) {
    for (const warpline::Channel& channel : channels[i]) {
      halos[i].fire(channel);
    }
    halos[i].prepare();  // It allocates, so it comes before the capture.
  }
  const auto graph = capture(problem.stream, [&] {
    for (int i = 0; i < kIterations; ++i) {
      halos[i % 2].enqueue(problem.stream);
      problem.enqueue_relax(i);
    }
  });
  problem.measure("graph", [&] { check(cudaGraphLaunch(graph.get(), problem.stream)); });
}

// ---- From a kernel: one block stays for the whole solver, and fires the channels itself --------

struct Slab {
  float* cells;
  device::Channel from_above, from_below, to_above, to_below;
};

struct Slabs {
  Slab of[2];
};

/// Every rank starts its receives first, since a send may wait for the other end's.
__device__ __forceinline__ bool exchange_halos(const Slab& slab) {
  const device::Block block{};
  device::Request above = slab.from_above.start(block);
  device::Request below = slab.from_below.start(block);
  bool is_well = slab.to_above.fire(block).status == WPL_OK;
  is_well &= slab.to_below.fire(block).status == WPL_OK;
  is_well &= slab.from_above.wait(block, above).status == WPL_OK;
  is_well &= slab.from_below.wait(block, below).status == WPL_OK;
  return is_well;
}

/// Each of Warpline's calls sees what the block has written, so it needs no __syncthreads.
__global__ void __launch_bounds__(kThreads) solve(const __grid_constant__ Slabs slabs) {
  for (int i = 0; i < kIterations && exchange_halos(slabs.of[i % 2]); ++i) {
    relax_slab(slabs.of[i % 2].cells, slabs.of[(i + 1) % 2].cells);
  }
}

void solve_from_kernel(const Problem& problem) {
  std::array channels{problem.make_channels(0), problem.make_channels(1)};
  Slabs slabs{};
  for (int i = 0; i < 2; ++i) {
    const auto end = [&](int which) { return warpline::device_handle(channels[i][which]); };
    slabs.of[i] = {problem.slab(i), end(0), end(1), end(2), end(3)};
  }
  problem.measure("kernel", [&] { solve<<<1, kThreads, 0, problem.stream>>>(slabs); });
}

}  // namespace

int main() {
  return run_on_gpu([](warpline::Comm& comm, cudaStream_t stream) {
    const Problem problem{comm, stream};
    solve_from_host(problem);
    solve_from_stream(problem);
    solve_from_graph(problem);
    solve_from_kernel(problem);
    comm.barrier();  // No rank frees its slabs while another still maps them.
  });
}
