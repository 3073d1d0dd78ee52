#include "gpu/make_op.hpp"

#include <warpline/detail/fifo_pipes.hpp>
#include <warpline/detail/rma.hpp>

#include "core/rma/choice.hpp"

namespace wpl {
namespace {

Window& window_of(wpl_window* handle, const char* name, const Port& port) {
  auto* const window = reinterpret_cast<Window*>(handle);
  if (window == nullptr || &window->comm != &port.comm()) {
    throw Error(WPL_ERR_INVALID, "`{}` is {}", name, window == nullptr ? "NULL" : "another comm's");
  }
  return *window;
}

class DeviceOpMaker {
 public:
  DeviceOpMaker(const wpl_operation& operation, Port& port)
      : operation_(operation), port_(port), comm_(port.comm()) {}

  DeviceOp make() && {
    check_unused_members();
    if (operation_.verb == WPL_VERB_FIRE) {
      describe_firing();
    } else if (operation_.verb == WPL_VERB_COPY) {
      describe_copy();
    } else {
      op_.shares = 1;
      command_.verb = static_cast<on_gpu::Verb>(operation_.verb);
      command_.peer = operation_.peer;
      command_.tag = operation_.tag;
      describe_windows();
    }
    command_.timeout_us = operation_.timeout_us > 0
                              ? timeout_for_gpu(Duration(operation_.timeout_us))
                              : port_.handle().timeout_us;
    // Taking the lock from a polling progress thread costs half a microsecond, so messages,
    // firings and copies do without it.
    std::optional<Comm::Lock> comm_lock;
    if (!is_any_of({WPL_VERB_SEND, WPL_VERB_RECV, WPL_VERB_FIRE, WPL_VERB_COPY}) ||
        port_.is_aborted()) {
      comm_lock.emplace(comm_).changed_nothing();
      comm_.check_not_aborted();
    }
    op_.completion =
        for_gpu(operation_.completion, Access::kWrite, "`completion`", &op_.has_pinned_completion);
    op_.selection = for_gpu(operation_.selection, Access::kRead, "`selection`");
    if (!is_any_of({WPL_VERB_FIRE, WPL_VERB_COPY})) {
      check_peer();
      operation_.verb == WPL_VERB_WAIT_WORD ? describe_word() : describe_buffer();
      check_targets();
    }
    if (command_.is_tagged()) {
      describe_message();
    }
    op_.shares = std::min(op_.shares, port_.max_sms(operation_.max_sms));
    return op_;
  }

 private:
  [[nodiscard]] bool is_any_of(std::initializer_list<wpl_verb> verbs) const {
    return std::ranges::find(verbs, operation_.verb) != verbs.end();
  }
  [[nodiscard]] bool moves_in_window() const { return is_any_of({WPL_VERB_PUT, WPL_VERB_GET}); }

  void check_unused_members() const {
    const wpl_operation& given = operation_;
    if (given.verb < WPL_VERB_SEND || given.verb > WPL_VERB_COPY) {
      throw Error(WPL_ERR_INVALID, "there is no verb {}", given.verb);
    }
    if (given.timeout_us < WPL_DEFAULT_TIMEOUT) {
      throw Error(WPL_ERR_INVALID, "the timeout is {} us", given.timeout_us);
    }
    if (given.reserved != 0) {
      throw Error(WPL_ERR_INVALID, "`reserved` is {}; set it to zero", given.reserved);
    }
    const bool is_message = is_any_of({WPL_VERB_SEND, WPL_VERB_RECV});
    const bool copies = given.verb == WPL_VERB_COPY;
    const bool has_buffer = is_message || copies || moves_in_window();
    const bool waits = given.verb == WPL_VERB_WAIT_WORD;
    const bool fires = given.verb == WPL_VERB_FIRE;
    const bool signals = given.signal_window != nullptr;
    const std::initializer_list<std::pair<const char*, bool>> stray{
        {"peer", given.peer != 0 && (fires || copies)},
        {"source", given.source != nullptr && !copies},
        {"tag", given.tag != 0 && !is_message},
        {"data", given.data != nullptr && !has_buffer && !waits},
        {"bytes", given.bytes != 0 && !has_buffer},
        {"window", (given.window != nullptr || given.offset != 0) && !moves_in_window()},
        {"signal_window", signals && !moves_in_window() && given.verb != WPL_VERB_SIGNAL},
        {"signal_value",
         (given.signal_offset | given.signal_value | given.signal_op) != 0 && !signals},
        {"value", (given.comparison | given.value) != 0 && !waits},
        {"channel", (given.channel != nullptr || given.selection != nullptr) && !fires}};
    for (const auto& [name, is_stray] : stray) {
      if (is_stray) {
        throw Error(WPL_ERR_INVALID, "`{}`, or what goes with it, is set and has no use here",
                    name);
      }
    }
  }

  void check_peer() const {
    comm_.check_rank(operation_.peer, is_any_of({WPL_VERB_RECV, WPL_VERB_WAIT_WORD}));
    if (operation_.verb == WPL_VERB_SEND) {
      check_send_tag(operation_.tag);
    }
  }

  /// Returns the address at which the port's kernels reach a range that is not empty.
  std::byte* reach(const void* data, std::size_t bytes, Access access, const char* name,
                   bool* is_pinned = nullptr) const {
    const Piece found = port_.locate(data, bytes, access);
    const Device device = found.allocation.device;
    const Pinned pinned = device == kHost ? comm_.context().accelerator()->find_pinned(
                                                {found.data, bytes}, port_.device())
                                          : Pinned{device, found.data};
    if (pinned.device != port_.device()) {
      throw Error(WPL_ERR_INVALID, "{} is neither on the port's GPU nor pinned for it", name);
    }
    if (is_pinned != nullptr) {
      *is_pinned = device == kHost;
    }
    return pinned.data;
  }

  /// As reach(), for an object that may be null.
  template <class Object>
  Object* for_gpu(Object* address, Access access, const char* name,
                  bool* is_pinned = nullptr) const {
    if (address == nullptr) {
      return nullptr;
    }
    if (reinterpret_cast<std::uintptr_t>(address) % sizeof(std::uint64_t) != 0) {
      throw Error(WPL_ERR_INVALID, "{} is not aligned to 8 bytes", name);
    }
    return reinterpret_cast<Object*>(reach(address, sizeof *address, access, name, is_pinned));
  }

  // DeviceOp::is_copy says how a copy is described.
  void describe_copy() {
    op_.shares = 1;
    op_.is_self_contained = true;
    command_.verb = on_gpu::Verb::kGet;
    command_.peer = comm_.rank();
    command_.bytes = operation_.bytes;
    if (command_.bytes == 0) {
      return;
    }
    command_.data =
        reinterpret_cast<char*>(reach(operation_.data, command_.bytes, Access::kWrite, "`data`"));
    command_.offset = reinterpret_cast<std::uintptr_t>(
        reach(operation_.source, command_.bytes, Access::kRead, "`source`"));
    const auto to = reinterpret_cast<std::uintptr_t>(command_.data);
    if (to == command_.offset) {
      return;
    }
    if (std::max(to, command_.offset) - std::min(to, command_.offset) < command_.bytes) {
      throw Error(WPL_ERR_INVALID, "`data` and `source` overlap");
    }
    op_.shares = port_.shares_for(command_.bytes);
  }

  void describe_firing() {
    const auto* const channel = reinterpret_cast<const Channel*>(operation_.channel);
    if (channel == nullptr || &channel->comm() != &comm_) {
      throw Error(WPL_ERR_INVALID, "`channel` is {}",
                  channel == nullptr ? "NULL" : "another comm's");
    }
    if (operation_.selection != nullptr && !channel->may_select()) {
      throw Error(WPL_ERR_INVALID, "a selection needs a channel that was made with `max_slices`");
    }
    op_ = channel->make_firing(port_);
    channel->hand_out();
  }

  void describe_windows() {
    if (moves_in_window()) {
      op_.window = port_.windows().handle_of(window_of(operation_.window, "window", port_), false);
      command_.window = op_.window.id;
      command_.offset = operation_.offset;
    }
    if (operation_.signal_window == nullptr && operation_.verb != WPL_VERB_SIGNAL) {
      return;
    }
    if (operation_.signal_op != WPL_ATOMIC_ADD && operation_.signal_op != WPL_ATOMIC_SWAP) {
      throw Error(WPL_ERR_INVALID, "a signal is an add or a swap");
    }
    op_.signalled = port_.windows().handle_of(
        window_of(operation_.signal_window, "signal_window", port_), false);
    command_.signal_window = op_.signalled.id;
    command_.signal_offset = operation_.signal_offset;
    command_.value = operation_.signal_value;
    command_.how = operation_.signal_op;
  }

  void describe_word() {
    if (operation_.data == nullptr) {
      throw Error(WPL_ERR_INVALID, "the word is NULL");
    }
    check_enum(operation_.comparison, WPL_WORD_NOT_EQUAL, "comparison");
    command_.data = reinterpret_cast<char*>(
        for_gpu(static_cast<std::uint64_t*>(operation_.data), Access::kRead, "the word"));
    command_.value = operation_.value;
    command_.how = operation_.comparison;
  }

  void describe_buffer() {
    const bool reads = is_any_of({WPL_VERB_SEND, WPL_VERB_PUT});
    const Allocation allocation =
        port_.locate(operation_.data, operation_.bytes, reads ? Access::kRead : Access::kWrite)
            .allocation;
    command_.data = static_cast<char*>(operation_.data);
    command_.bytes = operation_.bytes;
    if (allocation.device == kHost) {
      command_.flags = operation_.bytes != 0 ? on_gpu::Command::kOnHost : 0U;
      return;
    }
    if (allocation.device != port_.device()) {
      throw Error(WPL_ERR_INVALID, "the buffer is on another GPU than the comm's port");
    }
    if (operation_.bytes > on_gpu::kSlotBytes) {
      port_.proxy().remember(allocation);
      command_.allocation = allocation.id;
    }
  }

  // The gate of a peer that is lost may stay open for a moment longer.
  void describe_message() {
    const int peer = command_.peer;
    if (!port_.peers().may_reach(peer) || port_.is_lost(peer) || command_.tag == WPL_ANY_TAG ||
        command_.flags != 0) {
      return;
    }
    command_.flags = on_gpu::Command::kMatchable;
    op_.is_self_contained = port_.peers().is_open(operation_.verb == WPL_VERB_SEND, peer);
    if (command_.bytes > on_gpu::kFifoEagerBytes) {
      op_.shares = on_gpu::count_chunks(command_.bytes, on_gpu::kMostPipes);
    }
  }

  // A lost peer fails the operation on the GPU. Refusing it here would refuse its whole group.
  [[nodiscard]] Target& target_in(std::uint64_t window_id, bool writes) const {
    Window& window = port_.windows().find(window_id);
    Target& target = window.target_of(command_.peer, writes);
    if (window.access_status(target) == WPL_ERR_INVALID) {
      throw region_is_gone(command_.peer);
    }
    return target;
  }

  void check_targets() {
    bool is_self_contained = command_.window != 0 || command_.signal_window != 0;
    if (command_.signal_window != 0) {
      check_word({&target_in(command_.signal_window, true), command_.signal_offset, {}, 0});
      is_self_contained = on_gpu::can_signal(
          port_.windows().described(command_.signal_window, command_.peer), command_.how);
    }
    if (command_.window != 0) {
      const std::uint64_t room =
          target_in(command_.window, operation_.verb == WPL_VERB_PUT).key.bytes;
      if (command_.offset > room || command_.bytes > room - command_.offset) {
        throw Error(WPL_ERR_INVALID,
                    "the {} bytes at offset {} are outside the window, which has {} bytes",
                    command_.bytes, command_.offset, room);
      }
      const bool is_mapped =
          command_.flags == 0 &&
          port_.windows().described(command_.window, command_.peer).mapped != nullptr;
      op_.shares = is_mapped ? port_.shares_for(command_.bytes) : 1;
      is_self_contained &= is_mapped;
    }
    op_.is_self_contained = is_self_contained;
  }

  const wpl_operation& operation_;
  Port& port_;
  Comm& comm_;
  DeviceOp op_{};
  on_gpu::Command& command_ = op_.command;
};

}  // namespace

void FiredChannels::add(const DeviceOp& op) {
  if (op.channel.id != 0 && !ids_.insert(op.channel.id).second) {
    throw Error(WPL_ERR_INVALID, "an earlier operation fires that channel already");
  }
}

DeviceOp make_op(const wpl_operation& operation, Port& port) {
  return DeviceOpMaker(operation, port).make();
}

}  // namespace wpl
