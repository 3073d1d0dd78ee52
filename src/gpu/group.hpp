#pragma once

#include <optional>
#include <span>
#include <vector>

#include "gpu/launch_plan.hpp"
#include "gpu/make_op.hpp"

namespace wpl {

/// Operations that one kernel starts together. They are planned and uploaded once, and enqueued
/// many times. The callers of its members hold no comm lock.
class Group {
 public:
  Group(Port& port, std::span<const wpl_operation> operations);

  [[nodiscard]] Port& port() const noexcept { return port_; }

  void enqueue(std::uint64_t phases, Stream stream);

  /// Waits until no kernel of the group's is running or enqueued.
  void await_launches() const noexcept;

 private:
  /// The operations as one kind of launch takes them.
  struct Form {
    Form(Port& port, std::vector<DeviceOp> given, unsigned sms);
    Form(const Form&) = delete;
    Form& operator=(const Form&) = delete;

    std::vector<DeviceOp> ops;
    const LaunchPlan plan;
    Pool::Lease memory;  ///< It has the plan's table, or else its MessageWords if it needs any.
  };

  [[nodiscard]] bool may_match_on(Stream stream) const;
  void check_alive() const;
  void note_capture(const Graphs::Graph& graph);

  Port& port_;
  std::vector<std::uint64_t> windows_;  ///< The ids of the windows that it uses.
  FiredChannels channels_;
  bool is_started_ = false;
  LaunchLog launches_{port_.job_queue()};
  std::vector<std::weak_ptr<void>> graphs_;  ///< The lives of those that have captured it.

  /// In this form every message goes through the proxy. It suits any launch.
  std::optional<Form> proxied_;

  /// This form, if there is one, is for a launch of both phases whose stream has enough SMs.
  std::optional<Form> matchable_;
};

}  // namespace wpl
