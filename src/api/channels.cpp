#include "gpu/channels.hpp"

#include "api/boundary.hpp"
#include "api/device_handle.hpp"

namespace wpl {
namespace {

Channel* unwrap_channel(wpl_channel* channel) { return reinterpret_cast<Channel*>(channel); }

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_channels_create(wpl_comm* comm, const wpl_channel_options* options, size_t count,
                               int64_t timeout_us, wpl_channel** channels) {
  return guarded("create channels", [&] {
    const std::vector<wpl_channel_options> given = checked_list(options, count, "options");
    if (count != 0) {
      std::fill_n(&required(channels, "channels"), count, nullptr);
    }
    const Duration timeout = checked_timeout(timeout_us);
    for (Channel* made : Channels::of(required(unwrap(comm), "comm")).create(given, timeout)) {
      *channels++ = reinterpret_cast<wpl_channel*>(made);
    }
    return WPL_OK;
  });
}

void wpl_channel_destroy(wpl_channel* channel) {
  if (Channel* const gone = unwrap_channel(channel);
      gone != nullptr && !gone->comm().is_inherited()) {
    Channels::of(gone->comm()).destroy(*gone);
  }
}

wpl_status wpl_channel_start(wpl_channel* channel, wpl_request** request) {
  return guarded("fire a channel", [&] {
    required(request, "request") = nullptr;
    *request = wrap(&required(unwrap_channel(channel), "channel").start());
    return WPL_OK;
  });
}

wpl_status wpl_channel_path_query(wpl_channel* channel, wpl_path_info* info) {
  return guarded("query a path", [&] {
    check_path_info(required(info, "info"));
    fill_path_info(required(unwrap_channel(channel), "channel").path(), *info);
    return WPL_OK;
  });
}

wpl_status wpl_channel_device_handle(wpl_channel* channel, uint32_t version,
                                     wpl_device_channel* handle) {
  return guarded("get a channel's device handle", [&] {
    check_device_version(version);
    required(handle, "handle") = {};
    const Channel& shown = required(unwrap_channel(channel), "channel");
    Port& port = Port::of(shown.comm());
    shown.hand_out();
    hand_out(port, shown.handle(port), *handle);
    return WPL_OK;
  });
}
