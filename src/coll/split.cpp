// The parts of a comm swap their cards through the whole, so a split listens nowhere new and hears
// at once of a lost rank. Parts differ in how many exchanges they need, and every rank takes part
// in all of them.
#include "coll/split.hpp"

#include "base/bytes.hpp"
#include "coll/collectives.hpp"

namespace wpl::coll {
namespace {

/// Many times any card.
constexpr std::uint64_t kLongestCardBytes = 64 * 1024;

template <class Value>
std::vector<Value> gather_each(Comm& comm, const Value& mine, const Deadline& deadline) {
  std::vector<Value> all(static_cast<std::size_t>(comm.size()));
  allgather(comm, bytes_of(mine), std::as_writable_bytes(std::span(all)), deadline.left());
  return all;
}

class Exchanges {
 public:
  explicit Exchanges(Comm& whole) : whole_(whole) {}

  /// A rank that needs no more passes nothing. False if none needs any.
  bool swap(std::span<const std::byte> mine, const Deadline& deadline) {
    try {
      lengths_ = gather_each(whole_, std::uint64_t{mine.size()}, deadline);
      longest_ = std::min(*std::max_element(lengths_.begin(), lengths_.end()), kLongestCardBytes);
      if (longest_ == 0) {
        return false;
      }
      std::vector<std::byte> padded(mine.begin(), mine.end());
      padded.resize(longest_);
      all_.resize(longest_ * lengths_.size());
      allgather(whole_, padded, all_, deadline.left());
      return true;
    } catch (...) {
      has_failed_ = true;
      throw;
    }
  }

  void serve_the_others(const Deadline& deadline) {
    while (!has_failed_ && swap({}, deadline)) {
    }
  }

  [[nodiscard]] std::span<const std::byte> of(int rank) const {
    return std::span(all_).subspan(rank * longest_, std::min(lengths_[rank], longest_));
  }

 private:
  Comm& whole_;
  std::vector<std::uint64_t> lengths_;
  std::uint64_t longest_ = 0;
  std::vector<std::byte> all_;
  bool has_failed_ = false;
};

class PartBootstrap final : public Bootstrap {
 public:
  PartBootstrap(Exchanges& exchanges, std::span<const int> members, int own_rank)
      : Bootstrap(
            static_cast<int>(std::find(members.begin(), members.end(), own_rank) - members.begin()),
            static_cast<int>(members.size())),
        exchanges_(exchanges),
        members_(members) {}

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) override {
    exchanges_.swap(mine, deadline);
    for (const int member : members_) {
      const std::span<const std::byte> theirs = exchanges_.of(member);
      if (theirs.size() != mine.size()) {
        throw Error(WPL_ERR_PEER_LOST, "rank {} failed to make its end of the new comm", member);
      }
      std::copy(theirs.begin(), theirs.end(), all.begin());
      all = all.subspan(mine.size());
    }
  }

 private:
  Exchanges& exchanges_;
  std::span<const int> members_;
};

std::vector<int> members_with(Comm& whole, int color, int key, const Deadline& deadline) {
  struct Wish {
    std::int32_t color;
    std::int32_t key;
  };
  const std::vector<Wish> wishes = gather_each(whole, Wish{color, key}, deadline);
  std::vector<int> members;
  for (int rank = 0; rank < whole.size(); ++rank) {
    if (wishes[rank].color == color) {
      members.push_back(rank);
    }
  }
  std::stable_sort(members.begin(), members.end(),
                   [&](int a, int b) { return wishes[a].key < wishes[b].key; });
  return members;
}

}  // namespace

std::unique_ptr<Comm> split(Comm& whole, int color, int key, const Deadline& deadline) {
  const std::vector<int> members = members_with(whole, color, key, deadline);
  Exchanges exchanges(whole);
  std::unique_ptr<Comm> part;
  std::optional<Error> failure;
  try {
    if (color != WPL_NO_COLOR) {
      PartBootstrap bootstrap(exchanges, members, whole.rank());
      part = std::make_unique<Comm>(whole.shared_context(), bootstrap, whole.is_thread_safe(),
                                    deadline);
    }
  } catch (...) {
    failure = current_error();
  }
  try {
    exchanges.serve_the_others(deadline);
  } catch (...) {
    failure = failure.value_or(current_error());
  }
  if (!failure) {
    return part;
  }
  if (part) {
    part->abort("its split failed");
    part->close();
  }
  throw Error(*failure);
}

}  // namespace wpl::coll
