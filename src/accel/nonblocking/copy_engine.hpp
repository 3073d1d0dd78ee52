#pragma once

#include <deque>
#include <functional>
#include <utility>

#include "accel/device_execution.hpp"
#include "accel/nonblocking/call_rule.hpp"
#include "accel/nonblocking/job_queue.hpp"

namespace wpl {

/// Gives each batch to the backend's engine, or to the device's JobQueue when the rule forbids
/// driver calls. `find_job_queue` returns null while the device has had no port.
class NonBlockingCopyEngine final : public CopyEngine {
 public:
  /// It destroys the backend's engine, which may wait for all the GPU's work, now or later.
  using Disposer = std::function<void(std::shared_ptr<CopyEngine>)>;

  NonBlockingCopyEngine(const CallRule& rule, DeviceExecution& accelerator, Device device,
                        std::function<JobQueue*()> find_job_queue, Disposer dispose)
      : rule_(rule),
        accelerator_(accelerator),
        device_(device),
        find_job_queue_(std::move(find_job_queue)),
        dispose_(std::move(dispose)) {
    if (!is_forbidden()) {
      backend_ = accelerator.make_copy_engine(device);
    }
  }

  ~NonBlockingCopyEngine() override {
    try {
      while (!queued_.empty()) {
        static_cast<void>(completed());
        job_queue_->check();
        std::this_thread::yield();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they will never run.
    }
    // Its destructor is what waits for a copy that is still running.
    if (backend_ && backend_->completed() >= backend_submitted_) {
      dispose_(std::move(backend_));
    }
  }

  std::uint64_t submit(std::span<const Copy> copies, std::span<const WordUpdate> updates,
                       Destination destination) override {
    const bool is_reserved = !copies.empty() && copies.data() == std::exchange(reserved_, nullptr);
    if (!is_reserved && (!queued_.empty() || is_forbidden())) [[unlikely]] {
      queued_.push_back(
          {submitted_ + 1, {copies.begin(), copies.end()}, {updates.begin(), updates.end()}});
      ++submitted_;
      post_jobs();
      return submitted_;
    }
    backend_submitted_ = backend().submit(copies, updates, destination);
    last_direct_batch_ = ++submitted_;
    return submitted_;
  }

  std::span<Copy> reserve_list(std::size_t copies) override {
    const std::span<Copy> room =
        !queued_.empty() || is_forbidden() ? std::span<Copy>() : backend().reserve_list(copies);
    reserved_ = room.data();
    return room;
  }

  std::uint64_t completed() noexcept override {
    if (backend_completed_ < backend_submitted_) {
      backend_completed_ = backend_->completed();
      // Convert to our numbers. The backend also counts batches that failed to start, and we do
      // not.
      completed_ = std::max(
          completed_, last_direct_batch_ -
                          std::min(last_direct_batch_, backend_submitted_ - backend_completed_));
    }
    if (!queued_.empty()) [[unlikely]] {
      post_jobs();
    }
    return completed_;
  }

  void check() override {
    if (!queued_.empty() || is_forbidden()) {
      job_queue_->check();
    } else if (backend_) {
      backend_->check();
    }
  }

  void set_burst(Switch mode) noexcept override {
    burst_ = mode;
    if (backend_) {
      backend_->set_burst(mode);
    }
  }

 private:
  /// A copy is cut into tiles, a job each. The shortest takes one block a few microseconds, which
  /// is about the overhead of a job.
  static constexpr std::uint64_t kShortestTileBytes = 32 * 1024;
  static constexpr std::uint64_t kLongestTileBytes = 256 * 1024;

  static on_gpu::Word word_for(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address);
  }

  struct Batch {
    std::uint64_t number;
    std::vector<Copy> copies;  ///< Each shrinks as its tiles are posted.
    std::vector<WordUpdate> updates;
    std::size_t posted = 0;  ///< How many of the copies and updates are fully posted.
    std::uint64_t last_job = 0;
  };

  [[nodiscard]] bool is_forbidden() {
    if (!rule_.forbids_calls()) [[likely]] {
      return false;
    }
    job_queue_ = job_queue_ != nullptr ? job_queue_ : find_job_queue_();
    return job_queue_ != nullptr;
  }

  CopyEngine& backend() {
    if (!backend_) [[unlikely]] {
      backend_ = accelerator_.make_copy_engine(device_);
      backend_->set_burst(burst_);
    }
    return *backend_;
  }

  bool try_post(const on_gpu::Job& job) {
    const std::uint64_t posted = job_queue_->try_post(job);
    last_job_ = posted != 0 ? posted : last_job_;
    return posted != 0;
  }

  bool try_post(Copy& copy) {
    const std::uint64_t tile =
        std::clamp(copy.bytes / 512 / kShortestTileBytes * kShortestTileBytes, kShortestTileBytes,
                   kLongestTileBytes);
    while (copy.bytes != 0) {
      const std::uint64_t bytes = std::min(copy.bytes, tile);
      if (!try_post({on_gpu::Job::kCopy, word_for(copy.to), word_for(copy.from), bytes, 0})) {
        return false;
      }
      copy = {copy.to + bytes, copy.from + bytes, copy.bytes - bytes};
    }
    return true;
  }

  // Jobs run in any order, so an update is posted only once all earlier jobs have retired.
  bool try_post(const WordUpdate& update) {
    constexpr std::array kKinds{on_gpu::Job::kAdd, on_gpu::Job::kSwap, on_gpu::Job::kCompareSwap};
    return job_queue_->retired() >= last_job_ &&
           try_post({kKinds[static_cast<std::size_t>(update.kind)], word_for(update.word),
                     word_for(update.before), update.operand, update.expected});
  }

  bool try_post(Batch& batch) {
    const std::size_t copies = batch.copies.size();
    for (; batch.posted < copies + batch.updates.size(); ++batch.posted) {
      if (!(batch.posted < copies ? try_post(batch.copies[batch.posted])
                                  : try_post(batch.updates[batch.posted - copies]))) {
        return false;
      }
    }
    batch.last_job = last_job_;
    return true;
  }

  void post_jobs() noexcept {
    // The backend's batches are earlier, but may be stuck behind a waiting kernel. So copies go
    // ahead of them, and only updates and completions, which must follow them, are held back.
    const bool backend_is_idle = backend_completed_ >= backend_submitted_;
    while (fully_posted_ < queued_.size() &&
           (backend_is_idle || queued_[fully_posted_].updates.empty()) &&
           try_post(queued_[fully_posted_])) {
      ++fully_posted_;
    }
    const std::uint64_t retired = job_queue_->retired();
    for (; backend_is_idle && fully_posted_ != 0 && queued_.front().last_job <= retired;
         --fully_posted_) {
      completed_ = queued_.front().number;
      queued_.pop_front();
    }
  }

  const CallRule& rule_;
  DeviceExecution& accelerator_;
  const Device device_;
  const std::function<JobQueue*()> find_job_queue_;
  const Disposer dispose_;
  Switch burst_ = Switch::kAuto;
  std::uint64_t submitted_ = 0;
  std::uint64_t completed_ = 0;

  std::shared_ptr<CopyEngine> backend_;
  std::uint64_t backend_submitted_ = 0;  ///< These two are in the backend's batch numbers.
  std::uint64_t backend_completed_ = 0;
  std::uint64_t last_direct_batch_ = 0;  ///< `backend_submitted_`, in our batch numbers.
  const Copy* reserved_ = nullptr;

  JobQueue* job_queue_ = nullptr;
  // The batches for the JobQueue. While there are any, later batches join them to keep the order.
  std::deque<Batch> queued_;
  std::size_t fully_posted_ = 0;
  std::uint64_t last_job_ = 0;
};

}  // namespace wpl
