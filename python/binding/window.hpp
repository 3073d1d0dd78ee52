#pragma once

#include "comm_part.hpp"

namespace binding {

struct Window : CommPart<wpl_window, wpl_window_destroy> {
  Window(Comm& comm, wpl_window* handle, nb::object region)
      : CommPart(comm, handle, "window", std::move(region)) {}
};

struct Signal {
  /// Returns the window that has the word, for an operation on `own`.
  [[nodiscard]] Window& window_or(Window& own) const {
    return window.is_valid() ? nb::cast<Window&>(window) : own;
  }

  /// `described` is a wpl_access_options or a wpl_operation.
  void add_to(auto& described, wpl_window* handle) const {
    described.signal_window = handle;
    described.signal_offset = offset;
    described.signal_value = value;
    described.signal_op = swap ? WPL_ATOMIC_SWAP : WPL_ATOMIC_ADD;
  }

  std::uint64_t offset;
  std::uint64_t value;
  bool swap;
  nb::object window;  ///< Null for the operation's own.
};

}  // namespace binding
