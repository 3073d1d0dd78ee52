// Warpline as the Messenger of work/team.hpp: each member is one call of the C interface.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>
#include <warpline/collectives.hpp>

#include "bench/work/plan.hpp"

namespace warpline::bench {

class WarplineMessenger {
 public:
  using Request = wpl_request*;

  WarplineMessenger(wpl_comm* comm, wpl_protocol protocol) : comm_(comm), ranks_(size()) {
    forced_.struct_bytes = sizeof forced_;
    forced_.protocol = protocol;
    send_options_ = protocol == WPL_PROTOCOL_AUTO ? nullptr : &forced_;
  }
  WarplineMessenger(const WarplineMessenger&) = delete;
  WarplineMessenger& operator=(const WarplineMessenger&) = delete;

  [[nodiscard]] int rank() const { return wpl_comm_rank(comm_); }
  [[nodiscard]] int size() const { return wpl_comm_size(comm_); }

  void send(const void* data, std::size_t bytes, int peer, int tag) {
    check(wpl_send(comm_, data, bytes, peer, tag, send_options_));
  }

  void recv(void* data, std::size_t bytes, int peer, int tag) {
    check(wpl_recv(comm_, data, bytes, peer, tag, nullptr, completions_));
  }

  void isend(const void* data, std::size_t bytes, int peer, int tag, Request* request) {
    check(wpl_isend(comm_, data, bytes, peer, tag, send_options_, request));
  }

  void irecv(void* data, std::size_t bytes, int peer, int tag, Request* request) {
    check(wpl_irecv(comm_, data, bytes, peer, tag, nullptr, request));
  }

  void wait(Request* request) { check(wpl_wait(request, WPL_DEFAULT_TIMEOUT, completions_)); }

  void wait_all(Request* requests, std::size_t count) {
    check(wpl_wait_all(requests, count, WPL_DEFAULT_TIMEOUT, completions_));
  }

  void run(const CollectiveCall& call) {
    const wpl_collective collective = describe(call, ranks_);
    if (completions_ == nullptr) {
      return check(wpl_collective_run(comm_, &collective));
    }
    Request request = nullptr;
    check(wpl_collective_start(comm_, &collective, &request));
    wait(&request);
  }

  [[nodiscard]] static wpl_collective describe(const CollectiveCall& call, int ranks) {
    const std::size_t all_bytes = call.bytes * static_cast<std::size_t>(ranks);
    switch (call.test) {
      case Test::kAllreduce: {
        const Type type = call.has_integers ? Type::kInt32 : Type::kFloat32;
        return allreduce({call.input, call.bytes / 4, type}, {call.output, call.bytes / 4, type});
      }
      case Test::kAllgather:
        return allgather(std::span(call.input, call.bytes), std::span(call.output, all_bytes));
      case Test::kAlltoall:
        return alltoall(std::span(call.input, all_bytes), std::span(call.output, all_bytes));
      case Test::kBroadcast:
        return broadcast(std::span(call.output, call.bytes), call.root);
      default:
        return barrier();
    }
  }

  void tell(const void* data, std::size_t bytes, int peer, int tag) {
    check(wpl_send(comm_, data, bytes, peer, tag, nullptr));
  }

  void hear(void* data, std::size_t bytes, int peer, int tag) {
    check(wpl_recv(comm_, data, bytes, peer, tag, nullptr, nullptr));
  }

  void watch(bool watching) { completions_ = watching ? watched_.data() : nullptr; }

  [[nodiscard]] std::string path() const {
    const char* const path = watched_.front().path;
    return path != nullptr ? path : "";
  }

 private:
  static void check(wpl_status status) {
    if (status != WPL_OK) [[unlikely]] {
      fail();
    }
  }

  [[noreturn, gnu::cold, gnu::noinline]] static void fail() {
    throw std::runtime_error(wpl_last_error());
  }

  wpl_comm* comm_;
  int ranks_;
  const wpl_op_options* send_options_ = nullptr;
  wpl_completion* completions_ = nullptr;  ///< Null while the timing runs.
  wpl_op_options forced_{};
  std::vector<wpl_completion> watched_{std::max(kFullWindow, kMatchGroup)};
};

}  // namespace warpline::bench
