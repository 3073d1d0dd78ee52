#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <optional>

#include "sys/library.hpp"

namespace wpl::verbs {

/// The values of ibv_fork_status, which the headers of rdma-core 34 lack.
enum class ForkStatus { kDisabled, kEnabled, kUnneeded };

/// The functions that libibverbs exports. Those that verbs.h defines inline, such as ibv_post_send,
/// go through a table in the device's context and are called directly.
struct Api {
#define WPL_VERB(prefix, name)     \
  decltype(::prefix##name)* name = \
      library ? library->find<decltype(::prefix##name)>(#prefix #name) : nullptr

  /// Without a library, as in the tests' double, every function starts as null.
  std::optional<Library> library;
  WPL_VERB(ibv_, get_device_list);
  WPL_VERB(ibv_, free_device_list);
  WPL_VERB(ibv_, open_device);
  WPL_VERB(ibv_, close_device);
  WPL_VERB(ibv_, query_device);
  WPL_VERB(ibv_, query_port);
  WPL_VERB(_ibv_, query_gid_ex);
  WPL_VERB(ibv_, query_pkey);
  WPL_VERB(ibv_, get_async_event);
  WPL_VERB(ibv_, ack_async_event);
  WPL_VERB(ibv_, alloc_pd);
  WPL_VERB(ibv_, dealloc_pd);
  WPL_VERB(ibv_, reg_mr_iova2);
  WPL_VERB(ibv_, reg_dmabuf_mr);
  WPL_VERB(ibv_, dereg_mr);
  WPL_VERB(ibv_, create_comp_channel);
  WPL_VERB(ibv_, destroy_comp_channel);
  WPL_VERB(ibv_, create_cq);
  WPL_VERB(ibv_, resize_cq);
  WPL_VERB(ibv_, destroy_cq);
  WPL_VERB(ibv_, get_cq_event);
  WPL_VERB(ibv_, ack_cq_events);
  WPL_VERB(ibv_, create_srq);
  WPL_VERB(ibv_, destroy_srq);
  WPL_VERB(ibv_, create_qp);
  WPL_VERB(ibv_, modify_qp);
  WPL_VERB(ibv_, destroy_qp);
  WPL_VERB(ibv_, wc_status_str);
  WPL_VERB(ibv_, event_type_str);
  WPL_VERB(ibv_, fork_init);
  /// Null before rdma-core 35, and fork support is then always turned on.
  ForkStatus (*is_fork_initialized)() =
      library ? library->try_find<ForkStatus()>("ibv_is_fork_initialized") : nullptr;
#undef WPL_VERB
};

/// Loads libibverbs at the first call. Throws Error if it is missing or too old.
[[nodiscard]] const Api& api();

/// Makes api() return `table`; null restores the real one. Not exported: it is the seam for the
/// tests' double.
void substitute_api(const Api* table);

/// What the inline ibv_query_port and ibv_query_device_ex do, without their link-time references to
/// the library. They return 0 or an errno.
[[nodiscard]] int query_port(ibv_context* device, int port, ibv_port_attr& attributes);
[[nodiscard]] int query_device(ibv_context* device, ibv_device_attr_ex& attributes);

/// Returns ibv_port_attr::active_speed_ex, which older headers lack and XDR needs. It is 0 if the
/// library or the kernel does not report it.
[[nodiscard]] std::uint32_t query_extended_speed(ibv_context* device, int port);

struct Destroy {
  void operator()(ibv_context* device) const noexcept { api().close_device(device); }
  void operator()(ibv_pd* domain) const noexcept { api().dealloc_pd(domain); }
  void operator()(ibv_td* domain) const noexcept { ibv_dealloc_td(domain); }
  void operator()(ibv_mr* region) const noexcept { api().dereg_mr(region); }
  void operator()(ibv_comp_channel* channel) const noexcept { api().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const noexcept { api().destroy_cq(queue); }
  void operator()(ibv_srq* queue) const noexcept { api().destroy_srq(queue); }
  void operator()(ibv_qp* qp) const noexcept { api().destroy_qp(qp); }
};

template <class Object>
using Owned = std::unique_ptr<Object, Destroy>;

}  // namespace wpl::verbs
