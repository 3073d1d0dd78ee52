#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "accel/accelerator.hpp"
#include "transport/ports.hpp"
#include "transport/verbs/domain.hpp"

namespace wpl::verbs {

/// All the ports of a context, each with its Domain. It is thread-safe.
class Domains {
 public:
  /// `gpus` may be null. Throws an Error that says why no port can be used.
  Domains(const Settings& settings, Accelerator* gpus);

  [[nodiscard]] std::size_t size() const noexcept { return domains_.size(); }
  [[nodiscard]] Domain& operator[](std::size_t port) noexcept { return domains_[port]; }

  /// The ports that are nearest the calling thread's GPU or, without one, the processors of the
  /// first such thread that asked. The first is the one to prefer.
  [[nodiscard]] const std::vector<std::size_t>& nearest();

  /// The ports on which any link has ever had a path.
  [[nodiscard]] PortSet in_use() const noexcept { return in_use_.load(); }
  void note_in_use(PortSet ports) noexcept { in_use_ |= ports; }

  Accelerator* const accelerator;
  const Log log;

 private:
  [[nodiscard]] std::string current_gpu() const;

  const std::vector<Port> ports_;
  std::deque<Domain> domains_;
  std::atomic<PortSet> in_use_{0};
  std::mutex mutex_;
  std::map<std::string, std::vector<std::size_t>> nearest_;  ///< The key is a GPU's bus id.
};

}  // namespace wpl::verbs
