#include "error.hpp"

#include <array>
#include <cstdio>
#include <mutex>

#include "log.hpp"

namespace warpline::nccl {
namespace {

using ErrorText = std::array<char, 1024>;

std::mutex process_error_mutex;
ErrorText process_error;
thread_local ErrorText thread_error;
thread_local bool has_thread_failed = false;

/// It is made in advance, since making it takes memory.
const Error kOutOfMemory(ncclSystemError, "there is not enough host memory");

ncclResult_t result_of(wpl_status status) noexcept {
  switch (status) {
    case WPL_ERR_INVALID:
      return ncclInvalidArgument;
    case WPL_ERR_PEER_LOST:
      return ncclRemoteError;
    case WPL_ERR_DEVICE:
      return ncclUnhandledCudaError;
    case WPL_ERR_RESOURCE:
    case WPL_ERR_SYSTEM:
    case WPL_ERR_TIMEOUT:
      return ncclSystemError;
    default:
      return ncclInvalidUsage;
  }
}

}  // namespace

void throw_unsupported(std::string_view feature) {
  fail(ncclInvalidUsage, "Warpline's libnccl does not support ", feature);
}

Error error_of(wpl_status status) { return {result_of(status), wpl_last_error()}; }

Error current_error() noexcept try {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const std::exception& error) {
    return {ncclSystemError, error.what()};
  }
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

void set_last_error(const char* call, const Error& error) noexcept {
  std::snprintf(thread_error.data(), thread_error.size(), "%s: %s", call, error.what());
  has_thread_failed = true;
  const std::lock_guard lock(process_error_mutex);
  process_error = thread_error;
}

ncclResult_t report(const char* call, const Error& error) noexcept {
  set_last_error(call, error);
  log(Level::kWarn, thread_error.data());
  return error.result();
}

const char* last_error() noexcept {
  if (!has_thread_failed) {
    const std::lock_guard lock(process_error_mutex);
    thread_error = process_error;
  }
  return thread_error.data();
}

}  // namespace warpline::nccl
