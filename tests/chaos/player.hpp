// One rank's part in one era, checked against the script. An operation must succeed with the right
// bytes, unless the ledger holds a fault that excuses its failure.
#pragma once

#include <deque>
#include <warpline/stream.hpp>

#include "chaos/saboteur.hpp"
#include "stream/app_stream.hpp"
#include "window/places.hpp"

namespace suite::chaos {

class Player {
 public:
  /// `app_stream` is null if there is no GPU.
  Player(const Era& era, int rank, const Theatre& theatre, AppStream* app_stream, Ledger& ledger,
         Tally& tally);
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;
  ~Player();

  void play(Rank& self);

 private:
  /// An operation of this rank's. The wait for a put's signal is one.
  struct Task {
    std::string name;
    wpl_operation operation{};  ///< An addition has no verb, and nor has a collective.
    int peer = 0;               ///< Also for a receive from any source.
    Protocol protocol = Protocol::kAuto;
    Payload* buffer = nullptr;
    std::function<void()> check = {};
    bool is_collective = false;
    bool is_cancelled = false;
    int completions_due = 0;          ///< From the queue,
    wpl_status status = WPL_PENDING;  ///< which must agree with this.
  };

  /// Tasks that the host has started.
  struct Batch {
    std::vector<Task*> tasks;
    std::vector<wpl_request*> requests;
    std::vector<Task*> waits;  ///< For words, which block.
  };

  // player.cpp
  [[nodiscard]] bool try_start_up(Rank& self);
  void greet_everyone();
  void open_windows();
  void await_quiet();
  void outstay(int peer);
  void shut_down();
  [[nodiscard]] bool is_anything_broken() const;
  [[nodiscard]] bool is_cut_off_from(int peer) const;
  /// Returns whether it succeeded. `peer` is kAnySource if any rank's fault excuses it.
  bool judge(const std::string& name, wpl_status status, int peer);
  void judge(Task& task, wpl_status status);

  // rounds.cpp
  void play(const Round& round);
  [[nodiscard]] std::vector<Task*> list_tasks(const Round& round);
  [[nodiscard]] Task& add_task(const Message& message);
  [[nodiscard]] Task& add_task(const Access& access);
  [[nodiscard]] Task& add_wait(const Access& put);
  void start(Task& task, Batch& batch);
  void stay_away(const Batch& batch);
  void await_all(Batch& batch);
  void cancel_hopeless(Batch& batch);
  void drain_queue();

  // on_gpu.cpp
  void run_on_stream(const std::vector<Task*>& tasks, bool in_graph, Batch& meanwhile);
  void run_on_stream(Trial& trial, bool is_bounded);
  void put_in_window(const Trial& trial);
  void play(const Duet& duet);
  void swap_on_stream(const Duet& duet, int peer);
  [[nodiscard]] wpl_status run_kernel(Act act);
  [[nodiscard]] Kind gpu() const;

  const Era& era_;
  const Era::Part& part_;
  const int rank_;
  const Theatre theatre_;
  AppStream* const app_stream_;
  Ledger& ledger_;
  Tally& tally_;
  const warpline::Context context_;
  wpl_comm* comm_ = nullptr;
  wpl_queue* queue_ = nullptr;
  std::optional<Region> region_;
  std::optional<Payload> region_memory_;
  std::span<std::byte> exposed_;
  std::vector<wpl_window*> windows_;  ///< By rank. Null if it was lost first.
  std::deque<Task> tasks_;
  unsigned started_ = 0;
  std::deque<Payload> buffers_;
  std::vector<Payload*> returned_;  ///< Blanked when their operations ended.
  std::deque<Trial> trials_;
  std::deque<Region> trial_regions_;  ///< Their windows go with the comm.
  Saboteur saboteur_;
};

}  // namespace suite::chaos
