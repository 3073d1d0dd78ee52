#pragma once

#include "transport/chore.hpp"

namespace wpl {

class Comm;

/// Hands a comm to the progress thread whenever its owner has left it, so that peers' one-sided
/// operations are served during a long computation. Nothing announces that the owner has left, so
/// it looks: every millisecond while peers make requests, and less often while they do not.
class Steward final : private Chore {
 public:
  explicit Steward(Comm& comm) : comm_(comm) {}

  /// From any thread. Throws if the progress thread cannot be started.
  void start();
  void stop() noexcept;

 private:
  Duration run(bool events, std::vector<pollfd>& fds) override;

  Comm& comm_;
  Duration period_{};
  Deadline next_look_{Duration::zero()};
  std::uint64_t served_ = 0;
};

}  // namespace wpl
