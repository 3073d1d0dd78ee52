#pragma once

#include <span>

#include "gpu/port.hpp"

namespace wpl {

inline constexpr std::uint64_t kBothPhases = WPL_GROUP_START | WPL_GROUP_WAIT;

/// How one kernel runs the operations of a group or a batch: which messages may take a FIFO, in
/// what order they are matched, and which thread blocks each operation gets. The callers of its
/// members hold no comm lock.
///
/// If there are only a few messages and copies, they travel in the kernel's arguments. Otherwise
/// the kernel reads a table in GPU memory, which starts as a copy of write_table()'s bytes.
class LaunchPlan {
 public:
  struct Options {
    unsigned sms;    ///< How many SMs the stream has. With 0, no message takes a FIFO.
    bool is_reused;  ///< It will be launched many times, by a group or a graph.
  };

  /// It changes the ops, and views them from then on. It allocates nothing.
  LaunchPlan(Port& port, std::span<DeviceOp> ops, const Options& options);

  [[nodiscard]] bool has_matchable() const noexcept { return matchable_ != 0; }
  [[nodiscard]] unsigned blocks() const noexcept { return blocks_; }

  /// Whether a launch of both phases is expected to need the progress thread now.
  [[nodiscard]] bool needs_proxy() const noexcept;

  /// The gate of a peer that is lost may stay open for a moment, so such a plan must not be used.
  [[nodiscard]] bool matches_with_lost_peer() const noexcept;

  // ---- With the messages in the arguments ------------------------------------------------------

  [[nodiscard]] bool fits_arguments() const noexcept {
    return has_matchable() && matchable_ + plain_copies_ == ops_.size() &&
           ops_.size() <= WideMessageLaunch::kMostMessages;
  }

  /// Without this, `words` may be null.
  [[nodiscard]] bool needs_words() const noexcept { return has_runs_ || shares_ != ops_.size(); }

  void launch(Stream stream, const LaunchCounter& counter, MessageWords* words) const;

  // ---- With a table ----------------------------------------------------------------------------

  [[nodiscard]] std::size_t table_bytes() const noexcept { return layout().end; }

  /// Fills `image`, which has table_bytes(), for a table that will be at `table`.
  void write_table(std::byte* image, std::byte* table) const;

  /// Puts the table in GPU memory, and waits until it is there.
  [[nodiscard]] Pool::Lease upload() const;

  /// Returns zeroed words in the table that no op uses.
  [[nodiscard]] on_gpu::Scratch* spare_scratch(std::byte* table) const noexcept;

  /// `phases` must be both if any message is matchable. `may_overlap` is as for Launcher::launch.
  void launch(Stream stream, const LaunchCounter& counter, std::byte* table, std::uint64_t phases,
              bool may_overlap) const;

 private:
  /// The offsets of a table's parts, after the ops with which it begins.
  struct Layout {
    std::size_t members;
    std::size_t turns;
    std::size_t scratch;
    std::size_t requests;
    std::size_t end;
  };

  void link_runs(bool is_reused);
  void chain_proxied(bool is_reused);
  [[nodiscard]] std::size_t most_blocks(unsigned sms) const noexcept;
  void share_blocks(std::size_t most) noexcept;
  void choose_pipes() noexcept;
  [[nodiscard]] Layout layout() const noexcept;

  template <class Launch>
  void launch_messages(Stream stream, const LaunchCounter& counter, MessageWords* words) const;

  Port& port_;
  const std::span<DeviceOp> ops_;
  std::size_t matchable_ = 0;     ///< How many of the ops are.
  std::size_t plain_copies_ = 0;  ///< How many are copies that have no completion.
  std::size_t shares_ = 0;        ///< The sum of the ops' shares.
  unsigned blocks_ = 0;
  bool has_runs_ = false;  ///< Some run has several members.
};

}  // namespace wpl
