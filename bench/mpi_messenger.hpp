// MPI as the Messenger of tools/bench/work/team.hpp.
#pragma once

#include <mpi.h>

#include <cstddef>
#include <string>

#include "bench/work/plan.hpp"

namespace warpline::bench {

/// No call's result is checked, because by default MPI ends the job on any error.
class MpiMessenger {
 public:
  using Request = MPI_Request;

  static int rank() {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
  }

  static int size() {
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return size;
  }

  static void send(const void* data, std::size_t bytes, int peer, int tag) {
    MPI_Send(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, MPI_COMM_WORLD);
  }

  static void recv(void* data, std::size_t bytes, int peer, int tag) {
    MPI_Recv(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }

  static void isend(const void* data, std::size_t bytes, int peer, int tag, Request* request) {
    MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, MPI_COMM_WORLD, request);
  }

  static void irecv(void* data, std::size_t bytes, int peer, int tag, Request* request) {
    MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, MPI_COMM_WORLD, request);
  }

  static void wait(Request* request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

  static void wait_all(Request* requests, std::size_t count) {
    MPI_Waitall(static_cast<int>(count), requests, MPI_STATUSES_IGNORE);
  }

  static void run(const CollectiveCall& call) {
    const auto bytes = static_cast<int>(call.bytes);
    switch (call.test) {
      case Test::kAllreduce:
        MPI_Allreduce(call.input, call.output, bytes / 4, call.has_integers ? MPI_INT : MPI_FLOAT,
                      MPI_SUM, MPI_COMM_WORLD);
        break;
      case Test::kAllgather:
        MPI_Allgather(call.input, bytes, MPI_BYTE, call.output, bytes, MPI_BYTE, MPI_COMM_WORLD);
        break;
      case Test::kAlltoall:
        MPI_Alltoall(call.input, bytes, MPI_BYTE, call.output, bytes, MPI_BYTE, MPI_COMM_WORLD);
        break;
      case Test::kBroadcast:
        MPI_Bcast(call.output, bytes, MPI_BYTE, call.root, MPI_COMM_WORLD);
        break;
      default:
        MPI_Barrier(MPI_COMM_WORLD);
    }
  }

  static void tell(const void* data, std::size_t bytes, int peer, int tag) {
    send(data, bytes, peer, tag);
  }

  static void hear(void* data, std::size_t bytes, int peer, int tag) {
    recv(data, bytes, peer, tag);
  }

  // MPI does not say which path a message took.
  static void watch(bool /*watching*/) {}
  static std::string path() { return {}; }
};

}  // namespace warpline::bench
