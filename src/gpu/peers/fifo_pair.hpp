#pragma once

#include <future>
#include <optional>

#include "gpu/peers/urgent_copy.hpp"
#include "gpu/port_resources.hpp"

namespace wpl {

/// Makes this rank's Fifo for a local peer, maps the peer's, and enters both in the peer table. The
/// driver calls run on the mapper thread, and meanwhile messages go through the proxy. Its members
/// need the comm lock.
///
/// Each rank tells the other when it first sends, or receives, on the GPU. Once one knows of both a
/// send and a receive in one direction, it allocates and makes an offer, which the other answers
/// with its own. So a pair costs memory only if it will use it. Each then says that it has mapped
/// the other's. A rank that cannot do that in GPU memory offers pinned memory, and so both move on.
class FifoPair final : private Completion {
 public:
  enum class Medium : std::uint64_t { kGpu, kPinned, kNone };

  /// What a kOffer carries. kWireVersion covers it. One of Medium::kNone ends the set-up.
  struct Offer {
    Medium medium;
    std::uint64_t pipes;
    SharedRange range;  ///< For GPU memory.
    Ticket pages;       ///< For pinned memory.
  };

  FifoPair(PortResources& port, int peer) : port_(port), comm_(port.comm()), peer_(peer) {}
  FifoPair(const FifoPair&) = delete;
  FifoPair& operator=(const FifoPair&) = delete;

  /// Notes that a matchable send, or receive, has come to this rank's proxy or to the peer's.
  void note_own_use(bool is_send);
  void note_peers_use(bool is_send);

  void on_offer(const Offer& offer);
  void on_mapped(std::uint64_t medium) noexcept { peers_mapped_ = static_cast<Medium>(medium); }

  /// True if it did anything.
  bool poll();

  /// It is null until both ranks have mapped. The next two are valid from then on.
  [[nodiscard]] on_gpu::Fifo* own() const noexcept;
  [[nodiscard]] on_gpu::Fifo* remote() const noexcept {
    return reinterpret_cast<on_gpu::Fifo*>(remote_.data);
  }
  [[nodiscard]] PinnedArena& arena() noexcept { return *arena_; }

  [[nodiscard]] bool is_ready() const noexcept { return state_ == State::kReady; }
  [[nodiscard]] bool is_setting_up() const noexcept {
    return state_ == State::kAllocating || state_ == State::kMapping;
  }

 private:
  enum class State {
    kUnused,
    kAllocating,
    kOffered,
    kMapping,
    kMapped,
    kEntering,
    kReady,
    kRefused
  };

  using PinnedPages = std::unique_ptr<std::byte, PinnedDeleter>;

  struct Memory {
    Offer offer{};
    std::byte* fifo = nullptr;
    std::shared_ptr<KeptAllocation> on_gpu;
    std::optional<PinnedPages> pinned;
    std::optional<FdServer::Loan> loan;
    Pool::Lease arena;
  };

  [[nodiscard]] std::uint64_t allocation_bytes() const noexcept;
  [[nodiscard]] std::uint64_t pipes() const noexcept;
  void move_to(Medium least);
  void allocate();
  void send_offer(const Offer& offer);
  void start_mapping();
  [[nodiscard]] bool try_finish_mapping();
  void enter();
  void complete(const Error* failure) override;

  PortResources& port_;
  Comm& comm_;
  const int peer_;
  State state_ = State::kUnused;
  Medium medium_ = Medium::kGpu;
  std::array<bool, 2> own_uses_{};  ///< For receives, and for sends.
  std::array<bool, 2> peers_uses_{};
  std::shared_future<std::shared_ptr<Memory>> allocating_;
  std::shared_ptr<Memory> memory_;
  std::optional<PinnedArena> arena_;
  std::optional<Offer> peers_offer_;
  Medium peers_mapped_ = Medium::kNone;
  std::shared_ptr<KeptAllocation> borrowed_;  ///< The Fifo of a peer in this process.
  std::optional<PeerMapping> gpu_mapping_;
  std::shared_future<PinnedPages> pinned_mapping_;
  MappedRange remote_;
};

}  // namespace wpl
