// Puts, gets, signals and atomic operations, on every transport and kind of memory.
#include <numeric>
#include <random>

#include "window/places.hpp"

namespace suite {
namespace {

using warpline::Extent;
using warpline::Signal;

class Windows : public WindowTest {};
SUITE_ON_EVERY_PLATFORM(Windows);

// The owner stays out of the library throughout.
/// Shows ThreadSanitizer that what the progress thread has served came before now, and what it will
/// serve comes after. It cannot follow that order through the peer.
void meet_progress_thread(Rank& self) { static_cast<void>(self.comm().try_probe(self.peer(), 0)); }

/// They are served with no call of ours.
void await_peers_accesses(Rank& self) {
  self.await_signal(self.peer());
  meet_progress_thread(self);
}

TEST_P(Windows, PutAndGetEverySizeByThePromisedPath) {
  constexpr std::array<std::size_t, 9> kSizes{
      1, 8, 49, 4099, 32 * kKiB - 32, 32'737, 256 * kKiB, 300'001, 2 * kMiB + 300 * kKiB};
  constexpr std::size_t kGap = 3;
  const std::size_t total = std::accumulate(kSizes.begin(), kSizes.end(), kGap * kSizes.size());
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, total);
    Window window = window_on_rank_1(self, place);
    EXPECT_EQ(window.bytes(0), 0);
    EXPECT_EQ(window.bytes(1), total);
    const auto each_size = [&](const char* verb, const auto& start) {
      for (std::size_t offset = kGap; const std::size_t bytes : kSizes) {
        wpl_request* request = nullptr;
        expect_ok(
            start(window.handle(), place.span(offset).data(), bytes, 1, offset, nullptr, &request));
        const bool at_once = request == nullptr;
        Completion completion;
        expect_ok(await(request, &completion));
        EXPECT_EQ(at_once ? "shm/mapped" : completion.path, setup.path(verb));
        EXPECT_EQ(completion.bytes, at_once ? 0 : bytes);
        offset += bytes + kGap;
      }
    };
    const auto with_gaps = [&](Bytes data, const Bytes& gaps) {
      for (std::size_t offset = 0; const std::size_t bytes : kSizes) {
        std::memcpy(&data[offset], &gaps[offset], kGap);
        offset += bytes + kGap;
      }
      return data;
    };
    if (self.rank() == 0) {
      place.write(pattern(1, total));
      const warpline::PathInfo expected = window.query_put(place.span(), 1, 0);
      EXPECT_EQ(expected.path, setup.path("put"));
      EXPECT_EQ(expected.rejected.empty(), expected.path != setup.relayed_path())
          << expected.rejected;
      EXPECT_EQ(window.query_get(place.span(), 1, 0).path, setup.path("get"));
      each_size("put", wpl_iput);
      self.signal(1);
      self.await_signal(1);
      each_size("get", wpl_iget);
      EXPECT_TRUE(place.read() == with_gaps(pattern(2, total), pattern(1, total)));
    } else {
      await_peers_accesses(self);
      EXPECT_TRUE(place.read() == with_gaps(pattern(1, total), Bytes(total)));
      place.write(pattern(2, total));
      meet_progress_thread(self);
      self.signal(0);
    }
    self.sync();
  });
}

/// A layout, and the offset of each of its bytes, worked out the slow way.
struct Model {
  Shape layout;
  std::vector<std::size_t> offsets = {};

  Model& take(std::size_t start, std::size_t bytes) {
    for (std::size_t i = 0; i < bytes; ++i) {
      offsets.push_back(start + i);
    }
    return *this;
  }
};

constexpr std::size_t kPageBytes = 96;
constexpr std::size_t kPages = 1500;
constexpr std::size_t kArea = 4 * kPages * kPageBytes;

/// Four layouts of the same length.
struct Models {
  Models() {
    std::iota(pages.begin(), pages.end(), 7);
    std::shuffle(pages.begin() + 100, pages.end(), std::mt19937(1));  // NOLINT(cert-msc51-cpp)
    Model paged{Shape::pages(pages, kPageBytes)};
    for (const std::uint64_t page : pages) {
      paged.take(page * kPageBytes, kPageBytes);
    }
    Model listed{Shape::extents(extents)};
    for (const Extent& extent : extents) {
      listed.take(extent.offset, extent.bytes);
    }
    Model block{Shape::rows(200, 72, 100).planes(10, 30'011)};
    for (std::size_t row = 0; row < 2000; ++row) {
      block.take(row / 200 * 30'011 + row % 200 * 100, 72);
    }
    all = {paged, listed, block, Model{}.take(0, kPages * kPageBytes)};
  }

  std::vector<std::uint64_t> pages = std::vector<std::uint64_t>(kPages);
  std::vector<Extent> extents{{400'001, 70'000}, {5, 0}, {9, 1}, {10, 999}, {90'000, 73'000}};
  std::vector<Model> all;
};

TEST_P(Windows, PagesExtentsAndStridesMayDifferOnTheTwoSides) {
  constexpr std::size_t kStart = 16;
  const Models models;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, kArea);
    Window window = window_on_rank_1(self, place);
    for (std::uint64_t round = 0; round < 9; ++round) {
      const Model& local = models.all[round % 4];
      const Model& remote = models.all[round < 8 ? (round + round / 4 + 1) % 4 : 0];
      const bool is_put = round % 3 != 0;
      const bool is_written = (self.rank() == 1) == is_put;
      Bytes expected(kArea);
      const Bytes source = pattern(round, kArea);
      for (std::size_t i = 0; i < local.offsets.size(); ++i) {
        const std::size_t far = kStart + remote.offsets[i];
        expected[is_put ? far : local.offsets[i]] = source[is_put ? local.offsets[i] : far];
      }
      place.write(is_written ? Bytes(kArea) : source);
      self.comm().barrier();  // Shows ThreadSanitizer the order with our progress thread.
      self.sync();
      if (self.rank() == 0) {
        const auto buffer =
            place.span(0, local.layout.handle() != nullptr ? kArea : kPages * kPageBytes);
        const warpline::AccessOptions options{.local = local.layout, .remote = remote.layout};
        is_put ? window.post_put(buffer, 1, kStart, options)
               : window.post_get(buffer, 1, kStart, options);
        window.flush();
      }
      self.comm().barrier();
      EXPECT_TRUE(!is_written || place.read() == expected) << "round " << round;
    }
  });
}

// Half of the pages are neighbours on both sides, and become one long copy.
TEST_P(Windows, PagesMayGoPageForPageAfterManyRefusedLists) {
  constexpr std::size_t kCount = 6000;
  constexpr std::size_t kBytes = kCount * kPageBytes;
  std::vector<std::uint64_t> local(kCount);
  std::iota(local.begin(), local.end(), 0);
  std::vector<std::uint64_t> remote = local;
  std::reverse(remote.begin() + kCount / 2, remote.end());
  std::vector<std::uint64_t> outside = remote;
  outside.back() = kCount + 1;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, kBytes + 8);
    Window window = window_on_rank_1(self, place);
    const Bytes source = pattern(1, kBytes);
    if (self.rank() == 0) {
      const auto put = [&](const std::vector<std::uint64_t>& pages) {
        window.post_put(place.span(0, kBytes), 1, 0,
                        {.local = Shape::pages(local, kPageBytes),
                         .remote = Shape::pages(pages, kPageBytes),
                         .signal = Signal{kBytes, 1, true}});
      };
      place.write(source);
      for (int i = 0; i < 80; ++i) {
        EXPECT_THROW(put(outside), warpline::Error);
      }
      put(remote);
      window.flush();
    } else {
      self.comm().wait_word(place.word(kBytes), 1);
      Bytes expected(kBytes);
      for (std::size_t page = 0; page < kCount; ++page) {
        std::memcpy(&expected[remote[page] * kPageBytes], &source[page * kPageBytes], kPageBytes);
      }
      EXPECT_TRUE(place.read(0, kBytes) == expected);
    }
    self.sync();
  });
}

// A long put and then a short one, which may take another path. The signal is in the same region,
// or in host memory beside it.
TEST_P(Windows, ASignalIsNeverSeenBeforeItsData) {
  constexpr std::size_t kLongPut = kMiB + 8;
  constexpr std::size_t kData = kLongPut + 40;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, kData + 24);
    const Place flags(self, kData + 24, Kind::kHost, true);
    Window window = window_on_rank_1(self, place);
    const Window beside = window_on_rank_1(self, flags);
    for (std::uint64_t round = 1; round <= 4; ++round) {
      const bool apart = round > 2;
      const Bytes data = pattern(round, kData);
      if (self.rank() == 0) {
        const Window* where = apart ? &beside : nullptr;
        place.write(data);
        window.post_put(place.span(0, kLongPut), 1, 0,
                        {.signal = Signal{kData, round, true, where}});
        window.post_put(place.span(kLongPut, 40), 1, kLongPut,
                        {.signal = Signal{kData + 8, 5, false, where}});
        window.flush(1);
        window.post_get(place.span(0, kLongPut), 1, 0,
                        {.signal = Signal{kData + 16, round, true, where}});
        window.flush(1);
        EXPECT_TRUE(place.read(0, kData) == data);
      } else {
        const Place& words = apart ? flags : place;
        self.comm().wait_word(words.word(kData + 8), round % 2 == 1 ? 5 : 10);
        EXPECT_TRUE(place.read(kLongPut, 40) == Bytes(data.begin() + kLongPut, data.end()));
        EXPECT_EQ(self.comm().wait_word(words.word(kData), round, kAnySource,
                                        {warpline::Comparison::kEqual}),
                  round);
        EXPECT_TRUE(place.read(0, kData) == data);
        self.comm().wait_word(words.word(kData + 16), round);
        place.write(Bytes(kData));  // The get has all of it by now.
      }
      self.comm().barrier();
    }
  });
}

// Both ranks work on rank 1's words, with far more in flight than a peer takes at a time.
TEST_P(Windows, AtomicOperationsLoseNothing) {
  constexpr std::uint64_t kAdds = 700;
  on_every_setup([&](Rank& self, const Setting& setup) {
    if (setup.local != setup.remote) {
      return;
    }
    const Place place = setup.place(self, 32);
    Window window = window_on_rank_1(self, place);
    for (std::uint64_t i = 0; i < kAdds; ++i) {
      window.post_add(1 + self.rank(), 1, 0);
    }
    for (int turn = 0; turn < 10; ++turn) {
      while (window.compare_swap(0, 1 + self.rank(), 1, 8) != 0) {
      }
      window.swap(window.fetch_add(0, 1, 16) + 1, 1, 16);
      EXPECT_EQ(window.swap(0, 1, 8), 1 + self.rank());
    }
    window.flush();
    self.comm().barrier();
    EXPECT_EQ(window.fetch_add(0, 1, 0), 3 * kAdds);
    EXPECT_EQ(window.compare_swap(7, 9, 1, 16), 20);
    self.comm().barrier();
  });
}

TEST_P(Windows, ManySignalledPutsEachEndOnce) {
  constexpr std::size_t kPuts = 700;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, 8 * kPuts + 8);
    Window window = window_on_rank_1(self, place);
    if (self.rank() == 0) {
      place.write(pattern(1, 8 * kPuts));
      warpline::Queue queue;
      std::vector<int> ends(kPuts + 1);
      for (std::size_t i = 0; i <= kPuts; ++i) {  // The last has no bytes.
        window.post_put(
            i < kPuts ? warpline::ConstBuffer(place.span(8 * i, 8)) : warpline::ConstBuffer(), 1,
            8 * i, {.signal = Signal{8 * kPuts}, .queue = &queue, .cookie = &ends[i]});
      }
      std::array<Completion, 1> space{};
      for (std::size_t i = 0; i <= kPuts; ++i) {
        const Completion& completion = queue.wait(space).front();
        expect_ok(completion.status);
        ++*static_cast<int*>(completion.cookie);
      }
      EXPECT_EQ(ends, std::vector<int>(kPuts + 1, 1));
    } else {
      self.comm().wait_word(place.word(8 * kPuts), kPuts + 1, 0);
      EXPECT_TRUE(place.read(0, 8 * kPuts) == pattern(1, 8 * kPuts));
    }
    self.comm().barrier();
  });
}

TEST_P(Windows, AKeyWorksWithNoCollectiveUntilItsRegionIsDestroyed) {
  constexpr std::size_t kBytes = 100'000;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, kBytes);
    std::array<warpline::RegionKey, 1> key{};
    if (self.rank() == 1) {
      key[0] = self.comm().key_of(*place.region());
      self.comm().send(key, 0);
      await_peers_accesses(self);
      EXPECT_TRUE(place.read() == pattern(1, kBytes));
      place.destroy_region();
      self.signal(0);
      await_peers_accesses(self);
      EXPECT_TRUE(setup.allocated || place.read() == pattern(1, kBytes));
      return;
    }
    self.comm().recv(key, 1);
    Window early = Window::from_key(self.comm(), key[0]);
    place.write(pattern(1, kBytes));
    early.iput(place.span(), 1, 0).wait();
    self.signal(1);
    self.await_signal(1);
    place.write(pattern(2, kBytes));
    Window late = Window::from_key(self.comm(), key[0]);
    const auto expect_gone = [&](Window& window, const auto& start) {
      const wpl_status status =
          start(window.handle(), place.span().data(), kBytes, 1, 0, nullptr, nullptr);
      expect_invalid(status != WPL_OK ? status : wpl_flush(window.handle(), 1, WPL_DEFAULT_TIMEOUT),
                     {"rank 1 has destroyed the region"});
      window.flush();
    };
    expect_gone(early, wpl_iput);
    expect_gone(early, wpl_iget);
    expect_gone(late, wpl_iget);
    EXPECT_TRUE(place.read() == pattern(2, kBytes));
    self.signal(1);
  });
}

TEST_P(Windows, ABarePutOrGetHasLandedOnReturn) {
  constexpr std::size_t kBytes = 100 * kKiB;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, kBytes);
    place.write(pattern(self.rank(), kBytes));
    Window window = window_on_rank_1(self, place);
    if (self.rank() == 0) {
      window.get(place.span(), 1, 0, {.timeout = 20s});
      EXPECT_TRUE(place.read() == pattern(1, kBytes));
      place.write(pattern(2, kBytes));
      window.put(place.span(), 1, 0);
      EXPECT_THROW(window.post_put(place.span(), 1, 0, {.timeout = 1s}), warpline::Error);
    }
    self.comm().barrier();
    EXPECT_TRUE(place.read() == pattern(2, kBytes));
  });
}

TEST_P(Windows, AnAbandonedGetLeavesItsBufferAlone) {
  constexpr std::size_t kBytes = 3 * kMiB;
  on_every_setup([&](Rank& self, const Setting& setup) {
    Place place = setup.place(self, kBytes);
    place.write(pattern(self.rank(), kBytes));
    Window window = window_on_rank_1(self, place);
    if (self.rank() == 0) {
      std::ignore = window.iget(place.span(), 1, 0);
      place.write(Bytes(kBytes));
      window.iget(place.span(0, 8), 1, 0).wait();
      self.progress_for(2ms);
      Bytes expected = pattern(1, 8);
      expected.resize(kBytes);
      EXPECT_TRUE(place.read() == expected);
      window.post_get(place.span(), 1, 0);
    }
    window = Window(self.comm(), nullptr);  // It abandons the last.
    self.comm().barrier();
  });
}

}  // namespace
}  // namespace suite
