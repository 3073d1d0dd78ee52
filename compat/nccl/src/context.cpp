#include "context.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "environment.hpp"
#include "log.hpp"
#include "variable.hpp"

namespace warpline::nccl {
namespace {

struct SharedContexts {
  std::mutex mutex;
  std::map<std::pair<int, std::string>, std::shared_ptr<Context>> by_gpu_and_settings;
};

/// It is never destroyed, since CUDA may have shut down before the static objects are.
SharedContexts& shared_contexts() {
  static SharedContexts& contexts = *new SharedContexts;
  return contexts;
}

}  // namespace

Context::Context(const std::string& settings) {
  const wpl_context_options options{sizeof options, settings.c_str()};
  wpl_context* made = nullptr;
  check(wpl_context_create(&options, &made));
  context_.reset(made);
}

std::shared_ptr<Context> Context::of_gpu(int gpu, const Config& config) {
  const std::string settings = translate_settings(config, Devices::of_this_machine());
  const std::lock_guard lock(shared_contexts().mutex);
  std::shared_ptr<Context>& context = shared_contexts().by_gpu_and_settings[{gpu, settings}];
  if (!context) {
    context = std::make_shared<Context>(settings);
    if (!settings.empty() && gpu != kNoGpu) {
      log(Level::kInfo,
          concatenate("NCCL's variables give GPU ", gpu, " these settings: ", settings));
    }
  }
  return context;
}

void Context::forget_shared() {
  std::unique_lock lock(shared_contexts().mutex);
  const auto forgotten = std::exchange(shared_contexts().by_gpu_and_settings, {});
  lock.unlock();  // Destroying a context may wait for its GPU.
}

ncclUniqueId Context::make_id() const {
  static_assert(sizeof(ncclUniqueId) >= WPL_RELAYED_ID_BYTES);
  wpl_comm_id made{};
  check(wpl_comm_id_create(get(), WPL_ID_RELAYED, &made));
  ncclUniqueId id{};
  std::memcpy(id.internal, made.text, WPL_RELAYED_ID_BYTES);
  return id;
}

std::optional<std::chrono::microseconds> Context::abort_timeout() const {
  std::int64_t time_us = 0;
  check(wpl_setting_time(get(), "WARPLINE_NCCL_ABORT_TIMEOUT", &time_us));
  return time_us != WPL_FOREVER ? std::optional(std::chrono::microseconds(time_us)) : std::nullopt;
}

std::int64_t start_timeout_us() {
  return variable("WARPLINE_START_TIMEOUT").empty() ? WPL_FOREVER : WPL_DEFAULT_TIMEOUT;
}

}  // namespace warpline::nccl
