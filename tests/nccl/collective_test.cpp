// NCCL's collectives: their kinds, types and reductions, in graphs, and in registered memory.
#include <bit>
#include <numeric>

#include "nccl/nccl_rank.hpp"

namespace suite {
namespace {

class NcclCollectives : public NcclTest {};

/// The parts `first` and up of what `rank` gives.
Ints parts_of(int rank, std::size_t count, int first, int parts) {
  Ints values(count * parts);
  std::iota(values.begin(), values.end(), rank * 1000000 + static_cast<int>(count) * first);
  return values;
}

Ints part_of_each_rank(int ranks, std::size_t count, int part) {
  Ints values;
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::copy(parts_of(rank, count, part, 1), std::back_inserter(values));
  }
  return values;
}

Ints sum_of_parts(int ranks, std::size_t count, int part) {
  Ints sum(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(sum, parts_of(rank, count, part, 1), sum.begin(), std::plus());
  }
  return sum;
}

/// Runs each kind once, with the last rank as its root. A buffer that a rank does not use is NULL.
void expect_every_kind(NcclRank& me, ncclComm_t comm, std::size_t count, bool is_in_place) {
  const int root = me.size - 1;
  const bool is_root = me.rank == root;
  const auto expect = [&](const char* name, int inputs, const Ints& wanted, const auto& call) {
    const Step step(me.self, fmt::format("{} of {}, in place: {}", name, count, is_in_place));
    const std::size_t own = count * me.rank;
    const bool has_all_parts = wanted.size() > count * inputs;
    const std::size_t from = is_in_place && has_all_parts ? own : 0;
    const std::size_t to = is_in_place && wanted.size() == count && inputs > 1 ? own : 0;
    Ints given(count * me.size, -1);
    std::ranges::copy(parts_of(me.rank, count, 0, inputs), given.begin() + from);
    const auto input = me.ints(given);
    const auto apart = me.ints(Ints(given.size(), -1));
    const auto& output = is_in_place ? input : apart;
    require_success(call(inputs != 0 ? input.data() + from : nullptr,
                         !wanted.empty() ? output.data() + to : nullptr));
    me.app_stream->synchronize();
    EXPECT_TRUE(std::equal(wanted.begin(), wanted.end(), output.get().begin() + to));
  };
  expect("broadcast", is_root, parts_of(root, count, 0, 1), [&](void* in, void* out) {
    return is_in_place ? NCCL(Bcast)(out, count, ncclInt32, root, comm, me.stream)
                       : NCCL(Broadcast)(in, out, count, ncclInt32, root, comm, me.stream);
  });
  expect("reduce", 1, is_root ? sum_of_parts(me.size, count, 0) : Ints(), [&](void* in, void* out) {
    return NCCL(Reduce)(in, out, count, ncclInt32, ncclSum, root, comm, me.stream);
  });
  expect("allreduce", 1, sum_of_parts(me.size, count, 0), [&](void* in, void* out) {
    return NCCL(AllReduce)(in, out, count, ncclInt32, ncclSum, comm, me.stream);
  });
  expect("reduce-scatter", me.size, sum_of_parts(me.size, count, me.rank),
         [&](void* in, void* out) {
           return NCCL(ReduceScatter)(in, out, count, ncclInt32, ncclSum, comm, me.stream);
         });
  const Ints firsts = part_of_each_rank(me.size, count, 0);
  expect("gather", 1, is_root ? firsts : Ints(), [&](void* in, void* out) {
    return NCCL(Gather)(in, out, count, ncclInt32, root, comm, me.stream);
  });
  expect("allgather", 1, firsts, [&](void* in, void* out) {  // The ranks' types need not agree.
    return is_root ? NCCL(AllGather)(in, out, 4 * count, ncclUint8, comm, me.stream)
                   : NCCL(AllGather)(in, out, count, ncclInt32, comm, me.stream);
  });
  expect("scatter", is_root ? me.size : 0, parts_of(root, count, me.rank, 1),
         [&](void* in, void* out) {
           return NCCL(Scatter)(in, out, count, ncclInt32, root, comm, me.stream);
         });
  expect("all-to-all", me.size, part_of_each_rank(me.size, count, me.rank),
         [&](void* in, void* out) {
           return NCCL(AlltoAll)(in, out, count, ncclInt32, comm, me.stream);
         });
}

TEST_P(NcclCollectives, OfEveryKindAreRightInPlaceAndApart) {
  for (const int ranks : {1, 3}) {
    play_on_comm(ranks, [](NcclRank& me, ncclComm_t comm) {
      expect_every_kind(me, comm, 3, false);
      expect_every_kind(me, comm, 3, true);
      expect_every_kind(me, comm, 20001, true);
    });
  }
}

/// Returns the bits of a whole number from 1 to 15, which every type holds exactly.
std::uint64_t encode(ncclDataType_t type, unsigned number) {
  const auto as_float = [&](unsigned fraction_bits, std::uint64_t bias) {
    const unsigned exponent = std::bit_width(number) - 1;
    const std::uint64_t fraction = (std::uint64_t{number} << fraction_bits >> exponent);
    return ((bias + exponent - 1) << fraction_bits) + fraction;
  };
  switch (type) {
    case ncclFloat16:
      return as_float(10, 15);
    case ncclFloat32:
      return as_float(23, 127);
    case ncclFloat64:
      return as_float(52, 1023);
    case ncclBfloat16:
      return as_float(7, 127);
    case ncclFloat8e4m3:
      return as_float(3, 7);
    case ncclFloat8e5m2:
      return as_float(2, 15);
    default:
      return number;
  }
}

TEST_P(NcclCollectives, ReduceEveryTypeInEveryWay) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    constexpr std::array kBytes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    GpuValues<std::uint64_t> input(me.kind, {0});
    GpuValues<std::uint64_t> output(me.kind, {0});
    for (int index = 0; index < ncclNumTypes; ++index) {
      const auto type = static_cast<ncclDataType_t>(index);
      const std::uint64_t ones = UINT64_MAX >> (64 - 8 * kBytes.at(index));
      const auto reduce = [&](ncclRedOp_t op, std::uint64_t own) {
        input.set({own | ~ones});
        output.set({0});
        NCCL_OK(AllReduce, input.data(), output.data(), 1, type, op, comm, me.stream);
        me.app_stream->synchronize();
        return output.get().front();
      };
      const Step step(me.self, fmt::format("type {}", index));
      const std::uint64_t own = encode(type, me.rank == 0 ? 2 : 6);
      EXPECT_EQ(reduce(ncclSum, own), encode(type, 8));
      EXPECT_EQ(reduce(ncclProd, own), encode(type, 12));
      EXPECT_EQ(reduce(ncclMax, own), encode(type, 6));
      EXPECT_EQ(reduce(ncclMin, own), encode(type, 2));
      EXPECT_EQ(reduce(ncclAvg, own), encode(type, 4));
      std::uint64_t factor = encode(type, me.rank == 0 ? 4 : 1);
      ncclRedOp_t weighted{};
      NCCL_OK(RedOpCreatePreMulSum, &weighted, &factor, type, ncclScalarHostImmediate, comm);
      factor = 0;
      EXPECT_EQ(reduce(weighted, own), encode(type, 14));
      NCCL_OK(RedOpDestroy, weighted, comm);
      if (type <= ncclUint64) {
        const bool is_signed = index % 2 == 0;
        EXPECT_EQ(reduce(ncclMax, me.rank == 0 ? ones : 1), is_signed ? 1 : ones);
        // The sum of two largest values wraps around before it is halved.
        EXPECT_EQ(reduce(ncclAvg, is_signed ? ones / 2 : ones), is_signed ? ones : ones / 2);
      }
    }
  });
}

TEST_P(NcclCollectives, KeepAFactorWhoseOperatorIsDestroyedInsideTheGroup) {
  for (const int ranks : {1, 2}) {
    play_on_comm(ranks, [](NcclRank& me, ncclComm_t comm) {
      const auto values = me.ints({1, 1, 1});
      NCCL_OK(GroupStart, );
      for (std::int32_t i = 0; i < 3; ++i) {
        std::int32_t factor = i + 2;
        ncclRedOp_t op{};
        NCCL_OK(RedOpCreatePreMulSum, &op, &factor, ncclInt32, ncclScalarHostImmediate, comm);
        NCCL_OK(AllReduce, values.data() + i, values.data() + i, 1, ncclInt32, op, comm, me.stream);
        NCCL_OK(RedOpDestroy, op, comm);
      }
      NCCL_OK(GroupEnd, );
      me.app_stream->synchronize();
      EXPECT_EQ(values.get(), (Ints{2 * me.size, 3 * me.size, 4 * me.size}));
    });
  }
}

TEST_P(NcclCollectives, MayBeCapturedFirstAndReadAFactorOnTheGpuAtEachReplay) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    auto factor = me.ints({0});
    const auto input = me.ints({me.rank + 1});
    const auto output = me.ints({0});
    ncclRedOp_t op{};
    NCCL_OK(RedOpCreatePreMulSum, &op, factor.data(), ncclInt32, ncclScalarDevice, comm);
    const AppStream::Graph replay = me.app_stream->capture([&] {
      NCCL_OK(AllReduce, input.data(), output.data(), 1, ncclInt32, op, comm, me.stream);
    });
    NCCL_OK(RedOpDestroy, op, comm);
    for (std::int32_t i = 1; i <= 3; ++i) {
      factor.set({i});
      replay();
      me.app_stream->synchronize();
      EXPECT_EQ(output.get(), Ints{3 * i});
    }
  });
}

TEST_P(NcclCollectives, ThatAreEmptyNeedNoOtherRank) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    if (me.rank == 0) {
      NCCL_OK(AllReduce, nullptr, nullptr, 0, ncclFloat32, ncclSum, comm, me.stream);
    }
    me.expect_working(comm, me.rank, me.size);
  });
}

TEST_P(NcclCollectives, WorkInAllocatedAndRegisteredMemory) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    constexpr std::size_t kCount = 640 * kKiB;  // It is long enough to be read in place.
    void* data = nullptr;
    void* registration = nullptr;
    void* told = nullptr;
    ncclWindow_t window = nullptr;
    NCCL_OK(MemAlloc, &data, kCount * sizeof(float));
    const std::span range(static_cast<std::byte*>(data), kCount * sizeof(float));
    NCCL_OK(CommRegister, comm, data, range.size(), &registration);
    NCCL_OK(GroupStart, );
    NCCL_OK(CommWindowRegister, comm, data, range.size(), &window, 1);
    NCCL_OK(GroupEnd, );
    NCCL_OK(WinGetUserPtr, comm, window, &told);
    EXPECT_EQ(told, data);
    memory(me.kind).write(range, [&](std::span<std::byte> image) {
      std::fill_n(reinterpret_cast<float*>(image.data()), kCount, me.rank + 1.0F);
    });
    NCCL_OK(AllReduce, data, data, kCount, ncclFloat32, ncclSum, comm, me.stream);
    me.app_stream->synchronize();
    memory(me.kind).read(range, [&](std::span<std::byte> image) {
      const std::span sums(reinterpret_cast<float*>(image.data()), kCount);
      EXPECT_EQ(std::ranges::count(sums, 3.0F), kCount);
    });
    NCCL_OK(CommWindowDeregister, comm, window);
    NCCL_OK(CommDeregister, comm, registration);
    expect_result(NCCL(CommDeregister)(comm, registration), ncclInvalidArgument, {"registered"});
    me.self.sync();
    NCCL_OK(MemFree, data);
    expect_result(NCCL(MemFree)(data), ncclInvalidArgument, {"not from ncclMemAlloc"});
  });
}

// Rank 0 deregisters while its collective waits for rank 1, which starts that only afterwards.
TEST_P(NcclCollectives, OutliveAWindowThatIsDeregisteredAtOnce) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    constexpr std::size_t kCount = 1280 * kKiB;  // It is long enough to be read in place.
    for (const int warm_ups : {2, 0}) {
      const GpuValues values(me.kind, std::vector(kCount, static_cast<float>(me.rank + 1)));
      ncclWindow_t window = nullptr;
      const auto sum = [&] {
        NCCL_OK(AllReduce, values.data(), values.data(), kCount, ncclFloat32, ncclSum, comm,
                me.stream);
      };
      NCCL_OK(CommWindowRegister, comm, values.data(), kCount * sizeof(float), &window, 1);
      for (int warm_up = 0; warm_up < warm_ups; ++warm_up) {
        sum();
        me.app_stream->synchronize();
      }
      if (me.rank == 1) {
        me.self.await_signal(0);
      }
      sum();
      NCCL_OK(CommWindowDeregister, comm, window);
      if (me.rank == 0) {
        EXPECT_FALSE(me.app_stream->is_idle());
        me.self.signal(1);
      }
      sum();
      me.app_stream->synchronize();
      EXPECT_EQ(std::ranges::count(values.get(), static_cast<float>(6 << warm_ups)), kCount);
      me.self.sync();
    }
  });
}

TEST_P(NcclCollectives, RefuseBadArgumentsOnOneRankAndStayUsable) {
  play_on_comm(2, [](NcclRank& me, ncclComm_t comm) {
    const auto values = me.ints({1});
    std::int32_t* const data = values.data();
    const auto reduce = [&](void* in, void* out, std::size_t count, int type, int op, int root) {
      return NCCL(Reduce)(in, out, count, static_cast<ncclDataType_t>(type),
                          static_cast<ncclRedOp_t>(op), root, comm, me.stream);
    };
    if (me.rank == 0) {
      std::int32_t factor = 2;
      ncclRedOp_t op{};
      NCCL_OK(RedOpCreatePreMulSum, &op, &factor, ncclInt32, ncclScalarHostImmediate, comm);
      expect_result(reduce(data, data, 1, 12, 0, 0), ncclInvalidArgument,
                    {"ncclReduce", "type 12"});
      expect_result(reduce(data, data, 1, 2, -1, 0), ncclInvalidArgument, {"operator -1"});
      expect_result(reduce(data, data, 1, 2, op + 1, 0), ncclInvalidArgument, {"not created"});
      expect_result(reduce(data, data, 1, 3, op, 0), ncclInvalidArgument, {"for the data type 2"});
      expect_result(reduce(data, data, 1, 2, 0, 2), ncclInvalidArgument, {"root is 2"});
      expect_result(reduce(data, data, SIZE_MAX, 2, 0, 0), ncclInvalidArgument, {"count"});
      expect_result(reduce(nullptr, data, 1, 2, 0, 0), ncclInvalidArgument,
                    {"send buffer is NULL"});
      expect_result(reduce(data, nullptr, 1, 2, 0, 0), ncclInvalidArgument, {"receive buffer"});
      expect_result(NCCL(RedOpDestroy)(ncclSum, comm), ncclInvalidArgument, {"operator 0"});
      expect_result(NCCL(RedOpCreatePreMulSum)(&op, &factor, ncclInt32, ncclScalarDevice, comm),
                    ncclInvalidUsage, {"host memory"});
      ncclCollConfig_t config;
      config.algSelection = "ring";
      expect_result(
          NCCL(AllReduceConfig)(data, data, 1, ncclInt32, ncclSum, comm, me.stream, &config),
          ncclInvalidUsage, {"algSelection"});
    }
    me.expect_working(comm, me.rank, me.size);
  });
}

TEST_P(NcclCollectives, TakeNoMoreBlocksThanTheirConfigsAllow) {
  play({}, [](NcclRank& me) {
    const auto values = me.ints(Ints(64 * kKiB, 1));
    const auto expect_blocks = [&](ncclComm_t comm, const ncclCollConfig_t* own, unsigned least,
                                   unsigned most) {
      const std::int32_t before = values.get().back();
      NCCL_OK(AllReduceConfig, values.data(), values.data(), 64 * kKiB, ncclInt32, ncclSum, comm,
              me.stream, own);
      me.app_stream->synchronize();
      EXPECT_EQ(values.get(), Ints(64 * kKiB, 2 * before));
      if (TestAccelerator* const gpu = TestAccelerator::if_any()) {
        EXPECT_GE(gpu->streams().blocks_of_last_launch, least);
        EXPECT_LE(gpu->streams().blocks_of_last_launch, most);
      }
    };
    ncclConfig_t config;
    config.maxCTAs = 2;
    ncclComm_t narrow = me.make_comm(&config);
    config.header.size = offsetof(ncclConfig_t, maxCTAs);
    ncclComm_t older = me.make_comm(&config);
    ncclComm_t heir = nullptr;
    NCCL_OK(CommSplit, narrow, 0, 0, &heir, nullptr);
    ncclCollConfig_t own;
    own.maxCTAs = 1;
    expect_blocks(older, nullptr, 3, UINT_MAX);
    expect_blocks(narrow, nullptr, 2, 2);
    expect_blocks(heir, nullptr, 2, 2);
    expect_blocks(older, &own, 1, 1);
    for (ncclComm_t comm : {narrow, older, heir}) {
      NCCL_OK(CommDestroy, comm);
    }
  });
}

SUITE_ON_BOTH_NCCLS(NcclCollectives);

}  // namespace
}  // namespace suite
