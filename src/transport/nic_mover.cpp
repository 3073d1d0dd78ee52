#include "transport/nic_mover.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace wpl {
namespace {

/// Counts the failed transfers with one peer in one kind of memory. Where the machine blocks them,
/// as an IOMMU can, each further attempt would reset the RMA connection under other transfers.
class TransferRecord {
 public:
  void add(const Error* failure) noexcept {
    constexpr int kMostFailures = 3;
    if (failure == nullptr) {
      failures_ = 0;
    } else if (failure->status() != WPL_ERR_CANCELLED && ++failures_ >= kMostFailures) {
      pause_.emplace(*failure, Deadline(std::chrono::minutes(1)));
    }
  }

  /// After several failures in a row, throws the last of them for a minute.
  void check() const {
    if (pause_ && !pause_->second.passed()) {
      throw Error(pause_->first);
    }
  }

 private:
  int failures_ = 0;
  std::optional<std::pair<Error, Deadline>> pause_;
};

/// Keeps a buffer registered for one message.
class NicClaim final : public Claim, private Completion {
 public:
  NicClaim(RmaDriver& driver, RegistrationCache& mr_cache, TransferRecord& record, int peer,
           const Buffer& buffer, std::uint64_t bytes, Use use)
      : driver_(driver),
        record_(record),
        accelerator_(mr_cache.accelerator()),
        written_gpu_((use & kSourceUses) == 0 ? buffer.device : kHost) {
    const PortSet ports = driver.ports_for(peer);
    buffer.for_each_piece(bytes, [&](const Piece& piece) {
      held_.push_back({piece.offset + piece.bytes, mr_cache.pin(piece, use, ports)});
    });
    for (const Held& held : held_) {
      driver.bind_memory(*held.pin, ports);
    }
    transfer_.completion = this;
    transfer_.peer = peer;
    transfer_.writes = use == kWrittenFrom;
  }
  NicClaim(const NicClaim&) = delete;
  NicClaim& operator=(const NicClaim&) = delete;

  ~NicClaim() override {
    stop();
    if (exposed_in_) {
      driver_.end_epoch(transfer_.peer, *exposed_in_);
    }
  }

  void stop() noexcept override {
    if (std::exchange(caller_, nullptr) != nullptr) {
      driver_.stop_transfer(transfer_);
    }
  }

  void settle() override {
    exposed_in_.reset();
    if (written_gpu_ != kHost) {
      accelerator_->flush_nic_writes(written_gpu_);
    }
  }

  /// Writes the key to the piece at `offset` in the message.
  void expose(std::uint64_t offset, std::byte* key) {
    if (!exposed_in_) {
      exposed_in_ = driver_.current_epoch(transfer_.peer);
    }
    driver_.write_key(registration_at(offset), *exposed_in_, key);
  }

  // The target's NIC or provider checks each key and range.
  void move(std::span<const Move> moves, Completion& caller) {
    transfer_.segments.clear();
    transfer_.segments.reserve(moves.size());
    transfer_.epoch = UINT32_MAX;
    RmaDriver::Key key{};
    for (const std::byte* last_read = nullptr; const Move& each : moves) {
      if (std::exchange(last_read, each.key) != each.key) {
        key = driver_.read_key(transfer_.peer, each.key);
      }
      transfer_.epoch = std::min(transfer_.epoch, key.epoch);
      transfer_.segments.push_back({each.local, each.remote + key.shift, each.bytes,
                                    &registration_at(each.offset), key.key, key.rkeys});
    }
    driver_.start_transfer(transfer_);
    caller_ = &caller;
  }

 private:
  struct Held {
    std::uint64_t end;  ///< Where its piece ends in the message.
    Pin pin;
  };

  [[nodiscard]] const Registration& registration_at(std::uint64_t offset) const noexcept {
    const auto is_before = [&](const Held& held) { return held.end <= offset; };
    return *std::partition_point(held_.begin(), held_.end(), is_before)->pin;
  }

  // The caller's completion may destroy this claim.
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

  RmaDriver& driver_;
  TransferRecord& record_;
  Accelerator* const accelerator_;
  const Device written_gpu_;
  std::vector<Held> held_;
  NicTransfer transfer_;
  std::optional<std::uint32_t> exposed_in_;  ///< The epoch in which the peer may use our keys.
  Completion* caller_ = nullptr;             ///< Set while a transfer is under way.
};

class NicMover final : public Mover {
 public:
  NicMover(const Traits& facts, RmaDriver& driver, RegistrationCache& mr_cache,
           CacheWatch& cache_watch)
      : Mover(facts), driver_(driver), mr_cache_(mr_cache), cache_watch_(cache_watch) {}

  bool can_deliver(int /*peer*/, Device /*device*/) const noexcept override { return true; }

  Cost cost(const Buffer& buffer, std::uint64_t bytes, Side side) const override {
    Cost most = Cost::kNothing;
    buffer.for_each_piece(bytes, [&](const Piece& piece) {
      most = most == Cost::kMore ? most : std::max(most, mr_cache_.cost(piece, use_of(side)));
    });
    return most;
  }

  std::unique_ptr<Claim> claim(int peer, const Buffer& buffer, std::uint64_t bytes,
                               Side side) override {
    TransferRecord& record = records_[{peer, buffer.device}];
    record.check();
    if (traits.sender_moves) {
      driver_.check_writes();
    }
    auto made =
        std::make_unique<NicClaim>(driver_, mr_cache_, record, peer, buffer, bytes, use_of(side));
    if (buffer.device != kHost) {
      cache_watch_.start();
    }
    return made;
  }

  void describe(int /*peer*/, const Piece& piece, Claim* claim, std::byte* key) override {
    static_cast<NicClaim*>(claim)->expose(piece.offset, key);
  }

  bool move(int /*peer*/, const Buffer& /*local*/, std::span<const Move> moves, Claim* claim,
            Completion& completion) override {
    static_cast<NicClaim*>(claim)->move(moves, completion);
    return false;
  }

 private:
  [[nodiscard]] Use use_of(Side side) const noexcept {
    if (traits.sender_moves) {
      return side == Side::kSource ? kWrittenFrom : kWrittenByPeer;
    }
    return side == Side::kSource ? kReadByPeer : kReadInto;
  }

  RmaDriver& driver_;
  RegistrationCache& mr_cache_;
  CacheWatch& cache_watch_;
  std::map<std::pair<int, Device>, TransferRecord> records_;
};

}  // namespace

Error rma_was_reset() {
  return {WPL_ERR_CANCELLED,
          "the RDMA connection was reset, since another transfer was abandoned or failed"};
}

bool NicTransfer::note_posted(std::uint64_t bytes) noexcept {
  ++outstanding;
  posted_bytes += bytes;
  if (posted_bytes == segments[next].bytes) {
    posted_bytes = 0;
    ++next;
  }
  return next == segments.size();
}

void NicTransfer::rewind() noexcept {
  next = 0;
  posted_bytes = 0;
  outstanding = 0;
  failure.reset();
}

std::vector<std::unique_ptr<Mover>> make_nic_movers(RmaDriver& driver, RegistrationCache& mr_cache,
                                                    CacheWatch& cache_watch, const char* get_path,
                                                    const char* put_path, std::size_t key_bytes) {
  std::vector<std::unique_ptr<Mover>> movers;
  for (const bool puts : {false, true}) {
    const Mover::Traits traits{.id = puts ? MoverId::kNicPut : MoverId::kNicGet,
                               .path = puts ? put_path : get_path,
                               .key_bytes = key_bytes,
                               .slice_bytes = UINT64_MAX,
                               .is_local = false,
                               .sender_moves = puts};
    movers.push_back(std::make_unique<NicMover>(traits, driver, mr_cache, cache_watch));
  }
  return movers;
}

}  // namespace wpl
