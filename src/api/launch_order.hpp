// Gives operations a place in the order of a port's collectives, and waits for that order. The
// callers hold no comm lock, and everything here throws Error.
#pragma once

#include <mutex>

#include "gpu/port.hpp"

namespace wpl {

/// Has the stream's next kernel wait for the port's latest ordered launch. No other thread adds to
/// the order while this lives.
class OrderedLaunch {
 public:
  OrderedLaunch(Port& port, Stream stream);

  /// Makes the kernel that has been launched meanwhile the latest in the order.
  void finish(const LaunchCounter& counter);

 private:
  Port& port_;
  const Stream stream_;
  const std::lock_guard<std::mutex> lock_;
  LaunchOrder::GraphTail* const tail_;  ///< It is null unless the stream is being captured.
};

/// Has the port's later ordered launches wait for all that the stream has been given.
void put_in_order(Port& port, Stream stream);

/// Returns when every ordered launch has ended, the port has a failure, or the comm is aborted.
void await_ordered_launches(Port& port);

}  // namespace wpl
