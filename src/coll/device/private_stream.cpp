#include "coll/device/private_stream.hpp"

#include "sys/thread.hpp"

namespace wpl::coll {

PrivateStream::PrivateStream(NonBlockingAccelerator& gpu, Device device)
    : gpu_(gpu),
      device_(device),
      launcher_(gpu.make_launcher(device)),
      stream_(launcher_->create_stream(), {*launcher_}) {}

PrivateStream::~PrivateStream() {
  while (!has_launched_all()) {
    std::this_thread::yield();
  }
  if (checker_.joinable()) {
    checker_.join();
  }
}

JobQueue* PrivateStream::deferring_job_queue() const noexcept {
  return gpu_.forbids_calls() ? gpu_.find_job_queue(device_) : nullptr;
}

void PrivateStream::check() noexcept {
  try {
    JobQueue* const job_queue = deferring_job_queue();
    job_queue != nullptr ? job_queue->check() : launcher_->check(stream_.get());
  } catch (...) {
    failure_ = current_error();
  }
}

void PrivateStream::check_aside() noexcept {
  if (deferring_job_queue() != nullptr) {
    return check();  // It does not block, and also finds a launch that has failed.
  }
  if (checker_.joinable()) {
    if (verdict_.wait_for(Duration::zero()) != std::future_status::ready) {
      return;
    }
    checker_.join();
    try {
      return verdict_.get();
    } catch (...) {
      failure_ = current_error();
      return;
    }
  }
  try {
    const auto ask =
        std::make_shared<std::packaged_task<void()>>([this] { launcher_->check(stream_.get()); });
    verdict_ = ask->get_future();
    checker_ = start_thread("warpline-check", [ask] { (*ask)(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call tries again.
  }
}

}  // namespace wpl::coll
