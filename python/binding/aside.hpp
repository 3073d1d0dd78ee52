// Some calls of the library wait, and cannot be resumed after a timeout. They run on a thread of
// their own, so that the caller's can handle signals.
#pragma once

#include <warpline/warpline.h>

#include <functional>
#include <memory>

namespace binding {

class Aside {
 public:
  /// `call` runs without the GIL, with the calling thread's GPU. It may outlive this object.
  explicit Aside(std::function<wpl_status()> call);

  /// Throws the call's failure, or what a signal handler raises.
  void wait() const;

  /// Waits whatever happens.
  void join() const;

  /// True if the call has returned.
  [[nodiscard]] bool wait_for_a_slice() const;

 private:
  struct Outcome;

  std::shared_ptr<Outcome> outcome_;
};

}  // namespace binding
