#include "transport/verbs/side_channel.hpp"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "transport/switchboard.hpp"

namespace wpl::verbs {

SideChannel::~SideChannel() {
  ::shutdown(socket_.get(), SHUT_RDWR);  // A forked child may hold it open.
}

void SideChannel::send(Note::Kind kind, std::uint32_t epoch, const PairAddress& address) {
  const Note note{kind, 0, 0, epoch, address};
  unsent_.insert(unsent_.end(), bytes_of(note).begin(), bytes_of(note).end());
  try_flush();
}

void SideChannel::send_farewell(std::string_view why) noexcept {
  why = why.substr(0, kLongestFarewellBytes);
  const Note note{Note::Kind::kFarewell, 0, static_cast<std::uint16_t>(why.size()), 0, {}};
  decltype(received_) whole;
  std::memcpy(whole.data(), &note, sizeof note);
  why.copy(reinterpret_cast<char*>(whole.data() + sizeof note), why.size());
  if (try_flush()) {
    ::send(socket_.get(), whole.data(), sizeof note + why.size(), MSG_NOSIGNAL);
  }
}

bool SideChannel::try_flush() noexcept {
  if (unsent_.empty()) {
    return true;
  }
  const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(unsent_.begin(), unsent_.begin() + sent);
  } else if (errno != EAGAIN && errno != EINTR && errno != ENOBUFS) {
    unsent_.clear();
    ::shutdown(socket_.get(), SHUT_RDWR);  // So that receive() finds the end, and reports it.
  }
  return unsent_.empty();
}

bool SideChannel::try_fill(std::size_t bytes) {
  if (received_bytes_ >= bytes) {
    return true;
  }
  const ssize_t got =
      ::recv(socket_.get(), received_.data() + received_bytes_, bytes - received_bytes_, 0);
  if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) {
    throw connection_ended(peer_, got == 0 ? 0 : errno);
  }
  received_bytes_ += got > 0 ? static_cast<std::size_t>(got) : 0;
  return received_bytes_ == bytes;
}

std::optional<Note> SideChannel::receive() {
  if (!try_fill(sizeof(Note))) {
    return std::nullopt;
  }
  Note note{};
  std::memcpy(&note, received_.data(), sizeof note);
  if (note.kind > Note::Kind::kFarewell || note.text_bytes > kLongestFarewellBytes) {
    throw Error(WPL_ERR_PROTOCOL, "rank {} sent a malformed note", peer_);
  }
  if (note.kind != Note::Kind::kFarewell) {
    received_bytes_ = 0;
    return note;
  }
  if (!try_fill(sizeof note + note.text_bytes)) {
    return std::nullopt;
  }
  throw Error(
      WPL_ERR_PEER_LOST, "rank {} {}", peer_,
      std::string_view(reinterpret_cast<const char*>(&received_[sizeof note]), note.text_bytes));
}

}  // namespace wpl::verbs
