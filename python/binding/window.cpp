// Windows, and the operations on them.
#include "window.hpp"

#include <cstring>

#include "layout.hpp"
#include "module.hpp"
#include "queries.hpp"
#include "region.hpp"
#include "request.hpp"
#include "stream_operation.hpp"

namespace binding {
namespace {

void create_window(Window* self, Comm& comm, const BufferArg& buf, const SecondsArg& timeout) {
  nb::object region = buf;
  wpl_window* handle = nullptr;
  comm.call_aside(comm.or_forfeit({}, [&]() -> std::function<wpl_status()> {
    if (!buf.is_none() && !nb::isinstance<Region>(buf)) {
      region = nb::type<Region>()(buf);
    }
    wpl_region* const own = buf.is_none() ? nullptr : nb::cast<Region&>(region).handle();
    return [&, own, timeout_us = to_timeout_us(timeout)] {
      return wpl_window_create(comm.handle(), own, timeout_us, &handle);
    };
  }));
  new (self) Window(comm, handle, region);
}

nb::bytes key_of(Comm& comm, const Region& region) {
  wpl_region_key key;
  check(comm.call([&] { return wpl_region_key_create(region.handle(), comm.handle(), &key); }));
  return nb::bytes(key.bytes, sizeof key.bytes);
}

Window* from_key(Comm& comm, const BufferArg& key) {
  Buffer given;
  given.acquire(key, "key", Access::kRead);
  wpl_region_key copy;
  if (given.is_on_gpu() || given.bytes() != sizeof copy) {
    refuse("a key is " + std::to_string(sizeof copy) + " bytes of host memory, and `key` has " +
           std::to_string(given.bytes()));
  }
  std::memcpy(&copy, given.data(), sizeof copy);
  wpl_window* handle = nullptr;
  check(comm.call([&] { return wpl_window_from_key(comm.handle(), &copy, &handle); }));
  return new Window(comm, handle, {});
}

std::uint64_t bytes_of(Window& window, const IntArg& rank) {
  const int peer = to_int(rank, "rank");
  return wpl_window_bytes(Window::Use(window).handle, peer);
}

/// The arguments of a put or a get.
struct Transfer {
  [[nodiscard]] Window& signalled() const {
    return signal != nullptr ? signal->window_or(window) : window;
  }

  Buffer& acquire(Operation& operation) const {
    operation.owner = nb::make_tuple(nb::find(&window), nb::find(&signalled()));
    operation.input.acquire(buf, "buf", is_put ? Access::kRead : Access::kWrite);
    return operation.input;
  }

  [[nodiscard]] wpl_access_options options_for(const Operation& operation,
                                               wpl_window* signal_window) const {
    wpl_access_options options{.struct_bytes = sizeof options,
                               .local_layout = local != nullptr ? &local->described : nullptr,
                               .remote_layout = remote != nullptr ? &remote->described : nullptr,
                               .queue = operation.queue,
                               .cookie = operation.cookie};
    if (signal != nullptr) {
      signal->add_to(options, signal_window);
    }
    return options;
  }

  [[nodiscard]] wpl_path_info query_path() const {
    Operation operation;
    const Buffer& buffer = acquire(operation);
    const Window::Use own(window);
    const Window::Use other(signalled());
    const wpl_access_options options = options_for(operation, other.handle);
    wpl_path_info info{.struct_bytes = sizeof info};
    check(window.comm().call([&] {
      return wpl_window_path_query(own.handle, is_put ? WPL_DIRECTION_PUT : WPL_DIRECTION_GET,
                                   buffer.data(), buffer.bytes(), rank, offset, &options, &info);
    }));
    return info;
  }

  void start(Operation& operation) const {
    const Buffer& buffer = acquire(operation);
    const Window::Use own(window);
    const Window::Use other(signalled());
    const wpl_access_options options = options_for(operation, other.handle);
    operation.kind = is_put ? Operation::Kind::kSend : Operation::Kind::kOther;
    const bool is_plain = !local && !remote && !signal && !operation.queue;
    const wpl_access_options* const how = is_plain ? nullptr : &options;
    const auto begin = [&] {
      return is_put ? wpl_iput(own.handle, buffer.data(), buffer.bytes(), rank, offset, how,
                               &operation.handle)
                    : wpl_iget(own.handle, buffer.data(), buffer.bytes(), rank, offset, how,
                               &operation.handle);
    };
    check(window.comm().call(begin, is_plain && buffer.is_quick()));
    operation.result.bytes = local != nullptr ? local->bytes() : buffer.bytes();
  }

  void enqueue_on(nb::handle given, nb::handle max_sms, std::int64_t timeout_us) const {
    if (local != nullptr || remote != nullptr) {
      refuse("a put or a get on a stream takes no layout");
    }
    StreamOperation operation;
    operation.described.max_sms = to_max_sms(max_sms);
    operation.described.timeout_us = timeout_us;
    const StreamCall stream = window.comm().begin_on(given, handle_of_stream(given));
    describe_transfer(operation, is_put ? WPL_VERB_PUT : WPL_VERB_GET, window, buf, rank, offset,
                      signal, stream);
    enqueue(window.comm(), std::move(operation), stream);
  }

  bool is_put;
  Window& window;
  nb::handle buf;
  int rank;
  std::uint64_t offset;
  const Layout* local;
  const Layout* remote;
  const Signal* signal;
};

void run_transfer(const Transfer& transfer, const IntArg& max_sms, const SecondsArg& timeout,
                  const StreamArg& stream) {
  const std::int64_t timeout_us = to_timeout_us(timeout);
  if (!stream.is_none()) {
    return transfer.enqueue_on(stream, max_sms, timeout_us);
  }
  refuse_without_stream("max_sms", max_sms);
  Operation operation;
  transfer.start(operation);
  transfer.window.comm().finish(operation, timeout_us);
}

Request start_transfer(const Transfer& transfer) {
  Comm& comm = transfer.window.comm();
  std::unique_ptr<Operation> operation = comm.make_operation();
  transfer.start(*operation);
  return {comm, std::move(operation), transfer.is_put ? comm.rank() : transfer.rank};
}

nb::object query_transfer(const Transfer& transfer) { return to_python(transfer.query_path()); }

/// Binds a method that takes the arguments of a Transfer, and then those that `shown` names.
template <class Result, class... More, class... Shown>
void bind_method(nb::class_<Window>& window, bool is_put, const std::string& name,
                 Result (*function)(const Transfer&, More...), const Shown&... shown) {
  const auto method = [=](Window& self, const BufferArg& buf, const IntArg& rank,
                          const IntArg& offset, const Layout* local, const Layout* remote,
                          const Signal* signal, More... more) {
    return function({is_put, self, buf, to_int(rank, "rank"), to_unsigned(offset, "offset"), local,
                     remote, signal},
                    more...);
  };
  window.def(name.c_str(), method, "buf"_a, "rank"_a, "offset"_a = 0, nb::kw_only(),
             optional_arg("local"), optional_arg("remote"), optional_arg("signal"), shown...);
}

void bind_transfer(nb::class_<Window>& window, bool is_put, const char* doc) {
  const std::string name = is_put ? "put" : "get";
  bind_method(window, is_put, name, run_transfer, max_sms_arg(), timeout_arg(), stream_arg(), doc);
  bind_method(window, is_put, "i" + name, start_transfer,
              ("Starts " + name + "(), and returns its request.").c_str());
  bind_method(window, is_put, "query_" + name, query_transfer,
              ("Returns the PathInfo of that " + name + "(), and moves nothing.").c_str());
}

std::uint64_t change_word(Window& window, wpl_atomic_op op, std::uint64_t expected,
                          nb::handle value, nb::handle rank, nb::handle offset,
                          nb::handle timeout) {
  const std::uint64_t operand =
      op == WPL_ATOMIC_ADD ? to_addend(value, "value") : to_unsigned(value, "value");
  const int peer = to_int(rank, "rank");
  const std::uint64_t at = to_unsigned(offset, "offset");
  const std::int64_t timeout_us = to_timeout_us(timeout);
  std::uint64_t before = 0;
  Operation operation;
  {
    const Window::Use own(window);
    check(window.comm().call([&] {
      return wpl_iatomic(own.handle, op, expected, operand, &before, peer, at, nullptr,
                         &operation.handle);
    }));
  }
  window.comm().finish(operation, timeout_us);
  return before;
}

void bind_atomics(nb::class_<Window>& window) {
  const auto bind = [&](const char* name, wpl_atomic_op op, const char* doc) {
    window.def(
        name,
        [=](Window& self, const IntArg& value, const IntArg& rank, const IntArg& offset,
            const SecondsArg& timeout) {
          return change_word(self, op, 0, value, rank, offset, timeout);
        },
        "value"_a, "rank"_a, "offset"_a = 0, nb::kw_only(), timeout_arg(), doc);
  };
  bind("fetch_add", WPL_ATOMIC_ADD,
       "Adds to the unsigned 64-bit word at byte `offset`, atomically, and returns its old value. "
       "The word wraps around, and a negative `value` subtracts.");
  bind("swap", WPL_ATOMIC_SWAP, "As fetch_add(), but stores `value`.");
  window.def(
      "compare_swap",
      [](Window& self, const IntArg& expected, const IntArg& value, const IntArg& rank,
         const IntArg& offset, const SecondsArg& timeout) {
        return change_word(self, WPL_ATOMIC_COMPARE_SWAP, to_unsigned(expected, "expected"), value,
                           rank, offset, timeout);
      },
      "expected"_a, "value"_a, "rank"_a, "offset"_a = 0, nb::kw_only(), timeout_arg(),
      "As swap(), but only if the word is `expected`.");
}

void create_signal(Signal* self, const IntArg& offset, const IntArg& value, bool swap,
                   const Window* window) {
  new (self) Signal{to_unsigned(offset, "offset"),
                    swap ? to_unsigned(value, "value") : to_addend(value, "value"), swap,
                    window != nullptr ? nb::find(window) : nb::object()};
}

}  // namespace

void describe_transfer(StreamOperation& operation, wpl_verb verb, Window& window, nb::handle buf,
                       int rank, std::uint64_t offset, const Signal* signal, const Stream& stream) {
  const Buffer& buffer =
      operation.acquire(buf, "buf", verb == WPL_VERB_PUT ? Access::kRead : Access::kWrite, stream);
  wpl_operation& described = operation.described;
  described.verb = verb;
  described.peer = rank;
  described.data = buffer.data();
  described.bytes = buffer.bytes();
  described.window = operation.handle_of(window);
  described.offset = offset;
  if (signal != nullptr) {
    signal->add_to(described, operation.handle_of(signal->window_or(window)));
  }
}

void describe_signal(StreamOperation& operation, Window& window, int rank, const Signal& signal) {
  operation.described.verb = WPL_VERB_SIGNAL;
  operation.described.peer = rank;
  signal.add_to(operation.described, operation.handle_of(signal.window_or(window)));
}

void bind_windows(nb::module_& module, CommClass& comm) {
  comm.def("key_of", key_of, "region"_a,
           "Returns bytes with which any rank of this comm can make a window of `region`, for as "
           "long as the region lives.");

  nb::class_<Window> window(module, "Window", nb::is_final(),
                            "Other ranks' memory, to read and write with no call by its owners.");
  nb::class_<Signal>(module, "Signal", nb::is_final(),
                     "A word that a put or a get changes once all its bytes have landed.")
      .def("__init__", create_signal, "offset"_a, "value"_a = 1, nb::kw_only(), "swap"_a = false,
           "window"_a.none() = nb::none(),
           "Adds `value` to the 64-bit word at byte `offset`, or with `swap` stores it. The word "
           "is the same rank's, in `window` or else in the operation's own.");

  window
      .def("__init__", create_window, "comm"_a, "buf"_a.none(), nb::kw_only(), timeout_arg(),
           "A collective. Each rank gives a Region, any other buffer, or None, and the window "
           "keeps it alive.")
      .def_static("from_key", from_key, "comm"_a, "key"_a,
                  "A window of the one region that Comm.key_of() named. No other rank takes part.")
      .def("nbytes", bytes_of, "rank"_a, "The length of a rank's memory, or 0 if it gave none.");
  bind_transfer(window, true,
                "Writes `buf` at byte `offset` of a rank's memory, and returns when it is visible "
                "there.\n\n"
                "The layouts `local` and `remote` choose bytes of `buf` and of the window, and "
                "must come to the same length. With `stream`, which takes no layout, the put runs "
                "in that stream's order, and the call returns at once.");
  bind_transfer(window, false, "As put(), but reads from the window into `buf`.");
  bind_atomics(window);
  bind_closing(window,
               "Abandons this rank's operations on the window, and lets go of its memory. Close it "
               "only when the other ranks have finished with that.");
}

}  // namespace binding
