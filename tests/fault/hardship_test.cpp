// An unkind machine: forbidden system calls, scarce resources, strangers and unlucky timing.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>
#include <thread>

#include "harness/checks.hpp"
#include "harness/job.hpp"
#include "harness/system.hpp"
#include "harness/transports.hpp"

namespace suite {
namespace {

/// Rank 0 sends; rank 1 checks the bytes and the path.
void expect_path(Rank& self, Kind kind, std::size_t bytes, const std::string& path,
                 Protocol protocol = Protocol::kAuto, Where where = {}) {
  if (self.rank() == 0) {
    self.comm().send(Payload::of(bytes, bytes, kind), 1, 0, {.protocol = protocol});
  } else if (const std::string took = expect_arrival(self, 0, 0, bytes, bytes, kind, where);
             took != path) {
    where.fail(fmt::format("the path was {}, not {}", took, path));
  }
}

// ---- Forbidden and scarce ----

bool forbid(int system_call, int error) {
  std::array<sock_filter, 4> filter{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<unsigned>(system_call), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<unsigned>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST(FaultForbidden, ProcessVmReadvFallsBackBeforeOrAfterTheCommIsMade) {
  for (const char* settings : {"single_copy = auto", "single_copy = on"}) {
    for (const bool afterwards : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, afterwards: {}", settings, afterwards));
      run({.settings = settings, .connected = afterwards}, [&](Rank& self) {
        if (afterwards) {
          expect_usable(self);
        }
        if (!forbid(SYS_process_vm_readv, afterwards ? EPERM : ENOSYS)) {
          GTEST_SKIP() << "seccomp filters are not available";
        }
        if (!afterwards) {
          self.reconnect(settings);
        }
        expect_path(self, Kind::kHost, kMiB, "shm/buffered", Protocol::kDirect);
        expect_path(self, Kind::kHost, 5 * kMiB, "shm/buffered");
      });
    }
  }
}

TEST(FaultForbidden, InStrictModeProcessVmReadvFailsOnlyWhatAskedForIt) {
  run({.transport = "auto", .connected = false}, [](Rank& self) {
    if (!forbid(SYS_process_vm_readv, EPERM)) {
      GTEST_SKIP() << "seccomp filters are not available";
    }
    for (const int strict_rank : {0, 1}) {
      self.reconnect(self.rank() == strict_rank ? "strict = on" : "");
      Payload payload(kMiB);
      for (int round = 0; round < 2; ++round) {  // The second meets a refusal that is remembered.
        expect_status(self.rank() == 0
                          ? send(self, payload, 1, 0, With().protocol(Protocol::kDirect))
                          : recv(self, payload, 0, 0),
                      WPL_ERR_UNSUPPORTED, {"WARPLINE_STRICT", "process_vm_readv"});
      }
      expect_usable(self);
    }
  });
}

TEST(FaultForbidden, WithoutPidfdsADeathIsStillNoticed) {
  run({.connected = false, .victims = {1}}, [](Rank& self) {
    if (!forbid(SYS_pidfd_open, ENOSYS)) {
      GTEST_SKIP() << "seccomp filters are not available";
    }
    self.reconnect("");
    expect_usable(self);
    if (self.rank() == 1) {
      die();
    }
    expect_status(wpl_recv(self.handle(), nullptr, 0, 1, 0, nullptr, nullptr), WPL_ERR_PEER_LOST);
  });
}

TEST(FaultScarce, ATinySharedMemoryDirectoryDoesNotMatter) {
  run({.ranks = 8, .connected = false}, [](Rank& self) {
    // The mount is made only once this process has a namespace that shares nothing.
    if (unshare(CLONE_NEWNS) != 0 ||
        mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        mount("tiny", "/dev/shm", "tmpfs", 0, "size=4k") != 0) {
      GTEST_SKIP() << "cannot make a private mount namespace";
    }
    self.reconnect("single_copy = off");
    Payload all(8 * kMiB);
    Payload mine(kMiB);
    mine.fill(1, self.rank() * kMiB);
    self.comm().run(warpline::allgather(mine, all));
    all.expect(1);
    EXPECT_TRUE(std::filesystem::is_empty("/dev/shm"));
  });
}

// ---- What the library takes from its process ----

std::set<int> entries_of(const char* directory) {
  std::set<int> numbers;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    numbers.insert(std::stoi(entry.path().filename()));
  }
  return numbers;
}

std::size_t count_shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  std::size_t count = 0;
  for (std::string range, access, rest; maps >> range >> access && std::getline(maps, rest);) {
    count += access.ends_with('s') ? 1 : 0;
  }
  return count;
}

void use_everything(Rank& self, const Transport& transport) {
  self.reconnect(fmt::format("{}; single_copy = off", transport.settings()));
  const std::string staged = fmt::format("{}/staged", transport.link);
  expect_path(self, Kind::kHost, 2 * kMiB,
              transport.is_rdma() ? transport.rdma_path() : transport.stream_path);
  expect_path(self, Kind::kDouble, kMiB,
              transport.gpu_path != nullptr ? transport.gpu_path : staged);
  expect_path(self, Kind::kDoublePrivate, 2 * kMiB, staged);
  warpline::Queue queue;
  Payload never(8);
  self.comm().irecv(never, self.peer(), 1, queue, nullptr);
  std::ignore = queue.fd();
  self.comm().send(Payload(1000), self.peer(), 2);
  self.comm().barrier();
  self.close();
}

TEST(FaultLeaks, DescriptorsMappingsAndThreadsGoWithTheCommAndItsContext) {
  run({.gpu = Gpu::kDouble, .connected = false}, [](Rank& self) {
    // ThreadSanitizer starts a thread of its own along with a process's first.
    pid_t first = 0;
    std::jthread([&] { first = gettid(); }).join();
    sleep_until([&] { return !entries_of("/proc/self/task").contains(first); });
    const std::set<int> descriptors = entries_of("/proc/self/fd");
    const std::size_t mappings = count_shared_mappings();
    // ThreadSanitizer starts a thread of its own along with the first of ours.
    std::jthread([] {}).join();
    const std::size_t threads = entries_of("/proc/self/task").size();
    for (const Transport& transport : transports()) {
      const Step step(self, transport.name);
      // A thread that has slept in the library keeps a descriptor until it ends.
      std::jthread([&] { use_everything(self, transport); }).join();
      EXPECT_EQ(entries_of("/proc/self/fd"), descriptors);
      EXPECT_EQ(count_shared_mappings(), mappings);
      // A joined thread stays listed for a moment.
      sleep_until([&] { return entries_of("/proc/self/task").size() <= threads; });
    }
  });
}

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

TEST(FaultLeaks, APlainJobGetsNoSignalHandlerAndItsThreadsSleep) {
  run({.connected = false}, [](Rank& self) {
    const auto handlers = signal_handlers();
    const std::set<int> threads = entries_of("/proc/self/task");
    self.reconnect("");
    expect_usable(self);
    const std::clock_t start = std::clock();
    expect_status(wpl_probe(self.handle(), kAnySource, 0, us(200ms), nullptr), WPL_ERR_TIMEOUT);
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 20) << "the wait kept its core busy";
    EXPECT_TRUE(signal_handlers() == handlers);
    // A third, the progress thread, comes if a busy machine has kept this one away from a request.
    EXPECT_LE(entries_of("/proc/self/task").size(), threads.size() + 3);
    const auto count_wake_ups = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_nvcsw;
    };
    Payload never(8);
    wpl_request* posted = irecv(self, never, kAnySource, 0);
    const long before = count_wake_ups();
    expect_status(wpl_wait(&posted, us(300ms), nullptr), WPL_ERR_TIMEOUT);
    std::this_thread::sleep_for(300ms);
    expect_ok(wpl_abandon(posted));
    std::this_thread::sleep_for(300ms);
    EXPECT_LT(count_wake_ups() - before, 50) << "a timer keeps ticking";
  });
}

// ---- Strangers ----

/// A connection to the Unix socket that this process's `fd` listens on, if it does.
std::optional<Descriptor> connect_to_own(int fd) {
  int listening = 0;
  socklen_t bytes = sizeof listening;
  sockaddr_un address{};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &bytes) != 0 || listening == 0 ||
      getsockname(fd, generic, &length) != 0) {
    return std::nullopt;
  }
  EXPECT_EQ(address.sun_family, AF_UNIX) << "a job on one machine listens on no network";
  Descriptor connection(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  checked(connect(connection.get(), generic, length), "connect");
  return connection;
}

/// Visits the listener that the library has opened since `inherited` was listed: closes at once,
/// sends three bytes, sends nonsense, and stays silent.
std::vector<Descriptor> pester_listener(const std::set<int>& inherited) {
  std::vector<Descriptor> visitors;
  sleep_until([&] {
    for (const int fd : entries_of("/proc/self/fd")) {
      if (inherited.contains(fd) || !connect_to_own(fd)) {
        continue;
      }
      for (const std::size_t bytes : {3, 4096, 0}) {
        visitors.push_back(connect_to_own(fd).value());
        ::send(visitors.back().get(), Payload::of(1, bytes).data(), bytes, MSG_NOSIGNAL);
      }
      return true;
    }
    return false;
  });
  return visitors;
}

TEST(FaultStrangers, GetNothingAndDoNotDisturbStartUp) {
  run({.connected = false}, [](Rank& self) {
    std::set<int> inherited = entries_of("/proc/self/fd");
    std::erase_if(inherited, [](int fd) { return fcntl(fd, F_GETFD) < 0; });
    const std::string id = self.agree_on_id();
    std::vector<Descriptor> visitors;
    std::jthread stranger([&] {
      if (self.rank() == 0) {
        visitors = pester_listener(inherited);
        self.signal(1);
      }
    });
    if (self.rank() == 1) {
      self.await_signal(0);
    }
    warpline::Comm comm = warpline::Comm::from_id(id, self.rank(), 2);
    stranger.join();
    expect_usable(comm, self.peer());
    for (const Descriptor& visitor : visitors) {
      char byte = 0;
      EXPECT_LE(::recv(visitor.get(), &byte, 1, MSG_DONTWAIT), 0);
    }
    self.sync();
  });
}

// ---- Timing ----

void pause_at_random(std::mt19937& random) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::nanoseconds(random() % 30'000);
  while (std::chrono::steady_clock::now() < end) {
  }
}

/// A sleeping wait looks again after a second, so a lost wake-up shows as a round that takes one.
void ping_pong_with_gaps(Rank& self, Tag tag, int rounds) {
  std::mt19937 random(self.rank() + 2 * tag);
  std::array<Payload, 3> payloads{Payload(8), Payload(600), Payload(33 * kKiB)};
  for (int i = 0; i < rounds; ++i) {
    Payload& payload = payloads.at(i % payloads.size());
    pause_at_random(random);
    const auto start = std::chrono::steady_clock::now();
    if (i % 2 == self.rank()) {
      payload.fill(i);
      self.comm().send(payload, self.peer(), tag);
    } else {
      self.comm().recv(payload, self.peer(), tag);
      payload.expect(i);
    }
    ASSERT_TRUE(std::chrono::steady_clock::now() - start < 990ms) << "round " << i;
  }
}

TEST(FaultTiming, NoWakeUpIsLost) {
  for (const char* settings :
       {"spin = 0", "spin = 10us; single_copy = off", "transport = tcp; spin = 0",
        "transport = tcp; spin = 10us; eager_limit = 32K"}) {
    SCOPED_TRACE(settings);
    run({.settings = settings}, [](Rank& self) { ping_pong_with_gaps(self, 0, 5000); });
    run({.settings = settings, .thread_safe = true}, [](Rank& self) {
      const std::jthread second([&] { ping_pong_with_gaps(self, 1, 2000); });
      ping_pong_with_gaps(self, 0, 2000);
    });
  }
}

TEST(FaultTiming, SignalsDoNotEndAWait) {
  run_on_every_link({.connected = false}, [](Rank& self) {
    struct sigaction action {};
    action.sa_handler = [](int /*number*/) {};
    sigaction(SIGALRM, &action, nullptr);
    const itimerval often{{0, 300}, {0, 300}};
    setitimer(ITIMER_REAL, &often, nullptr);
    const std::string id = self.agree_on_id();
    std::this_thread::sleep_for(self.rank() * 10ms);
    warpline::Comm comm = warpline::Comm::from_id(id, self.rank(), 2);
    std::this_thread::sleep_for(self.rank() * 10ms);
    expect_usable(comm, self.peer());
    const auto start = std::chrono::steady_clock::now();
    expect_status(wpl_probe(comm.handle(), kAnySource, 0, us(20ms), nullptr), WPL_ERR_TIMEOUT);
    EXPECT_TRUE(std::chrono::steady_clock::now() - start >= 20ms);
    self.sync();
    const itimerval never{};
    setitimer(ITIMER_REAL, &never, nullptr);
  });
}

TEST(FaultTiming, MillionsOfMessagesAreNeitherTornRepeatedNorInvented) {
  run({.settings = "unexpected_limit = 256K"}, [](Rank& self) {
    std::minstd_rand random(1);
    std::vector<std::byte> buffer(8 * kKiB);
    for (std::uint64_t i = 0; i < (kSanitized ? 200'000 : 2'000'000); ++i) {
      const std::size_t most = i % 128 == 0 ? buffer.size() : 130;
      const auto message = std::span(buffer).first(random() % most);
      if (self.rank() == 0) {
        write_pattern(message, i);
        self.comm().send(message, 1, i);
        continue;
      }
      const Completion got = self.comm().recv(buffer, 0, kAnyTag);
      if (got.tag != i || got.bytes != message.size() || match_pattern(message, i) != got.bytes) {
        FAIL() << "message " << i << " came with tag " << got.tag << ", " << got.bytes << " bytes";
      }
    }
  });
}

/// The ring is lapped with payloads of small counters, which is what its control words hold.
TEST(FaultTiming, OldPayloadNeverPassesForAHeader) {
  run({}, [](Rank& self) {
    std::vector<std::uint32_t> words(kKiB);
    for (std::uint32_t i = 0; i < 4000; ++i) {
      const auto message = std::span(words).first(i % 3 == 0 ? 2 : words.size() - i % 50);
      if (self.rank() == 0) {
        std::fill(message.begin(), message.end(), i / 150 + i % 3);
        self.comm().send(message, 1, i);
        self.comm().recv({}, 1);
        continue;
      }
      expect_message(self.comm().recv(words, 0, kAnyTag), 0, i, message.size_bytes());
      ASSERT_FALSE(self.comm().try_probe(0, kAnyTag));
      self.comm().send({}, 0);
    }
  });
}

}  // namespace
}  // namespace suite
