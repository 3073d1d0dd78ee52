#include "batch.hpp"

#include "module.hpp"

namespace binding {
namespace {

thread_local std::weak_ptr<Batch> thread_batch;

/// One `with warpline.batch()`.
class BatchBlock {
 public:
  void enter() {
    if (batch_) {
      refuse("this batch has been entered already; to nest, call batch() again");
    }
    batch_ = Batch::of_thread();
    if (!batch_) {
      thread_batch = batch_ = std::make_shared<Batch>();
    }
  }

  void leave(const nb::args& exception) {
    const bool has_raised = exception.size() != 0 && !exception[0].is_none();
    std::shared_ptr<Batch> shared = std::move(batch_);
    if (shared && has_raised) {
      shared->spoil();
    }
    if (shared.use_count() != 1) {
      return;
    }
    Batch whole = std::move(*shared);
    shared.reset();  // From here on, this thread's calls are not collected.
    has_raised ? whole.forfeit() : whole.finish();
  }

 private:
  std::shared_ptr<Batch> batch_;
};

}  // namespace

std::shared_ptr<Batch> Batch::of_thread() { return thread_batch.lock(); }

void Batch::add(Comm& comm, StreamOperation operation, const StreamCall& stream) {
  entries_.push_back({&comm, nb::find(&comm), stream, std::move(operation), false, nullptr});
}

void Batch::add(Comm& comm, std::shared_ptr<const wpl_collective> collective,
                std::unique_ptr<Operation> held, const StreamCall& stream) {
  entries_.push_back(
      {&comm, nb::find(&comm), stream, {.held = std::move(held)}, true, std::move(collective)});
}

void Batch::add_refused(Comm& comm, const StreamCall& stream) {
  add(comm, nullptr, nullptr, stream);
  spoil();
}

void Batch::forfeit() {
  for (const Entry& entry : entries_) {
    if (entry.is_collective) {
      entry.comm->forfeit(entry.stream);
    }
  }
}

void Batch::finish() {
  wpl_status status = WPL_OK;
  try {
    if (is_spoiled_) {
      refuse(
          "nothing of the batch was enqueued, since one of its collectives was refused or an "
          "exception left one of its inner blocks");
    }
    status = enqueue_all();
  } catch (...) {
    forfeit();
    throw;
  }
  // A call that has failed may have enqueued a part. Holding could overwrite its error's text.
  try {
    check_enqueued(status);
  } catch (...) {
    hold_all();
    throw;
  }
  hold_all();
}

wpl_status Batch::enqueue_all() {
  std::vector<wpl_batch_entry> described;
  std::list<Comm::Caller> callers;
  std::list<AnyCommPart::Pin> pins;
  for (const Entry& entry : entries_) {
    entry.comm->require_open();  // This may wait for a closing, which would wait for `callers`.
  }
  for (const Entry& entry : entries_) {
    callers.emplace_back(*entry.comm);
    entry.operation.pin_parts(pins);
    described.push_back({.struct_bytes = sizeof(wpl_batch_entry),
                         .comm = entry.comm->handle(),
                         .stream = entry.stream.handle,
                         .operation = entry.is_collective ? nullptr : &entry.operation.described,
                         .collective = entry.collective.get()});
  }
  if (described.empty()) {
    return WPL_OK;
  }
  return without_gil([&] { return wpl_enqueue_batch(described.data(), described.size()); });
}

// Only with a single comm is it known whose port has the failure.
void Batch::check_enqueued(wpl_status status) const {
  const auto is_of_first = [&](const Entry& entry) { return entry.comm == entries_.front().comm; };
  if (status < 0 && std::ranges::all_of(entries_, is_of_first)) {
    entries_.front().comm->check_enqueued(status);
  }
  check(status);
}

// All may be running by now, so each must be held even if holding another raises.
void Batch::hold_all() {
  std::exception_ptr first_failure;
  for (Entry& entry : entries_) {
    try {
      entry.comm->hold(std::move(entry.operation.held), entry.stream, Comm::Enqueued::kInBatch);
    } catch (...) {
      first_failure = first_failure ? first_failure : std::current_exception();
    }
  }
  if (first_failure) {
    std::rethrow_exception(first_failure);
  }
}

void bind_batches(nb::module_& module) {
  nb::class_<BatchBlock>(
      module, "batch", nb::is_final(),
      "A context manager that collects this thread's calls with `stream`, of any comms, and starts "
      "them together when the outermost such block ends. So their order cannot deadlock.\n\n"
      "If an exception leaves a block, no operation is enqueued, and each collective fails on the "
      "other ranks too.")
      .def(nb::init<>())
      .def("__enter__", &BatchBlock::enter)
      .def("__exit__", &BatchBlock::leave);
}

}  // namespace binding
