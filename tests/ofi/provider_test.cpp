// The link on the real libfabric: on its tcp provider, or on the one that SUITE_OFI names.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "core/comm.hpp"
#include "harness/checks.hpp"
#include "harness/system.hpp"
#include "harness/transports.hpp"
#include "transport/ofi/api.hpp"
#include "transport/ofi/hardware.hpp"
#include "transport/ofi/side_effects.hpp"
#include "transport/ofi/wire.hpp"

namespace suite {
namespace {

/// For the rows of transports.hpp. Jobs inherit the library, which is slow to load.
class OfiRows : public testing::Environment {
  void SetUp() override {
    if (const char* provider = suite_ofi_provider()) {
      setenv("FI_PROVIDER", provider, 1);
      setenv("IPATH_NO_BACKTRACE", "1", 1);
      // With its own sizes, ofi_rxm fills 64 MiB for each endpoint, and is too much for Soft-RoCE.
      setenv("FI_OFI_RXM_MSG_RX_SIZE", "32", 0);
      setenv("FI_UNIVERSE_SIZE", "16", 0);
      ASSERT_NE(dlopen("libfabric.so.1", RTLD_NOW), nullptr) << dlerror();
      // Starting it is slow too, but opens RDMA devices, which a child could not use.
      if (std::string_view(provider) != "verbs") {
        static_cast<void>(wpl::ofi::api());
      }
    }
  }
};
const testing::Environment* const ofi_rows = testing::AddGlobalTestEnvironment(new OfiRows);

std::string on_provider(const char* provider = suite_ofi_provider()) {
  return fmt::format("transport = ofi; ofi_provider = {}", provider != nullptr ? provider : "tcp");
}

bool is_libfabric_loaded() { return dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr; }

TEST(OfiChoice, FollowsTheMachinesNicsAndTheSettings) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / fmt::format("warpline-sysfs-{}", getpid());
  const auto is_wanted = [&](const char* device, const char* driver, const char* settings) {
    fs::create_directories(root / device / "device");
    fs::create_symlink(fs::path("../../bus/pci/drivers") / driver, root / device / "device/driver");
    const bool wanted = wpl::ofi::is_wanted(wpl::read_settings(nullptr, settings), root);
    fs::remove_all(root);
    return wanted;
  };
  EXPECT_TRUE(is_wanted("class/infiniband/rdmap0s6", "efa", ""));
  EXPECT_TRUE(is_wanted("class/infiniband/opap1s0", "hfi1", ""));
  EXPECT_TRUE(is_wanted("class/cxi/cxi0", "cxi_ss1", ""));
  EXPECT_FALSE(is_wanted("class/cxi/cxi0", "cxi_ss1", "transport = shm, tcp, verbs"));
  EXPECT_FALSE(is_wanted("class/infiniband/mlx5_0", "mlx5_core", ""));
  EXPECT_TRUE(is_wanted("class/infiniband/mlx5_0", "mlx5_core", "ofi_provider = verbs"));
  EXPECT_TRUE(is_wanted("class/net/eth0", "virtio", "transport = shm, ofi"));
  EXPECT_FALSE(is_wanted("class/net/eth0", "virtio", "transport = ofi, tcp"));
}

TEST(OfiChoice, OnlyTheVerbsProviderCostsOthersTheirCache) {
  const auto may_take_verbs = [](const char* settings) {
    return wpl::ofi::may_take_verbs(wpl::read_settings(nullptr, settings), "/nonexistent");
  };
  EXPECT_TRUE(may_take_verbs("ofi_provider = verbs"));
  EXPECT_FALSE(may_take_verbs("ofi_provider = efa"));
  EXPECT_FALSE(may_take_verbs("transport = ofi"));
}

TEST(OfiChoice, OtherMachinesDoNotLoadIt) {
  if (suite_ofi_provider() != nullptr || wpl::ofi::has_own_hardware()) {
    GTEST_SKIP() << "needs a machine and a run that have no use for libfabric";
  }
  run({.transport = "tcp, verbs, ofi"}, [](Rank& self) {
    expect_usable(self);
    EXPECT_FALSE(is_libfabric_loaded());
  });
}

TEST(OfiChoice, SaysWhyAProviderCannotBeUsed) {
  if (suite_ofi_provider() != nullptr) {
    GTEST_SKIP() << "needs all of libfabric's providers";
  }
  run({.connected = false}, [](Rank& self) {
    const auto expect_refused = [&](const std::string& settings, Words words) {
      expect_refusal([&] { self.reconnect(settings); }, WPL_ERR_UNSUPPORTED, words);
    };
    expect_refused(on_provider("pigeon"), {"pigeon", "WARPLINE_OFI_PROVIDER"});
    expect_refused(on_provider(self.rank() == 0 ? "tcp" : "shm"),
                   {"rank 0 is on libfabric's tcp", "rank 1 on libfabric's shm"});
    self.reconnect("transport = ofi, tcp; ofi_provider = pigeon");
    const Payload word(8);
    const warpline::PathInfo info = self.comm().query_path(word, self.peer());
    EXPECT_EQ(info.path, "tcp/inline");
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "pigeon", info.rejected);
  });
}

/// What libfabric and its libraries are known to change.
std::vector<std::string> traces_in_process() {
  std::vector<std::string> traces;
  for (int signal = 1; signal < 32; ++signal) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    traces.push_back(
        fmt::format("signal {}: {}", signal, reinterpret_cast<void*>(action.sa_handler)));
  }
  for (const char* name : {"munmap", "mmap", "madvise", "mremap", "brk"}) {
    std::uint64_t code = 0;
    std::memcpy(&code, dlsym(RTLD_DEFAULT, name), sizeof code);
    traces.push_back(fmt::format("{} starts with {:#x}", name, code));
  }
  for (const char* name :
       {"FI_MR_CACHE_MONITOR", "FI_MR_CACHE_MAX_COUNT", "FI_HMEM", "FI_CXI_RX_MATCH_MODE"}) {
    traces.push_back(fmt::format("{}: {}", name, std::getenv(name) != nullptr));
  }
  return traces;
}

TEST(OfiLink, LeavesNoHandlerHookOrVariable) {
  run({.connected = false}, [](Rank& self) {
    const std::vector<std::string> before = traces_in_process();
    for (const char* provider : {"tcp", "shm"}) {
      self.reconnect(
          on_provider(suite_ofi_provider() != nullptr ? suite_ofi_provider() : provider));
      expect_usable(self);
      EXPECT_TRUE(is_libfabric_loaded());
      EXPECT_EQ(traces_in_process(), before);
    }
  });
}

// libfabric reads its variables once, for everybody in the process. It logs while it does so, which
// lets a stand-in for stderr see them.
TEST(OfiLink, LibfabricStartsWithNoVariableThatWouldHarmItsOtherUsers) {
  if (suite_ofi_provider() != nullptr) {
    GTEST_SKIP() << "needs a libfabric that has not been started";
  }
  run({.ranks = 1, .connected = false}, [](Rank&) {
    static std::set<std::string> seen;
    cookie_io_functions_t spy{};
    spy.write = [](void*, const char*, std::size_t bytes) {
      for (const char* name : {"FI_HMEM", "FI_MR_CACHE_MAX_COUNT", "FI_MR_CACHE_MONITOR",
                               "FI_CXI_RX_MATCH_MODE", "IPATH_NO_BACKTRACE"}) {
        seen.insert(std::getenv(name) != nullptr ? name : "");
      }
      return static_cast<ssize_t>(bytes);
    };
    stderr = fopencookie(nullptr, "w", spy);
    setvbuf(stderr, nullptr, _IONBF, 0);
    setenv("FI_LOG_LEVEL", "info", 1);
    const warpline::Context context(on_provider());
    const Payload memory(100);
    EXPECT_EQ(warpline::Region(memory, {&context}).reason(), "");
    EXPECT_EQ(seen, (std::set<std::string>{"", "FI_CXI_RX_MATCH_MODE", "IPATH_NO_BACKTRACE"}));
  });
}

/// The addresses on which this process listens for IPv4.
std::vector<sockaddr_in> listening_addresses() {
  std::vector<sockaddr_in> found;
  for (int fd = 0; fd < 256; ++fd) {
    int listens = 0;
    socklen_t bytes = sizeof listens;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes);
    sockaddr_in address{};
    bytes = sizeof address;
    if (listens != 0 && getsockname(fd, reinterpret_cast<sockaddr*>(&address), &bytes) == 0 &&
        address.sin_family == AF_INET) {
      found.push_back(address);
    }
  }
  return found;
}

TEST(OfiLink, ListensOnLoopbackAndOutlastsCallersThatAreSlowToTalkNonsense) {
  if (suite_ofi_provider() != nullptr && std::string_view(suite_ofi_provider()) != "tcp") {
    GTEST_SKIP() << "needs the tcp provider";
  }
  run({.settings = on_provider() + "; rendezvous = get"}, [](Rank& self) {
    expect_usable(self);
    const std::vector<sockaddr_in> addresses = listening_addresses();
    EXPECT_GE(addresses.size(), 2U);  // For frames and for transfers.
    std::vector<Descriptor> callers;
    for (const sockaddr_in& address : addresses) {
      ASSERT_EQ(ntohl(address.sin_addr.s_addr), INADDR_LOOPBACK);
      const int fd = callers.emplace_back(checked(socket(AF_INET, SOCK_STREAM, 0), "socket")).get();
      checked(connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
    }
    self.progress_for(30ms);
    {
      // Its end closes the endpoint for transfers, with a caller half accepted.
      Payload memory(100);
      const warpline::Region region(memory, {self.context()});
      const warpline::Window window(self.comm(), &region);
    }
    self.progress_for(30ms);
    expect_usable(self);
    const Payload nonsense = Payload::of(1, 1000);
    for (const Descriptor& caller : callers) {
      ::send(caller.get(), nonsense.data(), nonsense.size(), MSG_NOSIGNAL);
    }
    self.progress_for(30ms);
    expect_usable(self);
  });
}

TEST(OfiLink, AStoppedPeerDoesNotHoldUpTransfersWithAnother) {
  run({.ranks = 3, .settings = on_provider()}, [](Rank& self) {
    Payload exposed = Payload::of(self.rank(), 2 * kMiB);
    const warpline::Region region(exposed, {self.context()});
    warpline::Window window(self.comm(), &region);
    if (self.rank() == 0) {
      std::array got{Payload(exposed.size()), Payload(exposed.size())};
      const warpline::Region landing(got[0], {self.context()});
      window.iget(got[0], 1, 0).wait();
      got[0].blank();
      kill(self.pid_of(1), SIGSTOP);
      Request stalled = window.iget(got[0], 1, 0);
      window.iget(got[1], 2, 0).wait();
      kill(self.pid_of(1), SIGCONT);
      stalled.wait();
      got[0].expect(1);
      got[1].expect(2);
    }
    self.comm().barrier();
  });
}

TEST(OfiLink, ASenderCanLeaveBeforeItsReceiverEverCallsTheLibrary) {
  run({.settings = on_provider()}, [](Rank& self) {
    constexpr std::array<std::size_t, 4> kSizes{8, 32 * kKiB, 2000, 20'000};
    constexpr std::uint64_t kCount = 40;
    for (std::uint64_t number = 0; self.rank() == 0 && number < kCount; ++number) {
      expect_ok(send(self, Payload::of(number, kSizes.at(number % 4)), 1, 0));
    }
    if (self.rank() == 0) {
      self.close();
    }
    self.sync();
    for (std::uint64_t number = 0; self.rank() == 1 && number < kCount; ++number) {
      expect_arrival(self, 0, 0, number, kSizes.at(number % 4));
    }
  });
}

TEST(OfiLink, AMessageArrivesThoughItsSenderNeverCallsAgain) {
  run({.settings = on_provider()}, [](Rank& self) {
    for (std::uint64_t number = 0; number < 3; ++number) {
      if (self.rank() == 0) {
        expect_ok(send(self, Payload::of(number, 32 * kKiB), 1, 0));
      } else {
        expect_arrival(self, 0, 0, number, 32 * kKiB);
      }
      self.sync();
    }
  });
}

TEST(OfiLink, AReceiverThatTakesNothingHoldsTheSenderBack) {
  run({.settings = on_provider()}, [](Rank& self) {
    constexpr std::uint64_t kCount = wpl::ofi::kCredits;
    if (self.rank() == 0) {
      self.await_signal(1);
      for (std::uint64_t number = 0; number < kCount; ++number) {
        expect_ok(send(self, Payload::of(number, 8), 1, 0));
      }
      expect_status(send(self, Payload(8), 1, 0, With().timeout(20ms)), WPL_ERR_TIMEOUT, {"full"});
      self.signal(1);
    } else {
      // The lock keeps the watchdog, which polls idle comms, from taking the messages.
      const wpl::Comm::Lock comm_lock(*reinterpret_cast<wpl::Comm*>(self.handle()));
      self.signal(0);
      self.await_signal(0);
    }
    for (std::uint64_t number = 0; self.rank() == 1 && number < kCount; ++number) {
      expect_arrival(self, 0, 0, number, 8);
    }
    expect_usable(self);
  });
}

TEST(OfiLink, DefaultsComeAndGoWithoutUsingMoreMemory) {
  run({.ranks = 1, .connected = false}, [](Rank&) {
    setenv("SUITE_CHOSEN", "mine", 1);
    std::set<char**> lists;
    for (int i = 0; i < 3; ++i) {
      {
        const wpl::ofi::TemporaryDefaults defaults{"SUITE_CHOSEN=other", "SUITE_FREE=1"};
        EXPECT_STREQ(std::getenv("SUITE_FREE"), "1");
        EXPECT_STREQ(std::getenv("SUITE_CHOSEN"), "mine");
        lists.insert(environ);
      }
      EXPECT_EQ(std::getenv("SUITE_FREE"), nullptr);
    }
    EXPECT_EQ(lists.size(), 1U);
  });
}

// Without a shared receive queue, ofi_rxm would give their buffers to a connection that it has
// freed.
TEST(OfiLink, MayCloseWhileMessagesKeepComing) {
  run({.settings = on_provider()}, [](Rank& self) {
    const Payload payload = Payload::of(1, 8);
    if (self.rank() == 0) {
      wpl_status status = WPL_OK;
      while (status == WPL_OK) {
        status = send(self, payload, 1, 0);
      }
      expect_status(status, WPL_ERR_PEER_LOST);
    } else {
      for (int i = 0; i < 100; ++i) {
        expect_arrival(self, 0, 0, 1, 8);
      }
      self.close();
    }
  });
}

}  // namespace
}  // namespace suite
