#pragma once

#include <span>
#include <vector>

#include "gpu/port.hpp"

namespace wpl {

/// Operations that one launch starts. The callers of its members hold no Pass.
class Group {
 public:
  Group(Port& port, std::span<const wpl_operation> operations);

  [[nodiscard]] Port& port() const noexcept { return port_; }

  void enqueue(std::uint64_t phases, Stream stream);

 private:
  void chain(std::vector<Step>& steps, bool sends);
  [[nodiscard]] std::vector<Step> deal_out(std::vector<Step> steps);
  void check_alive() const;

  Port& port_;
  std::vector<std::uint64_t> windows_;  ///< The ids of what it uses.
  std::vector<std::uint64_t> channels_;
  bool needs_host_ = false;
  bool is_started_ = false;
  std::uint32_t count_ = 0;
  unsigned blocks_ = 0;
  Pool::Lease steps_;
  Pool::Lease flights_;
  Pool::Lease scratch_;
};

}  // namespace wpl
