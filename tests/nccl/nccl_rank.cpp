#include "nccl/nccl_rank.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

namespace suite {
namespace {

/// It is null unless the rank has a real GPU.
void* built_libnccl = nullptr;

/// Checks that the file, and not NVIDIA's library of the same name, is what will serve the calls.
void load_built_libnccl() {
  const std::filesystem::path path =
      std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() /
      "lib/warpline/libnccl.so.2";
  built_libnccl = ::dlopen(path.c_str(), RTLD_NOW);
  if (built_libnccl == nullptr) {
    throw std::runtime_error(::dlerror());
  }
  Dl_info server{};
  ASSERT_NE(::dladdr(find_nccl("ncclAllReduce", nullptr), &server), 0);
  ASSERT_TRUE(std::filesystem::equivalent(server.dli_fname, path)) << server.dli_fname;
}

}  // namespace

void* find_nccl(const char* name, void* linked) {
  return built_libnccl != nullptr ? ::dlsym(built_libnccl, name) : linked;
}

void require_success(ncclResult_t result, int line) {
  if (result != ncclSuccess) {
    throw std::runtime_error(fmt::format("line {}: result {}: {}", line, static_cast<int>(result),
                                         NCCL(GetLastError)(nullptr)));
  }
}

void expect_result(ncclResult_t result, ncclResult_t wanted, Words words, Where where) {
  const std::string text = NCCL(GetLastError)(nullptr);
  const auto is_there = [&](std::string_view word) { return text.find(word) != std::string::npos; };
  if (result != wanted || !std::ranges::all_of(words, is_there)) {
    where.fail(fmt::format("the result is {}, for {}, and the last error is: {}",
                           static_cast<int>(result), static_cast<int>(wanted), text));
  }
}

void forget_nccl_variables() {
  for (char** entry = environ; *entry != nullptr;) {
    const std::string text = *entry;
    text.starts_with("NCCL_") ? void(::unsetenv(text.substr(0, text.find('=')).c_str()))
                              : void(++entry);
  }
  ::setenv("NCCL_CONF_FILE", "/dev/null", 1);
}

ncclResult_t async_error_of(ncclComm_t comm) {
  ncclResult_t result = ncclInternalError;
  NCCL_OK(CommGetAsyncError, comm, &result);
  return result;
}

NcclRank::NcclRank(Rank& own, Gpu gpu)
    : self(own),
      rank(own.rank()),
      size(own.size()),
      kind(gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble) {}

NcclRank::~NcclRank() { NCCL(ResetDebugInit)(); }

ncclUniqueId NcclRank::agree_on_id(int maker) {
  ncclUniqueId id{};
  if (rank == maker) {
    NCCL_OK(GetUniqueId, &id);
  }
  return self.value_of(maker, id);
}

ncclComm_t NcclRank::make_comm(ncclConfig_t* config) {
  ncclComm_t comm = nullptr;
  NCCL_OK(CommInitRankConfig, &comm, size, agree_on_id(), rank, config);
  return comm;
}

void NcclRank::expect_working(ncclComm_t comm, int own_rank, int ranks, Where where) {
  std::array<int, 2> told{};
  NCCL_OK(CommUserRank, comm, &told[0]);
  NCCL_OK(CommCount, comm, &told[1]);
  const auto values = ints({1, 1 << own_rank});
  NCCL_OK(AllReduce, values.data(), values.data(), 2, ncclInt32, ncclSum, comm, stream);
  app_stream->synchronize();
  if (told != std::array{own_rank, ranks} || values.get() != Ints{ranks, (1 << ranks) - 1}) {
    where.fail(fmt::format("it is rank {} of {}, and summed {} ranks", told[0], told[1],
                           values.get().front()));
  }
}

Job NcclTest::nccl_job(Job job) {
  job.gpu = GetParam();
  job.connected = false;
  return job;
}

// A test that fails may leave a stream waiting, so the failure is reported before that is
// destroyed.
void NcclTest::enter(Rank& self, const std::function<void(NcclRank& me)>& body) {
  if (GetParam() == Gpu::kCuda) {
    ASSERT_NO_FATAL_FAILURE(load_built_libnccl());
  }
  NcclRank me(self, GetParam());
  try {
    body(me);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

std::string NcclTest::play(Job job, const std::function<void(NcclRank& me)>& body) {
  return run(nccl_job(std::move(job)), [&](Rank& self) {
    forget_nccl_variables();
    ::setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    enter(self, body);
  });
}

void NcclTest::play_on_comm(int ranks,
                            const std::function<void(NcclRank& me, ncclComm_t comm)>& body) {
  play({.ranks = ranks}, [&](NcclRank& me) {
    ncclComm_t comm = me.make_comm();
    body(me, comm);
    EXPECT_EQ(async_error_of(comm), ncclSuccess);
    NCCL_OK(CommDestroy, comm);
  });
}

}  // namespace suite
