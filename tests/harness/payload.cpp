#include "harness/payload.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <string>
#include <utility>

#include "doubles/cuda_memory.hpp"
#include "doubles/test_accelerator.hpp"

namespace suite {
namespace {

constexpr std::size_t kGuardBytes = 256;
constexpr int kBlank = 0xee;
constexpr std::size_t kBlockWords = 512;
constexpr std::size_t kBlockBytes = kBlockWords * sizeof(std::uint64_t);
using Block = std::array<std::uint64_t, kBlockWords>;

constexpr std::uint64_t scramble(std::uint64_t value) {
  constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
  value = (value + 1) * kOdd;
  value = (value ^ (value >> 29)) * kOdd;
  return value ^ (value >> 32);
}

constexpr Block kNoise = [] {
  Block noise{};
  for (std::size_t i = 0; i < kBlockWords; ++i) {
    noise[i] = scramble(i);
  }
  return noise;
}();

/// The pattern from `position` to the end of its block, or less if `bytes` is less. The suite
/// spends most of its time here, hence one vector operation a word and no instrumentation.
__attribute__((no_sanitize("address", "undefined"))) std::span<const std::byte> generate(
    std::uint64_t* words, std::uint64_t number, std::uint64_t position, std::size_t bytes) {
  const std::uint64_t key = scramble(scramble(number) + position / kBlockBytes);
  const std::size_t first = position % kBlockBytes;
  const std::size_t count = std::min(bytes, kBlockBytes - first);
  const std::uint64_t* noise = kNoise.data();
  for (std::size_t i = first / 8; i < (first + count + 7) / 8; ++i) {
    words[i] = noise[i] ^ key;
  }
  return {reinterpret_cast<const std::byte*>(words) + first, count};
}

/// The index of the first byte that is not blank, or bytes.size().
std::size_t match_blank(std::span<const std::byte> bytes) {
  if (bytes.empty() || (bytes[0] == std::byte{kBlank} &&
                        std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0)) {
    return bytes.size();
  }
  const auto written = [](std::byte byte) { return byte != std::byte{kBlank}; };
  return std::find_if(bytes.begin(), bytes.end(), written) - bytes.begin();
}

void write_blank(std::span<std::byte> bytes) { std::memset(bytes.data(), kBlank, bytes.size()); }

class HostMemory : public Memory {
 public:
  std::byte* allocate(std::size_t bytes) override {
    return static_cast<std::byte*>(::operator new(bytes, kAlignment));
  }
  void release(std::span<std::byte> allocation) override {
    ::operator delete(allocation.data(), kAlignment);
  }

 private:
  static constexpr std::align_val_t kAlignment{256};
};

class DoubleMemory : public Memory {
 public:
  DoubleMemory(wpl::Device device, bool shareable) : device_(device), shareable_(shareable) {}

  std::byte* allocate(std::size_t bytes) override {
    return TestAccelerator::current().allocate(device_, bytes, shareable_);
  }
  void release(std::span<std::byte> allocation) override {
    TestAccelerator::current().release(allocation.data());
  }
  void read(std::span<std::byte> range, const Access& reader) override {
    reader({TestAccelerator::current().contents(range.data()), range.size()});
  }
  void write(std::span<std::byte> range, const Access& writer) override { read(range, writer); }

 private:
  wpl::Device device_;
  bool shareable_;
};

class DoubleChunks : public DoubleMemory {
 public:
  DoubleChunks() : DoubleMemory(0, false) {}

  std::byte* allocate(std::size_t bytes) override {
    std::byte* const base = TestAccelerator::current().reserve(0, whole_chunks(bytes));
    for (std::size_t offset = 0; offset < bytes; offset += kChunkBytes) {
      map_chunk(base + offset);
    }
    return base;
  }
  void map_chunk(std::byte* base) override {
    TestAccelerator::current().map_chunk({base, kChunkBytes});
  }
  void unmap_chunk(std::byte* base) override { TestAccelerator::current().unmap_chunk(base); }
};

class DoublePinned : public Memory {
 public:
  std::byte* allocate(std::size_t bytes) override {
    return TestAccelerator::current().allocate_pinned(0, bytes);
  }
  void release(std::span<std::byte> allocation) override {
    TestAccelerator::current().free_pinned(0, allocation.data());
  }
};

}  // namespace

Memory& memory(Kind kind) {
  static HostMemory host;
  static DoubleMemory shareable(0, true);
  static DoubleMemory unshareable(0, false);
  static DoubleMemory second(1, true);
  static DoubleChunks chunks;
  static DoublePinned pinned;
  switch (kind) {
    case Kind::kHost:
      return host;
    case Kind::kDouble:
      return shareable;
    case Kind::kDoublePrivate:
      return unshareable;
    case Kind::kDoubleSecond:
      return second;
    case Kind::kDoubleChunks:
      return chunks;
    case Kind::kDoublePinned:
      return pinned;
    default:
      return cuda_memory(kind);
  }
}

const char* name(Kind kind) {
  constexpr std::array kNames{"host",          "double",       "private double",  "second double",
                              "CUDA",          "managed",      "pinned",          "pool",
                              "chunks",        "exportable",   "exportable pool", "registered",
                              "double chunks", "pinned double"};
  return kNames.at(static_cast<std::size_t>(kind));
}

void write_pattern(std::span<std::byte> to, std::uint64_t number, std::uint64_t position) {
  Block block;
  for (std::size_t done = 0; done < to.size();) {
    const auto part = generate(block.data(), number, position + done, to.size() - done);
    std::memcpy(&to[done], part.data(), part.size());
    done += part.size();
  }
}

std::size_t match_pattern(std::span<const std::byte> bytes, std::uint64_t number,
                          std::uint64_t position) {
  Block block;
  for (std::size_t done = 0; done < bytes.size();) {
    const auto part = generate(block.data(), number, position + done, bytes.size() - done);
    if (std::memcmp(&bytes[done], part.data(), part.size()) != 0) {
      return done + (std::mismatch(part.begin(), part.end(), &bytes[done]).first - part.begin());
    }
    done += part.size();
  }
  return bytes.size();
}

Payload::Payload(std::size_t bytes, Kind kind, std::size_t misalignment)
    : memory_(memory(kind)), lead_bytes_(kGuardBytes + misalignment), bytes_(bytes) {
  const std::size_t total = lead_bytes_ + bytes + kGuardBytes;
  allocation_ = {memory_.allocate(total), total};
  blank();
}

Payload::Payload(Payload&& other) noexcept
    : memory_(other.memory_),
      lead_bytes_(other.lead_bytes_),
      bytes_(other.bytes_),
      allocation_(std::exchange(other.allocation_, {})) {}

Payload::~Payload() {
  if (!allocation_.empty()) {
    memory_.release(allocation_);
  }
}

Payload Payload::of(std::uint64_t number, std::size_t bytes, Kind kind) {
  Payload payload(bytes, kind);
  payload.fill(number);
  return payload;
}

void Payload::fill(std::uint64_t number, std::uint64_t position) {
  memory_.write({data(), bytes_},
                [&](std::span<std::byte> image) { write_pattern(image, number, position); });
}

void Payload::blank() { memory_.write(allocation_, write_blank); }

void Payload::expect(std::uint64_t number, Where where) const {
  expect_part(number, bytes_, 0, where);
}

void Payload::expect_blank(Where where) const { expect_part(0, 0, 0, where); }

void Payload::expect_part(std::uint64_t number, std::size_t bytes, std::uint64_t position,
                          Where where) const {
  using std::to_string;
  memory_.read(allocation_, [&](std::span<const std::byte> image) {
    const auto message = image.subspan(lead_bytes_, std::min(bytes, bytes_));
    const auto rest = image.subspan(lead_bytes_ + message.size());
    if (match_blank(image.first(lead_bytes_)) != lead_bytes_) {
      where.fail("a byte before the buffer was written");
    }
    if (const std::size_t good = match_pattern(message, number, position); good != bytes) {
      where.fail("byte " + to_string(good) + " of " + to_string(bytes) +
                 " is not that of message " + to_string(number));
    }
    if (const std::size_t good = match_blank(rest); good != rest.size()) {
      where.fail("byte " + to_string(bytes + good) + " was written, past the " + to_string(bytes) +
                 " that were due");
    }
  });
}

}  // namespace suite
