#pragma once

#include <cerrno>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "transport/verbs/port.hpp"

namespace wpl::verbs {

/// An open port with its protection domain, which a context's links and regions share. Thread-safe.
class Domain {
 public:
  /// An asynchronous event. Its object may be gone already.
  struct Event {
    const Domain& domain;
    ibv_event_type type;
    const void* queue;        ///< The CQ or SRQ that it concerns, or null.
    std::uint32_t qp_number;  ///< The QP that it concerns, or 0.
  };

  class Subscriber {
   public:
    virtual void on_event(const Event& event) = 0;

   protected:
    ~Subscriber() = default;
  };

  /// The port must outlive the domain. `place` is its index among the ports of the context.
  Domain(const Port& opened, std::size_t place);

  [[nodiscard]] ibv_context* device() const noexcept { return port.device.get(); }
  [[nodiscard]] ibv_pd* pd() const noexcept { return pd_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const noexcept { return port.limits.orig_attr; }

  /// Throws "cannot <action> with <port>: <reason>".
  [[noreturn]] void fail(std::string_view action, int code) const;

  /// Like fail(), for an action that pins memory, so that the error can name the locked-memory
  /// limit.
  [[noreturn]] void fail_to_pin(std::string_view action, int code) const;

  /// Owns what a verbs call returned, or fails with its errno.
  template <class Object>
  [[nodiscard]] Owned<Object> checked(Object* made, std::string_view action) const {
    if (made == nullptr) {
      fail_to_pin(action, errno);
    }
    return Owned<Object>(made);
  }

  /// Gives a region iovas that no other region of this process has had or will have. There are none
  /// if the device needs the process's own addresses, or after some billions of regions.
  ///
  /// The mlx5 driver hands the rkey of the latest deregistration to the next registration, which is
  /// often of the same memory. A peer that kept the rkey also kept the old iova, so the NIC refuses
  /// it.
  [[nodiscard]] std::optional<std::uint64_t> take_iova(std::uintptr_t start, std::uint64_t bytes,
                                                       bool on_demand) const noexcept;

  /// Whether an MR may have other iovas than the process's addresses.
  [[nodiscard]] bool translates_iovas(bool on_demand) const noexcept;

  /// QP numbers have 24 bits, and differ only within a device. A tag differs among all the ports of
  /// a context, and is never 0.
  [[nodiscard]] std::uint32_t tag_of(std::uint32_t qp_number) const noexcept {
    return static_cast<std::uint32_t>(index) << 24 | qp_number;
  }

  /// Whether the port is up now.
  [[nodiscard]] bool is_active() const noexcept;

  /// The caller of these three must not hold a lock that on_event takes.
  void subscribe(Subscriber& subscriber);
  void unsubscribe(Subscriber& subscriber) noexcept;
  void dispatch_events();
  [[nodiscard]] int events_fd() const noexcept { return device()->async_fd; }

  const Port& port;
  const std::size_t index;

 private:
  Owned<ibv_pd> pd_;
  std::mutex mutex_;
  std::vector<Subscriber*> subscribers_;
};

/// How much this process may pin, unless it has CAP_IPC_LOCK. UINT64_MAX if there is no limit.
[[nodiscard]] std::uint64_t locked_memory_limit_bytes() noexcept;

/// The text of an errno from pinning memory. It names the locked-memory limit if that may be the
/// cause.
[[nodiscard]] std::string explain_pinning(int code);

void make_non_blocking(int fd);

}  // namespace wpl::verbs
