// Collectives. Each has a method that blocks or enqueues, and one that starts a request.
#include <array>

#include "batch.hpp"
#include "module.hpp"
#include "request.hpp"

namespace binding {
namespace {

/// The arguments of any collective. Those that its kind lacks are null.
struct Arguments {
  wpl_collective_kind kind;
  nb::handle buf;
  nb::handle out;
  nb::handle root;
  nb::handle op;
  nb::handle factor;
  std::array<nb::handle, 5> lists;  ///< As in kListNames.
  nb::handle max_sms;
};

constexpr std::array kListNames{"input_counts", "output_counts", "input_offsets", "output_offsets",
                                "received_counts"};

bool is_given(nb::handle argument) { return argument.is_valid() && !argument.is_none(); }

/// Turns the arguments into a description, and puts their buffers in the operation. Only its
/// constructor uses those two.
class Description {
 public:
  Description(const Comm& comm, const Arguments& given, Operation& operation, Stream stream)
      : comm_(comm), given_(given), operation_(operation), stream_(std::move(stream)) {
    described_.kind = given.kind;
    described_.queue = operation.queue;
    described_.cookie = operation.cookie;
    if (given.root.is_valid()) {
      described_.root = to_int(given.root, "root");
    }
    if (given.op.is_valid()) {
      described_.op = to_choice(given.op, "op", {"sum", "product", "min", "max", "average"});
    }
    if (given.kind != WPL_COLLECTIVE_BARRIER) {
      is_given(given.out) && uses_input() && uses_output() ? describe_both() : describe_one();
    }
    if (is_given(given.factor)) {
      describe_factor();
    }
    if (given.max_sms.is_valid()) {
      described_.max_sms = to_max_sms(given.max_sms);
    }
    if (given.kind == WPL_COLLECTIVE_ALLTOALLV) {
      described_.input_counts = list(0);
      described_.output_counts = list(1);
      described_.input_offsets = list(2);
      described_.output_offsets = list(3);
      described_.received_counts = list(4);
    }
  }

  [[nodiscard]] wpl_collective& get() {
    described_.type_name = type_name_.empty() ? nullptr : type_name_.c_str();
    return described_;
  }

 private:
  [[nodiscard]] bool is_any_of(std::initializer_list<wpl_collective_kind> kinds) const {
    return std::find(kinds.begin(), kinds.end(), given_.kind) != kinds.end();
  }
  [[nodiscard]] bool uses_input() const {
    return comm_.rank() == described_.root ||
           !is_any_of({WPL_COLLECTIVE_BROADCAST, WPL_COLLECTIVE_SCATTER});
  }
  [[nodiscard]] bool uses_output() const {
    return comm_.rank() == described_.root ||
           !is_any_of({WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_GATHER});
  }

  void describe_both() {
    Buffer& input = operation_.input;
    Buffer& output = operation_.output;
    input.acquire(given_.buf, "buf", Access::kRead, stream_);
    output.acquire(given_.out, "out", Access::kWrite, stream_);
    choose_type(input);
    if (input.type() != output.type() || input.element_bytes() != output.element_bytes() ||
        (!type_name_.empty() && type_name_ != output.type_name())) {
      refuse("`buf` has elements of " + input.type_name() + ", and `out` of " + output.type_name());
    }
    described_.input = input.data();
    described_.input_count = count(input);
    described_.output = output.data();
    described_.output_count = count(output);
  }

  /// In place, or away from the root.
  void describe_one() {
    const bool is_out = is_given(given_.out) && !uses_input();
    Buffer& buffer = operation_.output;
    buffer.acquire(is_out ? given_.out : given_.buf, is_out ? "out" : "buf",
                   uses_output() && !is_only_read() ? Access::kWrite : Access::kRead, stream_);
    choose_type(buffer);
    described_.flags = WPL_IN_PLACE;
    described_.output = buffer.data();
    described_.output_count = count(buffer);
    if (is_only_read() && buffer.is_read_only()) {
      give_the_root_an_output(buffer);
    }
  }

  [[nodiscard]] bool is_only_read() const {
    return given_.kind == WPL_COLLECTIVE_BROADCAST && uses_input();
  }

  /// The library wants a broadcast's output to be writable even at the root, where it is the
  /// input. Read-only memory is therefore copied there.
  void give_the_root_an_output(const Buffer& input) {
    const nb::object copy =
        nb::steal(PyByteArray_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(input.bytes())));
    if (!copy.is_valid()) {
      throw nb::python_error();
    }
    operation_.input.acquire(copy, "buf", Access::kWrite);
    described_.flags = 0;
    described_.input = std::exchange(described_.output, operation_.input.data());
    described_.input_count = described_.output_count;
  }

  void choose_type(const Buffer& buffer) {
    described_.type = buffer.type();
    if (described_.type != WPL_TYPE_BYTE) {
      return;
    }
    type_name_ = buffer.type_name();
    described_.element_bytes = buffer.element_bytes();
    const bool is_ordering =
        described_.op == WPL_REDUCTION_MIN || described_.op == WPL_REDUCTION_MAX;
    if (type_name_ == "bool" && is_ordering) {
      described_.type = WPL_TYPE_UINT8;
    } else if (type_name_ == "bool" && given_.op.is_valid()) {
      refuse("bool cannot be reduced by " + repr_of(given_.op) + "; 'min' is and, and 'max' is or");
    }
  }

  void describe_factor() {
    if (described_.op != WPL_REDUCTION_SUM) {
      refuse("only a sum takes a `factor`, and `op` is " + repr_of(given_.op));
    }
    if (described_.type == WPL_TYPE_BYTE) {
      return;  // The library refuses to reduce such elements, and names them.
    }
    const std::string elements = operation_.output.type_name();
    Buffer& factor = operation_.others.emplace_back();
    const nb::object encoded =
        call_package("warpline._dtypes", "encode_factor", given_.factor, elements.c_str());
    factor.acquire(encoded.is_none() ? given_.factor : encoded, "factor", Access::kRead, stream_);
    if (encoded.is_none()) {
      const std::string wanted =
          nb::str(call_package("warpline._dtypes", "real_name", elements.c_str())).c_str();
      if (factor.type_name() != wanted || count(factor) != 1) {
        refuse("`factor` must be a number or an array of one " + wanted + ", not of " +
               std::to_string(count(factor)) + " " + factor.type_name());
      }
    }
    described_.op = WPL_REDUCTION_PREMULTIPLIED_SUM;
    described_.factor = factor.data();
  }

  [[nodiscard]] static std::size_t count(const Buffer& buffer) {
    return buffer.bytes() / std::max<std::size_t>(buffer.element_bytes(), 1);
  }

  std::uint64_t* list(std::size_t which) {
    const nb::handle given = given_.lists[which];
    const std::string name = kListNames[which];
    const bool is_written = which == kListNames.size() - 1;
    if (given.is_none()) {
      return nullptr;
    }
    if (!is_written && (nb::isinstance<nb::list>(given) || nb::isinstance<nb::tuple>(given))) {
      copies_[which] = to_unsigned_list(given, name.c_str());
      check_entries(name, copies_[which].size());
      return copies_[which].data();
    }
    Buffer& array = operation_.others.emplace_back();
    array.acquire(given, name.c_str(), is_written ? Access::kWrite : Access::kRead, stream_);
    if (array.type() != WPL_TYPE_INT64 && array.type() != WPL_TYPE_UINT64) {
      refuse("`" + name + "` must be an array of int64 or uint64, not of " + array.type_name());
    }
    check_entries(name, array.bytes() / sizeof(std::uint64_t));
    return static_cast<std::uint64_t*>(array.data());
  }

  void check_entries(const std::string& name, std::size_t entries) const {
    if (entries != static_cast<std::size_t>(comm_.size())) {
      refuse("`" + name + "` has " + std::to_string(entries) + " entries, and the comm has " +
             std::to_string(comm_.size()) + " ranks");
    }
  }

  const Comm& comm_;
  const Arguments& given_;
  Operation& operation_;
  const Stream stream_;
  wpl_collective described_{.struct_bytes = sizeof(wpl_collective)};
  std::string type_name_;  ///< Empty if the library's type says all.
  std::array<std::vector<std::uint64_t>, kListNames.size()> copies_;
};

void start_collective(Comm& comm, const Arguments& given, Operation& operation) {
  Description described =
      comm.or_forfeit({}, [&] { return Description(comm, given, operation, {}); });
  operation.kind = Operation::Kind::kCollective;
  const auto start = [&] {
    return wpl_collective_start(comm.handle(), &described.get(), &operation.handle);
  };
  check(comm.call(start, operation.input.is_quick() && operation.output.is_quick() &&
                             operation.others.empty()));
}

void enqueue_collective(Comm& comm, const Arguments& given, std::int64_t timeout_us,
                        const StreamCall& stream) {
  auto operation = std::make_unique<Operation>();
  Description described =
      comm.or_forfeit(stream, [&] { return Description(comm, given, *operation, stream); });
  described.get().timeout_us = timeout_us;
  if (const std::shared_ptr<Batch> batch = Batch::of_thread()) {
    const auto kept = std::make_shared<Description>(std::move(described));
    return batch->add(comm, {kept, &kept->get()}, std::move(operation), stream);
  }
  comm.check_enqueued(comm.call(
      [&] { return wpl_collective_enqueue(comm.handle(), &described.get(), stream.handle); }));
  comm.hold(std::move(operation), stream);
}

/// Streams have an order of their own, so a collective that names none properly has no place to
/// forfeit. Only an abort is then sure to reach the ranks that wait for it.
wpl_stream handle_or_abort(Comm& comm, nb::handle stream) {
  try {
    return handle_of_stream(stream);
  } catch (...) {
    if (comm.size() > 1) {
      comm.abort("a collective had a bad `stream`");
    }
    throw;
  }
}

void run(Comm& comm, const Arguments& given, nb::handle timeout, nb::handle stream) {
  const Stream on =
      stream.is_none() ? Stream() : comm.begin_on(stream, handle_or_abort(comm, stream));
  const std::int64_t timeout_us = comm.or_forfeit(on, [&] { return to_timeout_us(timeout); });
  if (on) {
    return enqueue_collective(comm, given, timeout_us, *on);
  }
  Operation operation;
  start_collective(comm, given, operation);
  comm.finish(operation, timeout_us);
}

Request start(Comm& comm, const Arguments& given) {
  auto operation = comm.or_forfeit({}, [&] { return comm.make_operation(); });
  start_collective(comm, given, *operation);
  return {comm, std::move(operation)};
}

/// Binds `name` and "i" + `name`. `collect` puts their parameters in Arguments, and `shown` names
/// them, with a kw_only among them or at their end.
template <class... Parameters, class Collect, class... Shown>
void bind_pair(CommClass& comm, wpl_collective_kind kind, const std::string& name, const char* doc,
               Collect collect, const Shown&... shown) {
  const auto collect_all = [=](nb::handle max_sms, const Parameters&... values) {
    Arguments all = collect(kind, values...);
    all.max_sms = max_sms;
    return all;
  };
  comm.def(
      name.c_str(),
      [=](Comm& self, const Parameters&... values, const IntArg& max_sms, const SecondsArg& timeout,
          const StreamArg& stream) { run(self, collect_all(max_sms, values...), timeout, stream); },
      shown..., max_sms_arg(), timeout_arg(), stream_arg(), doc);
  const std::string start_doc = "Starts " + name + "(), and returns its request.";
  comm.def(("i" + name).c_str(),
           [=](Comm& self, const Parameters&... values, const IntArg& max_sms) {
             return start(self, collect_all(max_sms, values...));
           },
           shown..., max_sms_arg(), start_doc.c_str());
}

auto buf_arg() { return "buf"_a.none(); }  // None is refused later, where the other ranks hear.
auto out_arg() { return "out"_a.none() = nb::none(); }
auto factor_arg() { return "factor"_a.none() = nb::none(); }

void bind_rooted(CommClass& comm, wpl_collective_kind kind, const char* name, const char* doc) {
  bind_pair<BufferArg, BufferArg, IntArg>(
      comm, kind, name, doc,
      [](auto own, auto& buf, auto& out, auto& root) {
        return Arguments{own, buf, out, root};
      },
      buf_arg(), out_arg(), nb::kw_only(), "root"_a = 0);
}

void bind_reducing(CommClass& comm, wpl_collective_kind kind, const char* name, const char* doc) {
  bind_pair<BufferArg, BufferArg, TextArg, FactorArg>(
      comm, kind, name, doc,
      [](auto own, auto& buf, auto& out, auto& op, auto& factor) {
        return Arguments{own, buf, out, {}, op, factor};
      },
      buf_arg(), out_arg(), nb::kw_only(), "op"_a = "sum", factor_arg());
}

void bind_plain(CommClass& comm, wpl_collective_kind kind, const char* name, const char* doc) {
  bind_pair<BufferArg, BufferArg>(
      comm, kind, name, doc,
      [](auto own, auto& buf, auto& out) {
        return Arguments{own, buf, out};
      },
      buf_arg(), out_arg(), nb::kw_only());
}

void bind_barrier_and_broadcast(CommClass& comm) {
  comm.def(
          "barrier",
          [](Comm& self, const SecondsArg& timeout, const StreamArg& stream) {
            run(self, {WPL_COLLECTIVE_BARRIER}, timeout, stream);
          },
          nb::kw_only(), timeout_arg(), stream_arg(), "Returns once every rank has called it.")
      .def(
          "ibarrier", [](Comm& self) { return start(self, {WPL_COLLECTIVE_BARRIER}); },
          "Starts barrier(), and returns its request.");
  bind_pair<BufferArg, IntArg>(
      comm, WPL_COLLECTIVE_BROADCAST, "broadcast",
      "Copies the root's `buf` into every other rank's.",
      [](auto own, auto& buf, auto& root) {
        return Arguments{own, buf, {}, root};
      },
      buf_arg(), "root"_a = 0, nb::kw_only());
}

}  // namespace

void bind_collectives(CommClass& comm) {
  bind_barrier_and_broadcast(comm);
  bind_reducing(comm, WPL_COLLECTIVE_ALLREDUCE, "allreduce",
                "Combines the ranks' `buf`, element by element, into every rank's `out`, or in "
                "place.\n\n`op` is 'sum', 'product', 'min', 'max' or 'average'. For a sum, every "
                "rank may give its own `factor`, by which its elements are first multiplied: a "
                "number, which is rounded to their type, or an array of one element, which may be "
                "on their GPU. `max_sms` bounds the SMs that a collective takes.");
  bind_reducing(comm, WPL_COLLECTIVE_REDUCE_SCATTER, "reduce_scatter",
                "As allreduce(), but `buf` has a part for each rank, and `out` gets only this "
                "rank's. Without `out`, that part of `buf` does.");
  bind_pair<BufferArg, BufferArg, IntArg, TextArg, FactorArg>(
      comm, WPL_COLLECTIVE_REDUCE, "reduce", "As allreduce(), but only the root gets the result.",
      [](auto own, auto& buf, auto& out, auto& root, auto& op, auto& factor) {
        return Arguments{own, buf, out, root, op, factor};
      },
      buf_arg(), out_arg(), nb::kw_only(), "root"_a = 0, "op"_a = "sum", factor_arg());
  bind_rooted(comm, WPL_COLLECTIVE_GATHER, "gather",
              "Puts each rank's `buf` in its part of the root's `out`. If the root gives no "
              "`out`, its `buf` has all the parts, with its own in place.");
  bind_rooted(comm, WPL_COLLECTIVE_SCATTER, "scatter",
              "Puts each part of the root's `buf` in that rank's `out`. Without `out`, the "
              "root's part stays where it is, and another rank receives into `buf`.");
  bind_plain(comm, WPL_COLLECTIVE_ALLGATHER, "allgather",
             "Puts each rank's `buf` in its part of every rank's `out`. Without `out`, `buf` has "
             "all the parts, with this rank's in place.");
  bind_plain(comm, WPL_COLLECTIVE_ALLTOALL, "alltoall",
             "Part j of rank i's `buf` becomes part i of rank j's `out`, or of its `buf`.");
  bind_pair<BufferArg, BufferArg, IntsArg, IntsArg, IntsArg, IntsArg, BufferArg>(
      comm, WPL_COLLECTIVE_ALLTOALLV, "alltoallv",
      "As alltoall(), with parts of listed lengths.\n\n"
      "Counts and offsets are in elements, one for each rank, in a list or an array of int64, "
      "which may be on the GPU. Without offsets, the parts follow each other. With the array "
      "`received_counts`, which gets those that came, `output_counts` are only the most that may "
      "come.",
      [](auto own, auto& buf, auto& out, auto&... lists) {
        return Arguments{own, buf, out, {}, {}, {}, {lists...}};
      },
      buf_arg(), out_arg(), nb::kw_only(), "input_counts"_a, "output_counts"_a,
      "input_offsets"_a.none() = nb::none(), "output_offsets"_a.none() = nb::none(),
      "received_counts"_a.none() = nb::none());
}

}  // namespace binding
