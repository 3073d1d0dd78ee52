#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "gpu/kernels/ops.hpp"
#include "gpu/pool.hpp"

namespace wpl {

/// Commands of a batch that has too many for the command ring. They stay on the host, and the GPU
/// posts one command of Verb::kList for them all. The proxy then starts each in order, and answers
/// when the last has ended. The answer has the number that have failed as its `bytes`.
struct CommandList {
  struct Member {
    on_gpu::Command command;
    Allocation allocation;  ///< That of its buffer.
    ListedResult* result;   ///< It is null unless the operation has a completion.
  };

  std::vector<Member> members;
  Pool::Lease results;
};

/// The lists that a port's launches may name, and the state of those that are running.
class CommandLists {
 public:
  /// Returns the list's id, which is good for as long as the caller keeps the list. It is the only
  /// member that needs no comm lock.
  [[nodiscard]] std::uint64_t add(const std::shared_ptr<const CommandList>& list);

  /// Keeps the list until all its members have ended. Returns null if the id is no longer good.
  [[nodiscard]] std::shared_ptr<const CommandList> begin(std::uint64_t id, std::uint32_t slot);

  /// If the member is the last of the slot's list to end, this returns how many have failed.
  [[nodiscard]] std::optional<std::size_t> end_member(std::uint32_t slot,
                                                      const CommandList::Member& member,
                                                      const wpl_completion& result) noexcept;

  [[nodiscard]] std::size_t count_unended() const noexcept;

 private:
  struct Running {
    std::shared_ptr<const CommandList> list;
    std::size_t unended;
    std::size_t failed = 0;
  };

  std::mutex mutex_;  ///< For the next two.
  std::map<std::uint64_t, std::weak_ptr<const CommandList>> lists_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint32_t, Running> running_;  ///< By their slot.
};

}  // namespace wpl
