#include "selftest/transfers.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <warpline/collectives.hpp>
#include <warpline/window.hpp>

namespace warpline::selftest {
namespace {

void exchange(Trial& trial, ConstBuffer out, Buffer in, Protocol protocol = Protocol::kAuto) {
  trial.fill();
  trial.begin();
  std::array requests{trial.comm.irecv(in, trial.previous),
                      trial.comm.isend(out, trial.next, 0, {protocol})};
  wait_all(requests);
  trial.check();
  // Afterwards, when the library knows what the system has refused it.
  const bool to_gpu = (trial.transfer.traits & kToGpu) != 0;
  trial.end(trial.comm.query_path(out, trial.next, {protocol},
                                  to_gpu ? Receiver::kGpu : Receiver::kHost));
}

template <Protocol Forced = Protocol::kAuto>
void message(Trial& trial) {
  exchange(trial, trial.out, trial.in, Forced);
}

std::vector<Piece> cut(Bytes whole, std::size_t piece_bytes) {
  std::vector<Piece> pieces;
  for (std::size_t at = 0; at < whole.size(); at += piece_bytes) {
    pieces.push_back({&whole[at], std::min(piece_bytes, whole.size() - at)});
  }
  return pieces;
}

void message_in_pieces(Trial& trial) {
  const std::vector<Piece> out = cut(trial.out, 10'001);
  const std::vector<Piece> in = cut(trial.in, 30'007);
  exchange(trial, out, in);
}

/// A ring joins only neighbours. Ranks that are further apart may be on other rails, or on TCP.
void messages_at_each_distance(Trial& trial) {
  constexpr int kFarthest = 16;  // It passes all the ranks of a machine with 16 GPUs.
  const int rank = trial.comm.rank();
  const int size = trial.comm.size();
  trial.begin();
  for (int distance = 1; distance < size && distance <= kFarthest; ++distance) {
    const int from = (rank + size - distance) % size;
    trial.fill();
    std::array requests{trial.comm.irecv(trial.in, from),
                        trial.comm.isend(trial.out, (rank + distance) % size)};
    wait_all(requests);
    trial.check(trial.in, from);
  }
  trial.end(trial.comm.query_path(
      trial.out, trial.next, {},
      (trial.transfer.traits & kToGpu) != 0 ? Receiver::kGpu : Receiver::kHost));
}

/// On a GPU, such a run starts the burst kernel.
void messages_in_a_row(Trial& trial) {
  constexpr std::size_t kEachBytes = 16;
  trial.fill();
  trial.begin();
  for (std::size_t at = 0; at < trial.out.size(); at += kEachBytes) {
    std::array requests{trial.comm.irecv(trial.in.subspan(at, kEachBytes), trial.previous),
                        trial.comm.isend(trial.out.subspan(at, kEachBytes), trial.next)};
    wait_all(requests);
  }
  trial.check();
  trial.end({});
}

void message_in_regions(Trial& trial) {
  constexpr std::array kRegistrations{"not registered", "pinned", "paged on demand",
                                      "registered as a dma-buf", "registered by nvidia_peermem"};
  const Region out(trial.out, {&trial.context});
  const Region in(trial.in, {&trial.context});
  trial.require(out.reason().empty() ? in.reason() : out.reason());
  trial.remark(kRegistrations.at(static_cast<std::size_t>(out.registration())));
  message(trial);
}

template <class Make>
Region required_region(Trial& trial, Make make) {
  std::optional<Region> region;
  std::string why_not;
  try {
    region = make();
  } catch (const Error& error) {
    if (error.status() != WPL_ERR_UNSUPPORTED) {
      throw;
    }
    why_not = error.what();
  }
  trial.require(why_not);
  return std::move(*region);
}

void message_on_demand(Trial& trial) {
  const RegionOptions options{.context = &trial.context, .on_demand = true};
  const Region out = required_region(trial, [&] { return Region(trial.out, options); });
  const Region in = required_region(trial, [&] { return Region(trial.in, options); });
  message(trial);
}

void message_from_address_space(Trial& trial) {
  const Region all =
      required_region(trial, [&] { return Region::whole_address_space(&trial.context); });
  const Region in(trial.in, {&trial.context});
  message(trial);
}

void message_by_gdrcopy(Trial& trial) {
  const Region out(trial.out, {&trial.context});
  const Region in(trial.in, {&trial.context});
  trial.require(out.gdrcopy_reason().empty() ? in.gdrcopy_reason() : out.gdrcopy_reason());
  message(trial);
}

Region allocate_for(const Trial& trial, std::size_t bytes) {
  return Region::allocate(bytes, {&trial.context, (trial.transfer.traits & kToGpu) != 0});
}

/// `exposed` is the region's memory: room for the bytes, and then a word for the signal.
void put_and_get(Trial& trial, const Region& region, Bytes exposed) {
  const Region out(trial.out, {&trial.context});
  const Region in(trial.in, {&trial.context});
  Window window(trial.comm, &region);
  const std::size_t bytes = trial.out.size();
  const Signal signal{.offset = bytes, .value = trial.fill(), .swap = true};
  trial.begin();
  window.post_put(trial.out, trial.next, 0, {.signal = signal});
  trial.comm.wait_word(reinterpret_cast<const std::uint64_t*>(&exposed[bytes]),
                       trial.number_of(trial.previous), trial.previous,
                       {.comparison = Comparison::kEqual});
  trial.check(exposed.first(bytes), trial.previous);
  window.flush();
  window.post_get(trial.in, trial.next, 0);
  window.flush();
  trial.check(trial.in, trial.comm.rank());
  trial.end(window.query_put(trial.out, trial.next, 0));
}

void access_allocated(Trial& trial) {
  const Region region = allocate_for(trial, trial.out.size() + sizeof(std::uint64_t));
  put_and_get(trial, region, region.allocated());
}

void access_own(Trial& trial) {
  const Bytes exposed =
      trial.destination.slot(Place::kExposed, trial.out.size() + sizeof(std::uint64_t));
  put_and_get(trial, Region(exposed, {&trial.context}), exposed);
}

/// A NIC is given the pages in chains, on all the paths to the peer.
void put_of_pages(Trial& trial) {
  constexpr std::size_t kPageBytes = 4 * kKiB;
  std::vector<std::uint64_t> backwards(trial.out.size() / kPageBytes);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  const Layout layout = Layout::pages(backwards, kPageBytes);
  const Region out(trial.out, {&trial.context});
  const Region in(trial.in, {&trial.context});
  Window window(trial.comm, &in);
  trial.fill();
  trial.begin();
  window.post_put(trial.out, trial.next, 0, {.local = layout, .remote = layout});
  window.flush();
  trial.end(window.query_put(trial.out, trial.next, 0));
  trial.check();
}

void atomics(Trial& trial) {
  const Region region = allocate_for(trial, sizeof(std::uint64_t));
  Window window(trial.comm, &region);
  trial.begin();
  require_value(window.fetch_add(5, trial.next, 0), 0);
  require_value(window.compare_swap(4, 9, trial.next, 0), 5);
  require_value(window.compare_swap(5, 7, trial.next, 0), 5);
  require_value(window.swap(11, trial.next, 0), 7);
  trial.end({});
  std::uint64_t word = 0;
  trial.destination.download(&word, region.allocated());
  require_value(word, 11);
}

void sum_of_all(Trial& trial) {
  const auto rank = static_cast<std::uint64_t>(trial.comm.rank());
  const auto ranks = static_cast<std::uint64_t>(trial.comm.size());
  std::vector<std::uint64_t> values(trial.out.size() / sizeof rank);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = (rank + 1) * i;
  }
  trial.destination.upload(trial.in, values.data());
  trial.begin();
  trial.comm.run(
      allreduce(std::span(reinterpret_cast<std::uint64_t*>(trial.in.data()), values.size())));
  trial.destination.download(values.data(), trial.in);
  for (std::size_t i = 0; i < values.size(); ++i) {
    require_value(values[i], ranks * (ranks + 1) / 2 * i);
  }
  trial.end({});
}

void channel_from_host(Trial& trial) {
  std::vector<Channel> ends = make_channels(trial);
  trial.begin();
  for (int round = 0; round < kRounds; ++round) {
    trial.fill();
    std::array requests{ends[1].start(), ends[0].start()};
    wait_all(requests);
    trial.check();
  }
  trial.end(ends[0].query_path());
}

constexpr std::array kTransfers{
    Transfer{"message, 8 B", kUsual, 8, message<>},
    Transfer{"message, 4 KiB", kUsual, 4 * kKiB, message<>},
    Transfer{"message, 1 MiB", kUsual, kMiB, message<>},
    Transfer{"message, 3 MiB", 0, kLongBytes, message<>},
    Transfer{"message, 3 MiB, buffered", 0, kLongBytes, message<Protocol::kBuffered>},
    Transfer{kDirectMessage, kUsual, kLongBytes, message<Protocol::kDirect>},
    Transfer{"message in pieces", 0, kMiB + 5, message_in_pieces},
    Transfer{"messages to farther ranks", kRdmaOnly, kLongBytes, messages_at_each_distance},
    Transfer{"message in regions", kRdmaOnly, kMiB, message_in_regions},
    Transfer{"message, paged on demand", kRdmaOnly, kMiB, message_on_demand},
    Transfer{"message, whole address space", kRdmaOnly, kMiB, message_from_address_space},
    Transfer{"put and get", kUsual, 512 * kKiB, access_allocated},
    Transfer{"put and get, own memory", 0, 512 * kKiB, access_own},
    Transfer{"put of pages", kRdmaOnly, 2 * kMiB, put_of_pages},
    Transfer{"atomic operations", 0, 0, atomics},
    Transfer{"allreduce", 0, kMiB, sum_of_all},
    Transfer{"channel", kChannel, 4 * kKiB, channel_from_host},
    Transfer{"GPU message, 8 B", kOnGpu | kUsual, 8, message<>},
    Transfer{"GPU message, 3 MiB", kOnGpu | kUsual, kLongBytes, message<>},
    Transfer{"GPU message, buffered", kOnGpu, kLongBytes, message<Protocol::kBuffered>},
    Transfer{"GPU message in pieces", kOnGpu, kMiB + 5, message_in_pieces},
    Transfer{"GPU messages in a row", kOnGpu, 4 * kKiB, messages_in_a_row},
    Transfer{"GPU messages to farther ranks", kOnGpu | kRdmaOnly, kMiB, messages_at_each_distance},
    Transfer{"GPU message in regions", kOnGpu | kRdmaOnly, kMiB, message_in_regions},
    Transfer{"GPU message by GDRCopy", kOnGpu | kUsual, kKiB, message_by_gdrcopy},
    Transfer{"GPU to host, 1 MiB", kFromGpu | kUsual, kMiB, message<>},
    Transfer{"host to GPU, 1 MiB", kToGpu | kUsual, kMiB, message<>},
    Transfer{"GPU put and get", kOnGpu | kUsual, 512 * kKiB, access_allocated},
    Transfer{"GPU put of pages", kOnGpu | kRdmaOnly, 2 * kMiB, put_of_pages},
    Transfer{"GPU atomic operations", kOnGpu, 0, atomics},
    Transfer{"GPU allreduce", kOnGpu, kMiB, sum_of_all},
    Transfer{"GPU channel", kOnGpu | kChannel | kUsual, 64 * kKiB, channel_from_host},
};

}  // namespace

std::span<const Transfer> host_started_transfers() { return kTransfers; }

}  // namespace warpline::selftest
