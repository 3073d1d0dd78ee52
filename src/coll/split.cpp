// The new comms exchange their peer infos by allgathers on the parent, so a split opens no new
// listener and learns at once of a lost rank. They differ in how many exchanges they need, so every
// rank takes part in as many as any could.
#include "coll/split.hpp"

#include "base/bytes.hpp"
#include "bootstrap/launcher_report.hpp"
#include "coll/collectives.hpp"

namespace wpl::coll {
namespace {

using Step = Collectives::Step;

/// One exchange is for a comm's peer infos, and one for its network infos.
constexpr int kMostExchanges = 2;
static_assert(1 + kMostExchanges <= CollectiveOrder::kSteps);

template <class Value>
std::vector<Value> gather_each(Comm& comm, const Value& mine, const Deadline& deadline, Step step) {
  std::vector<Value> all(static_cast<std::size_t>(comm.size()));
  Collectives::allgather(comm, bytes_of(mine), std::as_writable_bytes(std::span(all)),
                         deadline.left(), step);
  return all;
}

struct InfoMessage {
  std::uint64_t bytes;  ///< 0 from a rank that needs no more.
  std::array<std::byte, 1016> info;
};

class Exchanges {
 public:
  explicit Exchanges(Comm& whole) : whole_(whole) {}

  std::vector<InfoMessage> swap(std::span<const std::byte> info, const Deadline& deadline) {
    InfoMessage mine{info.size(), {}};
    if (left_ == 0 || info.size() > mine.info.size()) {
      throw Error(WPL_ERR_UNSUPPORTED, "the new comm has more to exchange than a split carries");
    }
    std::copy(info.begin(), info.end(), mine.info.begin());
    const int left = std::exchange(left_, 0) - 1;  // One that fails is the last.
    std::vector<InfoMessage> all =
        gather_each(whole_, mine, deadline, left != 0 ? Step::kOfSplit : Step::kLastOfSplit);
    left_ = left;
    return all;
  }

  void serve_the_others(const Deadline& deadline) {
    while (left_ != 0) {
      swap({}, deadline);
    }
  }

  [[nodiscard]] LostPeer as_lost(int rank) const {
    return lost_peer_of(rank, whole_.peer(rank).process);
  }

 private:
  Comm& whole_;
  int left_ = kMostExchanges;
};

class PartBootstrap final : public Bootstrap {
 public:
  PartBootstrap(Exchanges& exchanges, std::span<const int> members, int own_rank)
      : Bootstrap(static_cast<int>(std::ranges::find(members, own_rank) - members.begin()),
                  static_cast<int>(members.size())),
        exchanges_(exchanges),
        members_(members) {}

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) override {
    const std::vector<InfoMessage> messages = exchanges_.swap(mine, deadline);
    for (const int member : members_) {
      if (messages[member].bytes != mine.size()) {
        throw Error(WPL_ERR_PEER_LOST, "rank {} failed to make its end of the new comm", member)
            .about(exchanges_.as_lost(member));
      }
      std::copy_n(messages[member].info.begin(), mine.size(), all.begin());
      all = all.subspan(mine.size());
    }
  }

 private:
  Exchanges& exchanges_;
  std::span<const int> members_;
};

std::vector<int> members_with(Comm& whole, int color, int key, const Deadline& deadline) {
  struct SplitArgs {
    std::int32_t color;
    std::int32_t key;
  };
  const std::vector<SplitArgs> all_args =
      gather_each(whole, SplitArgs{color, key}, deadline, Step::kOfSplit);
  std::vector<int> members;
  for (int rank = 0; rank < whole.size(); ++rank) {
    if (all_args[rank].color == color) {
      members.push_back(rank);
    }
  }
  std::stable_sort(members.begin(), members.end(),
                   [&](int a, int b) { return all_args[a].key < all_args[b].key; });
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
      part = std::make_unique<Comm>(whole.shared_context(), bootstrap, whole.flags(), deadline);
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
