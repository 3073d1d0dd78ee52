#include "harness/rank.hpp"

#include <fmt/format.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "harness/board.hpp"
#include "harness/job.hpp"
#include "harness/system.hpp"

namespace suite {

Rank::Rank(Board& board, int rank, int size, const warpline::Context* context)
    : board_(board), rank_(rank), size_(size), context_(context) {}

std::string Rank::agree_on_id() {
  wpl_comm_id id{};
  if (rank_ == 0) {
    warpline::Comm::create_id({context_, network_ids_}).copy(id.text, sizeof id.text - 1);
  }
  return value_of(0, id).text;
}

warpline::Comm Rank::make_comm(bool thread_safe) {
  return warpline::Comm::from_id(agree_on_id(), rank_, size_,
                                 {.context = context_, .thread_safe = thread_safe});
}

void Rank::connect(bool thread_safe) {
  comm_ = make_comm(thread_safe);
  sync();
}

void Rank::reconnect(const std::string& settings) {
  sync();
  close();
  context_ = &own_context_.emplace(settings);
  connect();
}

void Rank::close() {
  comm_.reset();
  if (own_context_) {
    own_context_.reset();
    context_ = nullptr;
  }
}

void Rank::export_launcher_environment() {
  setenv("WARPLINE_JOB", agree_on_id().c_str(), 1);
  setenv("WARPLINE_RANK", std::to_string(rank_).c_str(), 1);
  setenv("WARPLINE_SIZE", std::to_string(size_).c_str(), 1);
}

void Rank::export_root_environment(const std::string& root) const {
  setenv("WARPLINE_ROOT", root.c_str(), 1);
  setenv("WARPLINE_SECRET", "the test's phrase", 1);
  setenv("WARPLINE_RANK", std::to_string(rank_).c_str(), 1);
  setenv("WARPLINE_SIZE", std::to_string(size_).c_str(), 1);
}

void Rank::wait_for_nothing(std::chrono::microseconds duration) {
  constexpr Tag kNeverSent = 0x6e65766572;
  wpl_probe(handle(), kAnySource, kNeverSent, duration.count(), nullptr);
}

void Rank::progress_for(std::chrono::microseconds duration) {
  wait_for_nothing(duration);
  // Once more, in case this rank was off its core for the whole time.
  wait_for_nothing(200us);
}

void Rank::progress_until_signal(int from) {
  while (!take_signal(from)) {
    wait_for_nothing(3ms);
  }
}

void Rank::signal(int to) { sem_post(&board_.seats.at(to).signals.at(rank_)); }

void Rank::await_signal(int from) {
  while (sem_wait(&board_.seats.at(rank_).signals.at(from)) != 0) {
  }
}

bool Rank::take_signal(int from) {
  return sem_trywait(&board_.seats.at(rank_).signals.at(from)) == 0;
}

void Rank::sync() { pthread_barrier_wait(&board_.barrier); }

void Rank::gather(const void* mine, void* all, std::size_t bytes) {
  auto& offer = board_.seats.at(rank_).offer;
  for (std::size_t done = 0; done < bytes; done += offer.size()) {
    const std::size_t part = std::min(offer.size(), bytes - done);
    std::memcpy(offer.data(), static_cast<const std::byte*>(mine) + done, part);
    sync();
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(static_cast<std::byte*>(all) + rank * bytes + done,
                  board_.seats.at(rank).offer.data(), part);
    }
    sync();
  }
}

void Rank::broadcast(int root, void* data, std::size_t bytes) {
  std::string all(bytes * size_, '\0');
  gather(data, all.data(), bytes);
  std::memcpy(data, &all.at(root * bytes), bytes);
}

pid_t Rank::pid_of(int rank) const {
  sleep_until([&] { return board_.seats.at(rank).pid != 0; });
  return board_.seats.at(rank).pid;
}

bool Rank::may_read(int rank) const {
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{&board_, 1};  // Forked ranks have the board at the same address.
  return process_vm_readv(pid_of(rank), &local, 1, &remote, 1, 0) == 1;
}

void Rank::await_death(int rank) const {
  sleep_until([&] { return board_.seats.at(rank).gone.load(); });
}

void Rank::stop(int rank) const {
  checked(kill(pid_of(rank), SIGSTOP), "kill");
  sleep_until([&] {
    std::string status;
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid_of(rank))), status);
    return status.find(") T ") != std::string::npos;
  });
}

Step::Step(Rank& self, const std::string& name) {
  BoardText& text = self.board_.seats.at(self.rank_).step;
  const std::size_t used = std::strlen(text.data());
  start_ = text.data() + used;
  std::snprintf(start_, text.size() - used, " [%s]", name.c_str());
}

Step::~Step() {
  if (std::uncaught_exceptions() == 0) {
    *start_ = '\0';
  }
}

void die() {
  kill(getpid(), SIGKILL);
  std::abort();
}

namespace {

bool dies_at_exit = false;

// Destructors with a priority run after those without.
[[gnu::destructor(101)]] void die_if_asked() {
  if (dies_at_exit) {
    die();
  }
}

}  // namespace

void exit_and_die() {
  dies_at_exit = true;
  std::exit(0);
}

void sleep_until(const std::function<bool()>& condition) {
  while (!condition()) {
    std::this_thread::sleep_for(1ms);
  }
}

namespace {

/// Returns how often each other thread has left its core, or nothing unless they are all asleep.
std::optional<std::string> switches_of_sleepers() {
  std::string switches;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (task.path().filename() == std::to_string(gettid())) {
      continue;
    }
    std::string status;
    std::getline(std::ifstream(task.path() / "status"), status, '\0');
    const std::size_t counts = status.find("voluntary_ctxt_switches");
    if (status.find("State:\tS") == std::string::npos || counts == std::string::npos) {
      return std::nullopt;
    }
    switches += status.substr(counts);
  }
  return switches;
}

}  // namespace

pid_t fork_beside_threads() {
  for (const auto end = std::chrono::steady_clock::now() + 5s;
       kSanitized && std::chrono::steady_clock::now() < end; std::this_thread::sleep_for(1ms)) {
    const Descriptor go(checked(eventfd(0, EFD_CLOEXEC), "eventfd"));
    const std::optional<std::string> before = switches_of_sleepers();
    if (!before) {
      continue;
    }
    const pid_t child = checked(fork(), "fork");
    if (child == 0) {
      eventfd_t count = 0;
      checked(eventfd_read(go.get(), &count), "eventfd_read");
      return 0;
    }
    if (switches_of_sleepers() == before) {
      checked(eventfd_write(go.get(), 1), "eventfd_write");
      return child;
    }
    checked(kill(child, SIGKILL), "kill");
    checked(waitpid(child, nullptr, 0), "waitpid");
  }
  return checked(fork(), "fork");
}

}  // namespace suite
