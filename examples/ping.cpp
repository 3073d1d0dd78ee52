// Rank 0 sends numbers to rank 1, which sends them back: warpline run -n 2 ping
#include <iostream>
#include <vector>
#include <warpline/warpline.hpp>

int main() try {
  auto comm = warpline::Comm::world();
  const std::vector<int> numbers{2, 3, 5, 7};
  std::vector<int> echo(numbers.size());
  if (comm.rank() == 0) {
    comm.send(numbers, /*dest=*/1, /*tag=*/42);
    const auto reply = comm.recv(echo, /*source=*/1, /*tag=*/43);
    std::cout << reply.bytes << " bytes came back by " << reply.path << '\n';
    return echo == numbers ? 0 : 1;
  }
  if (comm.rank() == 1) {
    comm.recv(echo, 0, 42);
    comm.send(echo, 0, 43);
  }
} catch (const warpline::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
