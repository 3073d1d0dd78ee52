#include "transport/verbs/frame_qp.hpp"

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"

namespace wpl::verbs {

void FrameQp::follow_paths() {
  if (!qp_ || !table_.paths[path()].is_up()) {
    move_on(generation_);
  }
}

// The connection keeps at least one path up.
void FrameQp::move_on(std::uint32_t generation) {
  if (qp_) {
    qp_->halt();
    halted_.push_back(std::move(qp_));
  }
  for (generation_ = generation; !table_.paths[path()].is_up();) {
    ++generation_;
  }
  has_news_ |= must_settle();
  const Path& on = table_.paths[path()];
  qp_ = std::make_unique<LinkedQp>(table_, on.queues->frames_shape(on.depths.frames), 0,
                                   QpName{static_cast<std::uint32_t>(path()), generation_});
  ++on.queues->frame_qps;
}

void FrameQp::on_control(const ControlMessage& message) {
  if (message.kind == kResume) {
    peers_resume_ = read_control_body<Resume>(message.body);
    has_news_ = true;
    return;
  }
  const std::uint32_t generation = LinkedQp::name_in(message, table_).version;
  if (message.kind == kAddress && generation > generation_ && table_.paths.size() > 1) {
    move_on(generation);
  }
  if (generation >= generation_) {
    qp_->on_control(message);
    has_news_ |= is_ready();
  }
}

void FrameQp::on_connected(std::unique_ptr<QueuePair> qp) {
  qp_->on_connected(std::move(qp));
  has_news_ |= is_ready();
}

void FrameQp::halt() noexcept {
  if (qp_) {
    qp_->halt();
  }
}

bool FrameQp::receives_on(std::uint32_t tag) const noexcept {
  return is_on(tag) ||
         std::ranges::any_of(halted_, [&](const auto& qp) { return qp->has_tag(tag); });
}

void FrameQp::settle() {
  open_qp = nullptr;
  sending_tag = 0;
  receiving_tag = 0;
  tx_queue.unbind(unconfirmed_);
  halted_.clear();
  settled_generation_ = generation_;
  const Resume resume{generation_, received};
  table_.channel->send({kResume, 0, bytes_of(resume)});
}

bool FrameQp::try_open() {
  open_qp = nullptr;
  if (must_settle() || (sending_tag == 0 && !try_bind())) {
    return false;
  }
  resend();
  open_qp = unconfirmed_.empty() ? qp_->pair().get() : nullptr;
  return open_qp != nullptr;
}

bool FrameQp::try_bind() {
  if (!is_ready() || peers_resume_.generation != generation_) {
    return false;
  }
  const std::uint32_t arrived = peers_resume_.received - tx_queue.completed();
  if (arrived > unconfirmed_.size()) {
    throw Error(WPL_ERR_DEVICE, "after a path went down, it counted {} sends where we had {} to {}",
                peers_resume_.received, tx_queue.completed(),
                tx_queue.completed() + unconfirmed_.size());
  }
  const Path& on = table_.paths[path()];
  tx_queue.bind(*on.queues, on.depths.frames, peers_resume_.received);
  unconfirmed_.erase(unconfirmed_.begin(), unconfirmed_.begin() + arrived);
  sending_tag = qp_->tag();
  return true;
}

void FrameQp::resend() {
  while (!unconfirmed_.empty()) {
    const std::span<const std::byte> send = unconfirmed_.front();
    SendHeader header{};
    std::memcpy(&header, send.data(), sizeof header);
    const std::optional<int> code =
        tx_queue.try_post(qp_->pair().get(), header, send.subspan(sizeof header));
    if (!code) {
      return;
    }
    unconfirmed_.pop_front();
    if (*code != 0) {
      table_.paths[path()].queues->domain.fail("post a send", *code);
    }
  }
}

void FrameQp::drop() noexcept {
  open_qp = nullptr;
  sending_tag = 0;
  tx_queue.drop();
  unconfirmed_.clear();
}

}  // namespace wpl::verbs
