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

/// How long to wait. Empty is WPL_DEFAULT_TIMEOUT.
using Timeout = std::optional<std::chrono::microseconds>;
inline constexpr std::chrono::microseconds kForever{WPL_FOREVER};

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
  Error(wpl_status status, const char* text, std::optional<Completion> completion = {})
      : std::runtime_error(text), status_(status), completion_(completion) {}
  [[nodiscard]] wpl_status status() const noexcept { return status_; }

  /// From a receive, a test or a wait for one request: the peer, the tag and the lengths.
  [[nodiscard]] const std::optional<Completion>& completion() const noexcept { return completion_; }

 private:
  wpl_status status_;
  std::optional<Completion> completion_;
};

namespace detail {

[[noreturn, gnu::cold, gnu::noinline]] inline void raise(wpl_status status,
                                                         const Completion* ended) {
  const bool has_one = ended != nullptr && ended->status == status;
  throw Error(status, wpl_last_error(), has_one ? std::optional(*ended) : std::nullopt);
}

/// Throws on failure, and returns false for WPL_PENDING.
inline bool check(wpl_status status, const Completion* ended = nullptr) {
  if (status < 0) {
    raise(status, ended);
  }
  return status == WPL_OK;
}

/// A timeout that has already run out becomes `least_us`.
inline std::int64_t microseconds(Timeout timeout, std::int64_t least_us = 0) {
  if (!timeout) {
    return WPL_DEFAULT_TIMEOUT;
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

/// Closes a comm for a destructor or an assignment, which have no way to report a failure.
class CommCloser {
 public:
  void operator()(wpl_comm* comm) const noexcept {
    const bool is_unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    wpl_comm_close(comm, is_unwinding ? "a C++ exception is unwinding its stack" : nullptr,
                   WPL_CLOSE_UNCHECKED);
  }

 private:
  int exceptions_at_start_ = std::uncaught_exceptions();
};

template <class Range>
concept Contiguous = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
    std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>;

template <class Range>
concept Temporary = Contiguous<Range> && !std::ranges::borrowed_range<Range>;

struct Inside;

}  // namespace detail

/// A view of what to send or where to receive, in host or GPU memory: a contiguous range such as a
/// std::span or std::vector, a range of Piece, or an untyped pointer and a length in bytes.
template <class Void>
class BasicBuffer {
 public:
  BasicBuffer() = default;
  BasicBuffer(Void* data, std::size_t bytes) : data_(data), bytes_(bytes) {}

  /// Its length might be taken for a count of elements. Write std::span(data, count).
  template <class Element>
  requires(sizeof(Element) > 1) BasicBuffer(Element* data, std::size_t bytes_or_count)
  = delete;

  template <detail::Contiguous Range>
  requires std::same_as<std::ranges::range_value_t<Range>, Piece> BasicBuffer(Range&& pieces)
      : pieces_(std::ranges::data(pieces), std::ranges::size(pieces)) {}

  /// Not a temporary container, which would be gone before the operation ends.
  template <detail::Contiguous Range>
  requires(!std::same_as<std::ranges::range_value_t<Range>, Piece> &&
           std::ranges::borrowed_range<Range> &&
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

/// Owns an operation in flight, and must not outlive its comm. Destroying an active one abandons
/// it (wpl_abandon), so that unwinding leaves no buffer in use and loses no received message. That
/// may read the buffer, so declare the request after it.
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
    Completion completion{};
    return detail::check(wpl_test(&handle_, &completion), &completion) ? std::optional(completion)
                                                                       : std::nullopt;
  }

  /// wpl_wait. After a timeout the request is still active.
  Completion wait(Timeout timeout = {}) {
    Completion completion{};
    detail::check(wpl_wait(&handle_, detail::microseconds(timeout), &completion), &completion);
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

struct AnyCompletion {
  std::size_t index;  ///< The number of requests, if none was active.
  Completion completion;
};

/// wpl_wait_any.
inline AnyCompletion wait_any(std::span<Request> requests, Timeout timeout = {}) {
  AnyCompletion ended{};
  detail::check(wpl_wait_any(detail::handles(requests), requests.size(),
                             detail::microseconds(timeout), &ended.index, &ended.completion),
                &ended.completion);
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
    const std::int64_t timeout_us = detail::microseconds(timeout);
    const wpl_status status = wpl_queue_wait(handle(), space.data(), space.size(),
                                             timeout_us != 0 ? timeout_us : WPL_NO_WAIT, &count);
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
  Timeout timeout = {};          ///< For all ranks to join; empty for WARPLINE_START_TIMEOUT.
  bool hold_on_failure = false;  ///< See WPL_COMM_HOLD_ON_FAILURE.
};

/// See wpl_op_options.
struct Options {
  Protocol protocol = Protocol::kAuto;
  Memory memory = Memory::kAuto;
  Timeout timeout = {};  ///< Blocking calls only.
};

/// See wpl_collective.
struct CollectiveOptions {
  Memory memory = Memory::kAuto;
  Timeout timeout = {};
  std::uint32_t max_sms = 0;
};

namespace detail {
inline wpl_collective with(wpl_collective collective, const CollectiveOptions& options) {
  if (options.memory != Memory::kAuto) {
    collective.memory = static_cast<wpl_memory>(options.memory);
  }
  if (options.timeout) {
    collective.timeout_us = microseconds(options.timeout, 1);
  }
  if (options.max_sms != 0) {
    collective.max_sms = options.max_sms;
  }
  return collective;
}
}  // namespace detail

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
  Timeout timeout = {};
};

/// A group of ranks with a tag space of its own. Destroying one, or assigning to it, closes it with
/// WPL_CLOSE_UNCHECKED, and tells the peers if an exception is the cause. close() throws instead.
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

  template <detail::Temporary Range>
  void send(Range&& temporary, int dest, Tag tag = 0, const Options& options = {}) {
    send(ConstBuffer(temporary), dest, tag, options);
  }

  Completion recv(Buffer buffer, int source, Tag tag = 0, const Options& options = {}) {
    const Lowered lowered(buffer.pieces_, options);
    Completion completion;
    detail::check(
        wpl_recv(handle(), buffer.data_, buffer.bytes_, source, tag, lowered.get(), &completion),
        &completion);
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

  /// Waits for a matching message and describes it, without receiving it.
  Completion probe(int source, Tag tag = 0, Timeout timeout = {}) {
    Completion completion;
    detail::check(wpl_probe(handle(), source, tag, detail::microseconds(timeout), &completion));
    return completion;
  }

  /// Looks once for a matching message.
  std::optional<Completion> try_probe(int source, Tag tag = 0) {
    Completion completion;
    return detail::check(wpl_probe(handle(), source, tag, WPL_NO_WAIT, &completion))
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

  void barrier(const CollectiveOptions& options = {}) {
    detail::check(wpl_barrier(handle(), detail::microseconds(options.timeout)));
  }

  /// wpl_collective_run. warpline/collectives.hpp has the functions that describe one.
  void run(const wpl_collective& collective, const CollectiveOptions& options = {}) {
    const wpl_collective whole = detail::with(collective, options);
    detail::check(wpl_collective_run(handle(), &whole));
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
  std::uint64_t wait_word(const std::uint64_t* word, std::uint64_t value, int source = kAnySource,
                          const WordOptions& options = {}) {
    std::uint64_t seen = 0;
    detail::check(wpl_wait_word(handle(), word, value, source,
                                static_cast<wpl_comparison>(options.comparison),
                                detail::microseconds(options.timeout, 1), &seen));
    return seen;
  }

  /// wpl_port_open.
  void open_port() { detail::check(wpl_port_open(handle())); }

  /// Throws the first failure of an operation that the GPU started, once. It does not wait for the
  /// GPU.
  void check_port() { detail::check(wpl_port_status(handle(), WPL_PORT_CLEAR)); }

  /// The same, after waiting for all the GPU's work. See WPL_PORT_SYNCHRONIZE.
  void synchronize_port() {
    detail::check(wpl_port_status(handle(), WPL_PORT_CLEAR | WPL_PORT_SYNCHRONIZE));
  }

  /// wpl_comm_close. The peers' errors give `reason`.
  void close(const std::string& reason = {}) {
    detail::check(wpl_comm_close(handle_.release(), reason.c_str(), 0));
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
    how.flags = (options.thread_safe ? WPL_COMM_THREAD_SAFE : 0) |
                (options.hold_on_failure ? WPL_COMM_HOLD_ON_FAILURE : 0);
    how.timeout_us = options.timeout ? detail::microseconds(options.timeout, 1) : 0;
    wpl_comm* comm = nullptr;
    detail::check(wpl_comm_create(detail::handle_of(options.context), &how, &comm));
    handle_.reset(comm);
  }

  std::unique_ptr<wpl_comm, detail::CommCloser> handle_;
};

}  // namespace warpline
