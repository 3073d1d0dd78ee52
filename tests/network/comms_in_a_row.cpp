// warpline_comms_in_a_row SIZE PATH: a rank for a real launcher. It fails unless each of several
// comms has SIZE ranks and passes a number round their ring by PATH.
#include <cstdio>
#include <string>
#include <warpline/warpline.hpp>

namespace {

bool passes_round_ring(warpline::Comm& comm, int round, const std::string& path) {
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  const int mine = 100 * round + comm.rank();
  int heard = -1;
  comm.send(std::span(&mine, 1), (comm.rank() + 1) % comm.size());
  const warpline::Completion got = comm.recv(std::span(&heard, 1), previous);
  std::printf("rank %d of %d heard %d by %s\n", comm.rank(), comm.size(), heard, got.path);
  return heard == 100 * round + previous && got.path == path;
}

}  // namespace

int main(int count, char** arguments) try {
  bool correct = count == 3;
  for (int round = 0; correct && round < 4; ++round) {
    warpline::Comm comm = warpline::Comm::world();
    correct =
        comm.size() == std::stoi(arguments[1]) && passes_round_ring(comm, round, arguments[2]);
  }
  return correct ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// PMIx_Init leaves two short strings of its own behind.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the sanitizer's hook.
extern "C" const char* __lsan_default_suppressions() {
  return "leak:pmix_rte_init\nleak:pmix_bfrops_base_value_load\n";
}
