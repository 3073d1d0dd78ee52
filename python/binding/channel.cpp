// Channels, and the ends that they are made from.
#include "channel.hpp"

#include <nanobind/stl/optional.h>

#include "module.hpp"
#include "queries.hpp"

namespace binding {
namespace {

struct End {
  std::uint64_t flags;
  nb::object buf;
  int peer;
  std::uint64_t tag;
  std::uint32_t max_slices;
  std::vector<nb::object> more_buffers;
};

/// Keeps the end's buffers in `memory`, and returns where they are.
std::vector<wpl_piece> acquire_buffers(const End& end, EndMemory& memory) {
  const Access access = (end.flags & WPL_CHANNEL_SEND) != 0 ? Access::kRead : Access::kWrite;
  std::vector<wpl_piece> pieces;
  const auto acquire = [&](const nb::object& object, const char* name) {
    Buffer& buffer = memory.buffers.emplace_back();
    buffer.acquire(object, name, access);
    if (buffer.is_on_gpu()) {
      memory.gpu_arrays.push_back(object);
    }
    pieces.push_back({buffer.data(), buffer.bytes()});
  };
  acquire(end.buf, "buf");
  for (const nb::object& object : end.more_buffers) {
    acquire(object, "more_buffers[i]");
  }
  return pieces;
}

/// Returns the memory of an argument that stands for a struct of 64-bit words, or null for None.
template <class Words>
Words* acquire_words(StreamOperation& operation, nb::handle array, const char* name, Access access,
                     const Stream& stream) {
  if (array.is_none()) {
    return nullptr;
  }
  const Buffer& words = operation.acquire(array, name, access, stream);
  if ((words.type() != WPL_TYPE_INT64 && words.type() != WPL_TYPE_UINT64) ||
      words.bytes() < sizeof(Words)) {
    refuse(std::string("`") + name + "` must be an array of at least " +
           std::to_string(sizeof(Words) / sizeof(std::uint64_t)) + " int64 or uint64, and has " +
           std::to_string(words.bytes()) + " bytes of " + words.type_name());
  }
  return static_cast<Words*>(words.data());
}

nb::list create_channels(Comm& comm, const nb::iterable& ends, const SecondsArg& timeout) {
  const std::int64_t timeout_us = to_timeout_us(timeout);
  std::vector<wpl_channel_options> options;
  std::vector<nb::capsule> memories;
  std::list<std::vector<wpl_piece>> lists;
  for (const nb::handle given : ends) {
    if (!nb::isinstance<End>(given)) {
      refuse_type("ends[i]", "an End", given);
    }
    const End& end = nb::cast<const End&>(given);
    auto* const memory = new EndMemory;
    memories.emplace_back(memory,
                          [](void* gone) noexcept { delete static_cast<EndMemory*>(gone); });
    const std::vector<wpl_piece>& pieces = lists.emplace_back(acquire_buffers(end, *memory));
    if (memory->buffers.front().is_on_gpu()) {
      comm.open_port(nullptr, pieces[0].data);
    }
    options.push_back({.struct_bytes = sizeof(wpl_channel_options),
                       .flags = end.flags,
                       .tag = end.tag,
                       .peer = end.peer,
                       .max_slices = end.max_slices,
                       .data = pieces[0].data,
                       .bytes = pieces[0].bytes,
                       .more_buffers = pieces.size() > 1 ? &pieces[1] : nullptr,
                       .more_buffer_count = pieces.size() - 1});
  }
  std::vector<wpl_channel*> handles(options.size());
  const auto take = [&] {
    nb::list channels;
    for (std::size_t i = 0; i < handles.size() && handles[i] != nullptr; ++i) {
      const bool sends = (options[i].flags & WPL_CHANNEL_SEND) != 0;
      channels.append(nb::cast(new Channel(comm, handles[i], sends, memories[i]),
                               nb::rv_policy::take_ownership));
    }
    return channels;
  };
  try {
    comm.call_aside([&] {
      return wpl_channels_create(comm.handle(), options.data(), options.size(), timeout_us,
                                 handles.data());
    });
  } catch (...) {
    take();  // They may have been made as the wait was interrupted, and must go before the buffers.
    throw;
  }
  return take();
}

End sending_end(const BufferArg& buf, const IntArg& dest, const IntArg& tag) {
  return {WPL_CHANNEL_SEND, buf, to_int(dest, "dest"), to_tag(tag, false)};
}

End receiving_end(const BufferArg& buf, const IntArg& source, const IntArg& tag) {
  return {WPL_CHANNEL_RECV, buf, to_int(source, "source"), to_tag(tag, true)};
}

End selecting_end(End end, const IntArg& max_slices, const nb::iterable& more_buffers) {
  const int most = to_int(max_slices, "max_slices");
  if (most < 1 || most > WPL_MAX_SLICES) {
    refuse("`max_slices` is " + std::to_string(most) + ", but must be from 1 to " +
           std::to_string(WPL_MAX_SLICES));
  }
  end.max_slices = static_cast<std::uint32_t>(most);
  end.more_buffers.clear();
  for (const nb::handle buffer : more_buffers) {
    end.more_buffers.push_back(nb::borrow(buffer));
  }
  return end;
}

End unpaired_end(End end) {
  end.flags |= WPL_CHANNEL_UNPAIRED;
  return end;
}

}  // namespace

std::optional<Status> Channel::fire(const BufferArg& selection, const BufferArg& completion,
                                    const IntArg& max_sms, const SecondsArg& timeout,
                                    const StreamArg& stream) {
  const std::int64_t timeout_us = to_timeout_us(timeout);
  if (const Stream on = comm().to_stream(stream)) {
    StreamOperation firing;
    firing.described.max_sms = to_max_sms(max_sms);
    firing.described.timeout_us = timeout_us;
    describe_firing(firing, *this, selection, completion, on);
    enqueue(comm(), std::move(firing), *on);
    return std::nullopt;
  }
  refuse_without_stream("selection", selection);
  refuse_without_stream("completion", completion);
  refuse_without_stream("max_sms", max_sms);
  Operation operation;
  begin(operation);
  comm().finish(operation, timeout_us);
  operation.result.peer = sends_ ? comm().rank() : operation.result.peer;
  return Status{operation.result};
}

Request Channel::start() {
  std::unique_ptr<Operation> operation = comm().make_operation();
  operation->owner = nb::find(this);
  begin(*operation);
  return {comm(), std::move(operation), sends_ ? std::optional(comm().rank()) : std::nullopt};
}

nb::object Channel::query_path() {
  wpl_path_info info{.struct_bytes = sizeof info};
  {
    const Use own(*this);
    check(comm().call([&] { return wpl_channel_path_query(own.handle, &info); }));
  }
  return to_python(info);
}

std::vector<nb::object> Channel::gpu_arrays() {
  const Use own(*this);
  return memory_->gpu_arrays;
}

void Channel::follow_gpu_work(const Stream& stream) {
  for (const nb::object& array : gpu_arrays()) {
    Buffer().acquire(array, "buf", Access::kRead, stream);
  }
}

void Channel::begin(Operation& operation) {
  follow_gpu_work({});
  const Use own(*this);
  const Buffer& buffer = memory_->buffers.front();
  operation.kind = sends_ ? Operation::Kind::kSend : Operation::Kind::kReceive;
  operation.result.bytes = buffer.bytes();
  const wpl_op_options options{
      .struct_bytes = sizeof options, .queue = operation.queue, .cookie = operation.cookie};
  check(comm().call([&] { return wpl_channel_start(own.handle, &options, &operation.handle); },
                    buffer.is_quick()));
}

void describe_firing(StreamOperation& operation, Channel& channel, nb::handle selection,
                     nb::handle completion, const Stream& stream) {
  if (stream) {
    channel.follow_gpu_work(stream);
  } else {
    operation.gpu_arrays = channel.gpu_arrays();
  }
  wpl_operation& described = operation.described;
  described.verb = WPL_VERB_FIRE;
  described.selection =
      acquire_words<wpl_selection>(operation, selection, "selection", Access::kRead, stream);
  described.completion = acquire_words<wpl_device_completion>(operation, completion, "completion",
                                                              Access::kWrite, stream);
  described.channel = operation.handle_of(channel);
}

void bind_channels(nb::module_& module) {
  nb::class_<End>(module, "End", nb::is_final(), "One end of a channel that is yet to be made.")
      .def_static("send", sending_end, "buf"_a, "dest"_a, "tag"_a = 0,
                  "Each firing sends what is then in `buf`.")
      .def_static("recv", receiving_end, "buf"_a, "source"_a, "tag"_a = 0,
                  "Each firing receives into `buf`.")
      .def("selecting", selecting_end, "max_slices"_a, "more_buffers"_a = nb::tuple(),
           "Returns a sending end like this one, whose firings on a stream may have a `selection`. "
           "`buf` is its buffer 0, and `more_buffers` follow. All are on one GPU.")
      .def("unpaired", unpaired_end,
           "Returns an end like this one that needs no other: each firing is an ordinary send or "
           "receive.");

  nb::class_<Channel> channel(module, "Channel", nb::is_final(),
                              "One end of a send and a receive that are matched once, and fired "
                              "many times. Its firings must not overlap.");
  channel
      .def_static("create", create_channels, "comm"_a, "ends"_a, nb::kw_only(), timeout_arg(),
                  "Returns a channel for each End, once the peers have made the other ends. Make "
                  "in one call all those that ranks might make in different orders.")
      .def("fire", &Channel::fire, nb::kw_only(), optional_arg("selection"),
           optional_arg("completion"), max_sms_arg(), timeout_arg(), stream_arg(),
           "Sends or receives once, and returns the status. With `stream`, it runs in that "
           "stream's order, and the call returns None at once.\n\n"
           "On a stream, the GPU reads what to send from `selection`: 49 int64, which are a count "
           "and then each slice's buffer, offset and length, in bytes. It writes the 4 int64 of "
           "`completion`: the status and the peer as two int32, the tag, the bytes moved and the "
           "message's length.")
      .def("start", &Channel::start, "Starts a firing, and returns its request.")
      .def("query_path", &Channel::query_path, "Returns the PathInfo of its firings.");
  bind_closing(channel, "Ends the firings that wait. The other end's then raise PeerLostError.");
}

}  // namespace binding
