#include "core/arrivals.hpp"

#include "core/posted.hpp"

namespace wpl {
namespace {

/// Small arrivals are kept for reuse, so that a steady stream of them allocates nothing.
constexpr std::size_t kMostSpare = 256;
constexpr std::size_t kMostSparePayloadBytes = 256;

ListKey exact_key(const Arrival& arrival) {
  return match_key(arrival.space, arrival.source, arrival.tag);
}

ListKey tag_key(const Arrival& arrival) {
  return match_key(arrival.space, WPL_ANY_SOURCE, arrival.tag);
}

}  // namespace

Arrivals::~Arrivals() {
  while (const Arrival* arrival = all_.pop_front()) {
    delete arrival;
  }
}

std::unique_ptr<Arrival> Arrivals::create() {
  std::unique_ptr<Arrival> arrival;
  if (spare_.empty()) {
    spare_.reserve(kMostSpare);
    arrival = std::make_unique<Arrival>();
  } else {
    arrival = std::move(spare_.back());
    spare_.pop_back();
  }
  arrival->number = next_number_++;
  return arrival;
}

void Arrivals::recycle(std::unique_ptr<Arrival> arrival) noexcept {
  if (spare_.size() < kMostSpare && arrival->payload.capacity() <= kMostSparePayloadBytes) {
    arrival->offer.reset();
    arrival->was_on_gpu = false;
    spare_.push_back(std::move(arrival));
  }
}

void Arrivals::hash(Arrival& arrival) {
  by_source_and_tag_.reserve_one();
  by_tag_.reserve_one();
  by_source_and_tag_.insert(exact_key(arrival), arrival);
  by_tag_.insert(tag_key(arrival), arrival);
  arrival.hashed = true;
}

void Arrivals::hash_next() {
  hash(*first_unhashed_);
  first_unhashed_ = first_unhashed_->in_order.next;
}

void Arrivals::add(std::unique_ptr<Arrival> arrival) {
  if (arrival->number + 1 == next_number_) {
    arrival->hashed = false;
    if (first_unhashed_ == nullptr) {
      first_unhashed_ = arrival.get();
    }
  } else {
    while (first_unhashed_ != nullptr) {
      hash_next();
    }
    hash(*arrival);
  }
  all_.insert_in_order(*arrival.release());
}

Arrival* Arrivals::find(Space space, int source, std::uint64_t tag) {
  const auto matches = [&](const Arrival& arrival) {
    return arrival.space == space && (source == WPL_ANY_SOURCE || arrival.source == source) &&
           (tag == WPL_ANY_TAG || arrival.tag == tag);
  };
  if (tag == WPL_ANY_TAG) {
    return all_.find(matches);
  }
  if (first_unhashed_ != all_.front()) {
    const ListKey key = match_key(space, source, tag);
    if (Arrival* found = source == WPL_ANY_SOURCE ? by_tag_.find(key).list.front()
                                                  : by_source_and_tag_.find(key).list.front()) {
      return found;
    }
  }
  while (first_unhashed_ != nullptr && !matches(*first_unhashed_)) {
    hash_next();
  }
  return first_unhashed_;
}

std::unique_ptr<Arrival> Arrivals::remove(Arrival& arrival) noexcept {
  if (arrival.hashed) {
    by_source_and_tag_.remove(exact_key(arrival), arrival);
    by_tag_.remove(tag_key(arrival), arrival);
  } else if (first_unhashed_ == &arrival) {
    first_unhashed_ = arrival.in_order.next;
  }
  all_.remove(arrival);
  return std::unique_ptr<Arrival>(&arrival);
}

}  // namespace wpl
