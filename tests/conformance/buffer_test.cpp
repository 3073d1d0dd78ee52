// What lands where: receives that are too short or too long, and scatter-gather lists.
#include <numeric>

#include "harness/routes.hpp"

namespace suite {
namespace {

std::array<std::size_t, 6> capacities(const Route& route) {
  return {0, 1, route.bytes / 2, route.bytes - 1, route.bytes + 1, route.bytes + 40 * kKiB};
}

void receive_with_capacity(Rank& self, const Route& route, std::size_t capacity, bool late) {
  const Step step(self, fmt::format("room for {}, {}", capacity, late ? "late" : "early"));
  Payload in(capacity, route.to);
  if (late) {
    self.signal(0);
    self.comm().probe(0, 3);
  }
  wpl_request* request = irecv(self, in, 0, 3);
  if (!late) {
    self.signal(0);
  }
  Completion completion{};
  const wpl_status status = await(request, &completion);
  const std::size_t written = std::min(capacity, route.bytes);
  expect_status(status, capacity < route.bytes ? WPL_ERR_TRUNCATED : WPL_OK);
  EXPECT_EQ(std::tuple(completion.status, completion.peer, completion.tag, completion.bytes,
                       completion.message_bytes),
            std::tuple(status, 0, 3, written, route.bytes));
  in.expect_part(1, written);
}

class Capacity : public RouteTest {};
SUITE_ON_EVERY_PLATFORM(Capacity);

TEST_P(Capacity, AReceiveTakesWhatFitsAndNoMore) {
  on_every_route(
      [](Rank& self, const Route& route) {
        const Payload out = route.source(1);
        for (std::size_t i = 0; i < 2 * capacities(route).size(); ++i) {
          self.await_signal(1);
          expect_ok(send(self, out, 1, 3, route.options()));
        }
        out.expect(1);
      },
      [](Rank& self, const Route& route) {
        for (const std::size_t capacity : capacities(route)) {
          receive_with_capacity(self, route, capacity, false);
          receive_with_capacity(self, route, capacity, true);
        }
      });
}

TEST(Truncation, BlockingReceiveNamesBothSizes) {
  run({}, [](Rank& self) {
    for (const std::size_t bytes : {47, 999}) {
      if (self.rank() == 0) {
        self.comm().send(Payload::of(1, bytes), 1, 0);
        continue;
      }
      Payload in(13);
      Completion completion{};
      expect_status(recv(self, in, 0, 0, nullptr, &completion), WPL_ERR_TRUNCATED,
                    {"13", std::to_string(bytes)});
      EXPECT_EQ(completion.message_bytes, bytes);
      in.expect(1);
    }
    expect_usable(self);
  });
}

// ---- Lists ----

using Split = std::vector<std::size_t>;

/// A message in pieces, each an allocation of its own at its own alignment.
class Scattered {
 public:
  Scattered(const Split& split, Kind kind) {
    for (const std::size_t bytes : split) {
      const Payload& part = parts_.emplace_back(bytes, kind, parts_.size() * 3 % 16);
      pieces_.push_back({bytes == 0 && parts_.size() % 2 == 0 ? nullptr : part.data(), bytes});
    }
  }

  [[nodiscard]] const std::vector<wpl_piece>& pieces() const { return pieces_; }

  void fill(std::uint64_t number) {
    std::size_t position = 0;
    for (Payload& part : parts_) {
      part.fill(number, position);
      position += part.size();
    }
  }

  void expect(std::uint64_t number, std::size_t bytes, Where where = {}) const {
    std::size_t position = 0;
    for (const Payload& part : parts_) {
      const std::size_t written = std::min(part.size(), bytes - position);
      part.expect_part(number, written, position, where);
      position += written;
    }
  }

 private:
  std::vector<Payload> parts_;
  std::vector<wpl_piece> pieces_;
};

std::size_t total(const Split& split) {
  return std::accumulate(split.begin(), split.end(), std::size_t{0});
}

/// How the sender and the receiver cut up a message.
std::vector<std::pair<Split, Split>> splits(std::size_t bytes) {
  const Split whole{bytes};
  const Split thirds{bytes / 3, bytes / 3, bytes - bytes / 3 * 2};
  const Split ragged{0, 1, bytes / 2, 0, 0, 7, bytes - bytes / 2 - 8, 0};
  const Split too_short{bytes / 4, 0, bytes / 4 + 1};
  const Split too_long{bytes - 1, 9, 100};
  return {{thirds, ragged},    {ragged, whole},    {whole, thirds},
          {ragged, too_short}, {thirds, too_long}, {{0, 0}, thirds}};
}

/// The list is overwritten as soon as the call returns, since the library must have copied it.
wpl_request* start(Rank& self, const Scattered& buffer, Protocol protocol) {
  std::vector<wpl_piece> list = buffer.pieces();
  wpl_request* request = nullptr;
  expect_ok(self.rank() == 0
                ? wpl_isend(self.handle(), nullptr, 0, 1, 0, With().pieces(list).protocol(protocol),
                            &request)
                : wpl_irecv(self.handle(), nullptr, 0, 0, 0, With().pieces(list), &request));
  std::fill(list.begin(), list.end(), wpl_piece{nullptr, 1});
  return request;
}

void send_scattered(Rank& self, Scattered& out, Protocol protocol, std::uint64_t number) {
  out.fill(number);
  self.await_signal(1);
  wpl_request* request = start(self, out, protocol);
  expect_ok(await(request));
}

void receive_scattered(Rank& self, Scattered& in, std::size_t sent, std::size_t room, bool late) {
  if (late) {
    self.signal(0);
    self.comm().probe(0, 0);
  }
  wpl_request* request = start(self, in, Protocol::kAuto);
  if (!late) {
    self.signal(0);
  }
  Completion completion{};
  expect_status(await(request, &completion), room < sent ? WPL_ERR_TRUNCATED : WPL_OK);
  EXPECT_EQ(completion.bytes, std::min(sent, room));
  in.expect(late ? 1 : 0, std::min(sent, room));
}

void transfer_scattered(Rank& self, const Route& route, const Split& from, const Split& to) {
  Scattered buffer(self.rank() == 0 ? from : to, self.rank() == 0 ? route.from : route.to);
  for (const bool late : {false, true}) {
    const Step step(
        self, fmt::format("{} pieces to {}, {}", from.size(), to.size(), late ? "late" : "early"));
    if (self.rank() == 0) {
      send_scattered(self, buffer, route.protocol, late ? 1 : 0);
    } else {
      receive_scattered(self, buffer, total(from), total(to), late);
    }
  }
}

class Pieces : public RouteTest {};
SUITE_ON_EVERY_PLATFORM(Pieces);

TEST_P(Pieces, MayBeCutDifferentlyOnEachSide) {
  const auto both = [](Rank& self, const Route& route) {
    for (const auto& [from, to] : splits(route.bytes)) {
      transfer_scattered(self, route, from, to);
    }
  };
  on_every_route(both, both);
}

/// The longest list allowed, in one allocation, last piece first, with a gap after each.
std::vector<wpl_piece> longest_list(const Payload& block, std::size_t piece_bytes) {
  std::vector<wpl_piece> list;
  for (std::size_t i = WPL_MAX_PIECES; i-- > 0;) {
    list.push_back({block.data() + i * (piece_bytes + 1), piece_bytes});
  }
  return list;
}

TEST_P(Pieces, MayNumber1024) {
  const auto piece_bytes = [](const Route& route) { return route.bytes / WPL_MAX_PIECES + 1; };
  on_every_route(
      [&](Rank& self, const Route& route) {
        const std::size_t each = piece_bytes(route);
        const Payload out = Payload::of(1, WPL_MAX_PIECES * (each + 1), route.from);
        self.comm().send(longest_list(out, each), 1, 0, {.protocol = route.protocol});
      },
      [&](Rank& self, const Route& route) {
        const std::size_t each = piece_bytes(route);
        Payload in(WPL_MAX_PIECES * (each + 1), route.to);
        in.fill(2);
        expect_message(self.comm().recv(longest_list(in, each), 0), 0, 0, WPL_MAX_PIECES * each);
        memory(route.to).read(in, [&](std::span<std::byte> image) {
          for (std::size_t at = 0; at < image.size(); at += each + 1) {
            ASSERT_EQ(match_pattern(image.subspan(at, each), 1, at), each) << "at " << at;
            ASSERT_EQ(match_pattern(image.subspan(at + each, 1), 2, at + each), 1U) << "at " << at;
          }
        });
      });
}

TEST(PieceLists, MayNameMoreAllocationsThanTheMappingCacheHolds) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    const Route route{"", "", Kind::kDouble, Kind::kDouble, Protocol::kAuto, 0, true};
    transfer_scattered(self, route, Split(WPL_MAX_PIECES, 100), Split(800, 128));
  });
}

TEST(PieceLists, MayMixShareableAndPrivateAllocations) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    constexpr std::size_t kHalf = 50 * kKiB;
    if (self.rank() == 1) {
      EXPECT_EQ(expect_arrival(self, 0, 0, 1, 2 * kHalf, Kind::kDouble), "shm/staged");
      return;
    }
    const Payload first = Payload::of(1, kHalf, Kind::kDouble);
    Payload second(kHalf, Kind::kDoublePrivate);
    second.fill(1, kHalf);
    self.comm().send(std::array{wpl_piece{first.data(), kHalf}, wpl_piece{second.data(), kHalf}},
                     1);
  });
}

TEST(PieceLists, AreRefusedWhenTooLongOrInMixedMemory) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    const Payload host(8);
    const Payload device(8, Kind::kDouble);
    const Payload second(8, Kind::kDoubleSecond);
    const auto expect_refused = [&](const std::vector<wpl_piece>& list, Words words) {
      wpl_request* request = nullptr;
      expect_invalid(wpl_send(self.handle(), nullptr, 0, self.peer(), 0, With().pieces(list)),
                     words);
      expect_invalid(
          wpl_irecv(self.handle(), nullptr, 0, self.peer(), 0, With().pieces(list), &request),
          words);
    };
    expect_refused(std::vector<wpl_piece>(WPL_MAX_PIECES + 1, {host.data(), 1}), {"1025", "1024"});
    expect_refused({{host.data(), 8}, {device.data(), 8}}, {"piece 1"});
    expect_refused({{device.data(), 8}, {nullptr, 0}, {host.data(), 8}}, {"piece 2"});
    expect_refused({{device.data(), 8}, {second.data(), 8}}, {"piece 1"});
    expect_refused({{host.data(), 8}, {nullptr, 8}}, {"piece 1", "NULL"});
    expect_usable(self);
    EXPECT_FALSE(self.comm().try_probe(kAnySource, kAnyTag));
  });
}

}  // namespace
}  // namespace suite
