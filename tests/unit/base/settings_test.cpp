#include "base/settings.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cctype>
#include <fstream>
#include <sstream>

#include "base/error.hpp"

namespace wpl {
namespace {

using namespace std::chrono_literals;

Settings from_text(std::string_view overrides) { return read_settings(nullptr, overrides); }

std::string refusal_of(std::string_view overrides) {
  try {
    from_text(overrides);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(UnitSettings, SizesAreReadAsPeopleTypeThem) {
  for (const char* text :
       {"16384", "16K", "16k", " 16 KiB ", "16kb", "0.015625 M", "16384 bytes"}) {
    EXPECT_EQ(from_text(std::string("eager_limit=") + text).eager_limit_bytes, 16384U) << text;
  }
}

TEST(UnitSettings, TimesAndSwitchesAreReadAsPeopleTypeThem) {
  EXPECT_EQ(from_text("spin = 250 US").spin, 250us);
  EXPECT_EQ(from_text("spin=off").spin, 0us);
  EXPECT_EQ(from_text("timeout=1.5").timeout, 1500ms);
  EXPECT_EQ(from_text("Start-Timeout=2 min").start_timeout, 2min);
  EXPECT_EQ(from_text("timeout=0").timeout, kForever);
  EXPECT_EQ(from_text("timeout=1e30h").timeout, kForever);
  EXPECT_EQ(from_text("single_copy= On ").single_copy, Switch::kOn);
  EXPECT_EQ(from_text("WARPLINE_SINGLE_COPY=FALSE").single_copy, Switch::kOff);
  EXPECT_EQ(from_text("transport=SHM, cuda-ipc").transports, kShm | kCudaIpc);
  EXPECT_EQ(from_text("transport= TCP ").transports, kTcp);
  EXPECT_EQ(from_text("").transports, kShm | kCudaIpc | kTcp | kVerbs | kOfi);
  EXPECT_EQ(from_text("transport = OFI").transports, kOfi);
  EXPECT_EQ(from_text("ofi_provider = EFA").ofi_provider, "efa");
  EXPECT_EQ(from_text("").ofi_provider, "");
  EXPECT_EQ(from_text("rendezvous = Put ").rendezvous, Rendezvous::kPut);
  EXPECT_EQ(from_text("").mlx5, Mlx5::kOff);
  EXPECT_EQ(from_text("mlx5 = 1").mlx5, Mlx5::kOn);
  EXPECT_EQ(from_text("mlx5 = CPU").mlx5, Mlx5::kCpuDoorbell);
  EXPECT_NE(refusal_of("mlx5 = gpu").find("off, on or cpu"), std::string::npos);
  EXPECT_EQ(from_text("gid_index = 3").gid_index, 3);
  EXPECT_EQ(from_text("gid_index = AUTO").gid_index, std::nullopt);
  EXPECT_EQ(from_text("network_timeout = 90 S").network_timeout, 90s);
}

TEST(UnitSettings, TimesCanBeReadAsNumbers) {
  const wpl_context_options options{sizeof options, "start_timeout = 1.5 min; timeout = off"};
  wpl_context* context = nullptr;
  ASSERT_EQ(wpl_context_create(&options, &context), WPL_OK);
  std::int64_t time_us = 0;
  EXPECT_EQ(wpl_setting_time(context, "WARPLINE_START_TIMEOUT", &time_us), WPL_OK);
  EXPECT_EQ(time_us, 90'000'000);
  EXPECT_EQ(wpl_setting_time(context, "WARPLINE_TIMEOUT", &time_us), WPL_OK);
  EXPECT_EQ(time_us, WPL_FOREVER);
  for (const char* const name : {"WARPLINE_LOG", "TIMEOUT", static_cast<const char*>(nullptr)}) {
    EXPECT_EQ(wpl_setting_time(context, name, &time_us), WPL_ERR_INVALID);
  }
  wpl_context_destroy(context);
}

TEST(UnitSettings, InterfaceNamesKeepTheirOrderAndSpelling) {
  const std::vector<std::string> names{"ib*", "enP1s0", "br-lan"};
  EXPECT_EQ(from_text("interface = ib*, enP1s0 ,br-lan").interfaces, names);
  EXPECT_TRUE(from_text("interface = Auto").interfaces.empty());
}

TEST(UnitSettings, PortRangesAreReadAsPeopleTypeThem) {
  const auto range_of = [](const std::string& text) {
    const PortRange ports = from_text("port_range=" + text).ports;
    return std::pair<int, int>(ports.first, ports.last);
  };
  for (const char* text : {"7000-7100", " 7000 - 7100 ", "7000:7100", "7000 : 7100", "7000 7100",
                           "7000..7100", "7000 to 7100"}) {
    EXPECT_EQ(range_of(text), std::pair(7000, 7100)) << text;
  }
  EXPECT_EQ(range_of("65535"), std::pair(65535, 65535));
  EXPECT_EQ(range_of("Any"), std::pair(0, 0));
  for (const std::string text :
       {"7100-7000", "0-10", "7000-", "-7000", "1-65536", "7000,7100", "1-2-3", "7000_7100", "x"}) {
    EXPECT_NE(refusal_of("port_range=" + text).find("such as 7000-7100"), std::string::npos)
        << text;
  }
}

TEST(UnitSettings, WordsWithAnObviousMeaningAreAccepted) {
  EXPECT_EQ(from_text("log = DEBUG").log, LogLevel::kInfo);
  EXPECT_EQ(from_text("log = error").log, LogLevel::kOff);
  EXPECT_EQ(from_text("unexpected_limit = off").unexpected_limit_bytes, std::uint64_t{1} << 40);
  EXPECT_EQ(from_text("ipc_cache_entries = off").ipc_cache_mappings, 0U);
  EXPECT_EQ(from_text("ipc_cache_bytes = none").ipc_cache_bytes, 0U);
  EXPECT_EQ(from_text("spin = 7us; spin = Default").spin, 1ms);
  EXPECT_EQ(from_text("start_timeout = auto").start_timeout, 60s);
  EXPECT_NE(refusal_of("eager_limit = off"), "accepted");  // It could mean none, or no limit.
}

TEST(UnitSettings, ABadValueIsNamed) {
  for (const char* value : {"-1", "257K", "nan", "inf", "12 furlongs", "K", "1 2"}) {
    const std::string text = refusal_of(std::string("eager_limit=") + value);
    EXPECT_NE(text.find(std::string("eager_limit=\"") + value), std::string::npos) << text;
  }
  EXPECT_NE(refusal_of("transport=shm,{}").find("\"{}\""), std::string::npos);
  EXPECT_NE(refusal_of("spin").find("name=value"), std::string::npos);
}

TEST(UnitSettings, OverridesWinAndEmptyMeansDefault) {
  const std::array<const char*, 4> environment{"WARPLINE_SPIN=7us", "WARPLINE_EAGER_LIMIT=1K",
                                               "WARPLINE_LOG= ", nullptr};
  const Settings settings = read_settings(environment.data(), "eager_limit=2K;");
  EXPECT_EQ(settings.spin, 7us);
  EXPECT_EQ(settings.eager_limit_bytes, 2048U);
  EXPECT_EQ(settings.log, LogLevel::kOff);
}

TEST(UnitSettings, AMisspeltVariableWarnsAndAMisspeltOverrideFails) {
  const std::array<const char*, 4> environment{"WARPLINE_EAGRE_LIMIT=1", "WARPLINE_RANK=0",
                                               "OTHER=1", nullptr};
  const Settings settings = read_settings(environment.data(), "");
  ASSERT_EQ(settings.warnings.size(), 1U);
  EXPECT_NE(settings.warnings[0].find("did you mean WARPLINE_EAGER_LIMIT"), std::string::npos);
  EXPECT_NE(refusal_of("spinn=1").find("did you mean WARPLINE_SPIN"), std::string::npos);
}

TEST(UnitSettings, TheManualListsEverySettingWithItsDefault) {
  const std::string here = __FILE__;
  std::ifstream page(here.substr(0, here.rfind("tests/unit")) + "docs/settings.md");
  if (!page) {
    GTEST_SKIP() << "the source tree is not here";
  }
  std::stringstream text;
  text << page.rdbuf();
  for (const Setting& setting : setting_table()) {
    std::string name(setting.name);
    for (char& c : name) {
      c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
    }
    const std::string row = fmt::format("| `WARPLINE_{}` | `{}` |", name, setting.default_value);
    EXPECT_NE(text.str().find(row), std::string::npos) << row;
  }
}

}  // namespace
}  // namespace wpl
