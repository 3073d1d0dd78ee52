// Frames of every kind. Each target makes a few choices, and leaves the rest of the input to a
// Duel.
#include <thread>
#include <warpline/window.hpp>

#include "fuzz/duel.hpp"

namespace suite::fuzz {
namespace {

/// Every combination of the first choices, which have so many values each.
Seeds every_choice(std::initializer_list<int> counts) {
  Seeds seeds{""};
  for (const int count : counts) {
    Seeds longer;
    for (const std::string& seed : seeds) {
      for (int value = 0; value < count; ++value) {
        longer.push_back(seed + choices(value));
      }
    }
    seeds = longer;
  }
  return seeds;
}

// ---- Messages ----

enum Meeting { kEarly, kLate, kInPieces, kCancelled, kWithdrawn, kMeetings };

/// Offers a message that no receive wants, and takes it back.
void retract(Duel& duel, const Exact& out, Meeting how) {
  const wpl_op_options direct{sizeof direct, WPL_PROTOCOL_DIRECT, 0, nullptr, 0, 0, nullptr,
                              nullptr};
  wpl_request* request = nullptr;
  duel.note(wpl_isend(duel[0], out.data(), out.size(), 1, 8, &direct, &request));
  duel.poll(2);
  if (request != nullptr && how == kCancelled) {
    wpl_cancel(request);
    duel.poll(2);
  }
  if (request != nullptr) {
    wpl_abandon(request);
  }
}

bool exchange_messages(Input input, wpl::Duration patience) {
  const bool from_gpu = input.flip();
  const bool to_gpu = input.flip();
  const std::size_t bytes = input.one_of(std::array<std::size_t, 3>{40, 30'000, 70'000});
  const auto meeting = static_cast<Meeting>(input.choose(kMeetings));
  Duel duel(input, patience);
  const Exact& out = duel.memory(from_gpu, bytes, 7);
  const std::array<const Exact*, 3> in{&duel.memory(to_gpu, bytes), &duel.memory(to_gpu, bytes),
                                       &duel.memory(to_gpu, bytes)};
  const auto receive = [&] {
    for (const Exact* each : in) {
      const wpl_status status =
          wpl_irecv(duel[1], each->data(), bytes, each == in[1] ? WPL_ANY_SOURCE : 0,
                    each == in[2] ? WPL_ANY_TAG : 1, nullptr, duel.request());
      duel.note(status);
    }
  };
  if (meeting >= kCancelled) {
    retract(duel, out, meeting);
  }
  if (meeting != kLate) {
    receive();
  }
  const std::array<wpl_piece, 2> pieces{{{out.data() + 9, bytes - 9}, {out.data(), 9}}};
  const wpl_op_options listed{sizeof listed, 0, 0, pieces.data(), 2, 0, nullptr, nullptr};
  for (std::size_t i = 0; i < in.size(); ++i) {
    duel.note(meeting == kInPieces
                  ? wpl_isend(duel[0], nullptr, 0, 1, 1, &listed, duel.request())
                  : wpl_isend(duel[0], out.data(), bytes, 1, 1, nullptr, duel.request()));
  }
  if (meeting == kLate) {
    wpl_probe(duel[1], 0, 2, 200, nullptr);  // Long enough to start fetching short offers.
    duel.poll(2);
    receive();
  }
  const bool is_well = duel.settle();
  require(out.holds(7), "a send's buffer is only read");
  return is_well && std::all_of(in.begin(), in.end(), [](auto* each) { return each->holds(7); });
}

Seeds message_seeds() { return every_choice({2, 2, 3, kMeetings, 2}); }

// ---- Windows ----

void access_in_every_way(Duel& duel, wpl_window* window, const Exact& out, const Exact& in,
                         std::uint64_t& before) {
  const std::size_t bytes = out.size();
  const std::array<wpl_extent, 2> extents{{{24, bytes - 24}, {0, 24}}};
  const wpl_layout layout{sizeof layout, 2, 0, 0, nullptr, extents.data(), 0, 0};
  const wpl_access_options listed{sizeof listed, nullptr, &layout, window, bytes, 1, 0, 0,
                                  nullptr,       nullptr};
  duel.note(wpl_iput(window, out.data(), bytes, 1, 0, &listed, duel.request()));
  duel.settle();
  duel.note(wpl_iatomic(window, WPL_ATOMIC_COMPARE_SWAP, 1, 5, &before, 1, bytes, nullptr,
                        duel.request()));
  duel.note(wpl_iget(window, in.data(), bytes, 1, 0, &listed, duel.request()));
  duel.note(wpl_iget(window, in.data(), 8, 1, 0, nullptr, duel.request()));
}

bool access_windows(Input input, wpl::Duration patience) {
  const bool region_on_gpu = input.flip();
  const bool buffer_on_gpu = input.flip();
  const std::size_t bytes = input.one_of(std::array<std::size_t, 2>{32, 40'000});
  Duel duel(input, patience);
  const warpline::RegionOptions in_context{&duel.comms().context()};
  const Exact& exposed = duel.memory(region_on_gpu, bytes + 8);
  const Exact& guarded = duel.memory(region_on_gpu, bytes, 3);
  const warpline::Region region({exposed.data(), exposed.size()}, in_context);
  const warpline::Region read_only({guarded.data(), bytes}, {in_context.context, true});
  const auto window = warpline::Window::from_key(duel.comms()[0], duel.comms()[1].key_of(region));
  const auto forbidden =
      warpline::Window::from_key(duel.comms()[0], duel.comms()[1].key_of(read_only));

  const Exact& in = duel.memory(buffer_on_gpu, bytes);
  std::uint64_t before = 0;
  duel.note(wpl_iget(forbidden.handle(), duel.memory(buffer_on_gpu, 8).data(), 8, 1, 0, nullptr,
                     duel.request()));
  access_in_every_way(duel, window.handle(), duel.memory(buffer_on_gpu, bytes, 7), in, before);
  const bool is_well = duel.settle();
  require(guarded.holds(3), "a read-only region is only read");
  return is_well && in.holds(7) && before != 0;
}

Seeds window_seeds() {
  Seeds seeds = every_choice({2, 2, 2, 1});
  seeds.push_back(choices(1, 1, 1, 4));  // Without cuda_ipc, so that it is relayed.
  return seeds;
}

// ---- Collectives ----

wpl_collective describe_collective(Duel& duel, wpl_collective_kind kind, int rank, bool on_gpu,
                                   const std::array<std::uint64_t, 2>& counts) {
  const bool takes_parts = kind == WPL_COLLECTIVE_REDUCE_SCATTER || kind >= WPL_COLLECTIVE_SCATTER;
  const bool gives_parts = kind == WPL_COLLECTIVE_GATHER || kind == WPL_COLLECTIVE_ALLGATHER ||
                           kind >= WPL_COLLECTIVE_ALLTOALL;
  wpl_collective call{};
  call.struct_bytes = sizeof call;
  call.kind = kind;
  if (kind == WPL_COLLECTIVE_BARRIER) {
    return call;
  }
  call.type = WPL_TYPE_UINT32;
  if (rank == 0 || (kind != WPL_COLLECTIVE_BROADCAST && kind != WPL_COLLECTIVE_SCATTER)) {
    call.input_count = counts[0] * (takes_parts ? 2 : 1);
    call.input = duel.memory(on_gpu, 4 * call.input_count, 1).data();
  }
  if (rank == 0 || (kind != WPL_COLLECTIVE_REDUCE && kind != WPL_COLLECTIVE_GATHER)) {
    call.output_count = counts[0] * (gives_parts ? 2 : 1);
    call.output = duel.memory(on_gpu, 4 * call.output_count).data();
  }
  if (kind == WPL_COLLECTIVE_ALLTOALLV) {
    call.input_counts = counts.data();
    call.output_counts = counts.data();
    call.received_counts = reinterpret_cast<std::uint64_t*>(duel.memory(false, 16).data());
  }
  return call;
}

bool run_collectives(Input input, wpl::Duration patience) {
  const wpl_collective_kind kind = WPL_COLLECTIVE_BARRIER + input.choose(WPL_COLLECTIVE_ALLTOALLV);
  const std::uint64_t count = input.one_of(std::array<std::uint64_t, 3>{3, 5000, 20'000});
  const bool one_gives_up = input.flip();
  const bool on_gpu = input.choose(4) == 1;
  const std::array counts{count, count};
  Duel duel(input, patience);
  if (one_gives_up) {
    for (const int rank : {0, 1}) {
      const wpl_collective barrier =
          describe_collective(duel, WPL_COLLECTIVE_BARRIER, rank, false, counts);
      wpl_request* request = nullptr;
      if (wpl_collective_start(duel[rank], &barrier, &request) == WPL_OK && request != nullptr) {
        wpl_abandon(request);
      }
    }
  }
  for (int turn = 0; turn < 4; ++turn) {
    const wpl_collective call = describe_collective(duel, kind, turn / 2, on_gpu, counts);
    duel.note(wpl_collective_start(duel[turn / 2], &call, duel.request()));
  }
  return duel.settle();
}

Seeds collective_seeds() {
  Seeds seeds = every_choice({WPL_COLLECTIVE_ALLTOALLV, 3, 2, 1, 1});
  seeds.push_back(choices(WPL_COLLECTIVE_ALLREDUCE - 1, 1, 0, 1, 0));
  seeds.push_back(choices(WPL_COLLECTIVE_ALLTOALLV - 1, 0, 0, 1, 0));
  return seeds;
}

/// The ranks also swap the keys of their workspaces, which the later rounds use.
bool enqueue_collectives(Input input, wpl::Duration patience) {
  const std::uint64_t count = input.one_of(std::array<std::uint64_t, 2>{3, 5000});
  Duel duel(input, patience);
  TestStreams& streams = PretendDriver::current().streams();
  const std::array<wpl_stream, 2> of_rank{streams.create(true), streams.create(true)};
  for (int round = 0; round < 3; ++round) {
    for (const int rank : {0, 1}) {
      wpl_collective call =
          describe_collective(duel, WPL_COLLECTIVE_ALLREDUCE, rank, true, {count, count});
      call.timeout_us = 5 * patience.count();
      duel.note(wpl_collective_enqueue(duel[rank], &call, of_rank.at(rank)));
    }
    for (const int rank : {0, 1}) {
      streams.synchronize(of_rank.at(rank));
      duel.note(wpl_port_status(duel[rank], WPL_PORT_CLEAR));
    }
  }
  streams.destroy(of_rank[0]);
  streams.destroy(of_rank[1]);
  return duel.settle();
}

Seeds stream_collective_seeds() { return every_choice({2, 1}); }

// ---- Channels ----

bool pair_channels(Input input, wpl::Duration patience) {
  const bool on_gpu = input.flip();
  const std::size_t bytes = input.one_of(std::array<std::size_t, 2>{8, 40'000});
  Duel duel(input, patience);
  const std::array<const Exact*, 2> buffers{&duel.memory(on_gpu, bytes, 7),
                                            &duel.memory(on_gpu, bytes)};
  std::array<wpl_channel*, 2> ends{};
  const auto make_end = [&](int rank) {
    const std::uint64_t flags = rank == 0 ? WPL_CHANNEL_SEND : WPL_CHANNEL_RECV;
    const wpl_channel_options options{sizeof options,           flags, 5,       1 - rank, 0,
                                      buffers.at(rank)->data(), bytes, nullptr, 0};
    went_well(wpl_channels_create(duel[rank], &options, 1, patience.count(), &ends.at(rank)));
  };
  {
    const std::jthread other(make_end, 1);
    make_end(0);
  }
  for (wpl_channel* end : ends) {
    duel.note(wpl_channel_start(end, nullptr, duel.request()));
  }
  const bool is_well = duel.settle();
  for (wpl_channel* end : ends) {
    wpl_channel_destroy(end);
    duel.poll(2);
    wpl_probe(duel[1], 1, 2, 1500, nullptr);  // Notices are read once a millisecond.
  }
  return is_well && buffers[1]->holds(7);
}

Seeds channel_seeds() {
  Seeds seeds = every_choice({2, 2, 1});
  seeds.push_back(choices(1, 0, 4));
  return seeds;
}

}  // namespace

const Target kMessages{"messages", exchange_messages, message_seeds, 300};
const Target kWindows{"windows", access_windows, window_seeds, 150};
const Target kCollectives{"collectives", run_collectives, collective_seeds, 150};
const Target kStreamCollectives{"stream_collectives", enqueue_collectives, stream_collective_seeds,
                                25};
const Target kChannels{"channels", pair_channels, channel_seeds, 80};

}  // namespace suite::fuzz
