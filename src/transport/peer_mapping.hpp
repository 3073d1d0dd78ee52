// How a window, a channel or a workspace maps a local peer's GPU memory for as long as it lasts.
// The owner makes an ExportedRange and sends its SharedRange, from which the peer makes a
// PeerMapping. A transport does the work behind MemorySharing. kWireVersion covers what is sent.
#pragma once

#include <cstring>
#include <future>
#include <memory>
#include <optional>

#include "accel/device_ipc.hpp"
#include "base/error.hpp"
#include "memory/buffer.hpp"
#include "transport/fd_server.hpp"

namespace wpl {

/// The rank whose memory a key names.
struct MemoryOwner {
  Secret process;    ///< Its process_identity().
  Ticket fd_server;  ///< The address of its context's FdServer.
};

/// The rkey for mapping: describes to a peer a whole allocation, or a run of whole VMM chunks.
struct MemoryKey {
  std::uint64_t base;
  std::uint64_t bytes;
  std::uint64_t id;      ///< The allocation's id, or a digest of the chunks' ids.
  std::uint32_t chunks;  ///< The number of chunks, or 0 for an allocation.
  std::int32_t probe;    ///< The FdServer loan of its GPU's probe page, or 0 if not exported.
  /// The IPC handle. For chunks it holds a Ticket, and in a message to a thread a lease's number.
  ShareHandle handle;
};
static_assert(sizeof(MemoryKey) == 96);

/// Tells a peer why a path cannot be taken. Its text is empty if nothing stands in the way.
struct Obstacle {
  void set(std::string_view why, bool is_failure) {
    *this = {{}, is_failure ? 1U : 0U};
    why.copy(text.data(), text.size());
  }
  [[nodiscard]] bool exists() const noexcept { return text[0] != '\0'; }
  [[nodiscard]] Error error() const {
    const std::string_view why(text.data(), ::strnlen(text.data(), text.size()));
    return {WPL_ERR_UNSUPPORTED, "{}", why};
  }

  std::array<char, 252> text;
  std::uint32_t is_fallback;  ///< Something failed, as opposed to a setting or the topology.
};

/// What an owner tells a peer about a range of its GPU memory.
struct SharedRange {
  MemoryKey key;
  std::uint64_t address;
  Obstacle obstacle;  ///< Why other processes cannot map the range.
};
static_assert(sizeof(SharedRange) == 360);

/// The owner's side: peers can map `range` while this lives.
struct ExportedRange {
  SharedRange range{};
  std::shared_ptr<const void> resources;  ///< What the transport holds for it.
};

/// What one of our devices can do with a peer's GPU memory, beyond loads and stores.
struct PeerAccess {
  bool is_same_gpu = false;  ///< If so, a GPU-scope fence is enough.
  bool has_atomics = false;
};

struct MappedRange {
  std::byte* data = nullptr;
  PeerAccess access;
};

/// A transport's way to share GPU memory on one machine. Thread-safe. Its members throw Error.
class MemorySharing {
 public:
  /// The range stays mapped while a copy of the future, or of its pointer, lives.
  using Attempt = std::shared_future<std::shared_ptr<const MappedRange>>;

  /// If the piece cannot be exported, the range says why, and still serves ranks in this process.
  [[nodiscard]] virtual ExportedRange export_range(const Piece& piece,
                                                   bool is_for_other_processes) = 0;

  /// Maps on this thread, or on the mapper thread if this one must not call the driver.
  [[nodiscard]] virtual Attempt start_mapping(const MemoryOwner& owner, Device device,
                                              const SharedRange& range, std::uint64_t bytes) = 0;

 protected:
  ~MemorySharing() = default;
};

/// The first `bytes` of a peer's SharedRange on one of our devices. The GPU must have finished with
/// the range before this is destroyed.
class PeerMapping {
 public:
  enum class State { kPending, kMapped, kRefused };

  PeerMapping(MemorySharing& sharing, const MemoryOwner& owner, Device device,
              const SharedRange& range, std::uint64_t bytes)
      : sharing_(sharing), owner_(owner), device_(device), range_(range), bytes_(bytes) {}

  /// Starts an attempt to map, and returns true, unless one is under way, has succeeded, or was
  /// refused less than `pause` ago.
  bool try_start(Duration pause = {});

  /// Waits up to `patience` for the attempt that is under way, if any, and takes in its result.
  State poll(Duration patience = {});

  /// For a caller that polls until the range is mapped: starts an attempt if one is due, and
  /// returns whether it is mapped. Throws the refusal, unless that is a timeout which is worth
  /// another try.
  [[nodiscard]] bool try_finish();

  /// Lets a caller wait without the lock that guards this. Invalid if no attempt is under way.
  [[nodiscard]] MemorySharing::Attempt attempt() const noexcept { return attempt_; }

  /// Null unless the state is kMapped.
  [[nodiscard]] const MappedRange* mapped() const noexcept { return mapped_.get(); }

  /// Set only while the state is kRefused.
  [[nodiscard]] const std::optional<Error>& refusal() const noexcept { return refusal_; }
  [[nodiscard]] int refusal_count() const noexcept { return refusal_count_; }
  void refuse(const Error& why) noexcept;

 private:
  MemorySharing& sharing_;
  const MemoryOwner owner_;
  const Device device_;
  const SharedRange range_;
  const std::uint64_t bytes_;
  MemorySharing::Attempt attempt_;
  std::shared_ptr<const MappedRange> mapped_;
  std::optional<Error> refusal_;
  Clock::time_point refused_at_;
  int refusal_count_ = 0;
};

}  // namespace wpl
