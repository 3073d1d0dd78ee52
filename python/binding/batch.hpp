#pragma once

#include <memory>
#include <vector>

#include "stream_operation.hpp"

namespace binding {

/// The calls with `stream=` that one thread has made inside `with warpline.batch()`. The blocks
/// that it is in own it together, and the last to end finishes it.
class Batch {
 public:
  /// Returns null outside such a block.
  [[nodiscard]] static std::shared_ptr<Batch> of_thread();

  void add(Comm& comm, StreamOperation operation, const StreamCall& stream);
  void add(Comm& comm, std::shared_ptr<const wpl_collective> collective,
           std::unique_ptr<Operation> held, const StreamCall& stream);

  /// Notes a collective that was refused. It must fail in its place, and so the whole batch does.
  void add_refused(Comm& comm, const StreamCall& stream);

  /// Notes an exception that has left a block, after which nothing of the batch may be enqueued.
  void spoil() { is_spoiled_ = true; }

  /// Enqueues all the entries, or else fails the collectives in their places and raises.
  void finish();

  /// Fails each collective in its place.
  void forfeit();

 private:
  struct Entry {
    Comm* comm;
    nb::object comm_object;
    StreamCall stream;
    StreamOperation operation;  ///< Of a collective, only `held` is used.
    bool is_collective;
    std::shared_ptr<const wpl_collective> collective;
  };

  /// Returns the library's status. If it raises, the library has not been called.
  [[nodiscard]] wpl_status enqueue_all();
  void check_enqueued(wpl_status status) const;
  void hold_all();

  std::vector<Entry> entries_;
  bool is_spoiled_ = false;
};

}  // namespace binding
