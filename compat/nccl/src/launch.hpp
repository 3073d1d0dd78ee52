// Hands checked calls to Warpline. Everything here throws Error.
#pragma once

#include <vector>

#include "handle.hpp"

namespace warpline::nccl {

struct CollectiveCall {
  wpl_collective description;  ///< Its `factor` is set at the launch.
  Factor factor;
  std::size_t part_bytes;
  wpl_stream stream;
};

/// Enqueues one collective, with no batch.
void launch(Comm& comm, CollectiveCall& call);

/// The calls that are to start together. It keeps its memory from one launch to the next.
class Batch {
 public:
  void add(Handle& handle, const CollectiveCall& call) { collectives_.push_back({&handle, call}); }
  void add(Handle& handle, const wpl_operation& message, wpl_stream stream) {
    messages_.push_back({&handle, message, stream});
  }

  /// Leaves the batch empty, even if it throws.
  void launch();
  void clear() noexcept;

 private:
  struct Collective {
    Handle* handle;
    CollectiveCall call;
  };

  struct Message {
    Handle* handle;
    wpl_operation operation;
    wpl_stream stream;
    bool is_absorbed = false;  ///< An earlier message has become a copy that stands for both.
  };

  [[nodiscard]] Comm& pinned(Handle& handle);
  void pair_with_own(Message& first, const Comm& comm);
  void enqueue();

  std::vector<Collective> collectives_;
  std::vector<Message> messages_;
  std::vector<Handle::Pin> pins_;
  std::vector<wpl_batch_entry> entries_;
};

}  // namespace warpline::nccl
