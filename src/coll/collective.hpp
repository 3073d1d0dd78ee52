#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "core/comm.hpp"

namespace wpl {

/// The messages of one collective call, which share a tag and a deadline. Whatever is still in
/// flight when it is destroyed is withdrawn. The caller holds no Pass.
class Collective {
 public:
  /// A negative timeout means the comm's WARPLINE_TIMEOUT.
  Collective(Comm& comm, Duration timeout);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  ~Collective();

  /// How a message ended.
  struct Outcome {
    std::uint64_t message_bytes = 0;
    std::optional<Error> failure;
  };

  /// Each returns a number for wait(). A message that cannot be started has failed by then.
  std::size_t send(int dest, Buffer buffer) { return start(true, dest, std::move(buffer)); }
  std::size_t receive(int source, Buffer buffer) { return start(false, source, std::move(buffer)); }

  [[nodiscard]] Outcome wait(std::size_t message);

 private:
  struct Message {
    Request* request = nullptr;
    Outcome outcome;
  };

  std::size_t start(bool is_send, int peer, Buffer buffer);
  void release(Message& message) noexcept;

  Comm& comm_;
  Deadline deadline_;
  std::uint64_t tag_;
  const int exceptions_ = std::uncaught_exceptions();  ///< One more, and the collective has failed.
  std::vector<Message> messages_;
};

}  // namespace wpl
