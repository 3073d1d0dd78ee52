// The test NIC's events: those of completion channels, and the asynchronous ones of contexts.
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <thread>

#include "doubles/nic_state.hpp"

namespace suite::nic {
namespace {

bool await_readable(int fd, int timeout_ms) {
  pollfd request{fd, POLLIN, 0};
  return poll(&request, 1, timeout_ms) > 0;
}

/// Returns 0 or -1, and blocks unless the user has made `fd` non-blocking, as a read of it would.
template <class Attempt>
int read_event(int fd, Attempt attempt) {
  int error = attempt();
  while (error == EAGAIN && (fcntl(fd, F_GETFL) & O_NONBLOCK) == 0) {
    error = await_readable(fd, -1) ? attempt() : EINTR;
  }
  if (error == 0) {
    return 0;
  }
  errno = error;
  return -1;
}

ibv_comp_channel* create_channel(Nic& nic, ibv_context* handle) {
  Context& context = context_of(nic, handle);
  require(!nic.failed, EIO);
  Channel& channel = nic.channels.emplace_back();
  channel.context = handle;
  channel.fd = channel.events.fd();
  ++context.users;
  nic.handles.insert(static_cast<ibv_comp_channel*>(&channel));
  return &channel;
}

int destroy_channel(Nic& nic, ibv_comp_channel* handle) {
  const Channel& channel = object<Channel>(nic, handle);
  require(channel.refcnt == 0, EBUSY);
  --context_of(nic, channel.context).users;
  nic.handles.erase(handle);
  erase(nic.channels, channel);
  return 0;
}

int try_get_cq_event(Nic& nic, ibv_comp_channel* channel, ibv_cq** queue, void** queue_context) {
  const std::optional<Event> event = object<Channel>(nic, channel).events.try_pop();
  if (!event) {
    return EAGAIN;
  }
  *queue = static_cast<ibv_cq*>(event->subject);
  *queue_context = (*queue)->cq_context;
  ++object<CompletionQueue>(nic, *queue).unacknowledged;
  return 0;
}

int get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** queue_context) {
  return read_event(channel->fd,
                    [&] { return Verb<try_get_cq_event>::call(channel, queue, queue_context); });
}

void ack_cq_events(Nic& nic, ibv_cq* handle, unsigned count) {
  CompletionQueue& queue = object<CompletionQueue>(nic, handle);
  if (count > queue.unacknowledged) {
    forbid("more completion events acknowledged than were got");
  }
  queue.unacknowledged -= count;
}

int try_get_async_event(Nic& nic, ibv_context* context, ibv_async_event* out) {
  const std::optional<Event> event = context_of(nic, context).events.try_pop();
  if (!event) {
    return EAGAIN;
  }
  if (event->subject != nullptr) {
    nic.unacknowledged.insert(event->subject);
  }
  *out = event->details;
  return 0;
}

int get_async_event(ibv_context* context, ibv_async_event* out) {
  return read_event(context->async_fd,
                    [&] { return Verb<try_get_async_event>::call(context, out); });
}

void ack_async_event(Nic& nic, ibv_async_event* event) {
  const ibv_event_type type = event->event_type;
  if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
      type == IBV_EVENT_DEVICE_FATAL) {
    return;
  }
  const auto found = type == IBV_EVENT_CQ_ERR ? nic.unacknowledged.find(event->element.cq)
                                              : nic.unacknowledged.find(event->element.qp);
  if (found == nic.unacknowledged.end()) {
    forbid("an asynchronous event acknowledged twice, or after the end of its object");
  }
  nic.unacknowledged.erase(found);
}

const char* event_type_text(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_CQ_ERR:
      return "CQ error";
    case IBV_EVENT_QP_REQ_ERR:
      return "invalid request local work queue error";
    case IBV_EVENT_QP_ACCESS_ERR:
      return "local access violation work queue error";
    case IBV_EVENT_COMM_EST:
      return "communication established";
    case IBV_EVENT_DEVICE_FATAL:
      return "local catastrophic error";
    case IBV_EVENT_PORT_ACTIVE:
      return "port active";
    case IBV_EVENT_PORT_ERR:
      return "port error";
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return "last WQE reached";
    default:
      return "unknown";
  }
}

}  // namespace

EventQueue::EventQueue() : fd_(checked(eventfd(0, EFD_CLOEXEC), "eventfd")) {}

void EventQueue::push(const Event& event) {
  events_.push_back(event);
  eventfd_write(fd(), 1);
}

std::optional<Event> EventQueue::try_pop() {
  if (events_.empty()) {
    return std::nullopt;
  }
  const Event event = events_.front();
  events_.pop_front();
  clear_if_empty();
  return event;
}

void EventQueue::forget(const void* subject) {
  std::erase_if(events_, [&](const Event& event) { return event.subject == subject; });
  clear_if_empty();
}

void EventQueue::clear_if_empty() {
  if (eventfd_t count = 0; events_.empty() && await_readable(fd(), 0)) {
    eventfd_read(fd(), &count);
  }
}

void raise_everywhere(Nic& nic, ibv_event_type type, const Device* device) {
  for (Context& context : nic.contexts) {
    if (device == nullptr || context.context.device == device) {
      context.events.push(
          {nullptr, {{.port_num = type == IBV_EVENT_DEVICE_FATAL ? 0 : kPort}, type}});
    }
  }
}

void raise(Nic& nic, QueuePair& pair, ibv_event_type type) {
  ibv_qp* handle = &pair;
  context_of(nic, pair.context).events.push({handle, {{.qp = handle}, type}});
}

void raise(Nic& nic, CompletionQueue& queue, ibv_event_type type) {
  ibv_cq* handle = &queue;
  context_of(nic, queue.context).events.push({handle, {{.cq = handle}, type}});
}

void retire_events(Nic& nic, ibv_context* context, const void* subject) {
  // As in ibv_get_async_event(3), it waits for another thread that has an event in hand.
  constexpr int kLongestWaitMs = 2000;
  for (int waited_ms = 0; nic.unacknowledged.contains(subject) && waited_ms < kLongestWaitMs;
       ++waited_ms) {
    nic.mutex.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    nic.mutex.lock();
  }
  if (nic.unacknowledged.erase(subject) != 0) {
    complain("the destruction of an object with an unacknowledged asynchronous event, which hangs");
  }
  context_of(nic, context).events.forget(subject);
}

void add_event_verbs(Nic& nic) {
  nic.api.create_comp_channel = Verb<create_channel>::call;
  nic.api.destroy_comp_channel = Verb<destroy_channel>::call;
  nic.api.get_cq_event = get_cq_event;
  nic.api.ack_cq_events = Verb<ack_cq_events>::call;
  nic.api.get_async_event = get_async_event;
  nic.api.ack_async_event = Verb<ack_async_event>::call;
  nic.api.event_type_str = event_type_text;
}

}  // namespace suite::nic
