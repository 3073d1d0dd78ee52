// A bad argument or setting gets a status and a message that names it, and changes nothing.
#include <gtest/gtest.h>

#include <climits>
#include <cstdlib>
#include <set>
#include <thread>

#include "harness/checks.hpp"
#include "harness/job.hpp"
#include "harness/system.hpp"

namespace suite {
namespace {

/// The arguments of a send or a receive.
struct Call {
  void* data;
  std::size_t bytes;
  int peer;
  Tag tag = 0;
  const wpl_op_options* options = nullptr;
};

void expect_sends_refused(Rank& self, const Call& call, Words words, Where where = {}) {
  const auto [data, bytes, peer, tag, options] = call;
  wpl_request* request = nullptr;
  expect_invalid(wpl_send(self.handle(), data, bytes, peer, tag, options), words, where);
  expect_invalid(wpl_isend(self.handle(), data, bytes, peer, tag, options, &request), words, where);
  EXPECT_EQ(request, nullptr);
}

void expect_receives_refused(Rank& self, const Call& call, Words words, Where where = {}) {
  const auto [data, bytes, peer, tag, options] = call;
  wpl_request* request = nullptr;
  expect_invalid(wpl_irecv(self.handle(), data, bytes, peer, tag, options, &request), words, where);
  ASSERT_EQ(request, nullptr);
  expect_invalid(wpl_recv(self.handle(), data, bytes, peer, tag, options, nullptr), words, where);
}

void expect_refused(Rank& self, const Call& call, Words words, Where where = {}) {
  expect_sends_refused(self, call, words, where);
  expect_receives_refused(self, call, words, where);
}

/// Both ranks misuse a comm that has already carried messages, and so has its fast paths ready.
/// Afterwards it works, and nothing has been sent or consumed.
void misuse(const std::function<void(Rank& self, const Payload& good)>& body,
            Gpu gpu = Gpu::kNone) {
  run({.gpu = gpu}, [&](Rank& self) {
    const Payload good = Payload::of(1, 64);
    self.comm().send(good, self.peer(), 0);
    expect_usable(self);
    body(self, good);
    expect_usable(self);
    expect_arrival(self, self.peer(), 0, 1, 64);
    EXPECT_FALSE(self.comm().try_probe(kAnySource, kAnyTag));
  });
}

TEST(BadArguments, Rank) {
  misuse([](Rank& self, const Payload& good) {
    for (const int rank : {2, -2, 1000, INT_MAX, INT_MIN}) {
      expect_refused(self, {good.data(), 8, rank}, {"rank", std::to_string(rank)});
      expect_invalid(wpl_probe(self.handle(), rank, 0, WPL_NO_WAIT, nullptr),
                     {"rank", std::to_string(rank)});
    }
    expect_sends_refused(self, {good.data(), 8, kAnySource}, {"rank", "-1"});
  });
}

TEST(BadArguments, Tag) {
  misuse([](Rank& self, const Payload& good) {
    expect_sends_refused(self, {good.data(), 8, self.peer(), kAnyTag}, {"tag"});
  });
}

TEST(BadArguments, Pointer) {
  misuse([](Rank& self, const Payload& /*good*/) {
    const Pages unmapped = Pages::reserve(16 * kMiB);
    // NOLINTBEGIN(performance-no-int-to-ptr)
    const std::array<void*, 4> wild{reinterpret_cast<void*>(16), unmapped.data() + 8 * kMiB,
                                    reinterpret_cast<void*>(0xdeadbeefdeadbeef),
                                    reinterpret_cast<void*>(UINTPTR_MAX - 3)};
    // NOLINTEND(performance-no-int-to-ptr)
    for (const std::size_t bytes : {std::size_t{8}, 4 * kKiB, kMiB}) {
      expect_refused(self, {nullptr, bytes, self.peer()}, {"NULL"});
      for (void* pointer : wild) {
        expect_refused(self, {pointer, bytes, self.peer()},
                       {"pointer", fmt::format("{}", pointer)});
      }
    }
  });
}

TEST(BadArguments, ReadOnlyReceiveBuffer) {
  misuse([](Rank& self, const Payload& /*good*/) {
    const Pages constant(16 * kMiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS);
    std::byte* middle = constant.data() + 8 * kMiB;
    self.comm().send({middle, 8}, self.peer(), 1);
    expect_receives_refused(self, {middle, 8, self.peer(), 1}, {"pointer", "writable"});
    std::uint64_t value = 1;
    self.comm().recv(std::span(&value, 1), self.peer(), 1);
    EXPECT_EQ(value, 0U);
  });
}

TEST(BadArguments, Size) {
  misuse([](Rank& self, const Payload& good) {
    for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 7, SIZE_MAX / 2, std::size_t{1} << 56}) {
      expect_refused(self, {good.data(), bytes, self.peer()}, {"size", std::to_string(bytes)});
    }
    const Pages pages = Pages::reserve(16 * kMiB);
    checked(mprotect(pages.data(), kMiB, PROT_READ | PROT_WRITE), "mprotect");
    expect_refused(self, {pages.data(), 8 * kMiB, self.peer()}, {"size"});
  });
}

void misuse_gpu_memory(Rank& self, Kind kind) {
  constexpr std::size_t kBytes = 2 * kMiB;
  std::byte* base = memory(kind).allocate(kBytes);
  expect_refused(self, {base, kBytes + 1, self.peer()}, {"size", "allocation"});
  expect_refused(self, {base + kBytes - 4, 5, self.peer()}, {"size", "allocation"});
  expect_sends_refused(self, {base, 8, self.peer(), 0, With().protocol(Protocol::kInline)},
                       {"inline"});
  memory(kind).release({base, kBytes});
  expect_refused(self, {base + kMiB, 8, self.peer()}, {"pointer"});
}

TEST(BadArguments, GpuMemory) {
  misuse([](Rank& self, const Payload& /*good*/) { misuse_gpu_memory(self, Kind::kDouble); },
         Gpu::kDouble);
}

TEST(BadArguments, CudaMemory) {
  misuse([](Rank& self, const Payload& /*good*/) { misuse_gpu_memory(self, Kind::kCuda); },
         Gpu::kCuda);
}

TEST(BadArguments, Options) {
  misuse([](Rank& self, const Payload& good) {
    const int peer = self.peer();
    const auto with = [&](const wpl_op_options* options) {
      return Call{good.data(), good.size(), peer, 0, options};
    };
    expect_sends_refused(self, with(With().protocol(Protocol{77})), {"protocol", "77"});
    expect_sends_refused(self, with(With().protocol(Protocol::kInline)), {"inline", "48"});
    expect_receives_refused(self, with(With().protocol(Protocol::kDirect)), {"protocol"});
    expect_refused(self, with(With().memory(55)), {"memory", "55"});
    expect_refused(self, with(With().timeout(-5us)), {"timeout"});

    const std::array list{wpl_piece{good.data(), 8}};
    expect_refused(self, with(With().pieces(list)), {"pieces"});
    wpl_op_options raw = *static_cast<const wpl_op_options*>(With());
    raw.piece_count = 2;
    expect_refused(self, {nullptr, 0, peer, 0, &raw}, {"pieces", "NULL"});

    const warpline::Queue queue;
    wpl_request* request = nullptr;
    expect_invalid(send(self, good, peer, 0, With().queue(queue.handle())), {"queue"});
    expect_invalid(wpl_isend(self.handle(), nullptr, 0, peer, 0, With().timeout(1s), &request),
                   {"timeout"});
  });
}

TEST(BadArguments, StructBytes) {
  misuse([](Rank& self, const Payload& good) {
    struct {
      wpl_op_options known;
      std::uint64_t newer;
    } options{};
    const Call call{good.data(), 8, self.peer(), 0, &options.known};
    expect_refused(self, call, {"struct_bytes"});

    // A program built for a later version works until it uses an option that this one lacks.
    options.known.struct_bytes = sizeof options;
    expect_ok(send(self, good, self.peer(), 1, &options.known));
    expect_arrival(self, self.peer(), 1, 1, good.size());
    options.newer = 1;
    EXPECT_LT(send(self, good, self.peer(), 1, &options.known), 0);
  });
}

TEST(BadArguments, NullHandlesAndResults) {
  misuse([](Rank& self, const Payload& good) {
    wpl_request* request = nullptr;
    Completion completion{};
    std::size_t count = 0;
    int fd = -1;
    const warpline::Queue queue;
    const int peer = self.peer();
    expect_invalid(wpl_send(nullptr, good.data(), 8, 0, 0, nullptr), {"comm"});
    expect_invalid(wpl_recv(nullptr, good.data(), 8, 0, 0, nullptr, nullptr), {"comm"});
    expect_invalid(wpl_isend(nullptr, good.data(), 8, 0, 0, nullptr, &request), {"comm"});
    expect_invalid(wpl_irecv(nullptr, good.data(), 8, 0, 0, nullptr, &request), {"comm"});
    expect_invalid(wpl_probe(nullptr, 0, 0, WPL_NO_WAIT, nullptr), {"comm"});
    expect_invalid(wpl_barrier(nullptr, WPL_DEFAULT_TIMEOUT), {"comm"});
    expect_invalid(wpl_comm_abort(nullptr, nullptr), {"comm"});
    expect_invalid(wpl_isend(self.handle(), good.data(), 8, peer, 0, nullptr, nullptr),
                   {"request"});
    expect_invalid(wpl_irecv(self.handle(), good.data(), 8, peer, 0, nullptr, nullptr),
                   {"request"});
    expect_invalid(wpl_test(nullptr, nullptr), {"request"});
    expect_invalid(wpl_wait(nullptr, 0, nullptr), {"request"});
    expect_invalid(wpl_wait_all(nullptr, 1, 0, nullptr), {"request"});
    expect_invalid(wpl_wait_any(nullptr, 1, 0, &count, nullptr), {"request"});
    expect_invalid(wpl_wait_any(&request, 1, 0, nullptr, nullptr), {"index"});
    expect_invalid(wpl_queue_create(nullptr), {"queue"});
    expect_invalid(wpl_queue_fd(nullptr, &fd), {"queue"});
    expect_invalid(wpl_queue_fd(queue.handle(), nullptr), {"fd"});
    expect_invalid(wpl_queue_wait(nullptr, &completion, 1, WPL_NO_WAIT, &count), {"queue"});
    expect_invalid(wpl_queue_wait(queue.handle(), nullptr, 1, WPL_NO_WAIT, &count),
                   {"completions"});
    expect_invalid(wpl_queue_wait(queue.handle(), &completion, 0, WPL_NO_WAIT, &count),
                   {"capacity"});
    expect_invalid(wpl_queue_wait(queue.handle(), &completion, 1, WPL_NO_WAIT, nullptr), {"count"});
    expect_invalid(wpl_context_create(nullptr, nullptr), {"context"});
    expect_invalid(wpl_comm_create(nullptr, nullptr, nullptr), {"comm"});
    expect_invalid(wpl_comm_id_create(nullptr, 0, nullptr), {"id"});
    EXPECT_EQ(wpl_comm_rank(nullptr), -1);
    EXPECT_EQ(wpl_comm_size(nullptr), -1);
    wpl_comm_destroy(nullptr);
    wpl_context_destroy(nullptr);
  });
}

TEST(BadArguments, Timeout) {
  misuse([](Rank& self, const Payload& /*good*/) {
    Payload in(8);
    wpl_request* request = irecv(self, in, self.peer(), 1);
    expect_invalid(wpl_wait(&request, -2, nullptr), {"timeout", "-2"});
    expect_invalid(wpl_probe(self.handle(), 0, 1, INT64_MIN + 1, nullptr), {"timeout"});
    self.sync();
    std::this_thread::sleep_for(self.rank() * 5ms);
    self.comm().send(Payload::of(2, 8), self.peer(), 1);
    expect_ok(wpl_wait(&request, INT64_MAX, nullptr));
    in.expect(2);
  });
}

TEST(BadArguments, CommOptions) {
  run({.ranks = 1, .connected = false}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    const std::string cut = id.substr(0, id.size() - 1);
    const auto refused = [&](const std::function<void(wpl_comm_options&)>& spoil, Words words,
                             Where where = {}) {
      wpl_comm_options options{sizeof options, 0, 0, 1, id.c_str(), nullptr, nullptr, 0};
      spoil(options);
      wpl_comm* comm = nullptr;
      expect_invalid(wpl_comm_create(nullptr, &options, &comm), words, where);
      wpl_comm_destroy(comm);
    };
    refused([](auto& options) { options.struct_bytes = 0; }, {"struct_bytes"});
    refused([](auto& options) { options.flags = 0x40; }, {"flags"});
    refused([](auto& options) { options.rank = 5; }, {"rank", "5"});
    refused([](auto& options) { options.rank = -1; }, {"rank", "-1"});
    refused([](auto& options) { options.size = 0; }, {"size", "0"});
    refused([](auto& options) { options.size = 65537; }, {"65537", "65536"});
    refused([](auto& options) { options.timeout_us = -7; }, {"timeout"});
    refused([](auto& options) { options.id = ""; }, {"id"});
    refused([](auto& options) { options.id = "not an id"; }, {"id"});
    refused([&](auto& options) { options.id = cut.c_str(); }, {"id"});
    refused([](auto& options) { options.allgather = [](auto...) { return 0; }; },
            {"id", "allgather"});
    EXPECT_EQ(warpline::Comm::from_id(" " + id + "\n", 0, 1).size(), 1);
  });
}

// ---- Settings and texts ----

wpl_status try_settings(const std::string& settings) {
  const wpl_context_options options{sizeof options, settings.c_str()};
  wpl_context* context = nullptr;
  const wpl_status status = wpl_context_create(&options, &context);
  wpl_context_destroy(context);
  return status;
}

TEST(BadSettings, AreNamedWithTheirValue) {
  run({.ranks = 1, .connected = false}, [](Rank& /*self*/) {
    const std::vector<std::pair<std::string, std::string>> bad{
        {"TRANSPORT", "pigeon"},
        {"EAGER_LIMIT", "257K"},
        {"EAGER_LIMIT", "-1"},
        {"EAGER_LIMIT", "8 lines"},
        {"UNEXPECTED_LIMIT", "255K"},
        {"SINGLE_COPY", "maybe"},
        {"SPIN", "fast"},
        {"TIMEOUT", "-3s"},
        {"START_TIMEOUT", "soon"},
        {"NETWORK_TIMEOUT", "long"},
        {"IPC_CACHE_ENTRIES", "many"},
        {"IPC_CACHE_BYTES", "99999999999999999999G"},
        {"LOG", "loud"}};
    for (const auto& [name, value] : bad) {
      expect_invalid(try_settings(fmt::format("{} = {}", name, value)), {name, value});
      const std::string variable = "WARPLINE_" + name;
      setenv(variable.c_str(), value.c_str(), 1);
      expect_invalid(try_settings(""), {variable, value});
      unsetenv(variable.c_str());
    }
    expect_invalid(try_settings("eager_limt = 8K"), {"eager_limt", "eager_limit"});
    expect_invalid(try_settings("spin"), {"spin"});
  });
}

TEST(GoodSettings, AreAcceptedAsPeopleTypeThem) {
  run({.ranks = 1, .connected = false}, [](Rank& /*self*/) {
    for (const char* settings :
         {"", " ; ", "eager_limit=8K", " Eager_Limit = 8 KiB ;", "unexpected_limit = 1.5 MiB",
          "single_copy = On; log = OFF", "transport = shm, cuda_ipc", "spin = 0; timeout = 2.5s",
          "timeout = off; start_timeout = 500 ms; ipc_cache_entries = 0"}) {
      SCOPED_TRACE(settings);
      expect_ok(try_settings(settings));
    }
  });
}

TEST(GoodSettings, OfAContextOverrideTheEnvironment) {
  run({.connected = false}, [](Rank& self) {
    setenv("WARPLINE_SINGLE_COPY", "off", 1);
    setenv("WARPLINE_EAGER_LIMIT", "1K", 1);
    self.reconnect("eager_limit = 2K");
    if (self.rank() == 0) {
      expect_ok(send(self, Payload::of(1, 2 * kKiB), 1, 0));
      self.signal(1);
      expect_ok(send(self, Payload::of(2, kMiB), 1, 0, With().protocol(Protocol::kDirect)));
      return;
    }
    self.await_signal(0);
    expect_arrival(self, 0, 0, 1, 2 * kKiB);
    EXPECT_EQ(expect_arrival(self, 0, 0, 2, kMiB), "shm/buffered");
  });
}

TEST(BadSettings, MisspeltVariableDrawsAWarningOnlyWhenLogging) {
  const auto output_with = [](const char* settings) {
    return run({.ranks = 1, .connected = false, .may_print = true}, [&](Rank& self) {
      setenv("WARPLINE_EAGER_LIMT", "8K", 1);
      self.reconnect(settings);
    });
  };
  EXPECT_EQ(output_with(""), "");
  EXPECT_NE(output_with("log = warn").find("WARPLINE_EAGER_LIMT"), std::string::npos);
}

TEST(Texts, NameTheVersionAndEachStatus) {
  EXPECT_EQ(wpl_version(),
            fmt::format("{}.{}.{}", WPL_VERSION_MAJOR, WPL_VERSION_MINOR, WPL_VERSION_PATCH));
  std::set<std::string> names;
  for (wpl_status status = WPL_ERR_PROTOCOL - 1; status <= WPL_PENDING; ++status) {
    EXPECT_TRUE(names.insert(wpl_status_name(status)).second) << status;
  }
}

TEST(Texts, OfTheLastErrorBelongToTheirThread) {
  run({.ranks = 1}, [](Rank& self) {
    const wpl_status mine = wpl_send(self.handle(), nullptr, 0, 41, 0, nullptr);
    std::jthread([] { expect_invalid(try_settings("log = loud"), {"loud"}); }).join();
    self.comm().barrier();
    expect_invalid(mine, {"41"});
  });
}

}  // namespace
}  // namespace suite
