#include "gpu/channel/mapped_channel.hpp"

#include <thread>

namespace wpl {
namespace {

/// Bounds the time of a copy. It assumes only 10 MB/s for each thread, and 2 GB/s at most in all.
Duration longest_copy(std::uint64_t bytes, on_gpu::Word threads) {
  return std::chrono::seconds(1) + Duration(bytes / (10 * std::min<on_gpu::Word>(threads, 200)));
}

}  // namespace

void MappedChannel::describe_path(on_gpu::ChannelHandle& handle) const {
  const MappedRange& mailbox = *mappings_.mailbox.value().mapped();
  handle.other = reinterpret_cast<on_gpu::Mailbox*>(mailbox.data);
  handle.remote_buffer =
      mappings_.buffer ? reinterpret_cast<char*>(mappings_.buffer->mapped()->data) : nullptr;
  handle.flags |= mailbox.access.is_same_gpu ? on_gpu::ChannelHandle::kSameGpu : 0U;
}

DeviceOp MappedChannel::make_firing(const PortResources& port) const {
  DeviceOp op = Channel::make_firing(port);
  op.is_self_contained = true;
  if (sends_) {
    std::uint64_t bytes = 0;  // A selection is not known yet, so assume that it takes everything.
    for (const Piece& buffer : buffers_) {
      bytes += buffer.bytes;
    }
    op.shares = std::min(port.shares_for(std::min(bytes, capacity_)), on_gpu::kMostParts);
    op.scratch = &op.channel.own->scratch;
  }
  return op;
}

Request& MappedChannel::start_for_proxy(Buffer buffer, std::uint64_t number) {
  watch_send();
  return forwarder_->start(handle(*port_), std::move(buffer), number);
}

bool MappedChannel::poll(Clock::time_point now) {
  const bool is_host_idle = host_firing_.poll();
  return (!forwarder_ || forwarder_->poll(now)) && is_host_idle;
}

void MappedChannel::take_back_credit() const {
  const on_gpu::ChannelHandle end = handle(*port_);
  port_->copy(std::array{copy_of_word(&end.other->receives_begun, &end.own->fired)});
}

void MappedChannel::await_late_write(Clock::time_point since) const {
  const on_gpu::ChannelHandle end = handle(*port_);
  const Pool::Lease seen = port_->pinned_memory().take(sizeof(on_gpu::Word));
  // Even a peer that was lost long ago may have a kernel that is still copying.
  constexpr Duration kShortestWatch = std::chrono::milliseconds(100);
  const Clock::time_point earliest_end = Clock::now() + kShortestWatch;
  for (on_gpu::Word last = 0;; std::this_thread::sleep_for(Duration(100))) {
    const Clock::time_point now = Clock::now();
    port_->copy(std::array{copy_of_word(seen.as<on_gpu::Word>(), &end.own->writer_threads)});
    const on_gpu::Word word = *seen.as<on_gpu::Word>();
    if (last != 0 && word != last) {
      since = Clock::now();
    }
    last = word;
    const on_gpu::Word threads = word % (on_gpu::Word{1} << on_gpu::kProgressShift);
    if (threads == 0 || now > std::max(since + longest_copy(end.bytes, threads), earliest_end)) {
      return;
    }
  }
}

}  // namespace wpl
