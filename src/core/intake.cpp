#include "core/intake.hpp"

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"
#include "core/descriptions.hpp"
#include "core/receiver.hpp"

namespace wpl {
namespace {

/// What is read at a time from a stalled stream: short, since the sender may come back and its
/// stream is the faster way.
constexpr std::uint64_t kStalledSliceBytes = 256 * 1024;

}  // namespace

Intake::Intake(Parts& parts, Outbox& outbox, Receiver& receiver)
    : parts_(parts), outbox_(outbox), receiver_(receiver), sources_(parts.peers.size()) {}

// ---- Starting ----------------------------------------------------------------------------------

Intake::Inbound& Intake::create(Arrival& arrival, std::uint64_t room) {
  const std::uint64_t id = ++last_id_;
  Inbound& in = inbound_.try_emplace(inbound_.end(), id)->second;
  in.intake = this;
  in.id = id;
  in.arrival = &arrival;
  in.bytes = std::min(room, arrival.message_bytes());
  in.back = in.bytes;
  return in;
}

void Intake::start(Request& request, std::unique_ptr<Arrival> arrival) {
  request.set_stage(Stage::kReceiving);
  request.simple = false;
  Inbound& in = create(*arrival, request.buffer.bytes);
  in.owned = std::move(arrival);
  in.request = &request;
  request.transfer = in.id;
  begin(in);
}

void Intake::start_pull(Arrival& arrival) {
  std::vector<std::byte> pulled(arrival.message_bytes());
  Inbound& in = create(arrival, pulled.size());
  in.pulled = std::move(pulled);
  in.pull_buffer = {in.pulled.data(), in.bytes, kHost, {}};
  arrival.pull = in.id;
  begin(in);
}

// If the sender is streaming, the next thing that it hears of this offer stops or restarts it.
void Intake::stop_pull(Arrival& arrival) { erase(inbound_.at(std::exchange(arrival.pull, 0))); }

Mover* Intake::choose_mover(const Inbound& in) const {
  const Offer& offer = *in.arrival->offer;
  Mover* mover = parts_.mover(offer.mover, in.arrival->source);
  const int sender = in.arrival->source;
  if (mover == nullptr || !(in.request != nullptr ? mover->can_fill(sender, in.buffer(), in.bytes)
                                                  : mover->can_deliver(sender, kHost))) {
    return nullptr;
  }
  if (mover->traits.is_local) {
    return mover;
  }
  // A pull is short, and is often stopped, which would mean shutting the peer out.
  const bool worth = in.request != nullptr && in.bytes != 0 &&
                     (offer.direct != 0 ||
                      mover->cost(in.buffer(), in.bytes, Side::kDestination) != Mover::Cost::kMore);
  return worth ? mover : nullptr;
}

void Intake::begin(Inbound& in) {
  if (const std::optional<Offer>& offer = in.arrival->offer) {
    in.mover = choose_mover(in);
    if (in.mover != nullptr && !in.mover->traits.is_local) {
      begin_over_network(in);
      return;
    }
    const bool direct = offer->direct != 0 || parts_.settings.single_copy == Switch::kOn;
    if (in.bytes != 0 && (in.mover == nullptr || !direct)) {
      accept(in);
      return;
    }
  }
  list(in);
}

void Intake::begin_over_network(Inbound& in) {
  const int sender = in.arrival->source;
  const Accept accepted{in.id, in.bytes};
  std::vector<std::byte> invitation;
  try {
    in.claim = in.mover->claim(sender, in.buffer(), in.bytes, Side::kDestination);
    if (!in.awaits_write()) {
      list(in);
      return;
    }
    invitation.assign(bytes_of(accepted).begin(), bytes_of(accepted).end());
    describe_buffer(*in.mover, sender, in.buffer(), in.bytes, in.claim.get(), invitation);
  } catch (const Error& error) {
    give_up_mover(in, error);
    return;
  }
  in.streaming = true;
  outbox_.send(sender, kAccept, in.arrival->offer->id, invitation);
}

void Intake::accept(Inbound& in) {
  in.streaming = true;
  outbox_.send(in.arrival->source, kAccept, in.arrival->offer->id,
               bytes_of(Accept{in.id, in.bytes}));
}

void Intake::list(Inbound& in) noexcept {
  if (in.list != &to_advance_) {
    unlist(in);
    in.list = &to_advance_;
    to_advance_.push_back(in);
  }
  parts_.has_work = true;
}

void Intake::unlist(Inbound& in) noexcept {
  if (InboundList* list = std::exchange(in.list, nullptr)) {
    list->remove(in);
  }
}

bool Intake::read_stalled_streams() noexcept {
  bool found = false;
  for (auto& [id, in] : inbound_) {
    if (in.streaming && in.mover != nullptr && !in.claim && !in.has_all_bytes() &&
        !in.is_breaking_up()) {
      source(in).stalled = true;
      list(in);
      found = true;
    }
  }
  return found;
}

// ---- Moving bytes ------------------------------------------------------------------------------

bool Intake::pump() {
  bool active = false;
  // Ending one transfer can start or stop others, so no position in the list is kept across it.
  for (std::size_t turns = inbound_.size(); turns != 0 && !to_advance_.empty(); --turns) {
    Inbound& in = *to_advance_.front();
    unlist(in);
    const Step step = fetch(in);
    active |= end_if_ready(in) || step != Step::kNothing;
    if (step == Step::kLong) {
      break;
    }
  }
  return active;
}

Intake::Step Intake::fetch(Inbound& in) {
  if (in.is_breaking_up() || in.has_all_bytes() || in.reading_from) {
    return Step::kNothing;
  }
  if (in.arrival->offer) {
    const bool wanted = in.mover != nullptr && (!in.streaming || source(in).stalled);
    return wanted ? read(in) : Step::kNothing;
  }
  const std::uint64_t bytes = std::min<std::uint64_t>(block_bytes(in), in.bytes - in.front);
  if (!try_upload(in, std::span(in.arrival->payload).subspan(in.front, bytes))) {
    in.list = &source(in).awaiting_block;
    in.list->push_back(in);
    return Step::kNothing;
  }
  if (!in.has_all_bytes()) {
    list(in);
  }
  return Step::kSome;
}

Intake::Step Intake::read(Inbound& in) {
  const std::uint64_t slice = in.streaming ? kStalledSliceBytes : in.mover->traits.slice_bytes;
  const std::uint64_t from = in.back - std::min(slice, in.back - in.front);
  try {
    plan_moves(*in.mover, std::span(in.arrival->payload).subspan(sizeof(Offer)), in.buffer(), from,
               in.back, moves_);
    if (!in.mover->move(in.arrival->source, in.buffer().device, moves_, in.claim.get(), in)) {
      in.reading_from = from;
      return Step::kSome;
    }
  } catch (const Error& error) {
    give_up_mover(in, error);
    return Step::kSome;
  }
  in.back = from;
  if (!in.has_all_bytes()) {
    in.list = &to_advance_;
    to_advance_.push_front(in);  // Messages are best finished in order.
  }
  return Step::kLong;
}

void Intake::give_up_mover(Inbound& in, const Error& why) {
  if (why.status() != WPL_ERR_CANCELLED && !std::exchange(source(in).warned, true)) {
    parts_.log.warn("rank {}: a message from rank {} cannot go by {}: {}", parts_.rank,
                    in.arrival->source, in.mover->traits.path, why.what());
  }
  in.claim.reset();
  in.mover = nullptr;
  if (!in.streaming) {
    in.back = in.bytes;
    accept(in);
  }
}

void Intake::on_written(int peer, std::uint64_t id) {
  const auto found = inbound_.find(id);
  if (found == inbound_.end()) {
    return;  // It crossed our withdrawal.
  }
  Inbound& in = found->second;
  if (in.arrival->source != peer || !in.awaits_write()) {
    throw Error(WPL_ERR_PROTOCOL, "a write that we did not ask for");
  }
  in.streaming = false;
  in.back = 0;
  try {
    in.claim->settle();
  } catch (const Error& error) {
    in.failure = error;
  }
  end_if_ready(in);
}

std::span<std::byte> Intake::landing(int peer, std::uint64_t id) {
  const auto found = inbound_.find(id);
  if (found == inbound_.end()) {
    return {};
  }
  Inbound& in = found->second;
  if (in.arrival->source != peer || !in.streaming || in.is_breaking_up() || in.has_all_bytes()) {
    return {};
  }
  std::span<std::byte> room;
  if (in.buffer().device == kHost) {
    room = in.buffer().run_at(in.front);
  } else if (in.filling != nullptr) {
    room = {in.filling->data + in.filling->filled, in.filling->capacity - in.filling->filled};
  }
  return room.first(std::min(room.size(), in.bytes - in.front));
}

bool Intake::try_take_data(int peer, std::uint64_t id, std::span<const std::byte> data) {
  sources_[static_cast<std::size_t>(peer)].stalled = false;
  const auto found = inbound_.find(id);
  if (found == inbound_.end()) {
    return true;  // The stream had not yet heard that it was over.
  }
  Inbound& in = found->second;
  if (in.arrival->source != peer || !in.streaming) {
    throw Error(WPL_ERR_PROTOCOL, "data that we did not ask for");
  }
  if (in.is_breaking_up() || in.has_all_bytes()) {
    return true;
  }
  if (in.awaits_write()) {
    give_up_mover(in, Error(WPL_ERR_CANCELLED, "the sender gave up its write"));
  }
  if (data.size() > in.bytes - in.front) {
    throw Error(WPL_ERR_PROTOCOL, "more data than we asked for");
  }
  if (in.buffer().device == kHost) {
    if (data.data() != in.buffer().run_at(in.front).data()) {
      in.buffer().copy_in(in.front, data);
    }
    in.front += data.size();
  } else if (!try_upload(in, data)) {
    return false;
  }
  end_if_ready(in);
  return true;
}

bool Intake::try_upload(Inbound& in, std::span<const std::byte> data) {
  try {
    if (in.filling != nullptr && data.size() > in.filling->capacity - in.filling->filled) {
      flush_block(in);
    }
    if (in.filling == nullptr) {
      if (source(in).blocks == kBlocksInFlight) {
        return false;
      }
      in.filling = &parts_.staging.take(in.buffer().device, block_bytes(in));
      ++source(in).blocks;
    }
    if (std::byte* const to = in.filling->data + in.filling->filled; to != data.data()) {
      std::copy(data.begin(), data.end(), to);
    }
    in.filling->filled += static_cast<std::uint32_t>(data.size());
    in.front += data.size();
    if (in.has_all_bytes() || in.filling->filled == in.filling->capacity) {
      flush_block(in);
    }
  } catch (const Error& error) {
    in.failure = error;
  }
  return true;
}

void Intake::flush_block(Inbound& in) {
  Block& block = *in.filling;
  parts_.copier.add(block.device,
                    parts_.staging.copies(Staging::Direction::kToGpu, block, in.buffer(),
                                          in.front - block.filled),
                    in);
  parts_.has_work = true;
  in.uploading.push_back(block);
  in.filling = nullptr;
}

void Intake::give_back(Inbound& in, Block& block) noexcept {
  parts_.staging.give_back(block);
  --source(in).blocks;
  wake_for_block(source(in));
}

void Intake::wake_for_block(Source& from) noexcept {
  if (from.blocks < kBlocksInFlight && !from.awaiting_block.empty()) {
    list(*from.awaiting_block.front());
  }
}

void Intake::Inbound::complete(const Error* error) {
  if (claim && error != nullptr) {
    reading_from.reset();
    intake->give_up_mover(*this, *error);
    return;
  }
  if (reading_from) {
    back = *std::exchange(reading_from, std::nullopt);
  } else {
    intake->give_back(*this, *uploading.pop_front());
  }
  if (error != nullptr && !failure) {
    failure = *error;
  }
  if (!intake->end_if_ready(*this) && !has_all_bytes()) {
    intake->list(*this);
  }
}

// ---- Ending ------------------------------------------------------------------------------------

bool Intake::end_if_ready(Inbound& in) {
  if (in.claim && in.is_breaking_up()) {
    in.claim.reset();
    in.reading_from.reset();
  }
  if (in.reading_from || !in.uploading.empty()) {
    return false;
  }
  if (in.is_breaking_up()) {
    break_up(in);
    return true;
  }
  if (!in.has_all_bytes()) {
    return false;
  }
  // What we read is good only if the sender had not taken its buffer back. Until each withdrawal
  // that it has counted has reached us, this might be the one.
  const int sender = in.arrival->source;
  if (in.back != in.bytes && parts_.peer(sender).has_unheard_withdrawals(sender)) {
    list(in);
    return false;
  }
  deliver(in);
  return true;
}

void Intake::deliver(Inbound& in) {
  Arrival& arrival = *in.arrival;
  const int sender = arrival.source;
  const std::optional<Offer> offer = arrival.offer;
  const bool mostly_read = in.mover != nullptr && (!in.streaming || in.back < in.bytes / 2);
  const bool staged = arrival.was_on_gpu || in.buffer().device != kHost;
  const Done done{WPL_OK, mostly_read ? in.mover->traits.id : MoverId::kNone, staged, 0};
  Request* const request = in.request;
  std::unique_ptr<Arrival> owned = std::move(in.owned);
  if (request != nullptr) {
    const Link::Traits& link = parts_.peer(sender).link->traits;
    const char* streamed = staged ? link.staged_path : link.streamed_path;
    receiver_.set_result(*request, sender, arrival.tag, arrival.message_bytes(),
                         mostly_read ? in.mover->traits.path : streamed);
    request->transfer = 0;
  } else {
    arrival.payload = std::move(in.pulled);
    arrival.offer.reset();
    arrival.pull = 0;
  }
  erase(in);
  if (offer) {
    outbox_.send(sender, kDone, offer->id, bytes_of(done), request);
  } else {
    parts_.requests.finish(*request);
  }
  if (owned) {
    receiver_.consume(std::move(owned));
  }
}

// Only a match can break up: a pull is stopped by its Receiver, and has no copies that could fail.
void Intake::break_up(Inbound& in) {
  Request& request = *in.request;
  std::unique_ptr<Arrival> arrival = std::move(in.owned);
  const std::optional<Error> failure = in.failure;
  const bool voided = in.voided;
  const bool keep = in.keep_message && !voided;
  erase(in);
  request.transfer = 0;
  if (arrival->offer && keep) {
    outbox_.send(arrival->source, kAccept, arrival->offer->id, bytes_of(Accept{0, 0}));
  } else if (arrival->offer && !voided) {
    outbox_.send(arrival->source, kDone, arrival->offer->id,
                 bytes_of(Done{WPL_ERR_DEVICE, MoverId::kNone, 0, 0}));
  }
  if (failure) {
    parts_.requests.fail(request, *failure);
  } else {
    receiver_.repost(request);
  }
  if (keep) {
    receiver_.match_or_keep(std::move(arrival));
  } else {
    receiver_.consume(std::move(arrival));
  }
}

void Intake::erase(Inbound& in) noexcept {
  Source& from = source(in);
  unlist(in);
  if (in.filling != nullptr) {
    give_back(in, *in.filling);
  }
  wake_for_block(from);  // It may have been woken for a block that it never took.
  inbound_.erase(std::uint64_t{in.id});
}

void Intake::void_offer(int peer, std::uint64_t offer_id) {
  for (auto& [id, in] : inbound_) {
    if (in.arrival->source == peer && in.arrival->offer && in.arrival->offer->id == offer_id) {
      in.voided = true;
      end_if_ready(in);
      return;
    }
  }
}

void Intake::on_peer_lost(int peer) {
  for (auto& [id, in] : inbound_) {
    const bool streamed_whole = in.has_all_bytes() && in.back == in.bytes;
    if (in.arrival->source == peer && in.arrival->offer && (!streamed_whole || in.failure)) {
      in.voided = true;
      list(in);
    }
  }
}

void Intake::withdraw(const Request& request, const Error& why) {
  Inbound& in = inbound_.at(request.transfer);
  if (!in.failure) {
    in.failure = why;
    in.keep_message = true;
    in.voided |= in.arrival->offer && parts_.peer(in.arrival->source).loss;
    end_if_ready(in);
  }
}

std::string Intake::explain(const Request& request) const {
  const Inbound& in = inbound_.at(request.transfer);
  if (in.reading_from && in.claim) {
    return fmt::format("the NIC has not finished reading it from rank {}", in.arrival->source);
  }
  if (in.reading_from || !in.uploading.empty()) {
    return "a copy on the GPU has not finished";
  }
  return fmt::format(
      "{} of the {} from rank {} have come; the rest may need it to call the library",
      format_bytes(std::min(in.bytes, in.front + in.bytes - in.back)), format_bytes(in.bytes),
      in.arrival->source);
}

}  // namespace wpl
