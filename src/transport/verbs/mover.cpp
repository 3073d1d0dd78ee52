#include "transport/verbs/mover.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "transport/verbs/link.hpp"

namespace wpl::verbs {
namespace {

/// How the latest transfers with one peer, in one kind of memory, have ended. Where the machine
/// blocks them, as an IOMMU can, each attempt would cut the lane under its neighbours.
class Record {
 public:
  void add(const Error* failure) noexcept {
    constexpr int kMostFailures = 3;
    if (failure == nullptr) {
      failures_ = 0;
    } else if (failure->status() != WPL_ERR_CANCELLED && ++failures_ >= kMostFailures) {
      pause_.emplace(*failure, Deadline(std::chrono::minutes(1)));
    }
  }

  void check() const {
    if (pause_ && !pause_->second.passed()) {
      throw Error(pause_->first);
    }
  }

 private:
  int failures_ = 0;
  std::optional<std::pair<Error, Deadline>> pause_;
};

class RdmaClaim final : public Claim, private Completion {
 public:
  RdmaClaim(VerbsLink& link, Registry& registry, Record& record, int peer, const Buffer& buffer,
            std::uint64_t bytes, Use use)
      : link_(link),
        record_(record),
        accelerator_(registry.accelerator()),
        peer_(peer),
        written_gpu_((use & kSourceUses) == 0 ? buffer.device : kHost) {
    buffer.for_each_piece(bytes, [&](const Piece& piece) {
      held_.push_back({piece.offset + piece.bytes, registry.pin(piece, use)});
    });
    transfer_.completion = this;
  }
  RdmaClaim(const RdmaClaim&) = delete;
  RdmaClaim& operator=(const RdmaClaim&) = delete;

  ~RdmaClaim() override {
    stop();
    if (exposed_in_) {
      link_.end_epoch(peer_, *exposed_in_);
    }
  }

  void stop() noexcept override {
    if (std::exchange(caller_, nullptr) != nullptr) {
      link_.stop(peer_, transfer_);
    }
  }

  void settle() override {
    exposed_in_.reset();
    if (written_gpu_ != kHost) {
      accelerator_->flush_nic_writes(written_gpu_);
    }
  }

  [[nodiscard]] RemoteKey expose(std::uint64_t offset) {
    if (!exposed_in_) {
      exposed_in_ = link_.epoch(peer_);
    }
    return {region_at(offset).rkey, *exposed_in_};
  }

  void start(ibv_wr_opcode opcode, std::span<const Move> moves, const SendSlot& scrap,
             Completion& caller) {
    std::vector<Transfer::Segment>& segments = transfer_.segments;
    segments.clear();
    segments.reserve(moves.size() + 1);
    transfer_.epoch = UINT32_MAX;
    for (const Move& move : moves) {
      RemoteKey key{};
      std::memcpy(&key, move.key, sizeof key);
      transfer_.epoch = std::min(transfer_.epoch, key.epoch);
      segments.push_back({opcode, reinterpret_cast<std::uintptr_t>(move.local), move.remote,
                          move.bytes, region_at(move.offset).lkey, key.rkey});
    }
    if (transfer_.epoch == RemoteKey::kAnyEpoch) {
      transfer_.epoch = link_.epoch(peer_);
    }
    // A write's completion says only that the peer's NIC has it. A read behind it is answered once
    // it is in memory.
    if (opcode == IBV_WR_RDMA_WRITE) {
      const Transfer::Segment last = segments.back();
      segments.push_back({IBV_WR_RDMA_READ, reinterpret_cast<std::uintptr_t>(scrap.data),
                          last.remote + last.bytes - 1, 1, scrap.key, last.rkey});
    }
    link_.start(peer_, transfer_);
    caller_ = &caller;
  }

 private:
  struct Held {
    std::uint64_t end;  ///< Of its piece, in the message.
    Pin pin;
  };

  [[nodiscard]] const Registration& region_at(std::uint64_t offset) const noexcept {
    const auto is_before = [&](const Held& held) { return held.end <= offset; };
    return *std::partition_point(held_.begin(), held_.end(), is_before)->pin;
  }

  // The caller may destroy this.
  void complete(const Error* failure) override {
    Completion& caller = *std::exchange(caller_, nullptr);
    std::optional<Error> unflushed;
    try {
      if (failure == nullptr) {
        settle();
      }
    } catch (const Error& error) {
      failure = &unflushed.emplace(error);
    }
    record_.add(failure);
    caller.complete(failure);
  }

  VerbsLink& link_;
  Record& record_;
  Accelerator* const accelerator_;
  const int peer_;
  const Device written_gpu_;
  std::vector<Held> held_;
  std::optional<std::uint32_t> exposed_in_;  ///< The epoch in which the peer may use our keys.
  Transfer transfer_;
  Completion* caller_ = nullptr;  ///< Set while the transfer is the link's.
};

class RdmaMover final : public Mover {
 public:
  RdmaMover(MoverId id, VerbsLink& link, Registry& registry, const SendSlot& scrap)
      : Mover({.id = id,
               .path = id == MoverId::kVerbsPut ? "verbs/put" : "verbs/get",
               .key_bytes = sizeof(RemoteKey),
               .slice_bytes = UINT64_MAX,
               .is_local = false,
               .sender_moves = id == MoverId::kVerbsPut}),
        link_(link),
        registry_(registry),
        scrap_(scrap) {}

  [[nodiscard]] bool can_deliver(int /*peer*/, Device /*device*/) const noexcept override {
    return true;
  }

  [[nodiscard]] Cost cost(const Buffer& buffer, std::uint64_t bytes, Side side) const override {
    Cost most = Cost::kNothing;
    buffer.for_each_piece(bytes, [&](const Piece& piece) {
      most = most == Cost::kMore ? most : std::max(most, registry_.cost(piece, use_of(side)));
    });
    return most;
  }

  [[nodiscard]] std::unique_ptr<Claim> claim(int peer, const Buffer& buffer, std::uint64_t bytes,
                                             Side side) override {
    Record& record = records_[{peer, buffer.device}];
    record.check();
    auto made =
        std::make_unique<RdmaClaim>(link_, registry_, record, peer, buffer, bytes, use_of(side));
    if (buffer.device != kHost) {
      link_.watch_gpu_cache();
    }
    return made;
  }

  void describe(int /*peer*/, const Piece& piece, Claim* claim, std::byte* key) override {
    const RemoteKey exposed = static_cast<RdmaClaim*>(claim)->expose(piece.offset);
    std::memcpy(key, &exposed, sizeof exposed);
  }

  [[nodiscard]] bool move(int /*peer*/, Device /*device*/, std::span<const Move> moves,
                          Claim* claim, Completion& completion) override {
    static_cast<RdmaClaim*>(claim)->start(
        traits.sender_moves ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, moves, scrap_, completion);
    return false;
  }

 private:
  [[nodiscard]] Use use_of(Side side) const noexcept {
    if (traits.sender_moves) {
      return side == Side::kSource ? kWrittenFrom : kWrittenByPeer;
    }
    return side == Side::kSource ? kReadByPeer : kReadInto;
  }

  VerbsLink& link_;
  Registry& registry_;
  const SendSlot& scrap_;
  std::map<std::pair<int, Device>, Record> records_;
};

}  // namespace

std::unique_ptr<Mover> make_mover(MoverId id, VerbsLink& link, Registry& registry,
                                  const SendSlot& scrap) {
  return std::make_unique<RdmaMover>(id, link, registry, scrap);
}

}  // namespace wpl::verbs
