// Brings about a rank's fault, from a timer's signal, so that it lands at any instruction.
#pragma once

#include <semaphore.h>

#include <ctime>
#include <mutex>
#include <thread>

#include "chaos/ledger.hpp"

namespace suite::chaos {

/// A process has one at a time, on the rank's thread.
class Saboteur {
 public:
  /// Says what the rank is doing, for as long as it lasts.
  class During {
   public:
    During(Saboteur& saboteur, Doing doing) : saboteur_(saboteur), bit_(1U << doing) {
      saboteur_.doings_ |= bit_;
    }
    During(const During&) = delete;
    During& operator=(const During&) = delete;
    ~During() { saboteur_.doings_ &= ~bit_; }

   private:
    Saboteur& saboteur_;
    unsigned bit_;
  };

  Saboteur(const std::optional<Fault>& fault, int rank, Ledger& ledger, Tally& tally);
  Saboteur(const Saboteur&) = delete;
  Saboteur& operator=(const Saboteur&) = delete;
  ~Saboteur();

  void enter_round(int round);
  void step();
  void await_gpu();

  /// The comm to abort, or null before it is destroyed.
  void aim_at(wpl_comm* comm);

  /// The requests whose stages say what the rank is doing. The list must not move.
  void watch(const std::vector<wpl_request*>* requests) { requests_ = requests; }

 private:
  static void on_signal(int number);
  void arm();
  void strike();
  void count() const;
  void stop() const;
  void cut() const;
  void abort_when_told();

  const std::optional<Fault> fault_;
  const int rank_;
  Ledger& ledger_;
  Tally& tally_;
  std::vector<int> inherited_;  ///< Connections that are not the comm's.
  timer_t timer_{};
  timer_t resumer_{};
  int steps_left_ = -1;
  int gpu_waits_ = 0;
  std::atomic<unsigned> doings_ = 0;
  std::atomic<const std::vector<wpl_request*>*> requests_ = nullptr;
  std::atomic<bool> has_struck_ = false;

  sem_t order_{};
  std::mutex mutex_;
  wpl_comm* comm_ = nullptr;
  std::jthread accomplice_;
};

}  // namespace suite::chaos
