// Making a comm: the ranks swap cards through the bootstrap, and the transports connect.
#include <sched.h>

#include "core/comm.hpp"
#include "sys/lobby.hpp"
#include "sys/socket.hpp"
#include "transport/cuda_ipc/mover.hpp"
#include "transport/shm/link.hpp"
#include "transport/shm/single_copy.hpp"

namespace wpl {
namespace {

/// What each rank tells all the others.
struct Card {
  std::uint32_t version;  ///< First in every version.
  std::int32_t rank;
  std::uint64_t unexpected_limit_bytes;
  Secret process;
  shm::Address shm;
  cpu_set_t processors;
};
static_assert(sizeof(Card) == 192);
static_assert(kMostRanks <= shm::kMostRanks);

cpu_set_t allowed_processors() {
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof set, &set) != 0) {
    std::memset(&set, 0xff, sizeof set);  // There are more than the set holds.
  }
  return set;
}

bool has_more_ranks_than_processors(std::span<const Card> cards) {
  cpu_set_t all;
  CPU_ZERO(&all);
  for (const Card& card : cards) {
    CPU_OR(&all, &all, &card.processors);
  }
  return static_cast<std::size_t>(CPU_COUNT(&all)) < cards.size();
}

void check(std::span<const Card> cards) {
  for (int rank = 0; const Card& card : cards) {
    if (card.version != kWireVersion) {
      throw Error(WPL_ERR_PROTOCOL,
                  "rank {} speaks wire version {} and we speak {}, or the allgather is faulty",
                  rank, card.version, kWireVersion);
    }
    if (card.rank != rank) {
      throw Error(WPL_ERR_INVALID, "the allgather put rank {} in the place of rank {}", card.rank,
                  rank);
    }
    ++rank;
  }
}

template <class Field>
std::vector<Field> column(std::span<const Card> cards, Field Card::*field) {
  std::vector<Field> values;
  values.reserve(cards.size());
  for (const Card& card : cards) {
    values.push_back(card.*field);
  }
  return values;
}

}  // namespace

void Comm::connect(Bootstrap& bootstrap, const Deadline& deadline) {
  const Settings& settings = parts_.settings;
  shm::Mesh mesh;
  const Card mine{kWireVersion,       rank(),         settings.unexpected_limit_bytes,
                  process_identity(), mesh.address(), allowed_processors()};
  std::vector<Card> cards(parts_.peers.size());
  bootstrap.allgather(bytes_of(mine), std::as_writable_bytes(std::span(cards)), deadline);
  check(cards);
  crowded_ = has_more_ranks_than_processors(cards);

  auto link = std::make_unique<shm::ShmLink>(
      rank(), std::move(mesh).connect(rank(), column(cards, &Card::shm), deadline), events_,
      static_cast<Link::Listener&>(*this));
  const auto add_mover = [&](std::unique_ptr<Mover> mover) {
    const auto id = static_cast<std::size_t>(mover->traits.id);
    parts_.movers.at(id) = std::move(mover);
  };
  if (settings.single_copy != Switch::kOff) {
    add_mover(std::make_unique<shm::SingleCopy>(rank(), link->neighbours()));
  }
  if (Accelerator* accelerator = context_->accelerator(); accelerator && settings.cuda_ipc) {
    add_mover(std::make_unique<cuda_ipc::IpcMover>(
        rank(), column(cards, &Card::process), *accelerator, context_->mappings(), parts_.copier));
  }
  link_ = std::move(link);

  for (const Card& card : cards) {
    Peer& other = parts_.peer(card.rank);
    other.link = link_.get();
    other.paths = &link_->paths();
    other.unexpected_limit_bytes = card.unexpected_limit_bytes;
    for (Flow& flow : other.flows) {
      flow.credit = card.unexpected_limit_bytes;
    }
  }
  parts_.log.info("rank {} of {} is connected{}", rank(), size(),
                  crowded_ ? "; there are more ranks than processors, so waits will not spin" : "");
}

}  // namespace wpl
