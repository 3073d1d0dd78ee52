#include "coll/device/staged_lists.hpp"

namespace wpl::coll {

std::shared_ptr<const StagedLists> StagedLists::of(const Call& call, PortResources& port) {
  using Word = std::uint64_t;
  if (!call.lists || port.comm().size() > Workspace::kMostRanks) {
    return nullptr;
  }
  const Lists& lists = *call.lists;
  const auto is_misaligned = [](const Range& list) {
    return list.is_on_gpu() && reinterpret_cast<std::uintptr_t>(list.data) % sizeof(Word) != 0;
  };
  if ((lists.received.data != nullptr && !lists.received.is_on_gpu()) ||
      is_misaligned(lists.received) || std::ranges::any_of(lists.given, is_misaligned)) {
    return nullptr;
  }
  Pool::Lease pinned = port.pinned_memory().take(lists.values.size() * sizeof(Word));
  std::ranges::copy(lists.values, pinned.as<Word>());
  const auto address_of = [&](std::size_t which) -> const Word* {
    const Range& given = lists.given[which];
    return given.is_on_gpu() || given.data == nullptr
               ? reinterpret_cast<const Word*>(given.data)
               : pinned.as<Word>() + which * static_cast<std::size_t>(port.comm().size());
  };
  const std::uint64_t width = call.element.bytes();
  const PartLists on_gpu{address_of(Lists::kInputCounts),
                         address_of(Lists::kInputOffsets),
                         address_of(Lists::kOutputCounts),
                         address_of(Lists::kOutputOffsets),
                         reinterpret_cast<Word*>(lists.received.data),
                         call.input.bytes / width,
                         call.output.bytes / width,
                         width,
                         call.is_in_place()};
  return std::make_shared<StagedLists>(StagedLists{on_gpu, std::move(pinned)});
}

}  // namespace wpl::coll
