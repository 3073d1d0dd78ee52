#include "base/settings.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <numeric>

#include "base/error.hpp"

namespace wpl {
namespace {

using Text = std::string_view;

constexpr Text kPrefix = "warpline_";
constexpr std::uint64_t kKiB = 1024;
constexpr std::uint64_t kTiB = std::uint64_t{1} << 40;

/// Variables that describe the job rather than tune the library; the bootstrap reads them.
constexpr Text kLauncherNames = "rank size job root secret joined launcher";

std::uint32_t parse_transport(Text typed) {
  static constexpr std::array<std::pair<Text, std::uint32_t>, 6> kNames{
      {{"auto", kShm | kCudaIpc | kTcp | kVerbs | kOfi},
       {"shm", kShm},
       {"cuda_ipc", kShm | kCudaIpc},
       {"tcp", kTcp},
       {"verbs", kVerbs},
       {"ofi", kOfi}}};
  for (const auto& [name, transports] : kNames) {
    if (name == normalise(typed)) {
      return transports;
    }
  }
  throw Error(WPL_ERR_INVALID,
              "there is no transport \"{}\"; expected auto, shm, cuda_ipc, tcp, verbs or ofi",
              typed);
}

void apply_transports(Settings& settings, Text value) {
  const std::vector<Text> names = split(value, ", ");
  settings.transports = names.empty() ? parse_transport(value) : 0;
  for (const Text name : names) {
    settings.transports |= parse_transport(name);
  }
}

std::vector<std::string> parse_names(Text value) {
  const std::vector<Text> names = split(normalise(value) == "auto" ? "" : value, ", ");
  return {names.begin(), names.end()};
}

std::string parse_provider(Text value) {
  const std::string word = normalise(value);
  if (word.find_first_of(", ") != std::string::npos) {
    throw Error(WPL_ERR_INVALID, "expected auto or one provider's name");
  }
  return word == "auto" ? "" : word;
}

std::uint8_t parse_octet(Text value) {
  return static_cast<std::uint8_t>(parse_count(value, 0, UINT8_MAX));
}

void apply_gid_index(Settings& settings, Text value) {
  settings.gid_index =
      normalise(value) == "auto" ? std::nullopt : std::optional(parse_octet(value));
}

/// A P_Key is written in hexadecimal, as sysfs shows it. Its top bit only tells the membership.
std::optional<std::uint16_t> parse_partition(Text value) {
  constexpr std::uint16_t kPartitionBits = 0x7fff;
  const std::string word = normalise(value);
  if (word == "auto") {
    return std::nullopt;
  }
  const char* const end = word.data() + word.size();
  std::uint16_t key = 0;
  const auto [rest, failure] =
      std::from_chars(word.data() + (word.starts_with("0x") ? 2 : 0), end, key, 16);
  if (failure != std::errc() || rest != end || (key & kPartitionBits) == 0) {
    throw Error(
        WPL_ERR_INVALID,
        "expected auto or a partition key in hexadecimal, such as 0x8001, and not its index");
  }
  return key & kPartitionBits;
}

Rendezvous parse_rendezvous(Text value) {
  if (is_one_of(value, "get read")) {
    return Rendezvous::kGet;
  }
  if (is_one_of(value, "put write")) {
    return Rendezvous::kPut;
  }
  if (!is_one_of(value, "auto")) {
    throw Error(WPL_ERR_INVALID, "expected auto, get or put");
  }
  return Rendezvous::kAuto;
}

Mlx5 parse_mlx5(Text value) {
  if (normalise(value) == "cpu") {
    return Mlx5::kCpuDoorbell;
  }
  try {
    return parse_switch(value) == Switch::kOn ? Mlx5::kOn : Mlx5::kOff;
  } catch (const Error&) {
    throw Error(WPL_ERR_INVALID, "expected off, on or cpu");
  }
}

/// Errors are returned and not logged, and no level says more than info.
LogLevel parse_log_level(Text value) {
  if (is_one_of(value, "off 0 no none false quiet error fatal")) {
    return LogLevel::kOff;
  }
  if (is_one_of(value, "warn warning warnings")) {
    return LogLevel::kWarn;
  }
  if (is_one_of(value, "info on 1 yes true debug trace verbose all")) {
    return LogLevel::kInfo;
  }
  throw Error(WPL_ERR_INVALID, "expected off, warn or info");
}

std::uint64_t parse_unexpected_limit(Text value) {
  return is_one_of(value, "off no none unlimited inf infinite")
             ? kTiB
             : parse_bytes(value, kLeastUnexpectedLimitBytes, kTiB);
}

/// A cache that is turned off has the size 0.
Text cache_size(Text value) { return is_one_of(value, "off no none") ? "0" : value; }

/// The port of a WARPLINE_ROOT, or 0. The bootstrap reports a value that is bad.
std::uint16_t port_of_root(Text root) {
  std::uint16_t port = 0;
  const Text digits = trim(root.substr(root.rfind(':') + 1));
  std::from_chars(digits.data(), digits.data() + digits.size(), port);
  return port;
}

/// A deadline of zero could never be met, so it means none.
Duration parse_timeout(Text value) {
  const Duration timeout = parse_duration(value);
  return timeout == Duration::zero() ? kForever : timeout;
}

/// Here "off" means no spinning, where for a timeout it means no end.
Duration parse_spin(Text value) {
  return is_one_of(value, "off no none never") ? Duration::zero() : parse_duration(value);
}

constexpr std::array kTable{
    Setting{"transport", "auto",
            "The transports that may be used: a list of shm, cuda_ipc, tcp, verbs and ofi.",
            apply_transports},
    Setting{"interface", "auto",
            "The network interfaces whose addresses peers are told, in order of preference.",
            [](Settings& s, Text v) { s.interfaces = parse_names(v); }},
    Setting{"port_range", "auto", "The TCP ports on which ranks may listen, such as 7000-7100.",
            [](Settings& s, Text v) { s.ports = parse_port_range(v); }},
    Setting{"nic", "auto",
            "The RDMA devices or ports that may be used, such as mlx5_2:1 or mlx5_*.",
            [](Settings& s, Text v) { s.nics = parse_names(v); }},
    Setting{"ofi_provider", "auto",
            "The libfabric provider to use, such as efa, cxi, opx, verbs or tcp.",
            [](Settings& s, Text v) { s.ofi_provider = parse_provider(v); }},
    Setting{"gid_index", "auto", "The entry of the RDMA port's GID table to use as our address.",
            apply_gid_index},
    Setting{"pkey", "auto", "The key of the InfiniBand partition to use, such as 0x8001.",
            [](Settings& s, Text v) { s.partition = parse_partition(v); }},
    Setting{"service_level", "0", "The InfiniBand service level, or on RoCE the VLAN priority.",
            [](Settings& s, Text v) {
              s.service_level = static_cast<std::uint8_t>(parse_count(v, 0, 15));
            }},
    Setting{"traffic_class", "0", "The traffic class of RoCE packets: four times their DSCP value.",
            [](Settings& s, Text v) { s.traffic_class = parse_octet(v); }},
    Setting{"rendezvous", "auto", "How long messages travel over RDMA: get, put or auto.",
            [](Settings& s, Text v) { s.rendezvous = parse_rendezvous(v); }},
    Setting{"mlx5", "off",
            "Whether GPUs post to an mlx5 NIC themselves: off, on, or cpu to ring by CPU.",
            [](Settings& s, Text v) { s.mlx5 = parse_mlx5(v); }},
    Setting{"eager_limit", "256 KiB",
            "The longest message that is sent without waiting for its receive.",
            [](Settings& s, Text v) { s.eager_limit_bytes = parse_bytes(v, 0, 256 * kKiB); }},
    Setting{"unexpected_limit", "8 MiB",
            "How much is kept for each peer in messages that have not been received.",
            [](Settings& s, Text v) { s.unexpected_limit_bytes = parse_unexpected_limit(v); }},
    Setting{"single_copy", "auto",
            "Whether long host messages are read with process_vm_readv: on, off or auto.",
            [](Settings& s, Text v) { s.single_copy = parse_switch(v); }},
    Setting{"strict", "off", "Whether a fallback to a slower path is an error.",
            [](Settings& s, Text v) { s.strict = parse_switch(v) == Switch::kOn; }},
    Setting{"gdrcopy_write_limit", "64 KiB",
            "The longest message that the CPU writes into a GPU region with GDRCopy.",
            [](Settings& s, Text v) { s.gdrcopy_write_limit_bytes = parse_bytes(v, 0, kTiB); }},
    Setting{"gdrcopy_read_limit", "2 KiB",
            "The longest message that the CPU reads from a GPU region with GDRCopy.",
            [](Settings& s, Text v) { s.gdrcopy_read_limit_bytes = parse_bytes(v, 0, kTiB); }},
    Setting{"burst", "auto",
            "Whether runs of small GPU copies go to a resident kernel: on, off or auto.",
            [](Settings& s, Text v) { s.burst = parse_switch(v); }},
    Setting{"spin", "1 ms", "How long a wait polls, while nothing happens, before it sleeps.",
            [](Settings& s, Text v) { s.spin = parse_spin(v); }, &Settings::spin},
    Setting{"timeout", "off", "A deadline for every wait that has none of its own.",
            [](Settings& s, Text v) { s.timeout = parse_timeout(v); }, &Settings::timeout},
    Setting{"start_timeout", "60 s",
            "How long to wait for the other ranks of a new comm, and for a connection.",
            [](Settings& s, Text v) { s.start_timeout = parse_timeout(v); },
            &Settings::start_timeout},
    Setting{"network_timeout", "60 s",
            "How long another machine may be silent before its ranks are lost.",
            [](Settings& s, Text v) { s.network_timeout = parse_timeout(v); },
            &Settings::network_timeout},
    Setting{"nccl_abort_timeout", "60 s",
            "How long a program on libnccl.so.2 has to abort a failed comm before it is ended.",
            [](Settings& s, Text v) { s.nccl_abort_timeout = parse_timeout(v); },
            &Settings::nccl_abort_timeout},
    Setting{"ipc_cache_entries", "128",
            "How many idle GPU allocations stay mapped, and how many stay exported.",
            [](Settings& s, Text v) {
              s.ipc_cache_mappings = parse_count(cache_size(v), 0, 1U << 20);
            }},
    Setting{"ipc_cache_bytes", "4 GiB",
            "The total size of the idle GPU memory that stays mapped, or exported.",
            [](Settings& s, Text v) { s.ipc_cache_bytes = parse_bytes(cache_size(v), 0, kTiB); }},
    Setting{"ipc_cache_time", "80 ms",
            "The longest that idle GPU memory stays mapped, or exported.",
            [](Settings& s, Text v) { s.ipc_cache_time = parse_timeout(v); },
            &Settings::ipc_cache_time},
    Setting{"graph_order", "on",
            "Whether a graph's collectives keep their order with those on other streams.",
            [](Settings& s, Text v) { s.graph_order = parse_switch(v) != Switch::kOff; }},
    Setting{"max_sms", "auto", "The most SMs that an operation or a collective on a stream takes.",
            [](Settings& s, Text v) {
              s.max_sms = is_one_of(v, "auto off none")
                              ? 0
                              : static_cast<std::uint32_t>(parse_count(v, 1, 1U << 16));
            }},
    Setting{"log", "off", "What is written to stderr: off, warn or info.",
            [](Settings& s, Text v) { s.log = parse_log_level(v); }},
};

std::size_t edit_distance(Text a, Text b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string unknown_name(Text typed, Text name) {
  constexpr std::size_t kMostTypos = 3;
  const Setting& nearest = *std::ranges::min_element(kTable, [&](auto& a, auto& b) {
    return edit_distance(name, a.name) < edit_distance(name, b.name);
  });
  std::string text = fmt::format("{} is not a setting", typed);
  if (edit_distance(name, nearest.name) <= kMostTypos) {
    text += fmt::format("; did you mean {}?", nearest.variable());
  }
  return text;
}

struct Assignment {
  explicit Assignment(Text text)
      : typed(trim(text.substr(0, text.find('=')))),
        value(text.find('=') == Text::npos ? "" : trim(text.substr(text.find('=') + 1))),
        name(normalise(typed)) {
    if (name.starts_with(kPrefix)) {
      name.erase(0, kPrefix.size());
    }
  }
  Text typed;
  Text value;
  std::string name;
};

bool try_assign(Settings& settings, const Assignment& assignment) {
  for (const Setting& setting : kTable) {
    if (setting.name != assignment.name) {
      continue;
    }
    const bool is_default = assignment.value.empty() || is_one_of(assignment.value, "auto default");
    const Text value = is_default ? setting.default_value : assignment.value;
    settings.texts[static_cast<std::size_t>(&setting - kTable.data())] = value;
    try {
      setting.apply(settings, value);
    } catch (const Error& error) {
      throw Error(WPL_ERR_INVALID, "bad setting {}=\"{}\": {}", assignment.typed, assignment.value,
                  error.what());
    }
    return true;
  }
  return false;
}

}  // namespace

std::string Setting::variable() const {
  std::string text = std::string(kPrefix).append(name);
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::toupper(c); });
  return text;
}

std::span<const Setting> setting_table() { return kTable; }

Settings read_settings(const char* const* environment, std::string_view overrides) {
  Settings settings;
  for (const Setting& setting : kTable) {
    setting.apply(settings, setting.default_value);
    settings.texts.emplace_back(setting.default_value);
  }
  std::uint16_t root_port = 0;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    if (!Text(*environment).starts_with("WARPLINE_")) {
      continue;
    }
    const Assignment variable(*environment);
    if (variable.name == "root") {
      root_port = port_of_root(variable.value);
    }
    if (!try_assign(settings, variable) && !is_one_of(variable.name, kLauncherNames)) {
      settings.warnings.push_back(unknown_name(variable.typed, variable.name));
    }
  }
  for (const Text part : split(overrides, ";\n")) {
    const Assignment assignment(part);
    if (part.find('=') == Text::npos) {
      throw Error(WPL_ERR_INVALID, "bad setting \"{}\": expected name=value", part);
    }
    if (!try_assign(settings, assignment)) {
      throw Error(WPL_ERR_INVALID, "{}", unknown_name(assignment.typed, assignment.name));
    }
  }
  settings.ports.last_resort = root_port;  // Rank 0 needs it again for the job's next comm.
  return settings;
}

}  // namespace wpl
