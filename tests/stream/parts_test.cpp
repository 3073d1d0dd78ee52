// A mapped channel's message that several teams send.
#include "stream/stage.hpp"

namespace suite {
namespace {

class StreamParts : public StageTest {
 protected:
  /// The first takes the quick way, and the second is not aligned.
  static constexpr std::array kSizes{256 * kKiB, kLongBytes};

  static void when_mapped(const Play& play) {
    on_every_transport([&](Stage& stage) {
      if (stage.is_mapped()) {
        play(stage);
      }
    });
  }

  static Act parts_of(Channel& channel, unsigned first, unsigned blocks, unsigned parts) {
    return {.kind = Act::kFire,
            .team = Act::kWarp,
            .blocks = blocks,
            .first_part = first,
            .parts = parts,
            .channel = device_handle(channel)};
  }
};
SUITE_ON_EVERY_STAGE(StreamParts);

TEST_P(StreamParts, ReachEveryStarterWhateverTheirNumber) {
  when_mapped([](Stage& stage) {
    constexpr unsigned kMost = wpl::on_gpu::kMostParts;
    std::size_t number = 0;
    for (const std::size_t bytes : kSizes) {
      Payload buffer(bytes, stage.gpu);
      Channel channel = stage.one_way(buffer);
      for (const From from : kEveryStarter) {
        for (const unsigned parts : {kMost, 1U, 2U, kMost + 1, 11U}) {
          const Step step(stage.self, fmt::format("{} parts for {}", parts, name(from)));
          if (stage.is_first()) {
            buffer.fill(++number);
            const unsigned together = std::min(parts, kMost);
            stage.act(parts_of(channel, 0, together, parts));
            if (together != parts) {
              stage.finish_well();
              stage.act(parts_of(channel, together, 1, parts));
            }
          } else {
            ++number;
            stage.fire(from, channel);
          }
          EXPECT_EQ(stage.finish_well().at(0).bytes, bytes);
          buffer.expect(number);
          stage.self.sync();
        }
      }
    }
  });
}

TEST_P(StreamParts, MayBeShorterThanTheReceive) {
  when_mapped([](Stage& stage) {
    for (const std::size_t bytes : kSizes) {
      Payload buffer(stage.is_first() ? bytes : 2 * bytes, stage.gpu);
      Channel channel = stage.one_way(buffer);
      if (stage.is_first()) {
        buffer.fill(1);
      }
      stage.is_first() ? stage.act(parts_of(channel, 0, 3, 3)) : stage.fire(From::kStream, channel);
      EXPECT_EQ(stage.finish_well().at(0).bytes, bytes);
      buffer.expect_part(1, bytes);
      stage.self.sync();
    }
  });
}

// The count is moved on to just before a scrubbing, and then to just before the stamps run out.
TEST_P(StreamParts, AreAwaitedWhenTheStampsBeginAgain) {
  when_mapped([](Stage& stage) {
    using wpl::on_gpu::Word;
    Payload buffer(kSizes[0], stage.gpu);
    Channel channel = stage.one_way(buffer);
    const wpl_device_channel handle = device_handle(channel);
    wpl::on_gpu::ChannelHandle end{};
    std::memcpy(&end, &handle.opaque[sizeof(wpl::on_gpu::PortHandle) / sizeof(Word)], sizeof end);
    for (const Word turn : {Word{1} << 22, Word{1} << 32}) {
      Word number = turn - 6;
      for (Word* const count : {&end.own->fired, &end.own->receives_begun}) {
        memory(stage.gpu).write(
            std::as_writable_bytes(std::span(count, 1)),
            [&](std::span<std::byte> image) { std::memcpy(image.data(), &number, sizeof number); });
      }
      for (; number < turn + 2; ++number) {
        stage.self.sync();
        if (stage.is_first()) {
          buffer.fill(number % 64);
          std::this_thread::sleep_for(5ms);  // For the receiver to look first.
        }
        stage.fire(From::kStream, channel);
        EXPECT_EQ(stage.finish_well().at(0).bytes, buffer.size());
        buffer.expect(number % 64);
      }
      stage.self.sync();
    }
  });
}

TEST_P(StreamParts, OfTwoAttemptsNeverAddUp) {
  when_mapped([](Stage& stage) {
    for (const std::size_t bytes : kSizes) {
      Payload buffer(bytes, stage.gpu);
      Channel channel = stage.one_way(buffer);
      const auto send_half = [&](unsigned half) {
        stage.act(parts_of(channel, half, 1, 2));
        stage.finish_well();
      };
      if (stage.is_first()) {
        buffer.fill(1);
        Act early = parts_of(channel, 1, 1, 2);
        early.timeout_us = 1000;
        stage.act(early);
        stage.finish_badly(WPL_ERR_TIMEOUT, {"timed out"});
        stage.self.signal(1);
        send_half(0);
        buffer.fill(2);
        send_half(1);
        stage.self.signal(1);
        stage.self.await_signal(1);
        send_half(0);
      } else {
        stage.self.await_signal(0);
        wpl_request* request = nullptr;
        expect_ok(wpl_channel_start(channel.handle(), nullptr, &request));
        stage.self.await_signal(0);
        expect_status(wpl_wait(&request, us(50ms), nullptr), WPL_ERR_TIMEOUT);
        stage.self.signal(0);
        expect_ok(await(request));
        buffer.expect(2);
      }
      stage.self.sync();
    }
  });
}

}  // namespace
}  // namespace suite
