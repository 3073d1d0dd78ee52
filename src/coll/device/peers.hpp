// How the blocks of a collective keep in step with those of the other ranks, whose GPUs map each
// other's Workspace. Each rank polls only its own workspace, and each flag there has one writer.
//
// The first block of each rank stores the call's signature in every peer's header. No block writes
// its output before it has seen that all are equal. Each lane then works with the same lane of
// each peer, by one of the algorithms/. A step flag follows its data after a fence.
//
// A rank that has seen every peer enter one collective knows that they have finished the one
// before. So a short collective may send before it has seen the signatures: it uses one of two sets
// of buffers and flags, by the parity of its number.
//
// Anything unusual makes a rank fall back to the proxy: a workspace that is not ready, a call that
// it cannot take, unequal signatures, a lost peer or a deadline. The rank says so in its peers'
// headers, so that those that wait for it fall back too. The hosts then run or fail the collective.
// They run it only if no rank can have written its output, as when some signature is missing.
#pragma once

#include <warpline/detail/rma.hpp>

#include "coll/device/workspace.hpp"

namespace wpl {

/// Blocks that wait may be what keeps a peer's kernel off a shared GPU. So after this long, all but
/// one of them exit, and that one runs their lanes.
inline constexpr on_gpu::Word kMakeRoomNs = 1000 * 1000 * 1000;

/// It ends a wait at `at_ns`, unless that is 0, or once `word` has `value`, unless that is null.
struct Alarm {
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool rings() const {
    return (at_ns != 0 && Team::now_ns() > at_ns) || (word != nullptr && Team::load(word) == value);
  }

  const on_gpu::Word* word;
  on_gpu::Word value;
  on_gpu::Word at_ns;
};

/// One flag from each rank in a mask. It has come when it is at least `least`, and less than
/// `range` above.
struct PeerFlags {
  using Word = on_gpu::Word;

  [[nodiscard]] WPL_ON_GPU const Word* of(int peer) const { return words + peer * stride; }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool has_come(int peer) const {
    if ((ranks >> peer & 1) == 0) {
      return true;
    }
    const Word next = is_two_words ? Team::load(of(peer) + 1) : least;
    return Team::load_acquire(of(peer)) - least < range && next - least < range;
  }

  const Word* words;
  Word stride;
  Word least;
  Word range;
  bool is_two_words;
  std::uint32_t ranks = ~0U;
};

/// What one block knows of its collective and of the other ranks.
class CollectivePeers {
  using Word = on_gpu::Word;

 public:
  static constexpr unsigned kFastPolls = 64;

  WPL_ON_GPU CollectivePeers(const WorkspacePlan& plan, const on_gpu::PortHandle& port,
                             SequenceWord sequence, Word deadline_ns)
      : plan_(plan), port_(port), sequence_(sequence), deadline_ns_(deadline_ns) {}

  /// Copies the directory to shared memory. Call it, and sync, before any other member.
  template <class Team>
  static WPL_ON_GPU void fetch_directory(Team team, const WorkspacePlan& plan) {
    WPL_ROLLED
    for (unsigned i = team.thread();
         plan.own != nullptr && i < sizeof(Workspace::Directory) / sizeof(Word);
         i += team.threads()) {
      reinterpret_cast<Word*>(&directory<Team>())[i] =
          Team::load(reinterpret_cast<const Word*>(&plan.own->directory) + i);
    }
  }

  [[nodiscard]] WPL_ON_GPU const WorkspacePlan& plan() const { return plan_; }
  [[nodiscard]] WPL_ON_GPU int rank() const { return port_.rank; }
  [[nodiscard]] WPL_ON_GPU int size() const { return port_.size; }

  /// This collective's number plus 1, so that no flag is 0.
  [[nodiscard]] WPL_ON_GPU Word count() const { return sequence_.number() + 1; }

  template <class Team>
  [[nodiscard]] static WPL_ON_GPU Workspace* workspace_of(int rank) {
    return directory<Team>().of[rank];
  }

  /// Whether this rank can use the workspaces. All its blocks get the same answer.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool may_begin(Team team) const {
    return plan_.signature != 0 && sequence_.history() != SequenceWord::kOutOfStep &&
           count() % Workspace::kLlPeriod != 0 &&
           (!WPL_RARELY(!sequence_.is_with_peers()) || have_peers_caught_up(team, *this));
  }

  /// Sends the signature. Only one block calls it.
  template <class Team>
  WPL_ON_GPU void announce(Team team) const {
    for_each_peer(team, [&](int peer) {
      Workspace::PeerHeader* const header = &workspace_of<Team>(peer)->peers[rank()];
      Team::store_pair(&header->signatures[count() % 2], signature());
      Team::store(&header->entered, count());
    });
  }

  /// Polls for a while, and returns whether this thread's peers have sent this rank's signature,
  /// and have not given the collective up since.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool sees_signatures(Team team, unsigned polls = kFastPolls) const {
    const on_gpu::LlPair own = signature();
    return holds_for_own(team, polls, [&](int peer) {
      const Workspace::PeerHeader& header = plan_.own->peers[peer];
      const on_gpu::LlPair theirs = Team::load_pair(&header.signatures[count() % 2]);
      const bool stays =
          !WPL_RARELY(Team::load(&header.fell_back) >= count()) || fell_back_later<Team>(peer);
      return theirs.low == own.low && theirs.high == own.high && stays;
    });
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason await_signatures(Team team, Alarm alarm = {}) const {
    if (!WPL_RARELY(!team.all(sees_signatures(team)))) {
      return kNoFallback;
    }
    const PeerFlags any{&plan_.own->peers[0].signatures[count() % 2].low,
                        sizeof(Workspace::PeerHeader) / sizeof(Word), count() * kHalf, kHalf, true};
    if (const FallbackReason fallback = await_slowly(team, *this, any, alarm);
        fallback != kNoFallback) {
      return fallback;
    }
    return team.all(sees_signatures(team, 1)) ? kNoFallback : fall_back(team, kNeedsProxy);
  }

  /// Signals a step, and waits for the peers'.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason barrier(Team team, unsigned lane, unsigned step) const {
    signal(team, lane, step);
    return await_step(team, lane, step);
  }

  /// Tells the same lane of each peer that this one has done its so-manyth step.
  template <class Team>
  WPL_ON_GPU void signal(Team team, unsigned lane, unsigned step) const {
    team.sync();
    for_each_peer(team, [&](int peer) {
      // The acquire is in PeerFlags::has_come.
      on_gpu::fence_for<Team>(directory<Team>().is_one_gpu != 0);
      Team::store(&workspace_of<Team>(peer)->steps[count() % 2][lane][rank()], flag_of(step));
    });
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason await_step(Team team, unsigned lane,
                                                     unsigned step) const {
    return await(team, flags_of(lane, step));
  }

  /// Waits for the signatures and for a lane's first step, usually with one barrier.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason await_first_step(Team team, unsigned lane,
                                                           Alarm alarm) const {
    const PeerFlags flags = flags_of(lane, 1);
    const bool has_all = sees_signatures(team) && holds_for_own(team, kFastPolls, [&](int peer) {
                           return flags.has_come<Team>(peer);
                         });
    return WPL_RARELY(!team.all(has_all)) ? await_both(team, *this, flags, alarm) : kNoFallback;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason await(Team team, const PeerFlags& flags) const {
    return WPL_RARELY(!have_all_come(team, flags, kFastPolls))
               ? await_slowly(team, *this, flags, {})
               : kNoFallback;
  }

  /// Tells every peer that this rank falls back to the proxy, and returns `why`.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU FallbackReason fall_back(Team team, FallbackReason why) const {
    for_each_peer(team, [&](int peer) {
      Workspace* const theirs = workspace_of<Team>(peer);
      Word* const fell_back = &theirs->peers[port_.rank].fell_back;
      if (Team::load(fell_back) + 1 < count()) {
        Team::store(&theirs->fell_back_since[port_.rank], count());
      }
      Team::fence_system();  // That, and this rank's work for earlier collectives, comes first.
      Team::store(fell_back, count());
    });
    return why;
  }

  /// Sends each peer the Details from `details_for`. The block that announces calls it just before.
  template <class Team, class DetailsFor>
  WPL_ON_GPU void tell(Team team, DetailsFor details_for) const {
    for_each_peer(team, [&](int peer) {
      const Workspace::Details details = details_for(peer);
      Workspace::Details* const to = &workspace_of<Team>(peer)->details[count() % 2][rank()];
      Team::store(&to->count, count());
      WPL_UNROLLED
      for (unsigned i = 0; i < 3; ++i) {
        Team::store(&to->values[i], details.values[i]);
      }
      on_gpu::fence_for<Team>(directory<Team>().is_one_gpu != 0);
    });
  }

  /// Once the signatures have come, returns whether every peer has sent Details that `takes` takes.
  template <class Team, class Takes>
  [[nodiscard]] WPL_ON_GPU bool hears_all(Team team, Takes takes) const {
    return team.all(holds_for_own(team, 1, [&](int peer) {
      on_gpu::fence_for<Team>(directory<Team>().is_one_gpu != 0);
      const Workspace::Details* const from = &plan_.own->details[count() % 2][peer];
      const Workspace::Details details{Team::load(&from->count),
                                       {Team::load(&from->values[0]), Team::load(&from->values[1]),
                                        Team::load(&from->values[2])}};
      return details.count == count() && takes(peer, details);
    }));
  }

  /// For one block of a rank that cannot begin. If it has no directory yet, it tells nobody; but
  /// then no peer has seen it enter a collective, so none has begun either.
  template <class Team>
  WPL_ON_GPU void decline(Team team) const {
    if (plan_.own == nullptr || (directory<Team>().is_ready == 0 && !try_copy_directory(team))) {
      return;
    }
    // LL flags are about to repeat. No peer stores any before it has seen this rank enter.
    if (count() % Workspace::kLlPeriod == 0) {
      WPL_ROLLED
      for (unsigned i = team.thread(); i < 2 * Workspace::kLlPairs; i += team.threads()) {
        Team::store_pair(plan_.own->ll_pairs() + i, {0, 0});
      }
      Team::fence_system();
      team.sync();
    }
    for_each_peer(team, [&](int peer) {
      Team::store(&workspace_of<Team>(peer)->peers[rank()].entered, count());
    });
    static_cast<void>(fall_back(team, kNeedsProxy));
  }

 private:
  static constexpr wpl_status kAlarmed = WPL_ERR_RESOURCE;
  static constexpr Word kHalf = Word{1} << Workspace::kHalfSignatureBits;

  /// The Work of a wait for PeerFlags. A peer that is lost, or that fell back in a later
  /// collective, matters only if its flag has not come.
  struct PeerWait {
    const CollectivePeers& block;
    const PeerFlags& flags;
    Alarm alarm;

    template <class Team>
    WPL_ON_GPU bool attempt(Team team, const on_gpu::PortHandle& /*port*/,
                            on_gpu::DeviceRequest& request) const {
      bool stays = true;
      block.for_each_peer(team, [&](int peer) {
        const Workspace* const own = block.plan_.own;
        stays &=
            Team::load_acquire(&own->peers[peer].fell_back) < block.count() ||
            (Team::load(&own->fell_back_since[peer]) > block.count() && flags.has_come<Team>(peer));
      });
      if (block.have_all_come(team, flags)) {
        on_gpu::succeed(request, 0);
      } else if (!team.all(stays)) {
        request.result.status = WPL_ERR_CANCELLED;
      }
      return on_gpu::has_ended(request);
    }

    template <class Team>
    [[nodiscard]] WPL_ON_GPU Word abort_status(const on_gpu::PortHandle& port,
                                               const on_gpu::DeviceRequest& /*request*/) const {
      if (alarm.rings<Team>()) {
        return on_gpu::as_abort_status(kAlarmed);
      }
      WPL_ROLLED
      for (int peer = 0; peer < port.size; ++peer) {
        const bool is_own = peer == port.rank;
        if (Team::load_acquire(&port.losses[peer]) != 0 &&
            (is_own || !flags.has_come<Team>(peer))) {
          return on_gpu::as_abort_status(WPL_ERR_CANCELLED);
        }
      }
      return 0;
    }

    template <class Team>
    WPL_ON_GPU void roll_back(Team /*team*/, const on_gpu::DeviceRequest& /*request*/,
                              wpl_status /*why*/) const {}
  };

  /// Whether every peer has entered the last collective. That may change while the blocks start, so
  /// the first to look decides for all.
  template <class Team>
  [[nodiscard]] static WPL_OUT_OF_LINE bool have_peers_caught_up(Team team, CollectivePeers self) {
    Workspace* const own = self.plan_.own;
    if (own == nullptr) {
      return false;
    }
    const bool have =
        team.all(directory<Team>().is_ready != 0 && self.holds_for_own(team, 1, [&](int peer) {
          const Word entered = Team::load(&own->peers[peer].entered);
          return entered != 0 && entered + 1 >= self.count();
        }));
    Word verdict = team.is_leader() ? Team::load(&own->caught_up) : 0;
    if (team.is_leader() && verdict / 2 != self.count()) {
      const Word mine = 2 * self.count() + (have ? 1 : 0);
      const Word found = Team::compare_swap(&own->caught_up, verdict, mine);
      verdict = found == verdict ? mine : found;
    }
    return team.broadcast(verdict) % 2 != 0;
  }

  template <class Team>
  [[nodiscard]] static WPL_OUT_OF_LINE FallbackReason await_both(Team team, CollectivePeers self,
                                                                 PeerFlags flags, Alarm alarm) {
    const FallbackReason fallback = self.await_signatures(team, alarm);
    return fallback == kNoFallback ? self.await(team, flags) : fallback;
  }

  [[nodiscard]] WPL_ON_GPU PeerFlags flags_of(unsigned lane, unsigned step) const {
    return {plan_.own->steps[count() % 2][lane], 1, flag_of(step), 2, false};
  }

  /// For a peer that has fallen back in this collective or a later one.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool fell_back_later(int peer) const {
    Team::fence_system();
    return Team::load(&plan_.own->fell_back_since[peer]) > count();
  }

  /// Each half has the count above it as its flag.
  [[nodiscard]] WPL_ON_GPU on_gpu::LlPair signature() const {
    const Word whole = plan_.signature ^ sequence_.history() * Workspace::kSpreadFactor;
    return {count() * kHalf + whole % kHalf, count() * kHalf + whole / kHalf % kHalf};
  }

  [[nodiscard]] WPL_ON_GPU Word flag_of(unsigned step) const {
    constexpr unsigned kStepBits = 24;
    return (count() << kStepBits) + step;
  }

  /// Divides the peers among the team's last threads, since the first have a short call's data.
  template <class Team, class Visit>
  WPL_ON_GPU void for_each_peer(Team team, Visit visit) const {
    WPL_ROLLED
    for (auto peer = static_cast<int>(team.threads() - 1 - team.thread()); peer < port_.size;
         peer += static_cast<int>(team.threads())) {
      if (peer != port_.rank) {
        visit(peer);
      }
    }
  }

  template <class Team>
  [[nodiscard]] static WPL_ON_GPU Workspace::Directory& directory() {
    return Team::template of_block<Workspace::Directory>();
  }

  /// Copies the directory from pinned memory. Returns false if the host has yet to finish it.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_copy_directory(Team team) const {
    const Workspace::Directory* const made = plan_.directory;
    if (team.broadcast(team.is_leader() ? Team::load_acquire(&made->is_ready) : 0) == 0) {
      return false;
    }
    const auto* const from = reinterpret_cast<const char*>(made);
    team.copy_fresh(reinterpret_cast<char*>(&plan_.own->directory), from, sizeof *made);
    team.copy_fresh(reinterpret_cast<char*>(&directory<Team>()), from, sizeof *made);
    team.sync();
    return true;
  }

  template <class Team, class Holds>
  [[nodiscard]] WPL_ON_GPU bool holds_for_own(Team team, unsigned polls, Holds holds) const {
    for_each_peer(team, [&](int peer) {
      WPL_ROLLED
      while (polls != 0 && !holds(peer)) {
        --polls;
      }
    });
    return polls != 0;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool have_all_come(Team team, const PeerFlags& flags,
                                              unsigned polls = 1) const {
    return team.all(
        holds_for_own(team, polls, [&](int peer) { return flags.has_come<Team>(peer); }));
  }

  template <class Team>
  [[nodiscard]] static WPL_OUT_OF_LINE FallbackReason await_slowly(Team team, CollectivePeers block,
                                                                   PeerFlags flags, Alarm alarm) {
    on_gpu::DeviceRequest request = on_gpu::make_request<Team>(on_gpu::Verb::kCollective, 0, 0, 0);
    request.deadline_ns = block.deadline_ns_;
    request.reports_to_host = true;
    on_gpu::wait(team, block.port_, request, PeerWait{block, flags, alarm});
    if (request.result.status == kAlarmed) {
      return kMakesRoom;
    }
    if (request.result.status != WPL_ERR_TIMEOUT) {
      return request.result.status == WPL_OK ? kNoFallback : block.fall_back(team, kNeedsProxy);
    }
    int late = block.port_.rank == 0 ? 1 : 0;
    WPL_ROLLED
    for (int peer = block.port_.size - 1; team.is_leader() && peer >= 0; --peer) {
      late = peer != block.port_.rank && !flags.has_come<Team>(peer) ? peer : late;
    }
    return block.fall_back(team,
                           static_cast<FallbackReason>(team.broadcast(kFirstRankIsLate + late)));
  }

  const WorkspacePlan& plan_;
  const on_gpu::PortHandle& port_;
  const SequenceWord sequence_;
  const Word deadline_ns_;
};

}  // namespace wpl
