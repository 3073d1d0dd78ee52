// The tests put-latency, put, get and paged. The local buffer is the arena, in a region, and the
// remote one comes from the library's allocator.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>
#include <warpline/window.hpp>

#include "bench/messenger.hpp"
#include "bench/work/sweep.hpp"

namespace warpline::bench {

/// What one rank of a pair has.
class Exposed {
 public:
  Exposed(Team<WarplineMessenger>& team, Comm& owner, std::span<std::byte> arena, bool cuda)
      : comm(owner),
        partner(team.partner()),
        leads(team.leads()),
        on_gpu(cuda),
        local(arena.data()),
        signal_offset((arena.size() + kLineBytes - 1) / kLineBytes * kLineBytes),
        arena_region_(arena),
        own_(Region::allocate(signal_offset + kLineBytes, {.gpu = cuda})),
        window_(Window::from_key(comm, swap_keys(team.messenger()))) {}

  [[nodiscard]] Window& window() { return window_; }
  [[nodiscard]] std::byte* own() const { return own_.allocated().data(); }

  /// Both ranks call it, before a row. It leaves the partner's first bytes as they were.
  [[nodiscard]] std::string find_path(std::size_t bytes, bool is_put) {
    Queue queue;
    std::array<Completion, 1> space{};
    const auto finish = [&] { return queue.wait(space).front().path; };
    window_.post_get({local, bytes}, partner, 0, {.queue = &queue});
    const char* const path = finish();
    if (!is_put) {
      return path;
    }
    window_.post_put({local, bytes}, partner, 0, {.queue = &queue});
    return finish();
  }

  Comm& comm;
  const int partner;
  const bool leads;
  const bool on_gpu;
  std::byte* const local;
  const std::size_t signal_offset;
  std::uint64_t round_trips = 0;

 private:
  static constexpr std::size_t kLineBytes = 128;

  RegionKey swap_keys(WarplineMessenger& messenger) {
    RegionKey key = comm.key_of(own_);
    messenger.tell(&key, sizeof key, partner, kTeamTag);
    messenger.hear(&key, sizeof key, partner, kTeamTag);
    return key;
  }

  Region arena_region_;
  Region own_;
  Window window_;
};

/// A step is a round trip of puts. As is customary, an untouched message in host memory is awaited
/// by its last word. Any other has a signal.
template <class P>
class PutPingPong {
 public:
  PutPingPong(Exposed& ends, P& payloads, std::size_t bytes)
      : ends_(ends),
        payloads_(payloads),
        bytes_(bytes),
        signals_(P::kHandled || ends.on_gpu || bytes == 0 || bytes % sizeof(std::uint64_t) != 0),
        awaited_(reinterpret_cast<const std::uint64_t*>(
            ends.own() + (signals_ ? ends.signal_offset : bytes - sizeof(std::uint64_t)))) {}

  [[nodiscard]] std::size_t window() const { return 1; }
  [[nodiscard]] std::size_t messages_per_step() const { return 2; }

  void step() {
    const std::uint64_t number = ++ends_.round_trips;
    if (ends_.leads) {
      put(number);
    }
    ends_.comm.wait_word(awaited_, number, ends_.partner, {Comparison::kEqual});
    payloads_.accept(ends_.own(), bytes_);
    if (!ends_.leads) {
      put(number);
    }
  }

 private:
  void put(std::uint64_t number) {
    payloads_.prepare(ends_.local, bytes_);
    Window& window = ends_.window();
    const ConstBuffer message(ends_.local, bytes_);
    if (signals_) {
      window.iput(message, ends_.partner, 0, {.signal = Signal{ends_.signal_offset, number, true}})
          .wait();
      return;
    }
    std::memcpy(ends_.local + bytes_ - sizeof number, &number, sizeof number);
    if (Request request = window.iput(message, ends_.partner, 0); request.active()) {
      request.wait();
    }
  }

  Exposed& ends_;
  P& payloads_;
  const std::size_t bytes_;
  const bool signals_;
  const std::uint64_t* const awaited_;
};

/// A step is a window of the leader's puts or gets, or one get of scattered pages, and a flush. The
/// follower takes part only to write or read the payloads.
template <class P>
class AccessStream {
 public:
  AccessStream(Exposed& ends, WarplineMessenger& messenger, P& payloads, const Plan& plan,
               std::size_t bytes)
      : ends_(ends),
        messenger_(messenger),
        payloads_(payloads),
        test_(plan.test),
        bytes_(bytes),
        stride_(test_ == Test::kPaged ? bytes : stride_for(plan, bytes)),
        local_(test_ == Test::kPaged ? pages_for(plan, bytes) : window_for(plan, bytes)) {
    std::iota(local_.begin(), local_.end(), 0);
    remote_ = local_;
    if (test_ == Test::kPaged) {
      std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): both ranks need the same order.
      std::shuffle(local_.begin(), local_.end(), random);
      std::shuffle(remote_.begin(), remote_.end(), random);
    }
  }

  [[nodiscard]] std::size_t window() const { return local_.size(); }
  [[nodiscard]] std::size_t messages_per_step() const { return local_.size(); }

  void step() {
    const bool is_source = ends_.leads == (test_ == Test::kPut);
    if (is_source) {
      for_each_payload([&](std::byte* data) { payloads_.prepare(data, bytes_); });
    }
    meet();
    if (ends_.leads) {
      access();
    }
    meet();
    if (!is_source) {
      for_each_payload([&](std::byte* data) { payloads_.accept(data, bytes_); });
    }
  }

 private:
  void for_each_payload(auto handle) {
    for (std::size_t i = 0; P::kHandled && i < local_.size(); ++i) {
      handle(ends_.leads ? ends_.local + local_[i] * stride_ : ends_.own() + remote_[i] * stride_);
    }
  }

  void meet() {
    if constexpr (P::kHandled) {
      messenger_.tell(nullptr, 0, ends_.partner, kReplyTag);
      messenger_.hear(nullptr, 0, ends_.partner, kReplyTag);
    }
  }

  void access() {
    Window& window = ends_.window();
    if (test_ == Test::kPaged) {
      window.post_get(
          {ends_.local, local_.size() * bytes_}, ends_.partner, 0,
          {.local = Layout::pages(local_, bytes_), .remote = Layout::pages(remote_, bytes_)});
    }
    for (std::size_t i = 0; test_ != Test::kPaged && i < local_.size(); ++i) {
      const std::size_t offset = i * stride_;
      if (test_ == Test::kPut) {
        window.post_put({ends_.local + offset, bytes_}, ends_.partner, offset);
      } else {
        window.post_get({ends_.local + offset, bytes_}, ends_.partner, offset);
      }
    }
    window.flush();
  }

  Exposed& ends_;
  WarplineMessenger& messenger_;
  P& payloads_;
  const Test test_;
  const std::size_t bytes_;
  const std::size_t stride_;
  std::vector<std::uint64_t> local_;  ///< Where each payload lies, in strides.
  std::vector<std::uint64_t> remote_;
};

template <Handling kHandling, class Arena>
void sweep_one_sided_with(Team<WarplineMessenger>& team, Exposed& ends, Arena& arena,
                          const Plan& plan, const RowSink& sink) {
  Probe probe(team);
  Payloads<Arena, kHandling> payloads(arena, team.rank() / 2);
  for (const std::size_t size : plan.sizes) {
    const std::string path =
        ends.find_path(plan.test == Test::kPaged ? row_bytes(plan, size) : size,
                       plan.test == Test::kPut || plan.test == Test::kPutLatency);
    Row row =
        plan.test == Test::kPutLatency
            ? measure_exchange(team, probe, PutPingPong(ends, payloads, size), plan)
            : measure_exchange(team, probe,
                               AccessStream(ends, team.messenger(), payloads, plan, size), plan);
    row.size = size;
    row.path = path;
    if (team.rank() == 0) {
      sink(row);
    }
  }
  team.largest(0);  // Nobody's region goes while its partner still works on it.
}

/// As sweep().
template <class Arena>
void sweep_one_sided(Team<WarplineMessenger>& team, Comm& comm, Arena& arena, bool cuda,
                     const Plan& plan, const RowSink& sink) {
  Exposed ends(team, comm, {arena.data(), arena_bytes(plan)}, cuda);
  switch (plan.handling) {
    case Handling::kUntouched:
      return sweep_one_sided_with<Handling::kUntouched>(team, ends, arena, plan, sink);
    case Handling::kTouched:
      return sweep_one_sided_with<Handling::kTouched>(team, ends, arena, plan, sink);
    case Handling::kValidated:
      return sweep_one_sided_with<Handling::kValidated>(team, ends, arena, plan, sink);
  }
}

}  // namespace warpline::bench
