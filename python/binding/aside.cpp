#include "aside.hpp"

#include <dlfcn.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "deadline.hpp"
#include "errors.hpp"

namespace binding {
namespace {

/// Does nothing unless the process has loaded the CUDA driver.
template <class Argument>
void call_driver(const char* name, Argument argument) {
  if (void* const driver = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    if (void* const function = ::dlsym(driver, name)) {
      reinterpret_cast<int (*)(Argument)>(function)(argument);
    }
    ::dlclose(driver);
  }
}

}  // namespace

struct Aside::Outcome {
  std::mutex mutex;
  std::condition_variable ended;
  wpl_status status = WPL_PENDING;
  std::string error;
};

Aside::Aside(std::function<wpl_status()> call) : outcome_(std::make_shared<Outcome>()) {
  void* context = nullptr;
  call_driver("cuCtxGetCurrent", &context);
  std::thread([outcome = outcome_, context, call = std::move(call)] {
    if (context != nullptr) {
      call_driver("cuCtxSetCurrent", context);
    }
    const wpl_status status = call();
    const std::lock_guard lock(outcome->mutex);
    outcome->status = status;
    outcome->error = wpl_last_error();
    outcome->ended.notify_all();
  }).detach();
}

bool Aside::wait_for_a_slice() const {
  const WithoutGil released;
  std::unique_lock lock(outcome_->mutex);
  return outcome_->ended.wait_for(lock, kSlice, [&] { return outcome_->status != WPL_PENDING; });
}

void Aside::wait() const {
  while (!wait_for_a_slice()) {
    handle_signals();
  }
  if (outcome_->status != WPL_OK) {
    fail(outcome_->status, outcome_->error);
  }
}

void Aside::join() const {
  while (!wait_for_a_slice()) {
  }
}

}  // namespace binding
