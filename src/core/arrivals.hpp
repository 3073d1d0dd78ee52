#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/list_table.hpp"
#include "core/frames.hpp"

namespace wpl {

/// A message, or the offer of one, that has arrived and has not been received.
struct Arrival {
  Hook<Arrival> in_order{};
  Hook<Arrival> by_source_and_tag{};
  Hook<Arrival> by_tag{};
  std::uint64_t number = 0;
  std::uint64_t tag = 0;
  std::uint64_t cost = 0;
  int source = 0;
  Space space = kUserSpace;
  bool hashed = false;
  bool was_on_gpu = false;
  std::optional<Offer> offer;
  std::uint64_t pull = 0;          ///< The id of the transfer that is fetching it unmatched, or 0.
  std::vector<std::byte> payload;  ///< The message, or the offer's frame.

  [[nodiscard]] std::uint64_t message_bytes() const noexcept {
    return offer ? offer->bytes : payload.size();
  }
};

/// The arrivals that no receive has matched. As with PostedReceives, one is hashed only when a
/// receive passes it by. Only a receive with any tag searches in linear time.
class Arrivals {
 public:
  Arrivals() = default;
  Arrivals(const Arrivals&) = delete;
  Arrivals& operator=(const Arrivals&) = delete;
  ~Arrivals();

  /// A blank arrival, numbered after all before it.
  [[nodiscard]] std::unique_ptr<Arrival> create();
  void recycle(std::unique_ptr<Arrival> arrival) noexcept;

  /// Keeps it in the place that its number gives it.
  void add(std::unique_ptr<Arrival> arrival);

  /// The earliest that a receive would match, or null.
  [[nodiscard]] Arrival* find(Space space, int source, std::uint64_t tag);

  [[nodiscard]] std::unique_ptr<Arrival> remove(Arrival& arrival) noexcept;

  [[nodiscard]] const List<Arrival, &Arrival::in_order>& all() const noexcept { return all_; }

 private:
  void hash(Arrival& arrival);
  void hash_next();

  List<Arrival, &Arrival::in_order> all_;
  Arrival* first_unhashed_ = nullptr;  ///< All after it are unhashed too.
  ListTable<Arrival, &Arrival::by_source_and_tag> by_source_and_tag_;
  ListTable<Arrival, &Arrival::by_tag> by_tag_;
  std::uint64_t next_number_ = 0;
  std::vector<std::unique_ptr<Arrival>> spare_;
};

}  // namespace wpl
