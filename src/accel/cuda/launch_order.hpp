// A launch on another stream than the last waits for the latest kernel's LaunchCounter. So the
// usual launch, which follows one on its own stream, costs no further call of the driver's. That
// wait cannot block a hardware queue for ever, since its kernel has been submitted before it.
//
// An event stands for the latest kernel if that has no counter, and always once there is a graph.
// A graph has a node that waits for the event before its first kernel, and one that records it
// after its last. CUDA resolves both when the graph is launched, which the library never sees.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "accel/cuda/driver.hpp"
#include "accel/launcher.hpp"

namespace wpl::cuda {

class CudaOrder final : public LaunchOrder {
 public:
  CudaOrder(const Driver& driver, const GpuContext& context, bool orders_graphs)
      : driver_(driver), context_(context), orders_graphs_(orders_graphs) {
    const ContextScope scope(driver, context);
    driver.check(driver.cuEventCreate(&latest_, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
  }
  CudaOrder(const CudaOrder&) = delete;
  CudaOrder& operator=(const CudaOrder&) = delete;

  ~CudaOrder() override {
    if (const ContextScope scope{driver_, context_, std::nothrow}) {
      driver_.cuEventDestroy(latest_);
    }
  }

  void before_launch(Stream stream, GraphTail* graph) override {
    if (graph == nullptr) {
      const CurrentContext current(driver_, context_);
      driver_.check(driver_.cuStreamGetId(stream, &next_stream_), "use the stream");
      if (has_graphs_ || next_stream_ != last_stream_) {
        wait_for_latest(stream);
      }
      return;
    }
    const ContextScope scope(driver_, context_);
    if (graph->kernel_node == nullptr) {
      graph->is_in_order = orders_graphs_ && !is_conditional_body(capture_of(stream).graph);
      orders_all_ &= graph->is_in_order;
      if (graph->is_in_order) {
        move_counter_to_event();
        has_graphs_ = true;
        driver_.check(driver_.cuStreamWaitEvent(stream, latest_, CU_EVENT_WAIT_EXTERNAL),
                      kOrdering);
      }
    } else if (stream != graph->stream || stream == CU_STREAM_PER_THREAD) {
      follow(stream, static_cast<CUgraphNode>(graph->kernel_node));
    }
  }

  void after_launch(Stream stream, GraphTail* graph, const LaunchCounter& counter) override {
    if (graph == nullptr) {
      counter_ = has_graphs_ ? LaunchCounter{} : counter;
      if (counter_.word == nullptr) {
        const ContextScope scope(driver_, context_);
        driver_.check(driver_.cuEventRecord(latest_, stream), kOrdering);
      }
      last_stream_ = next_stream_;
      return;
    }
    const ContextScope scope(driver_, context_);
    const Capture capture = capture_of(stream);
    if (capture.leaves.size() != 1) {
      throw Error(WPL_ERR_DEVICE, "cannot find the collective in the graph that is being captured");
    }
    if (graph->is_in_order) {
      record_after(capture.leaves.front(), capture.graph, *graph);
    }
    graph->stream = stream;
    graph->kernel_node = capture.leaves.front();
  }

  [[nodiscard]] bool orders_all() const noexcept override { return orders_all_; }

 private:
  static constexpr const char* kOrdering = "order a collective after the last";

  struct Capture {
    CUgraph graph = nullptr;
    std::span<const CUgraphNode> leaves;  ///< Empty if the driver cannot list them in this form.
  };

  [[nodiscard]] bool is_counter_pending() const noexcept {
    return counter_.word != nullptr &&
           std::atomic_ref(*counter_.word).load(std::memory_order_acquire) < counter_.number;
  }

  void wait_for_latest(Stream stream) const {
    const ContextScope scope(driver_, context_);
    if (counter_.word == nullptr) {
      driver_.check(driver_.cuStreamWaitEvent(stream, latest_, 0), kOrdering);
    } else if (is_counter_pending()) {
      driver_.check(driver_.cuStreamWaitValue64(stream, to_device_pointer(counter_.word),
                                                counter_.number, CU_STREAM_WAIT_VALUE_GEQ),
                    kOrdering);
    }
  }

  // The latest kernel's own stream may have been destroyed, or be the one that is being captured.
  // A stream's work outlasts the stream.
  void move_counter_to_event() {
    if (is_counter_pending()) {
      const std::unique_ptr<CUstream_st, decltype(driver_.cuStreamDestroy)> relay(
          driver_.create_stream(), driver_.cuStreamDestroy);
      wait_for_latest(relay.get());
      driver_.check(driver_.cuEventRecord(latest_, relay.get()), kOrdering);
    }
    counter_ = {};
  }

  [[nodiscard]] Capture capture_of(Stream stream) const {
    CUstreamCaptureStatus status{};
    CUgraph graph = nullptr;
    driver_.check(driver_.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
                  kOrdering);
    const CUgraphNode* leaves = nullptr;
    std::size_t count = 0;
    const bool are_listed =
        driver_.capture_info(stream, &status, nullptr, nullptr, &leaves, &count) == CUDA_SUCCESS;
    return {graph, {leaves, are_listed ? count : 0}};
  }

  void follow(Stream stream, CUgraphNode node) const {
    if (std::ranges::count(capture_of(stream).leaves, node) == 0) {
      driver_.check(
          driver_.update_capture_dependencies(stream, &node, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES),
          kOrdering);
    }
  }

  // The graph has one record node, which is moved behind each new kernel. That adds 3 us to the
  // graph's launch, where a node after each of 20 kernels adds 37 us.
  void record_after(CUgraphNode kernel, CUgraph graph, GraphTail& tail) const {
    auto* record = static_cast<CUgraphNode>(tail.record_node);
    if (record == nullptr) {
      driver_.check(driver_.cuGraphAddEventRecordNode(&record, graph, &kernel, 1, latest_),
                    kOrdering);
      tail.record_node = record;
      return;
    }
    auto* const earlier = static_cast<CUgraphNode>(tail.kernel_node);
    driver_.check(driver_.add_edges(graph, &kernel, &record, 1), kOrdering);
    driver_.check(driver_.remove_edges(graph, &earlier, &record, 1), kOrdering);
  }

  /// The body of a conditional node accepts an event node, but then cannot be instantiated. CUDA
  /// cannot be asked whether a graph is such a body. But it refuses to clone only those, and graphs
  /// that have allocation, free or conditional nodes.
  [[nodiscard]] bool is_conditional_body(CUgraph graph) const {
    CUgraph clone = nullptr;
    if (driver_.cuGraphClone(&clone, graph) == CUDA_SUCCESS) {
      driver_.cuGraphDestroy(clone);
      return false;
    }
    std::size_t count = 0;
    driver_.check(driver_.cuGraphGetNodes(graph, nullptr, &count), kOrdering);
    std::vector<CUgraphNode> nodes(count);
    if (count != 0) {
      driver_.check(driver_.cuGraphGetNodes(graph, nodes.data(), &count), kOrdering);
    }
    return std::ranges::none_of(nodes, [&](CUgraphNode node) {
      constexpr int kConditional = 13;  // CU_GRAPH_NODE_TYPE_CONDITIONAL, from CUDA 12.3 on.
      CUgraphNodeType type{};
      driver_.cuGraphNodeGetType(node, &type);
      return type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || type == CU_GRAPH_NODE_TYPE_MEM_FREE ||
             static_cast<int>(type) == kConditional;
    });
  }

  const Driver& driver_;
  const GpuContext context_;
  const bool orders_graphs_;
  bool orders_all_ = orders_graphs_;
  CUevent latest_ = nullptr;
  LaunchCounter counter_{};  ///< Unless it is null, it stands for the latest kernel.
  bool has_graphs_ = false;  ///< If so, any stream may have recorded the event last.
  // NOLINTBEGIN(google-runtime-int): the driver's type.
  unsigned long long last_stream_ = 0;
  unsigned long long next_stream_ = 0;
  // NOLINTEND(google-runtime-int)
};

}  // namespace wpl::cuda
