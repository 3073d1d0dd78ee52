#pragma once

#include <list>
#include <memory>

#include "buffer.hpp"

namespace binding {

/// A transfer in flight, with all that must live until it ends.
struct Operation {
  /// Lets go of all but the result.
  void release() noexcept {
    input.release();
    output.release();
    lists.clear();
    owner.reset();
  }

  wpl_request* handle = nullptr;
  wpl_completion result{.status = WPL_OK, .peer = WPL_ANY_SOURCE, .tag = WPL_ANY_TAG, .path = ""};
  bool is_receive = false;

  /// For one that an event loop may await: where to say that it has ended.
  wpl_queue* queue = nullptr;
  void* cookie = nullptr;

  Buffer input;
  Buffer output;
  std::list<Buffer> lists;
  nb::object owner;  ///< Its windows or its channel.
};

}  // namespace binding
