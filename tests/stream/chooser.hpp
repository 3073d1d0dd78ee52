// A channel whose sends the GPU chooses.
#pragma once

#include "stream/stage.hpp"

namespace suite {

using warpline::Selection;

/// Rank 0 has two regions to send from, and rank 1 a buffer.
struct Chooser {
  static constexpr std::size_t kRoom = 200 * kKiB;

  Chooser(Stage& owner, bool is_paired)
      : stage(owner),
        first(Payload::of(1, kLongBytes, stage.gpu)),
        second(Payload::of(2, 1000, stage.gpu)),
        buffer(kRoom, stage.gpu),
        selections(stage.gpu, 2) {
    const warpline::Piece more{second.data(), second.size()};
    const End end = stage.is_first() ? End::send(first, 1, 8).selecting(16, {&more, 1})
                                     : End::recv(buffer, 0, 8);
    channel.emplace(stage.comm, is_paired ? end : end.unpaired());
    stage.self.sync();  // An unpaired end does not wait for the peer, which may still be freeing.
  }

  /// An earlier kernel puts the selection in place.
  void send(From from, const Selection& selection) {
    selections.set(selection, 1);
    stage.copy(selections.bytes(0), selections.bytes(1));
    stage.fire(from, *channel, {.selection = selections.at(0)});
  }

  void expect_arrival_of(From from, const Selection& selection) {
    Bytes wanted;
    for (const wpl_slice& slice : std::span(selection.slices, selection.count)) {
      wanted.resize(wanted.size() + slice.bytes);
      write_pattern(std::span(wanted).last(slice.bytes), slice.buffer + 1, slice.offset);
    }
    buffer.fill(3);
    stage.fire(from, *channel);
    EXPECT_EQ(stage.finish_well().at(0).bytes, wanted.size());
    memory(stage.gpu).read(buffer, [&](std::span<std::byte> image) {
      EXPECT_TRUE(std::ranges::equal(image.first(wanted.size()), wanted));
      EXPECT_EQ(match_pattern(image.subspan(wanted.size()), 3, wanted.size()),
                kRoom - wanted.size());
    });
  }

  void carry(From from, const Selection& selection) {
    if (stage.is_first()) {
      send(from, selection);
      stage.finish_well();
    } else {
      expect_arrival_of(from, selection);
    }
    stage.self.sync();
  }

  Stage& stage;
  Payload first;
  Payload second;
  Payload buffer;
  OnGpu<Selection> selections;
  std::optional<Channel> channel;
};

inline Selection sixteen_slices(std::uint64_t bytes) {
  Selection selection{16, {}};
  for (std::uint64_t i = 0; i < 16; ++i) {
    selection.slices[i] =
        i % 5 == 4 ? wpl_slice{1, i, i % 3} : wpl_slice{0, 1001 * (16 - i), bytes};
  }
  return selection;
}

}  // namespace suite
