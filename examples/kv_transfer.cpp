// A server holds a paged key-value cache. Clients come, each on a comm of two ranks, pull the pages
// of one request from every layer in a single get, and leave. The server does not call the library
// while they pull.
//
//   kv_transfer          starts its own clients, and hands each its comm's id through a pipe
//
// It uses host memory. For a cache on the GPU, allocate both regions with {.gpu = true}.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>
#include <vector>
#include <warpline/window.hpp>

namespace {

using namespace std::chrono_literals;

constexpr int kClients = 4;
constexpr int kServer = 0;
constexpr int kClient = 1;
constexpr std::size_t kLayers = 4;
constexpr std::size_t kPagesInLayer = 256;
constexpr std::size_t kPagesInRequest = 40;
constexpr std::size_t kPageBytes = 16 * 1024;
constexpr std::size_t kWordsInPage = kPageBytes / sizeof(std::uint32_t);
constexpr auto kPatience = 30s;

/// What the server tells a client.
struct Invitation {
  warpline::RegionKey cache;
  warpline::RegionKey done;
  std::array<std::uint64_t, kPagesInRequest> pages;
};

void run_client(const std::string& id) {
  auto comm = warpline::Comm::from_id(id, kClient, 2);
  Invitation invitation{};
  comm.recv(std::span(&invitation, 1), kServer);
  warpline::Window cache = warpline::Window::from_key(comm, invitation.cache);
  const warpline::Window done = warpline::Window::from_key(comm, invitation.done);

  const auto mine = warpline::Region::allocate(kLayers * kPagesInRequest * kPageBytes);
  const auto scattered = warpline::Layout::pages(invitation.pages, kPageBytes)
                             .planes(kLayers, kPagesInLayer * kPageBytes);
  cache
      .iget(mine.allocated(), kServer, 0,
            {.remote = scattered, .signal = warpline::Signal{.window = &done}})
      .wait(kPatience);

  // Each word of the cache holds its own position.
  for (std::size_t i = 0; const std::uint32_t word : mine.allocated<std::uint32_t>()) {
    const std::size_t layer = i / kWordsInPage / kPagesInRequest;
    const std::size_t page = invitation.pages[i / kWordsInPage % kPagesInRequest];
    if (word != (layer * kPagesInLayer + page) * kWordsInPage + i++ % kWordsInPage) {
      throw std::runtime_error("a page arrived wrong");
    }
  }
}

void serve(const warpline::Region& cache, int pipe_to_client, unsigned request) {
  const std::string id = warpline::Comm::create_id();
  if (write(pipe_to_client, id.data(), id.size()) < 0) {
    throw std::runtime_error("cannot reach a client");
  }
  auto comm = warpline::Comm::from_id(id, kServer, 2);
  const auto done = warpline::Region::allocate(sizeof(std::uint64_t));
  Invitation invitation{comm.key_of(cache), comm.key_of(done), {}};
  std::vector<std::uint64_t> pages(kPagesInLayer);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), std::mt19937(request));
  std::copy_n(pages.begin(), kPagesInRequest, invitation.pages.begin());
  comm.send(std::span(&invitation, 1), kClient);

  std::this_thread::sleep_for(20ms);  // Decoding other requests.

  // After the signal the pages may be used again. A client that dies ends this wait too.
  comm.wait_word(done.allocated<std::uint64_t>().data(), 1, kClient, {.timeout = kPatience});
}

/// Returns the pipe on which the new process waits for its id.
int start_client() {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) {
    throw std::runtime_error("cannot make a pipe");
  }
  if (fork() != 0) {
    close(ends[0]);
    return ends[1];
  }
  close(ends[1]);
  wpl_comm_id id{};
  if (read(ends[0], id.text, sizeof id.text - 1) <= 0) {
    throw std::runtime_error("the server has gone");
  }
  run_client(id.text);
  _exit(0);
}

}  // namespace

int main() try {
  std::array<int, kClients> pipes{};
  std::generate(pipes.begin(), pipes.end(), start_client);

  const auto cache = warpline::Region::allocate(kLayers * kPagesInLayer * kPageBytes);
  const std::span<std::uint32_t> words = cache.allocated<std::uint32_t>();
  std::iota(words.begin(), words.end(), 0);
  for (unsigned request = 0; request < kClients; ++request) {
    serve(cache, pipes[request], request);
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) {
      return 1;
    }
  }
  std::printf("%d clients pulled %zu pages each\n", kClients, kLayers * kPagesInRequest);
} catch (const std::exception& error) {
  std::fprintf(stderr, "kv_transfer: %s\n", error.what());
  return 1;
}
