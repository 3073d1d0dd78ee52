#include "transport/verbs/api.hpp"

#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>

namespace wpl::verbs {
namespace {

std::atomic<const Api*> substitute{nullptr};

}  // namespace

const Api& api() {
  if (const Api* table = substitute.load()) {
    return *table;
  }
  return load_once<Api>([] { return Api{Library("libibverbs.so.1")}; });
}

void substitute_api(const Api* table) { substitute = table; }

int query_port(ibv_context* device, int port, ibv_port_attr& attributes) {
  attributes = {};
  const auto number = static_cast<std::uint8_t>(port);
  if (const verbs_context* extended = verbs_get_ctx_op(device, query_port)) {
    return extended->query_port(device, number, &attributes, sizeof attributes);
  }
  return (api().query_port)(device, number, reinterpret_cast<_compat_ibv_port_attr*>(&attributes));
}

std::uint32_t query_extended_speed(ibv_context* device, int port) {
  constexpr std::size_t kSpeedOffset = offsetof(ibv_port_attr, port_cap_flags2) + 4;
  std::uint32_t speed = 0;
  std::array<ibv_port_attr, 2> room{};
  const verbs_context* const extended = verbs_get_ctx_op(device, query_port);
  if (extended != nullptr && extended->query_port(device, static_cast<std::uint8_t>(port),
                                                  room.data(), kSpeedOffset + sizeof speed) == 0) {
    std::memcpy(&speed, reinterpret_cast<const std::byte*>(room.data()) + kSpeedOffset,
                sizeof speed);
  }
  return speed;
}

int query_device(ibv_context* device, ibv_device_attr_ex& attributes) {
  attributes = {};
  if (const verbs_context* extended = verbs_get_ctx_op(device, query_device_ex)) {
    if (extended->query_device_ex(device, nullptr, &attributes, sizeof attributes) == 0) {
      return 0;
    }
    attributes = {};
  }
  return api().query_device(device, &attributes.orig_attr);
}

}  // namespace wpl::verbs
