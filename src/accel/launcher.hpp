#pragma once

#include <memory>
#include <optional>

#include "accel/copy.hpp"
#include "accel/kernel.hpp"

namespace wpl {

using Stream = wpl_stream;

/// Makes kernels run in the order of their launches, whichever streams they are on. A graph's
/// kernels take their place each time that the graph is launched. One thread at a time uses it, and
/// its members throw Error.
class LaunchOrder {
 public:
  struct GraphTail {
    Stream stream = nullptr;  ///< The stream from which the last kernel was captured.
    void* kernel_node = nullptr;
    void* record_node = nullptr;
    bool is_in_order = false;  ///< The graph waits for earlier launches, and later ones for it.
  };

  virtual ~LaunchOrder() = default;

  /// Call these before and after each launch. `graph` is null unless the stream is being captured.
  /// `counter` is that of the launch's last kernel, and may be null.
  virtual void before_launch(Stream stream, GraphTail* graph) = 0;
  virtual void after_launch(Stream stream, GraphTail* graph, const LaunchCounter& counter) = 0;

  /// False if graphs are not ordered, or once one has been met that cannot be.
  [[nodiscard]] virtual bool orders_all() const noexcept = 0;
};

/// Launches the library's kernels on one GPU's streams. Thread-safe. Any member may block in the
/// driver, and those that are not noexcept throw Error.
class Launcher {
 public:
  virtual ~Launcher() = default;

  /// `arguments` is the kernel's one parameter, and is copied before this returns. Without
  /// `may_overlap`, the kernel sees the stream's earlier work even before await_earlier_work().
  template <class Arguments>
  void launch(Stream stream, const Arguments& arguments, unsigned blocks, bool may_overlap = true) {
    launch_kernel(stream, Arguments::kKernel, &arguments, blocks,
                  may_overlap && arguments.mark.word != nullptr);
  }

  /// Has the later work of `waiter` wait for what `awaited` has been given so far. If that is in a
  /// graph capture, `waiter` joins the capture, and stays in it until it ends.
  virtual void wait_for(Stream waiter, Stream awaited) = 0;

  /// Whether a stream from create_stream() has no work, and is in no capture.
  [[nodiscard]] virtual bool is_idle(Stream stream) = 0;

  /// The largest grid whose blocks are all resident at once and leave room for other kernels.
  [[nodiscard]] virtual unsigned most_blocks() const noexcept = 0;

  /// How many SMs the stream's kernels may use, which is fewer in a green context.
  [[nodiscard]] virtual unsigned sms_of(Stream stream) = 0;

  /// The id of the graph capture that the stream is in, if any. All its streams give the same id.
  [[nodiscard]] virtual std::optional<std::uint64_t> capture_of(Stream stream) = 0;

  /// Keeps `token` until the graph that the stream is being captured into has been destroyed, with
  /// every copy of it, and has stopped running. The driver's own thread then drops it.
  virtual void keep_with_graph(Stream stream, std::shared_ptr<void> token) = 0;

  /// Returns an id that, unlike the handle, is never reused. The stream must not be in a capture.
  [[nodiscard]] virtual std::uint64_t identify(Stream stream) = 0;

  /// Without `orders_graphs`, a graph's kernels are ordered only among themselves.
  [[nodiscard]] virtual std::unique_ptr<LaunchOrder> make_order(bool orders_graphs) = 0;

  /// Creates a stream that does not synchronize with any other. Destroying it waits for its work.
  [[nodiscard]] virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;

  /// Copies between GPU and pinned memory with a copy engine, which needs no SM, and waits for it.
  /// `stream` is from create_stream().
  virtual void copy(Stream stream, const Copy& copy) = 0;

  /// Throws if the GPU has failed. `stream` is from create_stream().
  virtual void check(Stream stream) = 0;

  /// Waits for all the GPU's work, the application's included.
  /// Like cudaDeviceSynchronize, it breaks a graph capture of any thread.
  virtual void synchronize() noexcept = 0;

  /// Waits for all the GPU's work as cudaFree does: graph captures survive, and other threads'
  /// launches are blocked meanwhile.
  virtual void synchronize_to_free() noexcept = 0;

 private:
  /// `may_overlap` is true only if the stream is known not to be in a graph capture.
  virtual void launch_kernel(Stream stream, KernelId kernel, const void* arguments, unsigned blocks,
                             bool may_overlap) = 0;
};

struct StreamDeleter {
  void operator()(Stream stream) const noexcept { launcher.destroy_stream(stream); }

  Launcher& launcher;
};
using OwnedStream = std::unique_ptr<std::remove_pointer_t<Stream>, StreamDeleter>;

}  // namespace wpl
