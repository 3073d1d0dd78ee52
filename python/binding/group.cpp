// Groups: operations that are listed once, and started together on a stream many times.
#include "batch.hpp"
#include "channel.hpp"
#include "module.hpp"
#include "window.hpp"

namespace binding {
namespace {

template <class Value>
nb::capsule to_capsule(Value* value) {
  return {value, [](void* gone) noexcept { delete static_cast<Value*>(gone); }};
}

class Group {
 public:
  explicit Group(Comm& comm) : comm_(comm), comm_object_(nb::find(&comm)) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() { close(); }

  /// Adds the operation that `describe` fills in, and returns the group's object.
  template <class Describe>
  nb::object add(nb::handle max_sms, nb::handle timeout, Describe describe) {
    StreamOperation operation;
    operation.described.max_sms = to_max_sms(max_sms);
    operation.described.timeout_us = to_timeout_us(timeout);
    describe(operation);
    require_open();
    if (made_ || is_preparing_) {
      refuse("a group takes no more operations once it is prepared");
    }
    operations_->push_back(std::move(operation));
    return nb::find(this);
  }

  nb::object prepare(wpl_stream stream = nullptr) {
    require_open();
    if (!made_) {
      comm_.open_port(stream, stream == nullptr ? first_gpu_memory() : nullptr);
      create();
    }
    return nb::find(this);
  }

  void run(std::uint64_t phases, nb::handle given) {
    if (Batch::of_thread()) {
      refuse("a group cannot join a batch; make its calls in the batch instead");
    }
    const StreamCall stream = comm_.begin_on(given, handle_of_stream(given));
    prepare(stream.handle);
    if ((phases & WPL_GROUP_START) != 0) {
      follow_gpu_work(stream);
    }
    require_open();
    const std::shared_ptr<Made> made = made_;
    wpl_status status = WPL_OK;
    {
      const Made::Use own(*made);
      status = comm_.call([&] { return wpl_group_enqueue(own.handle, phases, stream.handle); });
    }
    comm_.check_enqueued(status);
    is_started_ = (phases & WPL_GROUP_WAIT) == 0;
    auto held = std::make_unique<Operation>();
    held->owner = nb::find(this);
    comm_.hold(std::move(held), stream);
  }

  void close() {
    const std::shared_ptr<Made> made = std::exchange(made_, nullptr);
    const auto operations = std::exchange(operations_, nullptr);
    if (made && is_started_ && comm_.is_open()) {
      // With no wait, nothing tells when its operations have let go of their buffers.
      comm_.hold_until_closed(to_capsule(new std::shared_ptr(made)));
    } else if (made) {
      made->close();
    }
  }

 private:
  using Made = CommPart<wpl_group, wpl_group_destroy>;
  using Operations = std::vector<StreamOperation>;

  void require_open() const {
    if (!operations_) {
      refuse("the group is closed");
    }
  }

  [[nodiscard]] const void* first_gpu_memory() const {
    for (const StreamOperation& operation : *operations_) {
      for (const Buffer& buffer : operation.held->others) {
        if (buffer.is_on_gpu() && buffer.bytes() != 0) {
          return buffer.data();
        }
      }
    }
    return nullptr;
  }

  void create() {
    while (is_preparing_) {
      nap();
    }
    require_open();
    if (made_) {
      return;
    }
    const std::shared_ptr<Operations> operations = operations_;
    const nb::capsule memory = to_capsule(new std::shared_ptr(operations));
    wpl_group* handle = nullptr;
    wpl_status status = WPL_OK;
    {
      const Comm::Caller caller(comm_);
      std::list<AnyCommPart::Pin> pins;
      std::vector<wpl_operation> described;
      for (const StreamOperation& operation : *operations) {
        operation.pin_parts(pins);
        described.push_back(operation.described);
      }
      is_preparing_ = true;
      status = without_gil([&] {
        return wpl_group_create(comm_.handle(), described.data(), described.size(), &handle);
      });
      is_preparing_ = false;
    }
    check(status);
    auto made = std::make_shared<Made>(comm_, handle, "group", memory);
    require_open();  // Another thread may have closed it meanwhile.
    made_ = std::move(made);
  }

  void follow_gpu_work(const StreamCall& stream) const {
    require_open();
    const std::shared_ptr<Operations> operations = operations_;
    for (const StreamOperation& operation : *operations) {
      for (const nb::object& array : operation.gpu_arrays) {
        Buffer().acquire(array, "buf", Access::kRead, stream);
      }
    }
  }

  Comm& comm_;
  nb::object comm_object_;
  // A call that lets go of the GIL keeps a copy of these two, since any thread may close the group.
  std::shared_ptr<Operations> operations_ = std::make_shared<Operations>();  ///< Null once closed.
  std::shared_ptr<Made> made_;
  bool is_preparing_ = false;
  bool is_started_ = false;
};

void bind_group_messages(nb::class_<Group>& group) {
  const auto bind = [&](const char* name, wpl_verb verb, const char* peer, const char* doc) {
    group.def(
        name,
        [=](Group& self, const BufferArg& buf, const IntArg& rank, const IntArg& tag,
            const IntArg& max_sms, const SecondsArg& timeout) {
          return self.add(max_sms, timeout, [&](StreamOperation& operation) {
            describe_message(operation, verb, buf, rank, tag, {});
          });
        },
        "buf"_a, nb::arg(peer), "tag"_a = 0, nb::kw_only(), max_sms_arg(), timeout_arg(), doc);
  };
  bind("send", WPL_VERB_SEND, "dest", "Adds a Comm.send(). Sends are matched in their order.");
  bind("recv", WPL_VERB_RECV, "source", "Adds a Comm.recv(). Receives are matched in their order.");
  group.def(
      "fire",
      [](Group& self, Channel& channel, const BufferArg& selection, const BufferArg& completion,
         const IntArg& max_sms, const SecondsArg& timeout) {
        return self.add(max_sms, timeout, [&](StreamOperation& operation) {
          describe_firing(operation, channel, selection, completion, {});
        });
      },
      "channel"_a, nb::kw_only(), optional_arg("selection"), optional_arg("completion"),
      max_sms_arg(), timeout_arg(), "Adds a Channel.fire().");
}

void bind_group_accesses(nb::class_<Group>& group) {
  const auto bind = [&](const char* name, wpl_verb verb, const char* doc) {
    group.def(
        name,
        [=](Group& self, Window& window, const BufferArg& buf, const IntArg& rank,
            const IntArg& offset, const Signal* signal, const IntArg& max_sms,
            const SecondsArg& timeout) {
          return self.add(max_sms, timeout, [&](StreamOperation& operation) {
            describe_transfer(operation, verb, window, buf, to_int(rank, "rank"),
                              to_unsigned(offset, "offset"), signal, {});
          });
        },
        "window"_a, "buf"_a, "rank"_a, "offset"_a = 0, nb::kw_only(), optional_arg("signal"),
        max_sms_arg(), timeout_arg(), doc);
  };
  bind("put", WPL_VERB_PUT, "Adds a Window.put().");
  bind("get", WPL_VERB_GET, "Adds a Window.get().");
  group.def(
      "signal",
      [](Group& self, Window& window, const IntArg& rank, const Signal& signal,
         const SecondsArg& timeout) {
        return self.add(nb::none(), timeout, [&](StreamOperation& operation) {
          describe_signal(operation, window, to_int(rank, "rank"), signal);
        });
      },
      "window"_a, "rank"_a, "signal"_a, nb::kw_only(), timeout_arg(),
      "Adds a signal that comes with no bytes.");
  group.def(
      "wait_word",
      [](Group& self, const BufferArg& buf, const IntArg& value, const IntArg& offset,
         const TextArg& comparison, const IntArg& source, const SecondsArg& timeout) {
        return self.add(nb::none(), timeout, [&](StreamOperation& operation) {
          describe_wait(operation, buf, value, offset, comparison, source, {});
        });
      },
      "buf"_a, "value"_a, nb::kw_only(), "offset"_a = 0,
      "comparison"_a = ">=", "source"_a = WPL_ANY_SOURCE, timeout_arg(),
      "Adds a Comm.wait_word().");
}

}  // namespace

void bind_groups(nb::module_& module) {
  nb::class_<Group> group(
      module, "Group", nb::is_final(),
      "Operations that start together on a stream, so that their order cannot deadlock. Add them "
      "all, and then enqueue the group as often as needed; its runs must not overlap.\n\n"
      "Each method that adds one returns the group, which keeps the buffers alive.");
  group.def(nb::init<Comm&>(), "comm"_a);
  bind_group_messages(group);
  bind_group_accesses(group);
  group.def(
      "prepare", [](Group& self) { return self.prepare(); },
      "Hands the operations to the GPU, and returns the group. Its first run does so otherwise. "
      "Call it before capturing a graph.");
  const auto bind_run = [&](const char* name, std::uint64_t phases, const char* doc) {
    group.def(
        name, [=](Group& self, const StreamArg& stream) { self.run(phases, stream); }, "stream"_a,
        doc);
  };
  bind_run("enqueue", WPL_GROUP_START | WPL_GROUP_WAIT,
           "Starts the operations in the stream's order, and holds it until they have ended.");
  bind_run("start", WPL_GROUP_START,
           "As enqueue(), but the stream goes on. Each start needs its wait() before the next.");
  bind_run("wait", WPL_GROUP_WAIT, "Holds the stream until the started operations have ended.");
  bind_closing(group, "Waits for the group's runs, and lets go of the buffers.");
}

}  // namespace binding
