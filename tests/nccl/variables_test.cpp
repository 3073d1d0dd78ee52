// NCCL's environment variables.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "nccl/nccl_rank.hpp"
#include "nccl/src/environment.hpp"
#include "nccl/src/variable.hpp"

namespace suite {
namespace {

using Variables = std::initializer_list<std::pair<const char*, const char*>>;

/// Stands for sysfs.
std::filesystem::path rdma_folder() {
  return std::filesystem::temp_directory_path() / fmt::format("warpline-nccl-rdma-{}", ::getpid());
}

/// The variables give these settings, or an error that has this text.
void expect_settings(Variables variables, std::string_view wanted,
                     const warpline::nccl::Config& config = {}, Where where = {}) {
  for (const auto& [name, value] : variables) {
    ::setenv(name, value, 1);
  }
  ncclResetDebugInit();
  try {
    const std::string settings = warpline::nccl::translate_settings(
        config, {{"docker0", "eth0", "eth1", "eth10", "ib0", "lo"},
                 {"mlx5_0:1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1"},
                 rdma_folder()});
    const warpline::Context accepted(settings);
    if (settings != wanted) {
      where.fail("the settings are: " + settings);
    }
  } catch (const warpline::nccl::Error& error) {
    if (wanted.empty() || std::string_view(error.what()).find(wanted) == std::string_view::npos) {
      where.fail(error.what());
    }
  }
  for (const auto& [name, value] : variables) {
    ::unsetenv(name);
  }
}

void with_no_variables(const std::function<void()>& body) {
  run({.ranks = 1, .connected = false}, [&](Rank& /*self*/) {
    forget_nccl_variables();
    ::unsetenv("WARPLINE_NIC");
    body();
  });
}

TEST(NcclVariables, ChooseInterfacesByPrefixByNameOrByExclusion) {
  with_no_variables([] {
    constexpr const char* kName = "NCCL_SOCKET_IFNAME";
    expect_settings({}, "");
    expect_settings({{kName, " "}}, "");
    expect_settings({{kName, "ib,eth1"}}, "WARPLINE_INTERFACE=ib0,eth1,eth10");
    expect_settings({{kName, " =eth1, eth0\r"}}, "WARPLINE_INTERFACE=eth1,eth0");
    expect_settings({{kName, "^docker,lo,eth1"}}, "WARPLINE_INTERFACE=eth0,ib0");
    expect_settings({{kName, "^=eth1,eth"}}, "WARPLINE_INTERFACE=docker0,eth0,eth10,ib0,lo");
    expect_settings({{kName, "=eth"}}, "NCCL_SOCKET_IFNAME==eth allows none");
    expect_settings({{kName, "bond"}, {"WARPLINE_INTERFACE", "ib0"}}, "");
  });
}

TEST(NcclVariables, ChooseNicsAndTransports) {
  with_no_variables([] {
    expect_settings({{"NCCL_IB_HCA", "mlx5_1"}}, "WARPLINE_NIC=mlx5_1:1,mlx5_1:2,mlx5_10:1");
    expect_settings({{"NCCL_IB_HCA", "=mlx5_1:2,mlx5_0"}}, "WARPLINE_NIC=mlx5_1:2,mlx5_0:1");
    expect_settings({{"NCCL_IB_HCA", "^=mlx5_1"}}, "WARPLINE_NIC=mlx5_0:1,mlx5_10:1");
    expect_settings({{"NCCL_IB_HCA", "^mlx5"}}, "WARPLINE_TRANSPORT=cuda_ipc,tcp,ofi");
    expect_settings({{"NCCL_IB_DISABLE", "1"}}, "WARPLINE_TRANSPORT=cuda_ipc,tcp,ofi");
    expect_settings({{"NCCL_IB_DISABLE", "0"}, {"NCCL_IB_GID_INDEX", "-1"}}, "");
    expect_settings({{"NCCL_NET", "socket"}}, "WARPLINE_TRANSPORT=cuda_ipc,tcp");
    expect_settings({{"NCCL_P2P_DISABLE", "1"}}, "WARPLINE_TRANSPORT=shm,tcp,verbs,ofi");
    expect_settings({{"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "1"}, {"NCCL_NET", "IB"}},
                    "WARPLINE_TRANSPORT=verbs");
    expect_settings({{"NCCL_IB_GID_INDEX", "3"}, {"NCCL_IB_TC", "0x6a"}},
                    "WARPLINE_GID_INDEX=3; WARPLINE_TRAFFIC_CLASS=106");
    expect_settings({{"NCCL_IB_TC", "256"}}, "NCCL_IB_TC is \"256\"");
    expect_settings({{"NCCL_IB_DISABLE", "yes"}}, "NCCL_IB_DISABLE is \"yes\"");
    warpline::nccl::Config config;
    config.traffic_class = 96;
    config.network = "Socket";
    expect_settings({}, "WARPLINE_TRANSPORT=cuda_ipc,tcp; WARPLINE_TRAFFIC_CLASS=96", config);
    config.max_sms = 4;
    ::setenv("NCCL_MAX_CTAS", "16", 1);
    EXPECT_EQ(warpline::nccl::max_sms_of(config), 16);
  });
}

TEST(NcclVariables, ComeFromNcclsFileUnlessTheEnvironmentHasThem) {
  with_no_variables([] {
    const Descriptor file = make_memory_file("nccl.conf");
    const std::string path = fmt::format("/proc/self/fd/{}", file.get());
    std::ofstream(path) << "# NCCL_IB_TC=1\nNCCL_SOCKET_IFNAME = =ib0\r\n\nNCCL_IB_TC=2";
    ::setenv("NCCL_CONF_FILE", path.c_str(), 1);
    expect_settings({}, "WARPLINE_INTERFACE=ib0; WARPLINE_TRAFFIC_CLASS=2");
    expect_settings({{"NCCL_IB_TC", "3"}}, "WARPLINE_INTERFACE=ib0; WARPLINE_TRAFFIC_CLASS=3");
  });
}

TEST(NcclVariables, AreReadFromNcclsFileOnlyOnce) {
  with_no_variables([] {
    const Descriptor file = make_memory_file("nccl.conf");
    const std::string path = fmt::format("/proc/self/fd/{}", file.get());
    std::ofstream(path) << "NCCL_IB_TC=2\nNCCL_IB_SL=3";
    ::setenv("NCCL_CONF_FILE", path.c_str(), 1);
    ncclResetDebugInit();
    EXPECT_EQ(warpline::nccl::variable("NCCL_IB_TC"), "2");
    std::ofstream(path) << "NCCL_IB_SL=4";
    EXPECT_EQ(warpline::nccl::variable("NCCL_IB_SL"), "3");
    ncclResetDebugInit();
    EXPECT_EQ(warpline::nccl::variable("NCCL_IB_SL"), "4");
  });
}

TEST(NcclVariables, ChooseTheServiceLevel) {
  with_no_variables([] {
    expect_settings({{"NCCL_IB_SL", "5"}}, "WARPLINE_SERVICE_LEVEL=5");
    expect_settings({{"NCCL_IB_SL", "-1"}}, "");
    expect_settings({{"NCCL_IB_SL", "16"}}, "NCCL_IB_SL is \"16\"");
    warpline::nccl::Config config;
    config.traffic_class = 3;
    expect_settings({}, "WARPLINE_TRAFFIC_CLASS=3; WARPLINE_SERVICE_LEVEL=3", config);
    expect_settings({{"NCCL_IB_SL", "0"}}, "WARPLINE_TRAFFIC_CLASS=3; WARPLINE_SERVICE_LEVEL=0",
                    config);
  });
}

TEST(NcclVariables, ChooseThePartitionByItsIndex) {
  with_no_variables([] {
    const auto add_port = [](const char* port, const char* link, const char* state, Words keys) {
      const std::filesystem::path folder = rdma_folder() / port;
      std::filesystem::create_directories(folder / "pkeys");
      std::ofstream(folder / "link_layer") << link << '\n';
      std::ofstream(folder / "state") << state << '\n';
      int index = 0;
      for (const std::string_view key : keys) {
        std::ofstream(folder / "pkeys" / std::to_string(index++)) << key << '\n';
      }
    };
    constexpr const char* kName = "NCCL_IB_PKEY";
    add_port("mlx5_10/ports/1", "Ethernet", "4: ACTIVE", {"0xffff"});
    expect_settings({{kName, "1"}}, "");
    add_port("mlx5_0/ports/1", "InfiniBand", "4: ACTIVE", {"0x7fff", "0x8012", "0x8013", "0x0000"});
    add_port("mlx5_1/ports/1", "InfiniBand", "4: ACTIVE", {"0xffff", "0x8012", "0x8014"});
    add_port("mlx5_1/ports/2", "InfiniBand", "1: DOWN", {"0xffff", "0x8015"});
    expect_settings({{kName, "0"}}, "WARPLINE_PKEY=0xffff");
    expect_settings({{kName, "1"}}, "WARPLINE_PKEY=0x8012");
    expect_settings({{kName, "2"}}, "NCCL_IB_PKEY=2 is the index of different partitions");
    expect_settings({{kName, "2"}, {"NCCL_IB_HCA", "mlx5_0"}},
                    "WARPLINE_NIC=mlx5_0:1; WARPLINE_PKEY=0x8013");
    expect_settings({{kName, "3"}}, "NCCL_IB_PKEY=3 is the index of no partition");
    expect_settings({{kName, "3"}, {"WARPLINE_PKEY", "0x8001"}}, "");
    expect_settings({{kName, "3"}, {"NCCL_NET", "Socket"}}, "WARPLINE_TRANSPORT=cuda_ipc,tcp");
    std::filesystem::remove_all(rdma_folder());
  });
}

class NcclLogs : public NcclTest {
 protected:
  static std::string output_with(Variables variables) {
    return play({.ranks = 1, .may_print = true}, [&](NcclRank& me) {
      for (const auto& [name, value] : variables) {
        ::setenv(name, value, 1);
      }
      ncclComm_t comm = me.make_comm();
      EXPECT_EQ(NCCL(Send)(nullptr, 0, ncclInt8, 5, comm, me.stream), ncclInvalidArgument);
      NCCL_OK(CommDestroy, comm);
    });
  }
};

TEST_P(NcclLogs, SayAsMuchAsNcclDebugAsksAndWhere) {
  const std::string version = fmt::format("NCCL version 2.28.9+warpline{}\n", wpl_version());
  const std::string warning = "NCCL WARN ncclSend: the peer is 5";
  const std::string info = "NCCL INFO rank 0 nranks 1 cudaDev 0";
  EXPECT_EQ(output_with({}), "");
  if (IsSkipped()) {
    return;
  }
  EXPECT_EQ(output_with({{"NCCL_DEBUG", "VERSION"}}), version);
  const std::string warned = output_with({{"NCCL_DEBUG", "warn"}});
  EXPECT_TRUE(warned.starts_with(version) && warned.find(warning) != std::string::npos &&
              warned.find(info) == std::string::npos)
      << warned;

  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / fmt::format("warpline-nccl-log-{}", ::getpid());
  std::filesystem::create_directory(folder);
  const std::string own =
      output_with({{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_FILE", (folder / "%p.log").c_str()}});
  const std::filesystem::path file = *std::filesystem::directory_iterator(folder);
  std::string logged;
  std::getline(std::ifstream(file), logged, '\0');
  std::filesystem::remove_all(folder);
  EXPECT_NE(logged.find(fmt::format(":{}:", file.stem().string())), std::string::npos) << logged;
  EXPECT_NE(logged.find(info), std::string::npos) << logged;
  EXPECT_NE(own.find("warpline: rank 0 of 1 reaches"), std::string::npos) << own;
}

SUITE_ON_BOTH_NCCLS(NcclLogs);

}  // namespace
}  // namespace suite
