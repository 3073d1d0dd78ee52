#include "transport/verbs/domain.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <atomic>
#include <system_error>

#include "base/error.hpp"

namespace wpl::verbs {
namespace {

/// Other registrations use the process's addresses, which have at most 57 bits.
constexpr std::uint64_t kFirstIova = std::uint64_t{1} << 60;
constexpr std::uint64_t kEndOfIovas = std::uint64_t{1} << 63;

/// All domains share it, since a region has the same iovas on each of its ports.
std::atomic<std::uint64_t> next_iova{kFirstIova};

/// An iova keeps its address's place in the largest huge page, so that the NIC can use such pages.
constexpr std::uint64_t kIovaStepBytes = std::uint64_t{1} << 30;

/// The driver of Omni-Path, rdmavt, treats the address in a local SGE as a virtual address.
constexpr std::uint32_t kOmniPathVendor = 0x1175;

/// Only mlx5 translates an iova when it pages on demand. Soft-RoCE takes it for the address.
constexpr std::uint32_t kMellanoxVendor = 0x02c9;

Domain::Event summarise(const Domain& domain, const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR:
      return {domain, event.event_type, event.element.cq, 0};
    case IBV_EVENT_SRQ_ERR:
      return {domain, event.event_type, event.element.srq, 0};
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return {domain, event.event_type, nullptr, event.element.qp->qp_num};
    default:
      return {domain, event.event_type, nullptr, 0};
  }
}

wpl_status status_of(int code) {
  if (code == ENOMEM || code == EMFILE) {
    return WPL_ERR_RESOURCE;
  }
  return code == EOPNOTSUPP || code == EPROTONOSUPPORT ? WPL_ERR_UNSUPPORTED : WPL_ERR_DEVICE;
}

bool is_at_locked_limit(int code) {
  const std::uint64_t limit = locked_memory_limit_bytes();
  return (code == ENOMEM && limit != UINT64_MAX) || (code == EPERM && limit == 0);
}

}  // namespace

std::uint64_t locked_memory_limit_bytes() noexcept {
  rlimit limit{};
  const bool finite = ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return finite ? limit.rlim_cur : UINT64_MAX;
}

std::string explain_pinning(int code) {
  std::string text = std::generic_category().message(code);
  if (is_at_locked_limit(code)) {
    text += fmt::format("; the locked-memory limit is {}; raise it with ulimit -l",
                        format_bytes(locked_memory_limit_bytes()));
  }
  return text;
}

void make_non_blocking(int fd) {
  if (::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK) != 0) {
    throw_errno("watch an RDMA device");
  }
}

Domain::Domain(const Port& opened, std::size_t place)
    : port(opened),
      index(place),
      pd_(checked(api().alloc_pd(device()), "create a protection domain")) {
  make_non_blocking(events_fd());
}

void Domain::fail(std::string_view action, int code) const {
  throw Error(status_of(code), "cannot {} with {}: {}", action, port.name,
              std::generic_category().message(code));
}

void Domain::fail_to_pin(std::string_view action, int code) const {
  throw Error(is_at_locked_limit(code) ? WPL_ERR_RESOURCE : status_of(code),
              "cannot {} with {}: {}", action, port.name, explain_pinning(code));
}

bool Domain::translates_iovas(bool on_demand) const noexcept {
  const std::uint32_t vendor = limits().vendor_id;
  return vendor != kOmniPathVendor && (!on_demand || vendor == kMellanoxVendor);
}

std::optional<std::uint64_t> Domain::take_iova(std::uintptr_t start, std::uint64_t bytes,
                                               bool on_demand) const noexcept {
  if (!translates_iovas(on_demand) || bytes >= kFirstIova) {
    return std::nullopt;
  }
  const std::uint64_t lead = start % kIovaStepBytes;
  const std::uint64_t span = (lead + bytes + kIovaStepBytes - 1) / kIovaStepBytes * kIovaStepBytes;
  for (std::uint64_t base = next_iova.load(); span <= kEndOfIovas - base;) {
    if (next_iova.compare_exchange_weak(base, base + span)) {
      return base + lead;
    }
  }
  return std::nullopt;
}

bool Domain::is_active() const noexcept {
  ibv_port_attr now{};
  return query_port(device(), port.number, now) == 0 && now.state == IBV_PORT_ACTIVE;
}

void Domain::subscribe(Subscriber& subscriber) {
  const std::lock_guard lock(mutex_);
  subscribers_.push_back(&subscriber);
}

void Domain::unsubscribe(Subscriber& subscriber) noexcept {
  const std::lock_guard lock(mutex_);
  std::erase(subscribers_, &subscriber);
}

// Destroying an object waits until its events are acknowledged, so each is acknowledged before any
// lock is taken.
void Domain::dispatch_events() {
  ibv_async_event raw{};
  while (api().get_async_event(device(), &raw) == 0) {
    const Event event = summarise(*this, raw);
    const bool of_port = event.type == IBV_EVENT_PORT_ERR || event.type == IBV_EVENT_PORT_ACTIVE;
    const bool ours = !of_port || raw.element.port_num == port.number;
    api().ack_async_event(&raw);
    const std::lock_guard lock(mutex_);
    for (Subscriber* subscriber : subscribers_) {
      if (ours) {
        subscriber->on_event(event);
      }
    }
  }
}

}  // namespace wpl::verbs
