// One checked transfer round a ring: each rank sends to the next, and receives from the previous.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>
#include <warpline/stream.hpp>

namespace warpline::selftest {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

/// The longest transfer. Over RDMA it is worth registering for one message.
inline constexpr std::size_t kLongBytes = 3 * kMiB;

/// More firings than a channel's sender may be ahead of its receiver.
inline constexpr int kRounds = 6;

using Bytes = std::span<std::byte>;

/// A rank's buffers in one kind of memory, and a way in and out that does not use the library.
class Place {
 public:
  enum Slot { kOut, kIn, kExposed, kSlots };
  static constexpr std::size_t kBytes = kSlots * kLongBytes;

  virtual ~Place() = default;

  [[nodiscard]] Bytes slot(Slot which, std::size_t bytes) const {
    return {data() + which * kLongBytes, bytes};
  }

  // These take any memory of this kind, and return when the bytes have landed.
  virtual void upload(Bytes to, const void* from) = 0;
  virtual void download(void* to, Bytes from) = 0;

 private:
  [[nodiscard]] virtual std::byte* data() const = 0;
};

class Trial;

/// What only some setups are worth a transfer's time for.
enum Trait : unsigned {
  kFromGpu = 1,
  kToGpu = 2,
  kOnGpu = kFromGpu | kToGpu,
  kUsual = 4,     ///< `--quick` has it.
  kRdmaOnly = 8,  ///< It differs from another only on a NIC.
  kChannel = 16,
};

struct Transfer {
  const char* name;
  unsigned traits;
  std::size_t bytes;
  void (*run)(Trial&);
};

/// Thrown on every rank when some rank lacks what a transfer needs.
struct Skipped {
  std::string why;  ///< Empty on a rank that lacks nothing.
};

class Trial {
 public:
  /// `serial` is the same on every rank, and differs from that of all other trials.
  Trial(const Context& owner, Comm& ring, const Transfer& what, Place& from, Place& to,
        std::uint64_t serial);

  const Context& context;
  Comm& comm;
  const Transfer& transfer;
  Place& source;
  Place& destination;
  const int next;
  const int previous;
  const Bytes out;
  const Bytes in;

  /// Starts a round: fills `out` with bytes that no other round or rank has, and returns their
  /// number.
  std::uint64_t fill();

  /// The number of what a rank filled in this round.
  [[nodiscard]] std::uint64_t number_of(int rank) const;

  /// Throws std::runtime_error unless `landed` holds what that rank filled.
  void check(Bytes landed, int rank);
  void check() { check(in, previous); }

  /// A collective. `why_not` is empty on a rank that has what is needed.
  void require(const std::string& why_not);

  /// Call these two around the transfer itself, so that the messages that prepare it are left out.
  /// `foreseen` stands in for what the counters cannot see, and explains a fallback.
  void begin();
  void end(const PathInfo& foreseen);

  void remark(const std::string& text);

  [[nodiscard]] const std::set<std::string>& paths() const { return paths_; }
  [[nodiscard]] const std::string& remarks() const { return remarks_; }

 private:
  std::uint64_t round_;
  std::vector<Counter> before_;
  std::set<std::string> paths_;
  std::string remarks_;
};

/// Throws std::runtime_error if they differ.
void require_value(std::uint64_t found, std::uint64_t expected);

/// The ends to the next rank and from the previous one, in that order.
std::vector<Channel> make_channels(Trial& trial);

}  // namespace warpline::selftest
