#include "gpu/command_lists.hpp"

namespace wpl {

std::uint64_t CommandLists::add(const std::shared_ptr<const CommandList>& list) {
  const std::lock_guard lock(mutex_);
  std::erase_if(lists_, [](const auto& each) { return each.second.expired(); });
  lists_.emplace(++last_id_, list);
  return last_id_;
}

std::shared_ptr<const CommandList> CommandLists::begin(std::uint64_t id, std::uint32_t slot) {
  const std::lock_guard lock(mutex_);
  const auto found = lists_.find(id);
  std::shared_ptr<const CommandList> list = found != lists_.end() ? found->second.lock() : nullptr;
  return list && running_.try_emplace(slot, Running{list, list->members.size()}).second ? list
                                                                                        : nullptr;
}

std::optional<std::size_t> CommandLists::end_member(std::uint32_t slot,
                                                    const CommandList::Member& member,
                                                    const wpl_completion& result) noexcept {
  if (member.result != nullptr) {
    member.result->result = {result.status, result.peer, result.tag, result.bytes,
                             result.message_bytes};
  }
  const auto running = running_.find(slot);
  const std::size_t failed = running->second.failed += result.status != WPL_OK ? 1 : 0;
  if (--running->second.unended != 0) {
    return std::nullopt;
  }
  running_.erase(running);
  return failed;
}

std::size_t CommandLists::count_unended() const noexcept {
  std::size_t count = 0;
  for (const auto& [slot, running] : running_) {
    count += running.unended;
  }
  return count;
}

}  // namespace wpl
