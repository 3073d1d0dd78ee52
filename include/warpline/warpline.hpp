// Warpline's C++20 interface: owners for the handles of warpline.h, with failures as exceptions.
// Buffer lifetimes and thread rules are those of the C function that each member names.
#pragma once

#include <warpline/warpline.h>

#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace warpline {

using Tag = std::uint64_t;
using Piece = wpl_piece;
using Completion = wpl_completion;
using Counter = wpl_counter;
using Setting = wpl_setting;

/// How long to wait; empty means no deadline.
using Timeout = std::optional<std::chrono::microseconds>;

inline constexpr int kAnySource = WPL_ANY_SOURCE;
inline constexpr Tag kAnyTag = WPL_ANY_TAG;
inline constexpr int kNoColor = WPL_NO_COLOR;

enum class Protocol : wpl_protocol {
  kAuto = WPL_PROTOCOL_AUTO,
  kInline = WPL_PROTOCOL_INLINE,
  kBuffered = WPL_PROTOCOL_BUFFERED,
  kDirect = WPL_PROTOCOL_DIRECT,
};

enum class Memory : wpl_memory { kAuto = WPL_MEMORY_AUTO, kHost = WPL_MEMORY_HOST };

/// What every member throws when the C function fails.
class Error : public std::runtime_error {
 public:
  Error(wpl_status status, const char* text) : std::runtime_error(text), status_(status) {}
  [[nodiscard]] wpl_status status() const noexcept { return status_; }

 private:
  wpl_status status_;
};

namespace detail {

[[noreturn, gnu::cold, gnu::noinline]] inline void raise(wpl_status status) {
  throw Error(status, wpl_last_error());
}

/// Throws on failure, and returns false for WPL_PENDING.
inline bool check(wpl_status status) {
  if (status < 0) {
    raise(status);
  }
  return status == WPL_OK;
}

/// A timeout that has already run out becomes `least_us`.
inline std::int64_t microseconds(Timeout timeout, std::int64_t least_us = 0) {
  if (!timeout) {
    return WPL_NO_TIMEOUT;
  }
  return timeout->count() < least_us ? least_us : timeout->count();
}

/// All that a query lists, though the list may grow between two calls.
template <class Entry, class Handle>
std::vector<Entry> list_all(wpl_status (*query)(Handle*, Entry*, std::size_t, std::size_t*),
                            Handle* handle) {
  std::vector<Entry> entries;
  std::size_t count = 0;
  do {
    entries.resize(count);
    check(query(handle, entries.data(), entries.size(), &count));
  } while (count != entries.size());
  return entries;
}

template <auto Destroy>
struct Deleter {
  void operator()(auto* handle) const noexcept { Destroy(handle); }
};

template <class Range>
concept Contiguous = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
    std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>;

struct Inside;

}  // namespace detail

/// A view of what to send or where to receive, in host or GPU memory: a pointer and a length in
/// bytes, a contiguous range such as a std::span or std::vector, or a contiguous range of Piece.
template <class Void>
class BasicBuffer {
 public:
  BasicBuffer() = default;
  BasicBuffer(Void* data, std::size_t bytes) : data_(data), bytes_(bytes) {}

  template <detail::Contiguous Range>
  requires std::same_as<std::ranges::range_value_t<Range>, Piece> BasicBuffer(Range&& pieces)
      : pieces_(std::ranges::data(pieces), std::ranges::size(pieces)) {}

  template <detail::Contiguous Range>
  requires(!std::same_as<std::ranges::range_value_t<Range>, Piece> &&
           std::convertible_to<decltype(std::ranges::data(std::declval<Range&>())), Void*>)
      BasicBuffer(Range&& range)
      : data_(std::ranges::data(range)),
        bytes_(std::ranges::size(range) * sizeof(std::ranges::range_value_t<Range>)) {}

 private:
  friend class Comm;
  friend class Region;
  friend class Window;
  friend struct detail::Inside;
  Void* data_ = nullptr;
  std::size_t bytes_ = 0;
  std::span<const Piece> pieces_;
};
using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

/// Owns an operation in flight, and must not outlive its comm. Destroying one that has not ended
/// abandons it (wpl_abandon), so that unwinding never leaves a buffer in use.
class [[nodiscard]] Request {
 public:
  Request() = default;
  Request(Request&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Request& operator=(Request&& other) noexcept {
    Request taken(std::move(other));
    std::swap(handle_, taken.handle_);
    return *this;
  }
  ~Request() {
    if (handle_ != nullptr) {
      wpl_abandon(handle_);
    }
  }

  /// False once a test or wait has seen it end, and for a send that ended at once.
  [[nodiscard]] bool active() const noexcept { return handle_ != nullptr; }

  /// wpl_test. Empty while the operation is in flight.
  std::optional<Completion> test() {
    Completion completion;
    return detail::check(wpl_test(&handle_, &completion)) ? std::optional(completion)
                                                          : std::nullopt;
  }

  /// wpl_wait. After a timeout the request is still active.
  Completion wait(Timeout timeout = {}) {
    Completion completion;
    detail::check(wpl_wait(&handle_, detail::microseconds(timeout), &completion));
    return completion;
  }

  /// wpl_cancel, then a wait. True if it was cancelled, false if it ended as usual.
  bool cancel(Timeout timeout = {}) {
    detail::check(wpl_cancel(handle_));
    const wpl_status status = wpl_wait(&handle_, detail::microseconds(timeout), nullptr);
    return status == WPL_ERR_CANCELLED || !detail::check(status);
  }

 private:
  friend class Comm;
  friend class Window;
  friend struct detail::Inside;
  wpl_request* handle_ = nullptr;
};

namespace detail {

/// For the library's other headers.
struct Inside {
  static wpl_request*& handle_of(Request& request) { return request.handle_; }

  template <class Void>
  static Piece one_range(const BasicBuffer<Void>& buffer) {
    if (!buffer.pieces_.empty()) {
      throw Error(WPL_ERR_INVALID, "this takes one range of memory, not a list of pieces");
    }
    return {const_cast<void*>(static_cast<const void*>(buffer.data_)), buffer.bytes_};
  }
};

inline wpl_request** handles(std::span<Request> requests) {
  static_assert(std::is_standard_layout_v<Request> && sizeof(Request) == sizeof(void*));
  return reinterpret_cast<wpl_request**>(requests.data());
}
}  // namespace detail

/// wpl_wait_all.
inline void wait_all(std::span<Request> requests, Timeout timeout = {}) {
  detail::check(wpl_wait_all(detail::handles(requests), requests.size(),
                             detail::microseconds(timeout), nullptr));
}

/// wpl_wait_any. The position is requests.size() if none was active.
inline std::pair<std::size_t, Completion> wait_any(std::span<Request> requests,
                                                   Timeout timeout = {}) {
  std::pair<std::size_t, Completion> ended;
  detail::check(wpl_wait_any(detail::handles(requests), requests.size(),
                             detail::microseconds(timeout), &ended.first, &ended.second));
  return ended;
}

/// Collects completions. Declare it before the comms that post to it, so that it outlives them.
class Queue {
 public:
  Queue() {
    wpl_queue* queue = nullptr;
    detail::check(wpl_queue_create(&queue));
    handle_.reset(queue);
  }

  /// wpl_queue_wait: the part of `space` that was filled, which is empty if the time ran out.
  /// A failed operation is reported in its completion, not thrown.
  std::span<Completion> wait(std::span<Completion> space, Timeout timeout = {}) {
    std::size_t count = 0;
    const wpl_status status =
        wpl_queue_wait(handle(), space.data(), space.size(), detail::microseconds(timeout), &count);
    if (status != WPL_ERR_TIMEOUT) {
      detail::check(status);
    }
    return space.first(count);
  }

  /// wpl_queue_fd.
  [[nodiscard]] int fd() {
    int fd = -1;
    detail::check(wpl_queue_fd(handle(), &fd));
    return fd;
  }

  [[nodiscard]] wpl_queue* handle() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<wpl_queue, detail::Deleter<wpl_queue_destroy>> handle_;
};

/// A process's devices and settings.
class Context {
 public:
  /// `settings` override the environment's: "eager_limit = 8K; log = warn".
  explicit Context(const std::string& settings = {}) {
    const wpl_context_options options{sizeof options, settings.c_str()};
    wpl_context* context = nullptr;
    detail::check(wpl_context_create(&options, &context));
    handle_.reset(context);
  }

  /// wpl_settings_query.
  [[nodiscard]] std::vector<Setting> settings() const {
    return detail::list_all(wpl_settings_query, handle());
  }

  [[nodiscard]] wpl_context* handle() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<wpl_context, detail::Deleter<wpl_context_destroy>> handle_;
};

namespace detail {
inline wpl_context* handle_of(const Context* context) {
  return context != nullptr ? context->handle() : nullptr;
}
}  // namespace detail

enum class Registration : wpl_registration {
  kNone = WPL_REGISTRATION_NONE,
  kPinned = WPL_REGISTRATION_PINNED,
  kOnDemand = WPL_REGISTRATION_ON_DEMAND,
  kDmaBuf = WPL_REGISTRATION_DMA_BUF,
  kPeerMemory = WPL_REGISTRATION_PEER_MEMORY,
};

enum class Gdrcopy : wpl_gdrcopy {
  kNone = WPL_GDRCOPY_NONE,
  kOwn = WPL_GDRCOPY_OWN,
  kCallers = WPL_GDRCOPY_CALLERS,
};

/// See wpl_region_options.
struct RegionOptions {
  const Context* context = nullptr;  ///< Null for the default context.
  bool read_only = false;
  bool on_demand = false;
  std::optional<int> dma_buf_fd = {};
  std::uint64_t dma_buf_offset = 0;
  const wpl_gdrcopy_mapping* gdrcopy_mapping = nullptr;
};

struct AllocateOptions {
  const Context* context = nullptr;  ///< Null for the default context.
  bool gpu = false;                  ///< See WPL_ALLOCATE_GPU.
};

using RegionKey = wpl_region_key;

/// Registered memory. Declare it after what owns the memory, so that it goes first.
class [[nodiscard]] Region {
 public:
  explicit Region(ConstBuffer memory, const RegionOptions& options = {}) {
    wpl_region_options how{};
    how.struct_bytes = sizeof how;
    how.flags |= options.read_only ? WPL_REGION_READ_ONLY : 0;
    how.flags |= options.on_demand ? WPL_REGION_ON_DEMAND : 0;
    how.flags |= options.dma_buf_fd ? WPL_REGION_DMA_BUF : 0;
    how.dma_buf_fd = options.dma_buf_fd.value_or(0);
    how.dma_buf_offset = options.dma_buf_offset;
    how.next = options.gdrcopy_mapping;
    wpl_region* region = nullptr;
    detail::check(wpl_region_create(detail::handle_of(options.context), start_of(memory),
                                    memory.bytes_, &how, &region));
    handle_.reset(region);
  }

  /// wpl_region_allocate.
  static Region allocate(std::size_t bytes, const AllocateOptions& options = {}) {
    void* data = nullptr;
    wpl_region* region = nullptr;
    detail::check(wpl_region_allocate(detail::handle_of(options.context), bytes,
                                      options.gpu ? WPL_ALLOCATE_GPU : 0, &data, &region));
    Region made(region);
    made.allocated_ = {static_cast<std::byte*>(data), bytes};
    return made;
  }

  /// The memory that allocate() gave. Empty for other regions.
  template <class Element = std::byte>
  [[nodiscard]] std::span<Element> allocated() const noexcept {
    return {reinterpret_cast<Element*>(allocated_.data()), allocated_.size() / sizeof(Element)};
  }

  /// wpl_region_create_whole_address_space.
  static Region whole_address_space(const Context* context = nullptr) {
    wpl_region* region = nullptr;
    detail::check(wpl_region_create_whole_address_space(detail::handle_of(context), &region));
    return Region(region);
  }

  void prefetch(ConstBuffer part) const {
    detail::check(wpl_region_prefetch(handle(), start_of(part), part.bytes_));
  }

  // See wpl_region_info.
  [[nodiscard]] Registration registration() const { return Registration{query().registration}; }
  [[nodiscard]] std::string nic() const { return query().nic; }
  [[nodiscard]] std::string reason() const { return query().reason; }
  [[nodiscard]] Gdrcopy gdrcopy() const { return Gdrcopy{query().gdrcopy}; }
  [[nodiscard]] std::string gdrcopy_reason() const { return query().gdrcopy_reason; }

  [[nodiscard]] wpl_region* handle() const noexcept { return handle_.get(); }

 private:
  explicit Region(wpl_region* region) : handle_(region) {}

  [[nodiscard]] wpl_region_info query() const {
    wpl_region_info info{};
    info.struct_bytes = sizeof info;
    detail::check(wpl_region_query(handle(), &info));
    return info;
  }

  static const void* start_of(ConstBuffer memory) {
    if (!memory.pieces_.empty()) {
      throw Error(WPL_ERR_INVALID, "a region is one range of memory, not a list of pieces");
    }
    return memory.data_;
  }

  std::unique_ptr<wpl_region, detail::Deleter<wpl_region_destroy>> handle_;
  std::span<std::byte> allocated_;
};

struct IdOptions {
  const Context* context = nullptr;  ///< Null for the default context.
  bool network = false;              ///< See WPL_ID_NETWORK.
};

struct CommOptions {
  const Context* context = nullptr;  ///< Null for the default context.
  bool thread_safe = false;
  Timeout timeout = {};  ///< For all ranks to join; empty for WARPLINE_START_TIMEOUT.
};

/// See wpl_op_options.
struct Options {
  Protocol protocol = Protocol::kAuto;
  Memory memory = Memory::kAuto;
  Timeout timeout = {};  ///< Blocking calls only.
};

enum class Receiver : wpl_receiver {
  kAlike = WPL_RECEIVER_ALIKE,
  kHost = WPL_RECEIVER_HOST,
  kGpu = WPL_RECEIVER_GPU,
};

/// See wpl_path_info.
struct PathInfo {
  std::string path;
  bool is_fallback = false;
  std::string rejected;
  std::string assumed;
};

enum class Comparison : wpl_comparison {
  kAtLeast = WPL_WORD_AT_LEAST,
  kEqual = WPL_WORD_EQUAL,
  kNotEqual = WPL_WORD_NOT_EQUAL,
};

/// See wpl_wait_word.
struct WordOptions {
  Comparison comparison = Comparison::kAtLeast;
  int source = kAnySource;
  Timeout timeout = {};
};

/// A group of ranks with a tag space of its own.
class Comm {
 public:
  /// Gathers `mine` from every rank into `all`, in rank order. It may throw.
  using Allgather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

  /// The ranks that the launcher started, or this process alone. Each call makes a new comm.
  static Comm world(const CommOptions& options = {}) { return {options, {}}; }

  /// wpl_comm_id_create: text for one rank to hand to the others.
  static std::string create_id(const IdOptions& options = {}) {
    wpl_comm_id id;
    detail::check(wpl_comm_id_create(detail::handle_of(options.context),
                                     options.network ? WPL_ID_NETWORK : 0, &id));
    return id.text;
  }

  static Comm from_id(const std::string& id, int rank, int size, const CommOptions& options = {}) {
    wpl_comm_options how{};
    how.rank = rank;
    how.size = size;
    how.id = id.c_str();
    return {options, how};
  }

  static Comm from_allgather(const Allgather& allgather, int rank, int size,
                             const CommOptions& options = {}) {
    struct Call {
      const Allgather& allgather;
      std::size_t ranks;
      std::exception_ptr failure;
    } call{allgather, static_cast<std::size_t>(size), nullptr};
    wpl_comm_options how{};
    how.rank = rank;
    how.size = size;
    how.allgather_user = &call;
    how.allgather = [](const void* mine, void* all, std::size_t bytes, void* user) {
      Call& current = *static_cast<Call*>(user);
      try {
        current.allgather({static_cast<const std::byte*>(mine), bytes},
                          {static_cast<std::byte*>(all), bytes * current.ranks});
        return 0;
      } catch (...) {
        current.failure = std::current_exception();
        return 1;
      }
    };
    try {
      return {options, how};
    } catch (const Error&) {
      if (call.failure) {
        std::rethrow_exception(call.failure);
      }
      throw;
    }
  }

  [[nodiscard]] int rank() const noexcept { return wpl_comm_rank(handle()); }
  [[nodiscard]] int size() const noexcept { return wpl_comm_size(handle()); }
  [[nodiscard]] wpl_comm* handle() const noexcept { return handle_.get(); }

  void send(ConstBuffer buffer, int dest, Tag tag = 0, const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options);
    detail::check(wpl_send(handle(), buffer.data_, buffer.bytes_, dest, tag, lowered.get()));
  }

  Completion recv(Buffer buffer, int source, Tag tag = 0, const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options);
    Completion completion;
    detail::check(
        wpl_recv(handle(), buffer.data_, buffer.bytes_, source, tag, lowered.get(), &completion));
    return completion;
  }

  Request isend(ConstBuffer buffer, int dest, Tag tag = 0, const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options);
    Request request;
    detail::check(wpl_isend(handle(), buffer.data_, buffer.bytes_, dest, tag, lowered.get(),
                            &request.handle_));
    return request;
  }

  Request irecv(Buffer buffer, int source, Tag tag = 0, const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options);
    Request request;
    detail::check(wpl_irecv(handle(), buffer.data_, buffer.bytes_, source, tag, lowered.get(),
                            &request.handle_));
    return request;
  }

  /// Starts a send whose completion, with `cookie`, goes to `queue`.
  void isend(ConstBuffer buffer, int dest, Tag tag, Queue& queue, void* cookie,
             const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options, queue.handle(), cookie);
    detail::check(
        wpl_isend(handle(), buffer.data_, buffer.bytes_, dest, tag, lowered.get(), nullptr));
  }

  /// Starts a receive whose completion, with `cookie`, goes to `queue`.
  void irecv(Buffer buffer, int source, Tag tag, Queue& queue, void* cookie,
             const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options, queue.handle(), cookie);
    detail::check(
        wpl_irecv(handle(), buffer.data_, buffer.bytes_, source, tag, lowered.get(), nullptr));
  }

  /// A temporary container would be gone before the send ends.
  template <detail::Contiguous Range>
  requires(!std::ranges::borrowed_range<Range> &&
           !std::same_as<std::ranges::range_value_t<Range>, Piece>) void isend(Range&& temporary,
                                                                               auto&&... rest) =
      delete;

  /// Waits for a matching message and describes it, without receiving it.
  Completion probe(int source, Tag tag, Timeout timeout = {}) {
    Completion completion;
    detail::check(wpl_probe(handle(), source, tag, detail::microseconds(timeout, 1), &completion));
    return completion;
  }

  /// Looks once for a matching message.
  std::optional<Completion> try_probe(int source, Tag tag) {
    Completion completion;
    return detail::check(wpl_probe(handle(), source, tag, 0, &completion))
               ? std::optional(completion)
               : std::nullopt;
  }

  /// wpl_path_query.
  [[nodiscard]] PathInfo query_path(ConstBuffer buffer, int dest, const Options& options = {},
                                    Receiver receiver = Receiver::kAlike) {
    wpl_path_info info{};
    info.struct_bytes = sizeof info;
    info.receiver = static_cast<wpl_receiver>(receiver);
    const Lowered lowered(buffer.pieces_, options);
    detail::check(
        wpl_path_query(handle(), buffer.data_, buffer.bytes_, dest, lowered.get(), &info));
    return {info.path, info.is_fallback != 0, info.rejected, info.assumed};
  }

  /// wpl_counters_query.
  [[nodiscard]] std::vector<Counter> counters() {
    return detail::list_all(wpl_counters_query, handle());
  }

  void barrier(const Options& options = {}) {
    detail::check(wpl_barrier(handle(), Lowered({}, options).get()));
  }

  /// wpl_collective_run. warpline/collectives.hpp has the functions that describe one.
  void run(wpl_collective collective, const Options& options = {}) {
    if (options.memory != Memory::kAuto) {
      collective.memory = static_cast<wpl_memory>(options.memory);
    }
    if (options.timeout) {
      collective.timeout_us = detail::microseconds(options.timeout, 1);
    }
    detail::check(wpl_collective_run(handle(), &collective));
  }

  /// wpl_collective_start.
  Request start(const wpl_collective& collective) {
    Request request;
    detail::check(wpl_collective_start(handle(), &collective, &request.handle_));
    return request;
  }

  /// Starts a collective whose completion, with `cookie`, goes to `queue`.
  void start(wpl_collective collective, Queue& queue, void* cookie) {
    collective.queue = queue.handle();
    collective.cookie = cookie;
    detail::check(wpl_collective_start(handle(), &collective, nullptr));
  }

  /// wpl_comm_split. Empty for kNoColor.
  [[nodiscard]] std::optional<Comm> split(int color, int key = 0, Timeout timeout = {}) {
    wpl_comm* part = nullptr;
    detail::check(wpl_comm_split(handle(), color, key, detail::microseconds(timeout), &part));
    return part != nullptr ? std::optional(Comm(part)) : std::nullopt;
  }

  /// wpl_region_key_create.
  [[nodiscard]] RegionKey key_of(const Region& region) {
    RegionKey key;
    detail::check(wpl_region_key_create(region.handle(), handle(), &key));
    return key;
  }

  /// wpl_wait_word. Returns the word's value.
  std::uint64_t wait_word(const std::uint64_t* word, std::uint64_t value,
                          const WordOptions& options = {}) {
    std::uint64_t seen = 0;
    detail::check(wpl_wait_word(handle(), word, static_cast<wpl_comparison>(options.comparison),
                                value, options.source, detail::microseconds(options.timeout, 1),
                                &seen));
    return seen;
  }

  /// wpl_comm_abort. Any thread may call it.
  void abort(const std::string& reason = {}) {
    detail::check(wpl_comm_abort(handle(), reason.c_str()));
  }

 private:
  /// Options in their C form; null when all are defaults, which is the library's fastest case.
  class Lowered {
   public:
    Lowered(std::span<const Piece> pieces, const Options& options, wpl_queue* queue = nullptr,
            void* cookie = nullptr) {
      if (!pieces.empty() || options.protocol != Protocol::kAuto ||
          options.memory != Memory::kAuto || options.timeout || queue != nullptr) {
        options_ = wpl_op_options{sizeof(wpl_op_options),
                                  static_cast<wpl_protocol>(options.protocol),
                                  static_cast<wpl_memory>(options.memory),
                                  pieces.empty() ? nullptr : pieces.data(),
                                  pieces.size(),
                                  options.timeout ? detail::microseconds(options.timeout, 1) : 0,
                                  queue,
                                  cookie};
        used_ = &options_;
      }
    }
    Lowered(const Lowered&) = delete;
    Lowered& operator=(const Lowered&) = delete;
    [[nodiscard]] const wpl_op_options* get() const { return used_; }

   private:
    wpl_op_options options_;
    const wpl_op_options* used_ = nullptr;
  };

  explicit Comm(wpl_comm* handle) : handle_(handle) {}

  Comm(const CommOptions& options, wpl_comm_options how) {
    how.struct_bytes = sizeof how;
    how.flags = options.thread_safe ? WPL_COMM_THREAD_SAFE : 0;
    how.timeout_us = options.timeout ? detail::microseconds(options.timeout, 1) : 0;
    wpl_comm* comm = nullptr;
    detail::check(wpl_comm_create(detail::handle_of(options.context), &how, &comm));
    handle_.reset(comm);
  }

  std::unique_ptr<wpl_comm, detail::Deleter<wpl_comm_destroy>> handle_;
};

using Extent = wpl_extent;

/// See wpl_layout. It only views the lists that it is given.
class Layout {
 public:
  /// Contiguous.
  Layout() = default;

  static Layout pages(std::span<const std::uint64_t> indices, std::uint64_t page_bytes,
                      std::uint64_t stride = 0) {
    return Layout(
        {sizeof(wpl_layout), indices.size(), page_bytes, stride, indices.data(), nullptr, 0, 0});
  }
  static Layout extents(std::span<const Extent> list) {
    return Layout({sizeof(wpl_layout), list.size(), 0, 0, nullptr, list.data(), 0, 0});
  }
  static Layout rows(std::size_t count, std::uint64_t row_bytes, std::uint64_t stride) {
    return Layout({sizeof(wpl_layout), count, row_bytes, stride, nullptr, nullptr, 0, 0});
  }

  /// One of those three, `count` times over.
  [[nodiscard]] Layout planes(std::size_t count, std::uint64_t stride) const {
    if (handle() == nullptr || layout_.planes != 0) {
      throw Error(WPL_ERR_INVALID, "planes() repeats pages, extents or rows, and only once");
    }
    wpl_layout repeated = layout_;
    repeated.count = count != 0 ? repeated.count : 0;
    repeated.planes = count;
    repeated.plane_stride = stride;
    return Layout(repeated);
  }

  /// Null if it is contiguous.
  [[nodiscard]] const wpl_layout* handle() const noexcept {
    return layout_.struct_bytes != 0 ? &layout_ : nullptr;
  }

 private:
  explicit Layout(const wpl_layout& layout) : layout_(layout) {}
  wpl_layout layout_{};
};

class Window;

/// A word that a put or a get changes once its bytes have landed.
struct Signal {
  std::uint64_t offset = 0;
  std::uint64_t value = 1;
  bool swap = false;               ///< Store the value instead of adding it.
  const Window* window = nullptr;  ///< Null for the operation's own.
};

/// See wpl_access_options.
struct AccessOptions {
  Layout local = {};
  Layout remote = {};
  std::optional<Signal> signal = {};
  Memory memory = Memory::kAuto;
  Queue* queue = nullptr;
  void* cookie = nullptr;
};

/// Other ranks' regions, to read and write. Declare it after its comm, so that it goes first.
class [[nodiscard]] Window {
 public:
  /// wpl_window_create, which every rank calls. `region` may be null.
  Window(Comm& comm, const Region* region, Timeout timeout = {}) {
    wpl_window* window = nullptr;
    detail::check(wpl_window_create(comm.handle(), region != nullptr ? region->handle() : nullptr,
                                    detail::microseconds(timeout), &window));
    handle_.reset(window);
  }

  /// wpl_window_from_key.
  Window(Comm& comm, const RegionKey& key) {
    wpl_window* window = nullptr;
    detail::check(wpl_window_from_key(comm.handle(), &key, &window));
    handle_.reset(window);
  }

  [[nodiscard]] std::uint64_t bytes(int rank) const noexcept {
    return wpl_window_bytes(handle(), rank);
  }
  [[nodiscard]] wpl_window* handle() const noexcept { return handle_.get(); }

  // These only start the operation. It has ended after a flush, or when its queue says so.

  void put(ConstBuffer buffer, int rank, std::uint64_t offset, const AccessOptions& options = {}) {
    start(wpl_put, buffer, rank, offset, options, nullptr);
  }
  void get(Buffer buffer, int rank, std::uint64_t offset, const AccessOptions& options = {}) {
    start(wpl_get, buffer, rank, offset, options, nullptr);
  }
  void add(std::uint64_t operand, int rank, std::uint64_t offset) {
    detail::check(
        wpl_atomic(handle(), WPL_ATOMIC_ADD, operand, 0, nullptr, rank, offset, nullptr, nullptr));
  }

  Request iput(ConstBuffer buffer, int rank, std::uint64_t offset,
               const AccessOptions& options = {}) {
    Request request;
    start(wpl_put, buffer, rank, offset, options, &request.handle_);
    return request;
  }
  Request iget(Buffer buffer, int rank, std::uint64_t offset, const AccessOptions& options = {}) {
    Request request;
    start(wpl_get, buffer, rank, offset, options, &request.handle_);
    return request;
  }

  /// A temporary container would be gone before the put ends.
  template <detail::Contiguous Range>
  requires(!std::ranges::borrowed_range<Range>) void put(
      Range&& temporary, int rank, std::uint64_t offset,
      const AccessOptions& options = {}) = delete;
  template <detail::Contiguous Range>
  requires(!std::ranges::borrowed_range<Range>) void iput(
      Range&& temporary, int rank, std::uint64_t offset,
      const AccessOptions& options = {}) = delete;

  // These wait, and return the word's old value.

  std::uint64_t fetch_add(std::uint64_t operand, int rank, std::uint64_t offset,
                          Timeout timeout = {}) {
    return fetch(WPL_ATOMIC_ADD, operand, 0, rank, offset, timeout);
  }
  std::uint64_t exchange(std::uint64_t value, int rank, std::uint64_t offset,
                         Timeout timeout = {}) {
    return fetch(WPL_ATOMIC_SWAP, value, 0, rank, offset, timeout);
  }
  std::uint64_t compare_exchange(std::uint64_t expected, std::uint64_t value, int rank,
                                 std::uint64_t offset, Timeout timeout = {}) {
    return fetch(WPL_ATOMIC_COMPARE_SWAP, value, expected, rank, offset, timeout);
  }

  /// wpl_window_path_query.
  [[nodiscard]] PathInfo query_put(ConstBuffer buffer, int rank, std::uint64_t offset,
                                   const AccessOptions& options = {}) {
    return query(WPL_DIRECTION_PUT, buffer, rank, offset, options);
  }
  [[nodiscard]] PathInfo query_get(Buffer buffer, int rank, std::uint64_t offset,
                                   const AccessOptions& options = {}) {
    return query(WPL_DIRECTION_GET, buffer, rank, offset, options);
  }

  /// wpl_flush.
  void flush(int rank, Timeout timeout = {}) {
    detail::check(wpl_flush(handle(), rank, detail::microseconds(timeout)));
  }
  void flush(Timeout timeout = {}) { flush(WPL_ALL_RANKS, timeout); }

 private:
  void start(auto function, auto buffer, int rank, std::uint64_t offset,
             const AccessOptions& options, wpl_request** request) {
    if (!buffer.pieces_.empty()) {
      throw Error(WPL_ERR_INVALID, "a put or a get takes one buffer and a layout, not pieces");
    }
    wpl_access_options how{};
    how.struct_bytes = sizeof how;
    how.local_layout = options.local.handle();
    how.remote_layout = options.remote.handle();
    if (const std::optional<Signal>& signal = options.signal) {
      how.signal_window = (signal->window != nullptr ? signal->window : this)->handle();
      how.signal_offset = signal->offset;
      how.signal_value = signal->value;
      how.signal_op = signal->swap ? WPL_ATOMIC_SWAP : WPL_ATOMIC_ADD;
    }
    how.memory = static_cast<wpl_memory>(options.memory);
    how.queue = options.queue != nullptr ? options.queue->handle() : nullptr;
    how.cookie = options.cookie;
    const bool plain = how.local_layout == nullptr && how.remote_layout == nullptr &&
                       !options.signal && options.memory == Memory::kAuto && how.queue == nullptr &&
                       how.cookie == nullptr;
    detail::check(function(handle(), buffer.data_, buffer.bytes_, rank, offset,
                           plain ? nullptr : &how, request));
  }

  PathInfo query(wpl_direction direction, auto buffer, int rank, std::uint64_t offset,
                 const AccessOptions& options) {
    wpl_path_info info{};
    info.struct_bytes = sizeof info;
    const auto ask = [&](wpl_window* window, const void* data, std::size_t bytes, int /*rank*/,
                         std::uint64_t /*offset*/, const wpl_access_options* how,
                         wpl_request** /*request*/) {
      return wpl_window_path_query(window, direction, data, bytes, rank, offset, how, &info);
    };
    start(ask, buffer, rank, offset, options, nullptr);
    return {info.path, info.is_fallback != 0, info.rejected, info.assumed};
  }

  std::uint64_t fetch(wpl_atomic_op op, std::uint64_t operand, std::uint64_t expected, int rank,
                      std::uint64_t offset, Timeout timeout) {
    std::uint64_t before = 0;
    Request request;
    detail::check(wpl_atomic(handle(), op, operand, expected, &before, rank, offset, nullptr,
                             &request.handle_));
    request.wait(timeout);
    return before;
  }

  std::unique_ptr<wpl_window, detail::Deleter<wpl_window_destroy>> handle_;
};

}  // namespace warpline
