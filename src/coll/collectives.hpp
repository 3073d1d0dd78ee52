#pragma once

#include <map>
#include <optional>

#include "coll/sequence.hpp"

namespace wpl::coll {

/// A comm's collectives. The callers of its members hold no Pass, unless they say otherwise.
class Collectives final : public Annex {
 public:
  static constexpr Kind kKind = kCollectives;

  /// Needs a Pass.
  [[nodiscard]] static Collectives& of(Comm& comm);

  /// These three take what the C functions take, and throw Error.
  static void run(Comm& comm, const wpl_collective& given, Duration timeout);
  [[nodiscard]] static Request* start(Comm& comm, const wpl_collective& given, bool detached);
  static void enqueue(Comm& comm, const wpl_collective& given, Duration timeout, Stream stream);

  explicit Collectives(Comm& comm);

  bool poll(Clock::time_point /*now*/) override { return false; }
  bool tend(Clock::time_point now) override;
  [[nodiscard]] Duration longest_sleep(Clock::time_point /*now*/) const noexcept override {
    return kForever;
  }

 private:
  enum class Caller { kWaits, kKeepsHandle, kDetaches };

  /// Null if the caller waits, and it has ended well already.
  static Request* start_from_host(Comm& comm, const wpl_collective& given, Caller caller);

  /// Needs a Pass or the annex mutex. Null if there is none.
  [[nodiscard]] GpuFolder* find_folder(Space space, Device device) const noexcept;

  /// Unless there is one already.
  GpuFolder* add_folder(Space space, Device device);

  Comm& comm_;
  const Topology topology_;
  /// Changed under the annex mutex and a Pass.
  std::map<std::pair<Space, Device>, std::unique_ptr<GpuFolder>> folders_;
  Call draft_;  ///< Reused, since clearing a new one would take a tenth of a short collective.
  Sequence from_host_;
  Sequence from_streams_;
};

/// In host memory.
void allgather(Comm& comm, std::span<const std::byte> mine, std::span<std::byte> all,
               Duration timeout);

}  // namespace wpl::coll
