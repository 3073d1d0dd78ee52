#include "bootstrap/bootstrap.hpp"

#include "base/error.hpp"
#include "sys/file_limit.hpp"

namespace wpl {
namespace {

/// A peer costs two descriptors through shared memory, and rank 0 holds a third during start-up.
constexpr std::size_t kDescriptorsForEachPeer = 3;

class UserBootstrap final : public Bootstrap {
 public:
  UserBootstrap(wpl_allgather_fn function, void* user, int own_rank, int ranks)
      : Bootstrap(own_rank, ranks), function_(function), user_(user) {}

  [[nodiscard]] bool has_more_exchanges() const noexcept override { return true; }

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& /*deadline*/) override {
    if (const int result = function_(mine.data(), all.data(), mine.size(), user_); result != 0) {
      throw Error(WPL_ERR_SYSTEM, "the caller's allgather function failed with {}", result);
    }
  }

 private:
  wpl_allgather_fn function_;
  void* user_;
};

}  // namespace

Bootstrap::Bootstrap(int own_rank, int ranks) : rank(own_rank), size(ranks) {
  if (size < 1 || size > kMostRanks) {
    throw Error(WPL_ERR_INVALID, "the size is {}, but a comm has from 1 to {} ranks", size,
                kMostRanks);
  }
  if (rank < 0 || rank >= size) {
    throw Error(WPL_ERR_INVALID, "there is no rank {} in a comm of size {}", rank, size);
  }
  reserve_descriptors(kDescriptorsForEachPeer * static_cast<std::size_t>(size));
}

std::unique_ptr<Bootstrap> bootstrap_from_allgather(wpl_allgather_fn allgather, void* user,
                                                    int rank, int size) {
  return std::make_unique<UserBootstrap>(allgather, user, rank, size);
}

}  // namespace wpl
