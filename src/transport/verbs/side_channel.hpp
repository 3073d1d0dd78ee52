#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "sys/fd.hpp"
#include "transport/verbs/wire.hpp"

namespace wpl::verbs {

/// The TCP connection beside a peer's queue pairs. It connects them, and it tells of the peer's
/// death, which an idle queue pair never would. It never blocks.
class SideChannel {
 public:
  SideChannel(int peer, Fd socket) : peer_(peer), socket_(std::move(socket)) {}
  SideChannel(const SideChannel&) = delete;
  SideChannel& operator=(const SideChannel&) = delete;
  ~SideChannel();

  [[nodiscard]] const Fd& socket() const noexcept { return socket_; }

  void send(Note::Kind kind, std::uint32_t epoch, const PairAddress& address = {});

  /// `why` completes the sentence "rank 3 ...".
  void send_farewell(std::string_view why) noexcept;

  /// False if some notes still wait for room in the socket.
  bool try_flush() noexcept;

  /// The next note, if it has come. Once the peer has left, throws an Error that says how.
  [[nodiscard]] std::optional<Note> receive();

 private:
  [[nodiscard]] bool try_fill(std::size_t bytes);

  const int peer_;
  Fd socket_;
  std::vector<std::byte> unsent_;
  std::array<std::byte, sizeof(Note) + kLongestFarewellBytes> received_{};
  std::size_t received_bytes_ = 0;
};

}  // namespace wpl::verbs
