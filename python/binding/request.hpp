#pragma once

#include "comm.hpp"
#include "status.hpp"

namespace binding {

/// An operation that has been started. If it is dropped while in flight, its comm takes it over.
class Request {
 public:
  /// `source` is the rank that the bytes come from, if the completion does not say so.
  Request(Comm& comm, std::unique_ptr<Operation> operation, std::optional<int> source = {});
  Request(Request&&) = default;
  Request& operator=(Request&&) = delete;
  ~Request();

  [[nodiscard]] Status wait(const SecondsArg& timeout);
  [[nodiscard]] std::optional<Status> test();
  [[nodiscard]] bool cancel(const SecondsArg& timeout);
  void ask_to_cancel();

  [[nodiscard]] nb::object comm() const { return comm_object_; }
  [[nodiscard]] bool is_waited_for() const { return is_in_library_; }
  [[nodiscard]] std::uintptr_t cookie() const {
    return reinterpret_cast<std::uintptr_t>(operation_->cookie);
  }

 private:
  /// Waits for up to `slice_us`, or only looks if that is 0. True if the operation has ended.
  bool step(std::int64_t slice_us);
  void wait_until_ended(nb::handle timeout);
  [[nodiscard]] Status outcome() const;

  Comm& comm_;
  nb::object comm_object_;
  std::unique_ptr<Operation> operation_;
  std::optional<int> source_;
  bool has_ended_;
  bool is_in_library_ = false;  ///< Only one thread at a time may give the handle to the library.
  bool wants_cancelling_ = false;
  std::string error_;  ///< Why it failed, or why the last slice timed out.
};

}  // namespace binding
