// What the layer's test programs share. Their ranks stand in a ring, under mpirun.
#pragma once

#include <mp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define CHECK(condition) suite::check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == 0)

/// The call fails, and stderr gets the words.
#define FAILS(call, words) suite::check_fails([&] { return call; }, words, __LINE__)

#define RUN(test) suite::run(test, #test)

namespace suite {

inline int rank = 0;
inline int size = 0;
inline int next = 0;
inline int previous = 0;

/// It stands in for stderr, because the layer's thread may report before the call that fails.
inline int log_fd = -1;
inline off_t log_read = 0;

inline const char* unread_log() {
  static char text[8192];
  const ssize_t bytes = pread(log_fd, text, sizeof text - 1, log_read);
  text[bytes > 0 ? bytes : 0] = '\0';
  log_read += static_cast<off_t>(std::strlen(text));
  return text;
}

inline void check(bool holds, const char* what, int line, const char* log = nullptr) {
  if (!holds) {
    std::printf("rank %d, line %d: failed: %s\n%s", rank, line, what, log ? log : unread_log());
    std::fflush(stdout);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

template <class Call>
void check_fails(Call call, const char* words, int line) {
  const int result = call();
  const char* const log = unread_log();
  check(result == MP_FAILURE && std::strstr(log, words) != nullptr, words, line, log);
}

inline void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

inline void start() {
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  next = (rank + 1) % size;
  previous = (rank + size - 1) % size;
  log_fd = memfd_create("stderr", 0);
}

/// Runs a test between mp_init and mp_finalize. It must leave no report unread.
inline void run(void (*test)(), const char* name) {
  const int own_stderr = dup(STDERR_FILENO);
  dup2(log_fd, STDERR_FILENO);
  int peers[] = {next, previous};
  OK(mp_init(MPI_COMM_WORLD, peers, 2, MP_INIT_DEFAULT, 0));
  test();
  mp_finalize();
  const char* const log = unread_log();
  check(std::strstr(log, "warpline mp") == nullptr, name, 0, log);
  dup2(own_stderr, STDERR_FILENO);
  close(own_stderr);
  std::fputs(log, stderr);
  if (rank == 0) {
    std::printf("passed: %s\n", name);
    std::fflush(stdout);
  }
}

/// Depends on the sender, the message and the position.
inline std::vector<char> pattern(int sender, int message, size_t bytes) {
  std::vector<char> made(bytes);
  for (size_t i = 0; i < bytes; ++i) {
    made[i] = static_cast<char>(1 + (sender * 89 + message * 17 + i + i / 251) % 127);
  }
  return made;
}

inline mp_reg_t registered(void* data, size_t bytes) {
  mp_reg_t reg = nullptr;
  OK(mp_register(data, bytes, &reg));
  return reg;
}

/// The last rank leaves without a word. mpirun allows that if no rank calls MPI_Finalize.
inline void lose_the_last_rank() {
  barrier();
  if (rank == size - 1) {
    usleep(50'000);
    _exit(0);
  }
}

}  // namespace suite
