#include "gpu/channel/pairing.hpp"

#include <deque>

#include "base/bytes.hpp"
#include "core/progress/await.hpp"
#include "core/progress/waiter.hpp"
#include "gpu/channel/mapped_channel.hpp"
#include "gpu/channel/message_channel.hpp"
#include "gpu/port.hpp"
#include "sys/siphash.hpp"

namespace wpl {
namespace pairing {

struct Hello {
  [[nodiscard]] const Obstacle& mapping_obstacle() const noexcept {
    return mailbox.obstacle.exists() ? mailbox.obstacle : buffer.obstacle;
  }

  std::uint64_t id;
  std::uint64_t tag;
  std::uint64_t bytes;
  std::uint32_t may_select;
  std::uint32_t unused;
  SharedRange mailbox;  ///< Its obstacle also tells of an end that does not try to be mapped.
  SharedRange buffer;   ///< Only a receiving end sets it.
  NicEnd::QpInfo nic;
  Obstacle nic_obstacle;
};
static_assert(sizeof(Hello) == 1072);

struct HelloAck {
  std::uint64_t answers;  ///< The id in the Hello that this acknowledges.
  Obstacle obstacle;      ///< Why the one path that the Hellos left open has failed.
};
static_assert(sizeof(HelloAck) == 264);

std::uint64_t hello_tag(std::uint64_t tag, bool from_sender) {
  const std::array<std::uint64_t, 2> name{tag, from_sender ? 1U : 0U};
  return kHelloTags | siphash({}, bytes_of(name)).words[0] >> 2;
}

/// An end while it is being paired. It holds what each faster path would need, and is in the
/// ChannelTable already, since a close notice or the peer's loss may come at any time.
struct PendingChannel final : MessageChannel {
  using Channel::capacity_;
  using Channel::mailbox_;
  using Channel::path_;
  using Channel::port_;
  using MessageChannel::MessageChannel;

  void attach(PortResources& port) override {
    Channel::attach(port);
    if (sends_) {
      forwarder = std::make_unique<Forwarder>(port);
    }
    if (comm_.peer(peer_).is_local || comm_.state().why_no_rdma) {
      return nic_obstacle.set("the ranks are not connected by verbs", false);
    }
    if (comm_.state().settings.mlx5 == Mlx5::kOff) {
      return nic_obstacle.set("a rank's WARPLINE_MLX5 is off", false);
    }
    try {
      std::optional<Error> why_not;
      Nic* const found = comm_.context().nic(why_not);
      if (found == nullptr) {
        throw Error(why_not.value());
      }
      nic = std::make_unique<NicEnd>(port, *found, sends_, buffers_, mailbox_.piece());
    } catch (const Error& error) {
      nic_obstacle.set(error.what(), true);
    }
  }

  void stop_nic(const Error& /*why*/) noexcept override {
    if (nic) {
      nic->halt();
    }
  }

  std::unique_ptr<NicEnd> nic;
  Obstacle nic_obstacle{};  ///< Why an end in GPU memory has no `nic`.
  MappedChannel::Mappings mappings;
  std::unique_ptr<Forwarder> forwarder;
};

/// Runs the protocol for one end. Its members need the comm lock, unless they say otherwise.
class Pairing {
 public:
  /// The slot holds a PendingChannel.
  explicit Pairing(ChannelSlot& slot) : slot_(slot), comm_(slot->comm()), peer_(slot->peer()) {}
  Pairing(const Pairing&) = delete;
  Pairing& operator=(const Pairing&) = delete;

  void start() {
    mine_.id = end().id();
    mine_.tag = end().tag();
    mine_.bytes = end().buffers().front().bytes;
    mine_.may_select = end().may_select() ? 1 : 0;
    if (end().device() == kHost) {
      mine_.mailbox.obstacle.set("an end is in host memory", false);
      mine_.nic_obstacle = mine_.mailbox.obstacle;
    } else {
      describe_memory();
      mine_.nic = end().nic ? end().nic->info() : NicEnd::QpInfo{};
      mine_.nic_obstacle = end().nic_obstacle;
    }
    hello_out_ = &transfer(true, hello_tag(mine_.tag, end().sends()), writable_bytes_of(mine_));
    listen_for_hello();
  }

  /// Returns true once pairing is over.
  [[nodiscard]] bool advance() {
    if (stage_ == Stage::kMapped) {
      answer_hello();
    }
    // Reap sends first, since their buffers are used again. A receive may end as it is posted.
    while (stage_ != Stage::kOver && stage_ != Stage::kToMap && try_reap(hello_out_) &&
           try_reap(ack_out_) && try_reap(incoming_)) {
      stage_ == Stage::kAwaitingAck ? on_ack() : on_hello();
    }
    return stage_ == Stage::kOver;
  }

  /// Maps the other end if that is due, and returns whether it was. The driver may take long, so
  /// the caller holds no comm lock.
  [[nodiscard]] bool map_if_wanted() {
    if (stage_ != Stage::kToMap) {
      return false;
    }
    try {
      // The driver refuses new memory at an old mapping's address, so finish any unmapping first.
      comm_.context().accelerator()->release_all_if_due();
      if (comm_.is_in_this_process(peer_)) {
        end().port_->gpu_memory().keep(
            comm_.context().accelerator()->borrow(peer_, theirs_.mailbox.key.id));
      }
      map(end().mappings.mailbox, theirs_.mailbox, sizeof(on_gpu::Mailbox));
      if (end().sends() && theirs_.bytes != 0) {
        map(end().mappings.buffer, theirs_.buffer, theirs_.bytes);
      }
    } catch (const Error& error) {
      ack_.obstacle.set(error.what(), true);
    }
    stage_ = Stage::kMapped;
    return true;
  }

  [[nodiscard]] std::string explain() const {
    return fmt::format("rank {} has made no {} end with tag {}", peer_,
                       end().sends() ? "receiving" : "sending", end().tag());
  }

  /// The caller holds no comm lock.
  void give_up(const SendEmpty& send_empty) noexcept {
    const bool was_announced = has_started_ && !slot_->remote().knows_us;
    for (Request* request : {hello_out_, ack_out_, incoming_}) {
      if (request != nullptr) {
        withdraw_and_drain(*request, abandoned());
        const Comm::Lock comm_lock(comm_);
        comm_.requests().release(*request);
      }
    }
    try {
      const Comm::Lock comm_lock(comm_);
      if (was_announced) {
        send_empty(peer_, kHelloAckTags + mine_.id);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peer has its deadline.
    }
  }

 private:
  enum class Stage { kAwaitingHello, kToMap, kMapped, kAwaitingAck, kOver };

  /// Valid until choose_path() has replaced the end.
  [[nodiscard]] PendingChannel& end() const { return static_cast<PendingChannel&>(*slot_); }

  Request& transfer(bool is_send, std::uint64_t tag, std::span<std::byte> bytes) {
    Request& request =
        comm_.start({.is_send = is_send,
                     .space = kChannelSpace,
                     .peer = peer_,
                     .tag = tag,
                     .buffer = {bytes.data(), bytes.size(), kHost, {}},
                     .protocol = is_send ? WPL_PROTOCOL_BUFFERED : WPL_PROTOCOL_AUTO});
    has_started_ = true;
    return request;
  }

  bool try_reap(Request*& request) {
    if (request == nullptr || !request->ended()) {
      return request == nullptr;
    }
    const std::optional<Error> failure = request->failure;
    received_bytes_ = request->is_send ? received_bytes_ : request->result.bytes;
    comm_.requests().release(*std::exchange(request, nullptr));
    if (failure) {
      throw Error(*failure);
    }
    return true;
  }

  void listen_for_hello() {
    stage_ = Stage::kAwaitingHello;
    incoming_ = &transfer(false, hello_tag(mine_.tag, !end().sends()), writable_bytes_of(theirs_));
  }

  void listen_for_ack() {
    stage_ = Stage::kAwaitingAck;
    incoming_ = &transfer(false, kHelloAckTags + theirs_.id, writable_bytes_of(their_ack_));
  }

  SharedRange share(const Piece& piece) {
    std::vector<ExportedRange>& exports = end().mappings.exports;
    exports.push_back(comm_.context().ipc().export_range(piece, !comm_.is_in_this_process(peer_)));
    return exports.back().range;
  }

  void describe_memory() {
    if (!comm_.peer(peer_).is_local) {
      return mine_.mailbox.obstacle.set("the ends are reached over a network", false);
    }
    if ((comm_.state().settings.transports & kCudaIpc) == 0) {
      return mine_.mailbox.obstacle.set("a rank's WARPLINE_TRANSPORT does not allow it", false);
    }
    try {
      mine_.mailbox = share(end().mailbox_.piece());
      if (!mine_.mailbox.obstacle.exists() && !end().sends() && mine_.bytes != 0) {
        mine_.buffer = share(end().buffers().front());
      }
    } catch (const Error& error) {
      mine_.mailbox.obstacle.set(error.what(), true);
    }
  }

  void map(std::optional<PeerMapping>& mapping, const SharedRange& range, std::uint64_t bytes) {
    mapping.emplace(comm_.context().ipc(), comm_.peer(peer_).as_owner(), end().device(), range,
                    bytes);
    mapping->try_start();
    if (mapping->poll(kForever) != PeerMapping::State::kMapped) {
      throw Error(mapping->refusal().value());
    }
  }

  void unmap() noexcept {
    end().mappings.mailbox.reset();
    end().mappings.buffer.reset();
  }

  void on_hello() {
    // The mailbox must be aligned both for its owner and where we map it.
    const std::uint64_t address_bits = theirs_.mailbox.address | theirs_.mailbox.key.base;
    if (received_bytes_ != sizeof theirs_ || theirs_.tag != mine_.tag || theirs_.id == 0 ||
        theirs_.id >= kCloseNoticeTag || address_bits % alignof(on_gpu::Mailbox) != 0) {
      throw Error(WPL_ERR_PROTOCOL, "rank {} sent a malformed greeting", peer_);
    }
    ack_ = {theirs_.id, {}};
    if (!mine_.mapping_obstacle().exists() && !theirs_.mapping_obstacle().exists()) {
      stage_ = Stage::kToMap;
      return;
    }
    try {
      if (!mine_.nic_obstacle.exists() && !theirs_.nic_obstacle.exists()) {
        end().nic->connect(theirs_.nic, end().sends() ? theirs_.bytes : mine_.bytes);
      }
    } catch (const Error& error) {
      ack_.obstacle.set(error.what(), true);
    }
    answer_hello();
  }

  void answer_hello() {
    end().remote().id = theirs_.id;
    end().remote().knows_us = true;
    ack_out_ = &transfer(true, kHelloAckTags + end().id(), writable_bytes_of(ack_));
    listen_for_ack();
  }

  void on_ack() {
    if (received_bytes_ != sizeof their_ack_) {  // The other end has given up.
      unmap();
      end().remote().knows_us = false;
      return listen_for_hello();
    }
    // The ack is for an earlier end of ours, which gave up.
    if (their_ack_.answers != end().id()) {
      return listen_for_ack();
    }
    const Hello& sender = end().sends() ? mine_ : theirs_;
    const Hello& receiver = end().sends() ? theirs_ : mine_;
    if (sender.may_select == 0 && sender.bytes > receiver.bytes) {
      throw Error(WPL_ERR_INVALID,
                  "with rank {} and tag {}, the sending end has {} bytes and the receiving end {}",
                  peer_, mine_.tag, sender.bytes, receiver.bytes);
    }
    end().capacity_ = receiver.bytes;
    choose_path();
    stage_ = Stage::kOver;
  }

  void choose_path() {
    PendingChannel& pending = end();
    if (try_take(kMappedChannelPath, mine_.mapping_obstacle(), theirs_.mapping_obstacle())) {
      slot_ = std::make_unique<MappedChannel>(std::move(*slot_), std::move(pending.mappings),
                                              std::move(pending.forwarder));
      return;
    }
    unmap();
    pending.mappings.exports.clear();
    if (!try_take(kNicChannelPath, mine_.nic_obstacle, theirs_.nic_obstacle)) {
      pending.nic.reset();
      slot_ = std::make_unique<MessageChannel>(std::move(*slot_));
      return;
    }
    if (const std::optional<Error>& why = pending.nic->why_no_doorbell()) {
      pending.path_.rejected.add("ringing from the GPU", why->what());
    }
    slot_ = std::make_unique<Mlx5Channel>(std::move(*slot_), std::move(pending.nic));
  }

  /// Takes the path, or records why not. An obstacle that is a choice is preferred to a failure.
  bool try_take(const char* path, const Obstacle& mine, const Obstacle& theirs) {
    const Obstacle* found = nullptr;
    for (const Obstacle* each : std::initializer_list<const Obstacle*>{
             &mine, &theirs, &ack_.obstacle, &their_ack_.obstacle}) {
      if (each->exists() && (found == nullptr || each->is_fallback == 0)) {
        found = each;
      }
    }
    if (found == nullptr) {
      end().path_.path = path;
      return true;
    }
    const Error why = found->error();
    end().path_.rejected.add(path, why.what());
    if (found->is_fallback != 0) {
      end().path_.is_fallback = true;
      comm_.state().check_fallback_or_throw(
          peer_, fmt::format("a channel with rank {} sends messages, not {}", peer_, path), why);
    }
    return false;
  }

  ChannelSlot& slot_;
  Comm& comm_;
  const int peer_;
  Stage stage_ = Stage::kAwaitingHello;
  bool has_started_ = false;
  Hello mine_{};
  Hello theirs_{};
  HelloAck ack_{};
  HelloAck their_ack_{};
  std::uint64_t received_bytes_ = 0;
  Request* hello_out_ = nullptr;
  Request* ack_out_ = nullptr;
  Request* incoming_ = nullptr;
};

bool try_advance(Comm& comm, std::vector<Pairing*>& unfinished) {
  Comm::Lock comm_lock(comm);
  std::erase_if(unfinished, [](Pairing* each) { return each->advance(); });
  if (!comm.state().has_work) {
    comm_lock.changed_nothing();
  }
  return unfinished.empty();
}

}  // namespace pairing

ChannelSlot make_channel(Comm& comm, std::uint64_t id, const wpl_channel_options& options) {
  ChannelSlot channel = (options.flags & WPL_CHANNEL_UNPAIRED) != 0
                            ? std::make_unique<MessageChannel>(comm, id, options)
                            : std::make_unique<pairing::PendingChannel>(comm, id, options);
  if (channel->device() != kHost) {
    channel->attach(Port::of(comm));
  }
  return channel;
}

std::vector<Mlx5Channel*> pair_up(Comm& comm, std::span<ChannelSlot* const> slots, Duration timeout,
                                  const SendEmpty& send_empty) {
  using pairing::Pairing;
  std::deque<Pairing> pairings;
  std::vector<Pairing*> unfinished;
  for (ChannelSlot* slot : slots) {
    if ((*slot)->has_other_end()) {
      unfinished.push_back(&pairings.emplace_back(*slot));
    }
  }
  std::vector<Mlx5Channel*> by_nic;
  if (unfinished.empty()) {
    return by_nic;
  }
  by_nic.reserve(pairings.size());
  try {
    for (Pairing& each : pairings) {
      const Comm::Lock comm_lock(comm);
      each.start();
    }
    Waiter waiter(comm, timeout);
    for (bool in_time = true; !try_advance(comm, unfinished);) {
      if (std::ranges::any_of(unfinished, &Pairing::map_if_wanted)) {
        continue;
      }
      if (!in_time) {
        throw Error(WPL_ERR_TIMEOUT, "timed out after {}: {}", waiter.deadline().describe(),
                    unfinished.front()->explain());
      }
      in_time = waiter.step();
    }
  } catch (...) {
    for (Pairing& each : pairings) {
      each.give_up(send_empty);
    }
    throw;
  }
  for (ChannelSlot* slot : slots) {
    if (auto* const channel = dynamic_cast<Mlx5Channel*>(slot->get())) {
      by_nic.push_back(channel);
    }
  }
  return by_nic;
}

}  // namespace wpl
