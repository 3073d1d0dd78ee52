#include "gpu/group.hpp"

#include "gpu/launch.hpp"

namespace wpl {

Group::Form::Form(Port& port, std::vector<DeviceOp> given, unsigned sms)
    : ops(std::move(given)), plan(port, ops, {.sms = sms, .is_reused = true}) {}

Group::Group(Port& port, std::span<const wpl_operation> operations) : port_(port) {
  std::vector<DeviceOp> ops;
  for (const wpl_operation& operation : operations) {
    try {
      const DeviceOp op = make_op(operation, port);
      channels_.add(op);
      windows_.insert(windows_.end(), {op.window.id, op.signalled.id});
      ops.push_back(op);
    } catch (const Error& error) {
      throw Error(error, "operation {}: {}", ops.size(), error.what());
    }
  }
  std::erase(windows_, 0);
  if (ops.empty()) {
    return;
  }
  Form& matchable = matchable_.emplace(port, ops, 2 * port.launcher().most_blocks());
  if (!matchable.plan.has_matchable()) {
    matchable_.reset();
  } else if (!matchable.plan.fits_arguments()) {
    matchable.memory = matchable.plan.upload();
  } else if (matchable.plan.needs_words()) {
    const MessageWords zeros{};
    matchable.memory = port.upload(std::as_bytes(std::span(&zeros, 1)));
  }
  Form& proxied = proxied_.emplace(port, std::move(ops), 0);
  proxied.memory = proxied.plan.upload();
}

bool Group::may_match_on(Stream stream) const {
  Launcher& launcher = port_.launcher();
  return matchable_ && !matchable_->plan.matches_with_lost_peer() &&
         std::min(matchable_->plan.blocks(), 2 * launcher.most_blocks()) <= launcher.sms_of(stream);
}

void Group::check_alive() const {
  Comm& comm = port_.comm();
  const Comm::QuietLock comm_lock(comm);
  if (!is_started_) {
    comm.check_not_aborted();
  }
  for (const std::uint64_t id : windows_) {
    static_cast<void>(port_.windows().find(id));
  }
  for (const std::uint64_t id : channels_.ids()) {
    static_cast<void>(comm.hooks().find<ChannelTable>()->find(id));
  }
}

void Group::note_capture(const Graphs::Graph& graph) {
  std::erase_if(graphs_, [&](const std::weak_ptr<void>& life) {
    return life.expired() || !(life.owner_before(graph.life) || graph.life.owner_before(life));
  });
  graphs_.push_back(graph.life);
}

// Nothing tells whether a graph that still exists is running.
void Group::await_launches() const noexcept {
  const auto is_gone = [](const std::weak_ptr<void>& life) { return life.expired(); };
  if (!std::ranges::all_of(graphs_, is_gone) || !launches_.try_await()) {
    port_.launcher().synchronize_to_free();
  }
}

void Group::enqueue(std::uint64_t phases, Stream stream) {
  if (phases == 0 || phases > kBothPhases) {
    throw Error(WPL_ERR_INVALID,
                "the phases are {:#x}; give WPL_GROUP_START, WPL_GROUP_WAIT or both", phases);
  }
  if (((phases & WPL_GROUP_START) != 0) == is_started_) {
    throw Error(WPL_ERR_INVALID, "{}",
                is_started_ ? "its last start has had no wait" : "it has not been started");
  }
  static_cast<void>(Port::to_enqueue_on(port_.comm()));
  check_alive();
  if (proxied_) {
    const Form& form = phases == kBothPhases && may_match_on(stream) ? *matchable_ : *proxied_;
    launch_on(port_, stream, phases == WPL_GROUP_START || form.plan.needs_proxy(),
              [&](const LaunchCounter& counter, Graphs::Graph* graph) {
                if (graph != nullptr) {
                  note_capture(*graph);
                }
                form.plan.fits_arguments()
                    ? form.plan.launch(stream, counter, form.memory.as<MessageWords>())
                    : form.plan.launch(stream, counter, form.memory.piece().data, phases, true);
                if (graph == nullptr) {
                  launches_.note(counter);
                }
              });
  }
  is_started_ = (phases & WPL_GROUP_WAIT) == 0;
}

}  // namespace wpl
