// The test NIC's queues as mlx5dv shows them: rings and records in the user's memory.
#pragma once

#include <infiniband/mlx5dv.h>

#include "doubles/nic_state.hpp"

namespace suite::nic {

/// The poster may be a GPU, so what it shares is touched a whole word at a time.
[[nodiscard]] inline std::atomic_ref<std::uint64_t> word_at(std::byte* address) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(address));
}

/// Memory from a parent domain's allocator.
class Lent {
 public:
  Lent(Domain& parent, std::size_t bytes, std::size_t alignment, std::uint64_t type);
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;
  ~Lent();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// One of the two numbers of a doorbell record.
  [[nodiscard]] std::uint32_t number(std::size_t index) const;

 private:
  Domain& parent_;
  std::uint64_t type_;
  std::byte* data_;
};

struct ThreadDomain : ibv_td {
  std::shared_ptr<std::byte> page;

  /// Where mlx5 has the first of a page's registers.
  [[nodiscard]] std::byte* doorbell() const { return page.get() + 0x800; }
};

class CompletionRing final : public Ring {
 public:
  CompletionRing(const Nic& nic, Domain& parent, std::uint32_t wanted);

  void describe(mlx5dv_cq& out) const;
  void add(const QueuePair& pair, const Request& request, ibv_wc_status status);

 private:
  [[nodiscard]] std::byte* last_half_of(std::uint64_t number) const;

  const std::uint32_t count_;
  const std::uint32_t entry_bytes_;
  const Lent entries_;
  const Lent record_;
  std::uint64_t produced_ = 0;
};

class EntryRing final : public SendRing {
 public:
  EntryRing(Nic& nic, Domain& parent, QueuePair& pair);

  [[nodiscard]] const ThreadDomain& thread_domain() const { return thread_domain_; }
  void describe(mlx5dv_qp& out) const;

  /// Turns the entries up to the record into requests.
  void fetch();

  /// Whether a doorbell that was rung with this value is for entries that have been fetched.
  [[nodiscard]] bool expects(std::uint64_t control) const;

  void restart() override;
  void complete(const Request& request, ibv_wc_status status) override;

 private:
  [[nodiscard]] std::vector<std::byte> read(std::uint64_t block, std::size_t segments) const;
  void fetch_entry(std::uint32_t blocks_left);
  void count(const Request& request, std::uint64_t blocks);

  Nic& nic_;
  QueuePair& pair_;
  const ThreadDomain& thread_domain_;
  const std::uint32_t blocks_;
  const Lent entries_;
  const Lent record_;
  std::uint64_t next_block_ = 0;
  std::deque<std::uint64_t> controls_;  ///< Of the latest entries.
};

}  // namespace suite::nic
