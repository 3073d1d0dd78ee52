#include "gpu/channel/channel.hpp"

#include "base/bytes.hpp"

namespace wpl {
namespace {

void check_options(const Comm& comm, const wpl_channel_options& options) {
  const std::uint64_t direction = options.flags & ~std::uint64_t{WPL_CHANNEL_UNPAIRED};
  if (direction != WPL_CHANNEL_SEND && direction != WPL_CHANNEL_RECV) {
    throw Error(WPL_ERR_INVALID,
                "the flags are {:#x}; give one of WPL_CHANNEL_SEND and WPL_CHANNEL_RECV",
                options.flags);
  }
  const bool allows_wildcards = options.flags == (WPL_CHANNEL_RECV | WPL_CHANNEL_UNPAIRED);
  if (!allows_wildcards && (options.peer == WPL_ANY_SOURCE || options.tag == WPL_ANY_TAG)) {
    throw Error(WPL_ERR_INVALID, "only an unpaired receive may have a wildcard");
  }
  comm.check_rank(options.peer, allows_wildcards);
  if (options.max_slices > WPL_MAX_SLICES) {
    throw Error(WPL_ERR_INVALID, "`max_slices` is {}, and the limit is {}", options.max_slices,
                WPL_MAX_SLICES);
  }
  if (options.more_buffer_count >= WPL_MAX_CHANNEL_BUFFERS) {
    throw Error(WPL_ERR_INVALID, "there are {} more buffers, and the limit is {} in all",
                options.more_buffer_count, WPL_MAX_CHANNEL_BUFFERS);
  }
  if (options.more_buffer_count != 0 &&
      (options.more_buffers == nullptr || options.max_slices == 0)) {
    throw Error(WPL_ERR_INVALID, "`more_buffer_count` needs `more_buffers` and `max_slices`");
  }
  if (options.max_slices != 0 && direction != WPL_CHANNEL_SEND) {
    throw Error(WPL_ERR_INVALID, "`max_slices` is for sends");
  }
}

}  // namespace

Channel::Channel(Comm& comm, std::uint64_t id, const wpl_channel_options& options)
    : comm_(comm),
      id_(id),
      peer_(options.peer),
      tag_(options.tag),
      sends_((options.flags & WPL_CHANNEL_SEND) != 0),
      has_other_end_((options.flags & WPL_CHANNEL_UNPAIRED) == 0),
      max_slices_(options.max_slices) {
  check_options(comm, options);
  locate_buffers(options);
  path_.path = "messages";
  if (!has_other_end_) {
    path_.rejected.add(kMappedChannelPath, "the end is unpaired");
  }
  if (device_ == kHost && may_select()) {
    throw Error(WPL_ERR_INVALID, "the buffers of a selection must be in GPU memory");
  }
}

void Channel::locate_buffers(const wpl_channel_options& options) {
  std::vector<wpl_piece> given{{options.data, options.bytes}};
  given.insert(given.end(), options.more_buffers, options.more_buffers + options.more_buffer_count);
  const Comm::Lock comm_lock(comm_);
  std::optional<Device> device;
  for (const auto [data, bytes] : given) {
    const Buffer buffer = comm_.locator().locate(
        data, bytes, sends_ ? Access::kRead : Access::kWrite, WPL_MEMORY_AUTO);
    if (bytes != 0 &&
        std::exchange(device, buffer.device).value_or(buffer.device) != buffer.device) {
      throw Error(WPL_ERR_INVALID, "buffer {} is in other memory than those before it",
                  buffers_.size());
    }
    buffers_.push_back({buffer.data, bytes, 0, buffer.allocation()});
  }
  // An end with no bytes is only a signal. Its pointer says whether it belongs to the GPU.
  Allocation pointed_to;
  if (NonBlockingAccelerator* const gpu = comm_.context().accelerator();
      !device && gpu != nullptr) {
    static_cast<void>(gpu->locate(options.data, pointed_to));
  }
  device_ = device.value_or(pointed_to.device);
}

void Channel::attach(PortResources& port) {
  port_ = &port;
  if (port_->device() != device_) {
    throw Error(WPL_ERR_INVALID, "the buffer is on another GPU than the comm's port");
  }
  on_gpu::Mailbox mailbox{};
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    mailbox.buffers[i] = {buffers_[i].data, buffers_[i].bytes};
  }
  mailbox_ = port_->upload(bytes_of(mailbox));
  control_ = port_->pinned_memory().take(sizeof(ControlBlock));
  control() = {};
}

on_gpu::ChannelHandle Channel::handle(const PortResources& port) const {
  using Handle = on_gpu::ChannelHandle;
  const Piece& buffer = buffers_.front();
  const bool on_host = port_ != &port && buffer.bytes != 0;
  Handle made{mailbox_.as<on_gpu::Mailbox>(),
              nullptr,
              reinterpret_cast<char*>(buffer.data),
              buffer.bytes,
              nullptr,
              capacity_,
              port_ != nullptr ? &control().abort_status : nullptr,
              id_,
              tag_,
              peer_,
              (sends_ ? Handle::kSends : 0U) | (on_host ? Handle::kOnHost : 0U),
              static_cast<std::uint32_t>(buffers_.size()),
              max_slices_,
              nullptr};
  made.flags |= has_other_end_ ? Handle::kPaired : 0U;
  describe_path(made);
  made.flags |= on_gpu::fast_path_flags(made);
  return made;
}

DeviceOp Channel::make_firing(const PortResources& port) const {
  DeviceOp op{};
  op.channel = handle(port);
  op.command.verb = on_gpu::Verb::kFire;
  op.command.peer = peer_;
  op.command.tag = tag_;
  op.shares = 1;
  return op;
}

Request& Channel::start() {
  if (sends_ && buffers_.front().bytes > capacity_) {
    throw Error(WPL_ERR_INVALID, "buffer 0 is longer than the other end's {} bytes", capacity_);
  }
  return start_from_host();
}

void Channel::watch_send() {
  if (!sends_) {
    throw Error(WPL_ERR_INVALID, "the GPU described a send that the channel cannot make");
  }
  if (const std::optional<Error>& why = comm_.peer(peer_).loss ? comm_.peer(peer_).loss : closed_) {
    throw Error(*why);
  }
  comm_.hooks().find<ChannelTable>()->watch(*this);
}

void Channel::publish_abort_status(bool is_withdrawn) noexcept {
  if (port_ != nullptr) {
    const wpl_status if_open = is_withdrawn ? WPL_ERR_CANCELLED : WPL_OK;
    const wpl_status why = closed_ ? closed_->status() : if_open;
    std::atomic_ref(control().abort_status).store(on_gpu::as_abort_status(why));
  }
}

void Channel::close(const Error& why) {
  stop_nic(why);
  closed_ = why;
  publish_abort_status(false);
  comm_.requests().for_each_in_flight([&](Request& request) {
    // A receive that has been matched may finish: its data has all come, or the sender withdraws
    // it.
    const bool may_finish =
        why.status() != WPL_ERR_CANCELLED && !sends_ && request.stage() != Stage::kPosted;
    if (request.channel == id_ && !may_finish) {
      comm_.withdraw(request, why);
    }
  });
  comm_.requests().forbid_undoing(id_);
}

Channel& ChannelTable::find(std::uint64_t id) const {
  const auto found = channels_.find(id);
  if (found == channels_.end()) {
    throw Error(WPL_ERR_CANCELLED, "this rank destroyed the channel");
  }
  return *found->second;
}

void ChannelTable::watch(Channel& channel) {
  if (std::ranges::count(watched_, &channel) == 0) {
    watched_.push_back(&channel);
  }
}

}  // namespace wpl
