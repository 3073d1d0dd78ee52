// Rank 0 serves the other ranks from a poll() loop, as a program with sockets and timers of its own
// would. Each client sends a number and gets its square.
//
//   warpline run -n 4 event_loop
#include <poll.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <exception>
#include <iostream>
#include <span>
#include <stdexcept>
#include <vector>
#include <warpline/warpline.hpp>

namespace {

constexpr warpline::Tag kQuestion = 1;
constexpr warpline::Tag kAnswer = 2;
constexpr int kPatienceMs = 30'000;

void wait_until_readable(int fd) {
  pollfd event{fd, POLLIN, 0};
  if (poll(&event, 1, kPatienceMs) != 1) {
    throw std::runtime_error("no client was heard from");
  }
}

void serve(warpline::Comm& comm, warpline::Queue& queue, std::span<std::int64_t> numbers) {
  // An operation's cookie comes back in its completion. Here it is the buffer.
  for (std::int64_t& number : numbers) {
    comm.irecv(std::span(&number, 1), warpline::kAnySource, kQuestion, queue, &number);
  }
  const int fd = queue.fd();
  std::array<warpline::Completion, 16> space;
  for (std::size_t answered = 0; answered < numbers.size();) {
    wait_until_readable(fd);
    for (const auto& completion : queue.wait(space, std::chrono::seconds(0))) {
      if (completion.status != WPL_OK) {
        throw warpline::Error(completion.status, wpl_last_error());
      }
      if (completion.tag == kQuestion) {
        auto* number = static_cast<std::int64_t*>(completion.cookie);
        *number *= *number;
        comm.isend(std::span(number, 1), completion.peer, kAnswer, queue, number);
      } else {
        ++answered;
      }
    }
  }
  std::cout << "answered " << numbers.size() << " clients\n";
}

void ask(warpline::Comm& comm) {
  const std::int64_t number = 1000 + comm.rank();
  std::int64_t square = 0;
  comm.send(std::span(&number, 1), 0, kQuestion);
  comm.recv(std::span(&square, 1), 0, kAnswer);
  if (square != number * number) {
    throw std::runtime_error("the answer is wrong");
  }
}

}  // namespace

int main() {
  try {
    // The buffers and the queue come first, so that they outlive the comm's operations.
    std::vector<std::int64_t> numbers;
    warpline::Queue queue;
    auto comm = warpline::Comm::world();
    if (comm.rank() == 0) {
      numbers.resize(static_cast<std::size_t>(comm.size() - 1));
      serve(comm, queue, numbers);
    } else {
      ask(comm);
    }
  } catch (const std::exception& error) {
    std::cerr << "event_loop: " << error.what() << '\n';
    return 1;
  }
}
