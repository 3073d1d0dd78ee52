#include "coll/host/plan.hpp"

namespace wpl::coll {

void Plan::clear(Place scratch, int own_rank) noexcept {
  receives.clear();
  sends.clear();
  copies.clear();
  premultiplications.clear();
  reductions.clear();
  steps.clear();
  scratch_ = scratch;
  scratch_bytes_ = 0;
  rank_ = own_rank;
}

Place Plan::take_scratch(std::uint64_t bytes) noexcept {
  return scratch_ + std::exchange(scratch_bytes_, scratch_bytes_ + (bytes + 63) / 64 * 64);
}

std::size_t Plan::receive(int source, Place to, std::uint64_t bytes) {
  receives.push_back({source, to, bytes});
  return receives.size() - 1;
}

std::size_t Plan::send(int dest, Place from, std::uint64_t bytes) {
  sends.push_back({dest, from, bytes});
  steps.push_back({Step::kSend, sends.size() - 1});
  return sends.size() - 1;
}

void Plan::copy(Place to, Place from, std::uint64_t bytes) {
  if (bytes == 0 || to.address == from.address) {
    return;
  }
  if (to.allocation != nullptr || from.allocation != nullptr) {
    receive(rank_, to, bytes);
    send(rank_, from, bytes);
    return;
  }
  copies.push_back({to.data(), from.data(), bytes});
  steps.push_back({Step::kCopy, copies.size() - 1});
}

void Plan::premultiply(const Premultiply& premultiply) {
  if (premultiply.count != 0) {
    premultiplications.push_back(premultiply);
    steps.push_back({Step::kPremultiply, premultiplications.size() - 1});
  }
}

void Plan::reduce(const Reduce& reduce) {
  if (reduce.count != 0) {
    reductions.push_back(reduce);
    steps.push_back({Step::kReduce, reductions.size() - 1});
  }
}

}  // namespace wpl::coll
