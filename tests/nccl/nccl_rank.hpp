// What each test of the NCCL library is given. On the test accelerator the calls go to the
// library's objects in this program. On a real GPU they go to the libnccl.so.2 that was built.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <vector>

#include "doubles/test_accelerator.hpp"
#include "harness/checks.hpp"
#include "nccl/src/abi.hpp"
#include "stream/app_stream.hpp"

/// NCCL(AllReduce) is ncclAllReduce, of whichever library the job has.
#define NCCL(name)                         \
  reinterpret_cast<decltype(&nccl##name)>( \
      suite::find_nccl("nccl" #name, reinterpret_cast<void*>(&nccl##name)))

/// Calls it, and throws unless it succeeds.
#define NCCL_OK(name, ...) suite::require_success(NCCL(name)(__VA_ARGS__))

namespace suite {

/// The test accelerator's last GPU fails every use, as one does that another process holds.
inline constexpr int kUnusableGpu = 2;

[[nodiscard]] void* find_nccl(const char* name, void* linked);
void require_success(ncclResult_t result, int line = __builtin_LINE());

/// The result is `wanted`, and ncclGetLastError holds all of `words`.
void expect_result(ncclResult_t result, ncclResult_t wanted, Words words, Where where = {});

/// Keeps the user's NCCL_ variables and ~/.nccl.conf from the process.
void forget_nccl_variables();

/// A list of values in the job's GPU memory.
template <class Value>
class GpuValues {
 public:
  GpuValues(Kind kind, std::vector<Value> values)
      : kind_(kind), payload_(values.size() * sizeof(Value), kind) {
    set(values);
  }

  [[nodiscard]] Value* data() const { return reinterpret_cast<Value*>(payload_.data()); }

  void set(const std::vector<Value>& values) {
    memory(kind_).write({payload_.data(), payload_.size()}, [&](std::span<std::byte> image) {
      std::memcpy(image.data(), values.data(), image.size());
    });
  }

  [[nodiscard]] std::vector<Value> get() const {
    std::vector<Value> values(payload_.size() / sizeof(Value));
    memory(kind_).read({payload_.data(), payload_.size()}, [&](std::span<std::byte> image) {
      std::memcpy(values.data(), image.data(), image.size());
    });
    return values;
  }

 private:
  Kind kind_;
  Payload payload_;
};

using Ints = std::vector<std::int32_t>;

class NcclRank {
 public:
  NcclRank(Rank& own, Gpu gpu);
  NcclRank(const NcclRank&) = delete;
  NcclRank& operator=(const NcclRank&) = delete;
  /// Has the library let go of its contexts, which must not outlive the test accelerator.
  ~NcclRank();

  // Every rank calls these together.
  [[nodiscard]] ncclUniqueId agree_on_id(int maker = 0);
  [[nodiscard]] ncclComm_t make_comm(ncclConfig_t* config = nullptr);

  /// Every rank of the comm calls it. It checks an allreduce, which also checks the comm's size.
  void expect_working(ncclComm_t comm, int own_rank, int ranks, Where where = {});

  [[nodiscard]] GpuValues<std::int32_t> ints(Ints values) const {
    return {kind, std::move(values)};
  }

  Rank& self;
  const int rank;
  const int size;
  const Kind kind;
  const std::unique_ptr<AppStream> app_stream = AppStream::make();
  const wpl_stream stream = app_stream->handle();
};

[[nodiscard]] ncclResult_t async_error_of(ncclComm_t comm);

class NcclTest : public testing::TestWithParam<Gpu> {
 protected:
  /// Runs the job on loopback, and returns its output.
  static std::string play(Job job, const std::function<void(NcclRank& me)>& body);

  /// The same, with a comm of all the ranks, which is destroyed afterwards.
  static void play_on_comm(int ranks,
                           const std::function<void(NcclRank& me, ncclComm_t comm)>& body);

  [[nodiscard]] static Job nccl_job(Job job);
  static void enter(Rank& self, const std::function<void(NcclRank& me)>& body);
};

#define SUITE_ON_BOTH_NCCLS(name)                                             \
  INSTANTIATE_TEST_SUITE_P(, name, testing::Values(Gpu::kDouble, Gpu::kCuda), \
                           [](const auto& each) { return each.index == 0 ? "Double" : "Cuda"; })

}  // namespace suite
