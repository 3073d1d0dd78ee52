#include "gpu/channel/channels.hpp"

#include "bootstrap/launcher_report.hpp"
#include "core/progress/waiter.hpp"
#include "gpu/port.hpp"

namespace wpl {

Channels& Channels::of(Comm& comm) {
  const Comm::Lock comm_lock(comm);
  Channels* const known = comm.hooks().find<Channels>();
  return known != nullptr ? *known : comm.hooks().attach(std::make_unique<Channels>(comm));
}

std::vector<Channel*> Channels::create(std::span<const wpl_channel_options> options,
                                       Duration timeout) {
  std::vector<ChannelSlot*> made;
  made.reserve(options.size());
  std::vector<Channel*> channels(options.size());
  try {
    for (const wpl_channel_options& each : options) {
      ChannelSlot channel = make_channel(comm_, ++last_id_, each);
      const Comm::Lock comm_lock(comm_);
      const std::uint64_t id = channel->id();
      made.push_back(&channels_.emplace(id, std::move(channel)).first->second);
    }
    const NonBlockingAccelerator::LongTimeout unhurried;
    const auto send_empty = [this](int peer, std::uint64_t tag) { post(peer, tag, std::nullopt); };
    for (Mlx5Channel* channel : pair_up(comm_, made, timeout, send_empty)) {
      channel->nic().upload();
      const Comm::Lock comm_lock(comm_);
      by_nic_.push_back(channel);
    }
    std::ranges::transform(made, channels.begin(), [](ChannelSlot* slot) { return slot->get(); });
    return channels;
  } catch (...) {
    // No GPU has been given these ends, so there is nothing to wait for.
    const Comm::Lock comm_lock(comm_);
    for (ChannelSlot* slot : made) {
      try {
        retire(**slot);
        channels_.erase((*slot)->id());
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it goes with the comm.
      }
    }
    if (made.size() == options.size() || options.size() == 1) {
      throw;
    }
    const Error error = current_error();
    throw Error(error, "end {}: {}", made.size(), error.what());
  }
}

void Channels::destroy(Channel& channel) noexcept {
  Port* const port = Port::if_open(comm_);
  const bool has_waited = port != nullptr && channel.may_be_fired_by_gpu();
  const bool has_imports = channel.is_mapped() && !comm_.is_in_this_process(channel.peer());
  std::unique_ptr<Channel> gone;
  try {
    {
      const Comm::Lock comm_lock(comm_);
      channel.close(Error(WPL_ERR_CANCELLED, "this rank destroyed the channel"));
    }
    if (has_waited) {
      port->launcher().synchronize_to_free();
    }
    drive_until(comm_, [&] {
      if (has_waited) {
        port->poll();  // A firing that was only just posted fails before this returns.
      }
      bool is_idle = channel.poll(Clock::now());
      comm_.requests().for_each_in_flight(
          [&](const Request& request) { is_idle &= request.channel != channel.id(); });
      return is_idle;
    });
    if (channel.is_written_by_peer()) {
      shut_out_senders(std::array{static_cast<MappedChannel*>(&channel)});
    }
    const Comm::Lock comm_lock(comm_);
    std::erase(watched_, &channel);
    gone = std::move(channels_.extract(channel.id()).mapped());
    retire(channel);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it goes with the comm.
  }
  gone.reset();
  if (NonBlockingAccelerator* const gpu = comm_.context().accelerator()) {
    has_waited || has_imports ? gpu->release_deferred() : gpu->release_deferred_if_quiet();
  }
}

void Channels::shut_out_senders(std::span<MappedChannel* const> channels) noexcept {
  try {
    for (MappedChannel* const channel : channels) {
      channel->take_back_credit();
      // The notice ends a send that waits. It also lets the peer reuse its mailbox, so it must
      // follow our last write there.
      const Comm::Lock comm_lock(comm_);
      post(channel->peer(), kCloseNoticeTag, channel->remote().id);
    }
    const Clock::time_point now = Clock::now();
    for (MappedChannel* const channel : channels) {
      const Clock::time_point since = [&] {
        const Comm::Lock comm_lock(comm_);
        const auto lost = lost_at_.find(channel->peer());
        return lost != lost_at_.end() ? lost->second : now;
      }();
      channel->await_late_write(since);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): our GPU's memory has gone.
  }
}

void Channels::retire(Channel& channel) {
  std::erase(by_nic_, &channel);
  if (!channel.remote().knows_us) {
    return;
  }
  if (channel.remote().has_closed) {
    drop_messages(channel.peer(), channel.id());
  } else {
    ClosedEnd& kept = closed_ends_[channel.id()];  // If this throws, the end keeps its mailbox.
    kept = {channel.peer(), channel.release_mailbox()};
  }
  post(channel.peer(), kCloseNoticeTag, channel.remote().id);
}

// ---- Messages that nobody waits for ------------------------------------------------------------

void Channels::start_control_message(Operation operation, ControlMessage message) {
  ControlMessage& kept = control_messages_.emplace_back(message);
  operation.space = kChannelSpace;
  operation.buffer.data = reinterpret_cast<std::byte*>(&kept.word);
  try {
    kept.request = &comm_.start(std::move(operation));
  } catch (...) {
    control_messages_.pop_back();
    throw;
  }
}

void Channels::post(int peer, std::uint64_t tag, std::optional<std::uint64_t> word) {
  if (!comm_.peer(peer).loss) {
    start_control_message({.is_send = true,
                           .peer = peer,
                           .tag = tag,
                           .buffer = {nullptr, word ? sizeof *word : 0, kHost, {}},
                           .protocol = WPL_PROTOCOL_INLINE},
                          {word.value_or(0)});
  }
}

// Receives and discards a closed end's messages, which would hold their sender's credit for good.
void Channels::drop_messages(int peer, std::uint64_t id) {
  while (!comm_.peer(peer).loss && comm_.receiver().find(kChannelSpace, peer, id) != nullptr) {
    start_control_message({.peer = peer, .tag = id, .buffer = {}}, {});
  }
}

void Channels::on_notice(int peer, std::uint64_t id) {
  if (const auto open = channels_.find(id);
      open != channels_.end() && open->second->peer() == peer) {
    Channel& channel = *open->second;
    channel.remote().has_closed = true;
    if (!channel.is_closed()) {
      channel.close(Error(WPL_ERR_PEER_LOST, "the other end has destroyed the channel")
                        .about(lost_peer_of(peer, comm_.peer(peer).process)));
    }
  } else if (const auto left = closed_ends_.find(id);
             left != closed_ends_.end() && left->second.peer == peer) {
    closed_ends_.erase(left);
    drop_messages(peer, id);
  }
}

// ---- Serving -----------------------------------------------------------------------------------

bool Channels::poll() {
  bool has_rung = false;
  for (Mlx5Channel* channel : by_nic_) {
    has_rung |= channel->nic().relay_doorbell();
  }
  if (has_rung) {
    comm_.hooks().find<Port>()->keep_spin_window();
  }
  if (watched_.empty()) {
    return has_rung;
  }
  const Clock::time_point now = Clock::now();
  return std::erase_if(watched_, [&](Channel* each) { return each->poll(now); }) != 0 || has_rung;
}

// The other end's NIC may have seen nothing, so it is told that this one has closed.
bool Channels::close_failed_nic_ends() {
  bool any = false;
  for (Mlx5Channel* channel : by_nic_) {
    if (const std::optional<Error> failure = channel->nic().failure()) {
      comm_.hooks().find<Port>()->failures().note_nic_failure(*failure);
      channel->close(*failure);
      post(channel->peer(), kCloseNoticeTag, channel->remote().id);
      any = true;
    }
  }
  return any;
}

bool Channels::tend(Clock::time_point /*now*/) {
  bool active = false;
  while (!comm_.aborted()) {
    const IncomingMessage* const notice =
        comm_.receiver().find(kChannelSpace, WPL_ANY_SOURCE, kCloseNoticeTag);
    if (notice == nullptr) {
      break;
    }
    start_control_message({.peer = notice->source,
                           .tag = kCloseNoticeTag,
                           .buffer = {nullptr, sizeof(std::uint64_t), kHost, {}}},
                          {.brings_notice = true});
  }
  for (auto message = control_messages_.begin(); message != control_messages_.end();) {
    if (!message->request->ended()) {
      ++message;
      continue;
    }
    if (message->brings_notice) {
      on_notice(message->request->peer, message->word);
      active = true;
    }
    comm_.requests().release(*message->request);
    message = control_messages_.erase(message);
  }
  // Notices come first, since one explains why a remote QP does not answer.
  active |= close_failed_nic_ends();
  try {
    if (!watched_.empty()) {
      comm_.hooks().find<Port>()->job_queue().check();
    }
  } catch (const Error& failure) {
    for (Channel* channel : watched_) {
      channel->fail_host_firing(failure);
    }
    active = true;
  }
  return active;
}

// This runs before Port::on_peer_lost tells the GPU, so the NIC stops before any wait fails.
void Channels::on_peer_lost(int peer) noexcept {
  for (const auto& [id, channel] : channels_) {
    if (const std::optional<Error>& loss = comm_.peer(peer).loss; loss && channel->peer() == peer) {
      channel->stop_nic(*loss);
    }
  }
  try {
    if (!comm_.aborted()) {
      lost_at_.emplace(peer, Clock::now());
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): destroying then waits longer.
  }
}

// A receive that the host has fired must see the abort, and take back its credit.
void Channels::close() noexcept {
  while (!watched_.empty()) {
    const Comm::Lock comm_lock(comm_);
    comm_.poll_hooks();
    comm_.tend(Clock::now(), false);
    std::this_thread::yield();
  }
  if (Port* const port = comm_.hooks().find<Port>(); port != nullptr && !channels_.empty()) {
    port->note_channels_at_closing();
  }
  std::vector<MappedChannel*> written;
  try {
    for (const auto& [id, channel] : channels_) {
      if (channel->is_written_by_peer()) {
        written.push_back(static_cast<MappedChannel*>(channel.get()));
      }
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the comm must close.
  }
  if (!written.empty()) {
    comm_.hooks().find<Port>()->close();
    shut_out_senders(written);
  }
}

Duration Channels::longest_sleep(Clock::time_point /*now*/) const noexcept {
  constexpr Duration kFiringSleep{100};                          // A kernel's end wakes nobody.
  constexpr Duration kNicSleep = std::chrono::milliseconds(10);  // Nor does an error CQE.
  if (!watched_.empty()) {
    return kFiringSleep;
  }
  return by_nic_.empty() ? kForever : kNicSleep;
}

}  // namespace wpl
