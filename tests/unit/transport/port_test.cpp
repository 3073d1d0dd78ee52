#ifdef WARPLINE_HAS_VERBS

#include "transport/verbs/port.hpp"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "base/error.hpp"
#include "sys/topology.hpp"
#include "transport/verbs/gid.hpp"

namespace wpl::verbs {
namespace {

// Codes of ibv_port_attr::active_speed, named for a port of four lanes.
constexpr std::uint8_t k40Gbps = 4;
constexpr std::uint8_t k100Gbps = 32;
constexpr std::uint8_t k200Gbps = 64;

struct FakeGid {
  const char* address;  ///< Null for an entry that cannot be read.
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
};

struct FakeNic : ibv_device {
  std::vector<ibv_port_state> ports{IBV_PORT_ACTIVE};
  std::map<unsigned, FakeGid> gids{{0, {"fe80::1", IBV_GID_TYPE_IB}}};
  std::vector<std::uint16_t> pkeys{0xffff};
  bool hides_pkeys = false;
  std::uint8_t link_layer = IBV_LINK_LAYER_INFINIBAND;
  std::uint8_t speed = k100Gbps;
  std::uint32_t vendor = 0x02c9;
  int max_srq = 1;
  bool opens = true;
  bool has_rc = true;

  FakeNic& on_ethernet(std::map<unsigned, FakeGid> table = {{0, {"::ffff:192.0.2.1"}}}) {
    link_layer = IBV_LINK_LAYER_ETHERNET;
    gids = std::move(table);
    return *this;
  }
};

std::deque<FakeNic> nics;
int live_objects = 0;

FakeNic& nic_of(ibv_context* context) { return static_cast<FakeNic&>(*context->device); }

template <class Object>
Object* create(ibv_context* context) {
  ++live_objects;
  auto* object = new Object{};
  object->context = context;
  return object;
}

template <class Object>
int destroy(Object* object) {
  --live_objects;
  delete object;
  return 0;
}

std::nullptr_t refuse(int code) {
  errno = code;
  return nullptr;
}

ibv_device** list_nics(int* count) {
  *count = static_cast<int>(nics.size());
  auto** list = new ibv_device* [nics.size() + 1] {};
  std::transform(nics.begin(), nics.end(), list, [](FakeNic& nic) { return &nic; });
  return list;
}

ibv_context* open_nic(ibv_device* device) {
  if (!static_cast<FakeNic*>(device)->opens) {
    return refuse(EACCES);
  }
  ++live_objects;
  auto* context = new ibv_context{};
  context->device = device;
  return context;
}

int describe_nic(ibv_context* context, ibv_device_attr* attributes) {
  attributes->vendor_id = nic_of(context).vendor;
  attributes->max_srq = nic_of(context).max_srq;
  attributes->phys_port_cnt = static_cast<std::uint8_t>(nic_of(context).ports.size());
  return 0;
}

int describe_nic_port(ibv_context* context, std::uint8_t port, _compat_ibv_port_attr* result) {
  auto& attributes = *reinterpret_cast<ibv_port_attr*>(result);
  attributes.state = nic_of(context).ports.at(port - 1);
  attributes.link_layer = nic_of(context).link_layer;
  attributes.active_width = 2;  // Four lanes.
  attributes.active_speed = nic_of(context).speed;
  attributes.gid_tbl_len = 1024;
  attributes.pkey_tbl_len = static_cast<std::uint16_t>(nic_of(context).pkeys.size());
  return 0;
}

int read_nic_gid(ibv_context* context, std::uint32_t, std::uint32_t index, ibv_gid_entry* entry,
                 std::uint32_t, std::size_t) {
  const auto found = nic_of(context).gids.find(index);
  if (found == nic_of(context).gids.end()) {
    return ENODATA;
  }
  entry->gid_type = found->second.type;
  const char* address = found->second.address;
  return address != nullptr && inet_pton(AF_INET6, address, entry->gid.raw) == 1 ? 0 : EINVAL;
}

Api fake_api() {
  Api table{};
  table.get_device_list = list_nics;
  table.free_device_list = [](ibv_device** list) { delete[] list; };
  table.open_device = open_nic;
  table.close_device = destroy;
  table.query_device = describe_nic;
  table.query_port = describe_nic_port;
  table.query_gid_ex = read_nic_gid;
  table.query_pkey = [](ibv_context* context, std::uint8_t, int index, __be16* key) {
    *key = htobe16(nic_of(context).pkeys.at(index));
    return nic_of(context).hides_pkeys ? -1 : 0;
  };
  table.alloc_pd = create<ibv_pd>;
  table.dealloc_pd = destroy;
  table.create_cq = [](ibv_context* context, int, void*, ibv_comp_channel*, int) {
    return create<ibv_cq>(context);
  };
  table.destroy_cq = destroy;
  table.create_qp = [](ibv_pd* domain, ibv_qp_init_attr* wanted) -> ibv_qp* {
    const bool refused = wanted->qp_type == IBV_QPT_RC && !nic_of(domain->context).has_rc;
    return refused ? refuse(EOPNOTSUPP) : create<ibv_qp>(domain->context);
  };
  table.destroy_qp = destroy;
  return table;
}

Port open_with(std::string_view settings, std::string_view gpu = "") {
  const Settings read = read_settings(nullptr, settings);
  std::vector<Port> ports = open_ports(read, gpu);
  return std::move(ports[nearest_ports(ports, gpu, Log(read.log)).front()]);
}

std::string refusal(std::string_view settings = "") {
  try {
    return "opened " + open_with(settings).name;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), WPL_ERR_UNSUPPORTED);
    return error.what();
  }
}

class UnitPort : public testing::Test {
 protected:
  UnitPort() { substitute_api(&table_); }
  ~UnitPort() override {
    EXPECT_EQ(std::exchange(live_objects, 0), 0);
    nics.clear();
    substitute_api(nullptr);
  }

  static FakeNic& add(const char* name) {
    FakeNic& nic = nics.emplace_back();
    fmt::format_to(nic.name, "{}", name);
    nic.transport_type = IBV_TRANSPORT_IB;
    return nic;
  }

  Api table_ = fake_api();
};

TEST_F(UnitPort, SaysWhenThereIsNoDevice) {
  EXPECT_EQ(refusal(), "there is no RDMA device");
  table_.get_device_list = [](int*) -> ibv_device** { return refuse(ENOSYS); };
  EXPECT_EQ(refusal(), "there is no RDMA device");
}

TEST_F(UnitPort, SaysWhatIsWrongWithEachPortAndSkipsThem) {
  add("efa_0").has_rc = false;
  add("cxgb4_0").transport_type = IBV_TRANSPORT_IWARP;
  add("mlx5_0").opens = false;
  add("mlx5_1").ports = {IBV_PORT_DOWN, IBV_PORT_INIT};
  add("mlx5_2").max_srq = 0;
  add("mlx5_10").on_ethernet({});
  EXPECT_EQ(refusal(),
            "no RDMA port can be used: cxgb4_0 is iWARP, neither InfiniBand nor RoCE; "
            "efa_0 cannot create an RC queue pair (Operation not supported); "
            "mlx5_0 cannot be opened (Permission denied); mlx5_1:1 is down; "
            "mlx5_1:2 is not active (is a subnet manager running?); "
            "mlx5_2 has no shared receive queues; "
            "mlx5_10:1 has no GID (give its network interface an IP address)");
  add("mlx5_11").ports = {IBV_PORT_DOWN, IBV_PORT_ACTIVE};
  const Port port = open_with("");
  EXPECT_EQ(port.name, "mlx5_11:2");
  EXPECT_EQ(port.number, 2);
  EXPECT_EQ(port.device->device, &nics.back());
  EXPECT_EQ(port.attributes.state, IBV_PORT_ACTIVE);
  EXPECT_EQ(port.limits.orig_attr.phys_port_cnt, 2);
  EXPECT_EQ(live_objects, 1);
}

TEST_F(UnitPort, KeepsToTheNamedPorts) {
  add("mlx4_0").ports = {IBV_PORT_ACTIVE, IBV_PORT_ACTIVE};
  add("mlx5_1").speed = k40Gbps;
  add("mlx5_10").speed = k200Gbps;
  EXPECT_EQ(open_with("nic=mlx5_1").name, "mlx5_1:1");
  EXPECT_EQ(open_with("nic=mlx4_0:1").name, "mlx4_0:1");
  EXPECT_EQ(open_with("nic=absent, mlx4_*:2").name, "mlx4_0:2");
  EXPECT_EQ(open_with("nic=mlx5_*").name, "mlx5_10:1");
  nics.resize(1);
  EXPECT_EQ(refusal("nic=eth0"), "no RDMA port can be used: mlx4_0 is not in WARPLINE_NIC=eth0");
}

TEST_F(UnitPort, TakesSoftRoceOnlyIfNamedOrWithoutTcp) {
  FakeNic& soft = add("rxe0").on_ethernet();
  for (const std::uint32_t vendor : {0xffffff, 0}) {
    soft.vendor = vendor;
    EXPECT_NE(refusal().find("rxe0 is Soft-RoCE"), std::string::npos) << refusal();
    EXPECT_EQ(open_with("nic=rxe0").name, "rxe0:1");
    EXPECT_EQ(open_with("transport=shm,verbs").name, "rxe0:1");
  }
  add("mlx4_0").speed = k40Gbps;
  EXPECT_EQ(open_with("transport=verbs").name, "mlx4_0:1");
}

TEST_F(UnitPort, PrefersTheGidThatReachesFarthest) {
  FakeNic& nic = add("mlx5_0").on_ethernet({{0, {"fe80::1"}},
                                            {1, {nullptr}},
                                            {2, {"::"}},
                                            {3, {"fe80::"}},
                                            {5, {"2001:db8::1"}},
                                            {6, {"::ffff:192.0.2.1", IBV_GID_TYPE_ROCE_V1}},
                                            {7, {"::ffff:192.0.2.1"}},
                                            {256, {"::ffff:192.0.2.2"}}});
  for (const unsigned best : {7, 5, 0, 6}) {
    const Port port = open_with("");
    EXPECT_EQ(port.gid_index, best);
    EXPECT_EQ(format_gid(port.gid), nic.gids.at(best).address);
    nic.gids.erase(best);
  }
  EXPECT_NE(refusal().find("has no GID"), std::string::npos) << refusal();
}

TEST_F(UnitPort, TakesTheFirstGidOnInfinibandOrTheOneAskedFor) {
  add("mlx5_0").gids[3] = {"::ffff:192.0.2.1"};
  EXPECT_EQ(open_with("").gid_index, 0);
  EXPECT_EQ(format_gid(open_with("gid_index=3").gid), "::ffff:192.0.2.1");
  EXPECT_NE(refusal("gid_index=2").find("mlx5_0:1 has no address at WARPLINE_GID_INDEX=2"),
            std::string::npos);
  table_.query_port = [](ibv_context* context, std::uint8_t port, _compat_ibv_port_attr* result) {
    describe_nic_port(context, port, result);
    reinterpret_cast<ibv_port_attr*>(result)->gid_tbl_len = 3;
    return 0;
  };
  EXPECT_NE(refusal("gid_index=3").find("has only 3 GID entries, but WARPLINE_GID_INDEX is 3"),
            std::string::npos);
}

TEST_F(UnitPort, TakesTheSecondGidOnInfinibandOnlyIfItHasAFloatingLid) {
  FakeNic& nic = add("mlx5_0");
  nic.gids[1] = {"fec0:0:0:1::1", IBV_GID_TYPE_IB};
  EXPECT_EQ(open_with("").gid_index, 0);
  nic.gids[1] = {"fec0:0:a01:1::1", IBV_GID_TYPE_IB};
  EXPECT_EQ(open_with("").gid_index, 1);
}

TEST_F(UnitPort, TakesTheFirstPartitionOfWhichItIsAFullMemberOrTheOneAskedFor) {
  FakeNic& nic = add("mlx5_0");
  nic.pkeys = {0x7fff, 0x8000, 0x00a2, 0x8001, 0x80a2};
  EXPECT_EQ(open_with("").partition.index, 3);
  EXPECT_EQ(open_with("").partition.key, 0x8001);
  for (const char* settings : {"pkey=0x80A2", "pkey=0xa2", "pkey=80a2"}) {
    EXPECT_EQ(open_with(settings).partition.index, 4) << settings;
  }
  nic.pkeys = {0x7fff, 0};
  EXPECT_EQ(refusal(),
            "no RDMA port can be used: mlx5_0:1 is not a full member of any partition (its keys "
            "are [0x7fff])");
  EXPECT_NE(refusal("pkey=5").find("full member of WARPLINE_PKEY=0x8005"), std::string::npos);
  nic.hides_pkeys = true;
  EXPECT_EQ(open_with("").partition.index, 0);
  nic.on_ethernet();
  EXPECT_EQ(open_with("pkey=5").partition.index, 0);
  for (const char* bad :
       {"pkey=0", "pkey=0x8000", "pkey=0x10001", "pkey=0x", "pkey=ib0", "service_level=16"}) {
    EXPECT_THROW(std::ignore = read_settings(nullptr, bad), Error) << bad;
  }
}

constexpr const char* kFirstGpu = "0000:1A:00.0";  // CUDA writes capitals.
constexpr const char* kSecondGpu = "0000:82:00.0";

/// Package 0: one switch with mlx5_0, another with the first GPU and mlx5_1.
/// Package 1: one switch with the second GPU, another with mlx5_2. The thread is on package 1.
class UnitNearestPort : public UnitPort {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    const int here = sched_getcpu();
    cpu_set_t only{};
    CPU_SET(here, &only);
    ASSERT_EQ(sched_getaffinity(0, sizeof allowed_, &allowed_), 0);
    ASSERT_EQ(sched_setaffinity(0, sizeof only, &only), 0);
    write_machine(here + 1, here);
    add_gpu("1a", 0, "19");
    add_gpu("82", 1, "81");
    add_on_bus("mlx5_0", add_device("11", 0, "10"));
    add_on_bus("mlx5_1", add_device("1b", 0, "19"));
    add_on_bus("mlx5_2", add_device("91", 1, "90"));
    substitute_sysfs(folder_.c_str());
  }

  void TearDown() override {
    substitute_sysfs(nullptr);
    sched_setaffinity(0, sizeof allowed_, &allowed_);
    std::filesystem::remove_all(folder_);
  }

  void write(const std::filesystem::path& file, const std::string& line) const {
    std::filesystem::create_directories((folder_ / file).parent_path());
    std::ofstream(folder_ / file) << line << '\n';
  }

  /// Each NUMA node has one processor, and is the package of the same number.
  void write_machine(int first_processor, int second_processor) const {
    write("devices/system/cpu/online", fmt::format("{},{}", first_processor, second_processor));
    write("devices/system/node/online", "0-1");
    write_node(0, 0, first_processor);
    write_node(1, 1, second_processor);
  }

  void write_node(int node, int package, int processor) const {
    write(fmt::format("devices/system/node/node{}/cpulist", node), std::to_string(processor));
    write(fmt::format("devices/system/cpu/cpu{}/topology/physical_package_id", processor),
          std::to_string(package));
  }

  /// Returns the folder of a device that is behind a switch of the node's host bridge.
  std::string add_device(const char* bus, int node, const char* switch_bus) const {
    std::string device = fmt::format("{}/devices/pci0000:{}0/0000:{}:00.0/0000:{}:00.0", folder_,
                                     node, switch_bus, bus);
    write(device + "/numa_node", std::to_string(node));
    std::filesystem::create_directories(folder_ + "/bus/pci/devices");
    std::filesystem::create_directory_symlink(
        device, fmt::format("{}/bus/pci/devices/0000:{}:00.0", folder_, bus));
    return device;
  }

  void add_gpu(const char* bus, int node, const char* switch_bus) const {
    const std::string device = add_device(bus, node, switch_bus);
    write(device + "/vendor", "0x10de");
    write(device + "/class", "0x030200");
  }

  /// Lays out what sysfs has for a device.
  FakeNic& add_on_bus(const char* name, const std::string& device) {
    FakeNic& nic = add(name);
    fmt::format_to(nic.ibdev_path, "{}/infiniband/{}", device, name);
    std::filesystem::create_directories(nic.ibdev_path);
    std::filesystem::create_directory_symlink(device, std::string(nic.ibdev_path) + "/device");
    return nic;
  }

 private:
  std::string folder_ = testing::TempDir() + "warpline-XXXXXX";
  cpu_set_t allowed_{};
};

TEST_F(UnitNearestPort, TakesTheGpusSwitchThenItsHostBridgeThenAnyKnownPlace) {
  add("mlx4_0");
  EXPECT_EQ(open_with("", kFirstGpu).name, "mlx5_1:1");
  EXPECT_EQ(open_with("", kSecondGpu).name, "mlx5_2:1");
  EXPECT_EQ(open_with("nic=mlx5_0,mlx5_2", kFirstGpu).name, "mlx5_0:1");
  EXPECT_EQ(open_with("nic=mlx4_0,mlx5_2", kFirstGpu).name, "mlx5_2:1");
}

TEST_F(UnitNearestPort, FollowsTheThreadWithoutAKnownGpu) {
  EXPECT_EQ(open_with("").name, "mlx5_2:1");
  EXPECT_EQ(open_with("", "0000:ee:00.0").name, "mlx5_2:1");
  write_machine(sched_getcpu(), sched_getcpu() + 1);
  EXPECT_EQ(open_with("nic=mlx5_1,mlx5_2").name, "mlx5_1:1");
}

TEST_F(UnitNearestPort, OnlyAMuchSlowerPortLosesToAFartherOne) {
  nics[1].speed = k40Gbps;
  EXPECT_EQ(open_with("", kFirstGpu).name, "mlx5_0:1");
  nics[0].speed = nics[2].speed = 16;  // 56 Gb/s.
  EXPECT_EQ(open_with("", kFirstGpu).name, "mlx5_1:1");
}

TEST_F(UnitNearestPort, EveryGpuGetsTheSameLinkLayer) {
  nics[1].on_ethernet();
  EXPECT_EQ(open_with("", kFirstGpu).name, "mlx5_0:1");
  nics[1].speed = k200Gbps;
  EXPECT_EQ(open_with("", kSecondGpu).name, "mlx5_1:1");
}

TEST_F(UnitNearestPort, SpreadsGpusAndProcessorsOverEqualPorts) {
  nics[0].ports.push_back(IBV_PORT_ACTIVE);
  EXPECT_NE(open_with("nic=mlx5_0", kFirstGpu).name, open_with("nic=mlx5_0", kSecondGpu).name);
  if (sched_getcpu() > 0) {
    write_machine(0, sched_getcpu());
    EXPECT_EQ(open_with("nic=mlx5_0").name, "mlx5_0:2");
  }
  write_machine(sched_getcpu(), sched_getcpu() + 1);
  EXPECT_EQ(open_with("nic=mlx5_0").name, "mlx5_0:1");
}

TEST_F(UnitNearestPort, GivesEachGpuAllTheEquallyNearPortsOfOneOpening) {
  add_on_bus("mlx5_3", add_device("1c", 0, "19"));
  const std::vector<Port> ports = open_ports(read_settings(nullptr, ""), kSecondGpu);
  const Log log(LogLevel::kOff);
  EXPECT_EQ(nearest_ports(ports, kFirstGpu, log), (std::vector<std::size_t>{1, 3}));
  EXPECT_EQ(nearest_ports(ports, kSecondGpu, log), std::vector<std::size_t>{2});
}

TEST_F(UnitNearestPort, KeepsTheNearestOfTooManyPorts) {
  nics[0].ports.assign(20, IBV_PORT_ACTIVE);
  const std::vector<Port> ports = open_ports(read_settings(nullptr, ""), kSecondGpu);
  EXPECT_EQ(ports.size(), 16);
  EXPECT_EQ(ports.back().name, "mlx5_2:1");
}

TEST_F(UnitNearestPort, PrefersTheGpusPackageWhereThatHasSeveralNodes) {
  write("devices/system/node/online", "0-2");
  write_node(2, 1, sched_getcpu() + 2);
  add_on_bus("mlx5_3", add_device("a1", 2, "a0"));
  EXPECT_EQ(open_with("nic=mlx5_0,mlx5_1,mlx5_3", kSecondGpu).name, "mlx5_3:1");
  EXPECT_EQ(open_with("", kSecondGpu).name, "mlx5_2:1");
}

TEST_F(UnitNearestPort, FollowsTheSwitchesWhereDevicesHaveNoNode) {
  for (const char* bus : {"11", "1a", "1b", "82", "91"}) {
    write(fmt::format("bus/pci/devices/0000:{}:00.0/numa_node", bus), "-1");
  }
  EXPECT_EQ(open_with("", kFirstGpu).name, "mlx5_1:1");
  EXPECT_EQ(open_with("", kSecondGpu).name, "mlx5_2:1");
}

TEST_F(UnitNearestPort, StillChoosesWhenSysfsIsHidden) {
  substitute_sysfs("/nonexistent");
  testing::internal::CaptureStderr();
  const std::string name = open_with("log=info", kFirstGpu).name;
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_NE(log.find("all NICs as equally near"), std::string::npos) << log;
  EXPECT_NE(log.find(name + " (InfiniBand at 100 Gb/s, GID fe80::1 at index 0) out of 3"),
            std::string::npos)
      << log;
}

TEST(UnitTopology, LeavesAnotherThreadsChangesToTheEnvironmentAlone) {
  constexpr const char* kName = "SUITE_TOPOLOGY";
  setenv(kName, "", 1);
  std::atomic<bool> is_done = false;
  const std::jthread measurer([&] {
    for (int i = 0; i < 50; ++i) {
      std::ignore = choose_nearest("", std::vector<PciDevice>(2), Log(LogLevel::kOff));
    }
    is_done = true;
  });
  int undone = 0;
  for (bool is_odd = false; !is_done; is_odd = !is_odd) {
    const std::string_view value = is_odd ? "odd" : "even";
    setenv(kName, value.data(), 1);
    std::this_thread::sleep_for(std::chrono::microseconds(10));
    undone += std::getenv(kName) != value ? 1 : 0;
  }
  unsetenv(kName);
  EXPECT_EQ(undone, 0);
}

TEST(UnitSoftRocePort, EachDeviceGivesItsIpv4Address) {
  if (std::getenv("SOFTROCE_GUEST") == nullptr) {
    GTEST_SKIP() << "needs scripts/with_softroce.sh";
  }
  for (const int device : {0, 1}) {
    const Port port = open_with(fmt::format("nic=rxe{}", device));
    EXPECT_EQ(port.name, fmt::format("rxe{}:1", device));
    EXPECT_EQ(port.gid_index, 1);
    EXPECT_EQ(format_gid(port.gid), fmt::format("::ffff:192.0.2.{}", device + 1));
  }
  EXPECT_TRUE(open_with("transport=verbs").name.starts_with("rxe"));
  EXPECT_NE(refusal().find("rxe1 is Soft-RoCE"), std::string::npos) << refusal();
}

}  // namespace
}  // namespace wpl::verbs

#endif
