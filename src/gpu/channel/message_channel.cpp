#include "gpu/channel/message_channel.hpp"

#include "core/tag/matching_lock.hpp"

namespace wpl {

Request& MessageChannel::start_from_host() {
  // A paired end is in no tagged order, and a rank's messages to itself are never offloaded.
  const MatchingLock comm_lock(comm_, sends_, has_other_end_ ? comm_.rank() : peer_);
  const Piece& whole = buffers_.front();
  Buffer buffer{whole.data, whole.bytes, whole.allocation.device, {}};
  if (buffer.device != kHost) {
    buffer.pieces.push_back(whole);
  }
  return start_message(std::move(buffer));
}

Request& MessageChannel::start_message(Buffer buffer) {
  const Space space = has_other_end_ ? kChannelSpace : kUserSpace;
  const std::uint64_t tag = !has_other_end_ ? tag_ : sends_ ? remote_.id : id_;
  // What the other end sent before it closed can still be received.
  if (closed_ && (sends_ || closed_->status() == WPL_ERR_CANCELLED ||
                  comm_.receiver().find(space, peer_, tag) == nullptr)) {
    throw Error(*closed_);
  }
  Request& request = comm_.start(
      {.is_send = sends_, .space = space, .peer = peer_, .tag = tag, .buffer = std::move(buffer)});
  request.simple = false;
  request.channel = id_;
  request.shown_tag = has_other_end_ ? std::optional(tag_) : std::nullopt;
  if (request.ended()) {
    request.result.tag = request.shown_tag.value_or(request.result.tag);
  }
  return request;
}

}  // namespace wpl
