// Warpline's C++20 interface for operations that the GPU starts: streams, groups, batches and
// channels.
// Buffer lifetimes and thread rules are those of the C function that each member names.
#pragma once

#include <variant>
#include <vector>
#include <warpline/window.hpp>

namespace warpline {

using Selection = wpl_selection;
using DeviceCompletion = wpl_device_completion;

/// For a kernel to take as a device::Port.
inline wpl_device_port device_handle(Comm& comm) {
  wpl_device_port handle;
  detail::check(wpl_port_device_handle(comm.handle(), WPL_DEVICE_VERSION, &handle));
  return handle;
}

/// For a kernel to take as a device::Window.
inline wpl_device_window device_handle(Window& window) {
  wpl_device_window handle;
  detail::check(wpl_window_device_handle(window.handle(), WPL_DEVICE_VERSION, &handle));
  return handle;
}

/// One end of a channel, to be made. See wpl_channel_options.
class End {
 public:
  static End send(ConstBuffer buffer, int dest, Tag tag = 0) {
    return {WPL_CHANNEL_SEND, buffer, dest, tag};
  }
  static End recv(Buffer buffer, int source, Tag tag = 0) {
    return {WPL_CHANNEL_RECV, buffer, source, tag};
  }

  /// Lets the GPU choose what is sent. It only views the list.
  [[nodiscard]] End selecting(unsigned max_slices, std::span<const Piece> more_buffers = {}) const {
    End end = *this;
    end.options_.max_slices = max_slices;
    end.options_.more_buffers = more_buffers.data();
    end.options_.more_buffer_count = more_buffers.size();
    return end;
  }

  /// See WPL_CHANNEL_UNPAIRED.
  [[nodiscard]] End unpaired() const {
    End end = *this;
    end.options_.flags |= WPL_CHANNEL_UNPAIRED;
    return end;
  }

 private:
  friend class Channel;

  template <class Void>
  End(std::uint64_t flags, BasicBuffer<Void> buffer, int peer, Tag tag) {
    const Piece whole = detail::Inside::one_range(buffer);
    options_ = {sizeof options_, flags, tag, peer, 0, whole.data, whole.bytes, nullptr, 0};
  }

  wpl_channel_options options_;
};

/// Declare it after its comm and its buffers, so that it goes first.
class [[nodiscard]] Channel {
 public:
  /// Waits for the other end.
  Channel(Comm& comm, const End& end, Timeout timeout = {})
      : Channel(std::move(create(comm, {&end, 1}, timeout).front())) {}

  /// wpl_channels_create.
  static std::vector<Channel> create(Comm& comm, std::span<const End> ends, Timeout timeout = {}) {
    std::vector<wpl_channel_options> options;
    for (const End& end : ends) {
      options.push_back(end.options_);
    }
    std::vector<wpl_channel*> handles(ends.size());
    std::vector<Channel> made;
    made.reserve(ends.size());
    detail::check(wpl_channels_create(comm.handle(), options.data(), options.size(),
                                      detail::microseconds(timeout), handles.data()));
    for (wpl_channel* handle : handles) {
      made.push_back(Channel(handle));
    }
    return made;
  }

  /// wpl_channel_start.
  Request start() {
    Request request;
    detail::check(wpl_channel_start(handle(), nullptr, &detail::Inside::handle_of(request)));
    return request;
  }

  /// Starts a firing whose completion, with `cookie`, goes to `queue`.
  void start(Queue& queue, void* cookie) {
    wpl_op_options options{};
    options.struct_bytes = sizeof options;
    options.queue = queue.handle();
    options.cookie = cookie;
    detail::check(wpl_channel_start(handle(), &options, nullptr));
  }

  Completion fire(Timeout timeout = {}) { return start().wait(timeout); }

  /// wpl_channel_path_query.
  [[nodiscard]] PathInfo query_path() const {
    wpl_path_info info{};
    info.struct_bytes = sizeof info;
    detail::check(wpl_channel_path_query(handle(), &info));
    return {info.path, info.is_fallback != 0, info.rejected, info.assumed};
  }

  [[nodiscard]] wpl_channel* handle() const noexcept { return handle_.get(); }

 private:
  explicit Channel(wpl_channel* handle) : handle_(handle) {}

  std::unique_ptr<wpl_channel, detail::Deleter<wpl_channel_destroy>> handle_;
};

/// For a kernel to take as a device::Channel.
inline wpl_device_channel device_handle(Channel& channel) {
  wpl_device_channel handle;
  detail::check(wpl_channel_device_handle(channel.handle(), WPL_DEVICE_VERSION, &handle));
  return handle;
}

/// See wpl_operation.
struct StreamOptions {
  DeviceCompletion* completion = nullptr;
  Timeout timeout = {};
  std::optional<Signal> signal = {};             ///< For a put or a get.
  const Selection* selection = nullptr;          ///< For a channel.
  Comparison comparison = Comparison::kAtLeast;  ///< For a wait for a word.
  unsigned max_sms = 0;                          ///< The default is WARPLINE_MAX_SMS.
};

namespace detail {

/// The operations that a Stream enqueues and a Group or a Batch collects.
template <class Target>
class Operations {
 public:
  Target& send(ConstBuffer buffer, int dest, Tag tag = 0, const StreamOptions& options = {}) {
    return add(WPL_VERB_SEND, Inside::one_range(buffer), dest, tag, options);
  }
  Target& recv(Buffer buffer, int source, Tag tag = 0, const StreamOptions& options = {}) {
    return add(WPL_VERB_RECV, Inside::one_range(buffer), source, tag, options);
  }
  Target& put(const Window& window, ConstBuffer buffer, int rank, std::uint64_t offset,
              const StreamOptions& options = {}) {
    return add(WPL_VERB_PUT, Inside::one_range(buffer), rank, 0, options, &window, offset);
  }
  Target& get(const Window& window, Buffer buffer, int rank, std::uint64_t offset,
              const StreamOptions& options = {}) {
    return add(WPL_VERB_GET, Inside::one_range(buffer), rank, 0, options, &window, offset);
  }
  Target& signal(const Window& window, int rank, const Signal& signal, StreamOptions options = {}) {
    options.signal = signal;
    return add(WPL_VERB_SIGNAL, {}, rank, 0, options, &window);
  }
  Target& wait_word(const std::uint64_t* word, std::uint64_t value, int source = kAnySource,
                    const StreamOptions& options = {}) {
    wpl_operation operation = lower(WPL_VERB_WAIT_WORD, options, nullptr);
    operation.data = const_cast<std::uint64_t*>(word);
    operation.peer = source;
    operation.value = value;
    return add(operation);
  }
  Target& fire(const Channel& channel, const StreamOptions& options = {}) {
    wpl_operation operation = lower(WPL_VERB_FIRE, options, nullptr);
    operation.channel = channel.handle();
    return add(operation);
  }

 private:
  static wpl_operation lower(wpl_verb verb, const StreamOptions& options, const Window* window) {
    wpl_operation operation{};
    operation.struct_bytes = sizeof operation;
    operation.verb = verb;
    operation.completion = options.completion;
    operation.timeout_us = options.timeout ? microseconds(options.timeout, 1) : 0;
    operation.max_sms = options.max_sms;
    operation.selection = options.selection;
    operation.comparison = static_cast<wpl_comparison>(options.comparison);
    if (const std::optional<Signal>& signal = options.signal) {
      const Window* const signalled = signal->window != nullptr ? signal->window : window;
      operation.signal_window = signalled != nullptr ? signalled->handle() : nullptr;
      operation.signal_offset = signal->offset;
      operation.signal_value = signal->value;
      operation.signal_op = signal->swap ? WPL_ATOMIC_SWAP : WPL_ATOMIC_ADD;
    }
    return operation;
  }

  Target& add(wpl_verb verb, Piece buffer, int peer, Tag tag, const StreamOptions& options,
              const Window* window = nullptr, std::uint64_t offset = 0) {
    wpl_operation operation = lower(verb, options, window);
    operation.peer = peer;
    operation.tag = tag;
    operation.data = buffer.data;
    operation.bytes = buffer.bytes;
    operation.window = window != nullptr && verb != WPL_VERB_SIGNAL ? window->handle() : nullptr;
    operation.offset = offset;
    return add(operation);
  }

  Target& add(const wpl_operation& operation) {
    static_cast<Target*>(this)->take(operation);
    return *static_cast<Target*>(this);
  }
};

}  // namespace detail

/// A comm and a CUDA stream, of which it owns neither. Each member is one wpl_enqueue.
class Stream : public detail::Operations<Stream> {
 public:
  Stream(Comm& comm, wpl_stream stream) : comm_(comm.handle()), stream_(stream) {}

  /// wpl_enqueue_wait.
  Stream& wait(Request request, Timeout timeout = {}) {
    detail::check(wpl_enqueue_wait(&detail::Inside::handle_of(request),
                                   detail::microseconds(timeout), stream_));
    return *this;
  }

  /// wpl_collective_enqueue.
  Stream& run(const wpl_collective& collective, const CollectiveOptions& options = {}) {
    const wpl_collective whole = detail::with(collective, options);
    detail::check(wpl_collective_enqueue(comm_, &whole, stream_));
    return *this;
  }

 private:
  friend class detail::Operations<Stream>;
  void take(const wpl_operation& operation) {
    detail::check(wpl_enqueue(comm_, &operation, stream_));
  }

  wpl_comm* comm_;
  wpl_stream stream_;
};

/// Operations that start together. Add them all, and then enqueue it as often as needed. Declare it
/// after its comm, so that it goes first.
class Group : public detail::Operations<Group> {
 public:
  explicit Group(Comm& comm) : comm_(comm.handle()) {}

  /// wpl_group_create, which the first enqueue or start does otherwise.
  Group& prepare() {
    if (!handle_) {
      wpl_group* group = nullptr;
      detail::check(wpl_group_create(comm_, operations_.data(), operations_.size(), &group));
      handle_.reset(group);
    }
    return *this;
  }

  /// These three are wpl_group_enqueue. The first is the other two in one launch.
  void enqueue(wpl_stream stream) { run(WPL_GROUP_START | WPL_GROUP_WAIT, stream); }
  void start(wpl_stream stream) { run(WPL_GROUP_START, stream); }
  void wait(wpl_stream stream) { run(WPL_GROUP_WAIT, stream); }

 private:
  friend class detail::Operations<Group>;

  void take(const wpl_operation& operation) {
    if (handle_) {
      throw Error(WPL_ERR_INVALID, "a group takes no more operations once it is prepared");
    }
    operations_.push_back(operation);
  }

  void run(std::uint64_t phases, wpl_stream stream) {
    detail::check(wpl_group_enqueue(prepare().handle_.get(), phases, stream));
  }

  wpl_comm* comm_;
  std::vector<wpl_operation> operations_;
  std::unique_ptr<wpl_group, detail::Deleter<wpl_group_destroy>> handle_;
};

/// Operations and collectives that start together, once. It owns no comm and no stream, and holds
/// nothing of the library's, so it may go as soon as it is enqueued.
class Batch : public detail::Operations<Batch> {
 public:
  Batch(Comm& comm, wpl_stream stream) : comm_(comm.handle()), stream_(stream) {}

  /// Names the comm and the stream of the entries that follow.
  Batch& on(Comm& comm, wpl_stream stream) {
    comm_ = comm.handle();
    stream_ = stream;
    return *this;
  }

  /// The collective's lists in host memory, and its factor, are read by enqueue().
  Batch& run(const wpl_collective& collective, const CollectiveOptions& options = {}) {
    items_.push_back({comm_, stream_, detail::with(collective, options)});
    return *this;
  }

  /// wpl_enqueue_batch. The batch is then empty, even if this throws, and can be filled again.
  void enqueue() {
    entries_.clear();
    entries_.reserve(items_.size());
    for (const Item& item : items_) {
      entries_.push_back({sizeof(wpl_batch_entry), item.comm, item.stream,
                          std::get_if<wpl_operation>(&item.work),
                          std::get_if<wpl_collective>(&item.work), 0});
    }
    const wpl_status status = wpl_enqueue_batch(entries_.data(), entries_.size());
    items_.clear();
    detail::check(status);
  }

 private:
  friend class detail::Operations<Batch>;

  struct Item {
    wpl_comm* comm;
    wpl_stream stream;
    std::variant<wpl_operation, wpl_collective> work;
  };

  void take(const wpl_operation& operation) { items_.push_back({comm_, stream_, operation}); }

  wpl_comm* comm_;
  wpl_stream stream_;
  std::vector<Item> items_;
  std::vector<wpl_batch_entry> entries_;  ///< It is a member so that its memory is used again.
};

}  // namespace warpline
