// What people type: settings and comm ids.
#include "base/settings.hpp"
#include "bootstrap/relayed_id.hpp"
#include "fuzz/targets.hpp"

namespace suite::fuzz {
namespace {

void check_settings(const wpl::Settings& settings) {
  require(settings.transports != 0, "some transport is allowed");
  require(settings.eager_limit_bytes <= settings.unexpected_limit_bytes,
          "an eager message fits the unexpected limit");
  for (const wpl::Duration timeout :
       {settings.timeout, settings.start_timeout, settings.network_timeout}) {
    require(timeout.count() > 0 && timeout <= wpl::kForever, "a timeout can be added to a time");
  }
  require(settings.spin.count() >= 0 && settings.spin <= wpl::kForever, "so can the spin");
}

/// The input is a variable of the environment, a NUL, and the overrides.
bool read_settings(Input input, wpl::Duration /*patience*/) {
  const std::string text(input.take_bytes());
  const std::array<const char*, 2> environment{text.c_str(), nullptr};
  const char* const overrides = text.c_str() + std::min(text.size(), std::strlen(text.c_str()) + 1);
  return is_accepted([&] { check_settings(wpl::read_settings(environment.data(), overrides)); });
}

Seeds settings_seeds() {
  using namespace std::string_literals;
  Seeds seeds{"WARPLINE_EGAR_LIMIT=1\0transport=shm, tcp;nic = mlx5_*,a:1\nspin=1.5e3us"s,
              "\0gid_index=3;rendezvous=put;mlx5=cpu;log=warn;timeout=2 min;strict=yes"s};
  for (const wpl::Setting& setting : wpl::setting_table()) {
    seeds.push_back(fmt::format("{0}={2}{3}{1} = {2}", setting.variable(), setting.name,
                                setting.default_value, '\0'));
  }
  return seeds;
}

constexpr std::string_view kIdPassword = "0123456789abcdeffedcba9876543210";

std::string rewrite_id(std::string_view text) {
  return wpl::is_relayed_id(text) ? wpl::relayed_id_text(wpl::parse_relayed_id(text))
                                  : wpl::CommId::parse(text).text();
}

bool parse_comm_id(Input input, wpl::Duration /*patience*/) {
  std::string written;
  try {
    written = rewrite_id(input.take_bytes());
  } catch (const wpl::Error& error) {
    require_clear(error.status(), error.what());
    require(std::string_view(error.what()).find(kIdPassword) == std::string_view::npos,
            "an error keeps the password to itself");
    return false;
  }
  require(written.size() < sizeof(wpl_comm_id), "an id fits its struct");
  require(rewrite_id(written) == written, "an id reads as it was written");
  return true;
}

Seeds comm_id_seeds() {
  const std::string local = fmt::format("wpl1-{:032x}-{}", 7, kIdPassword);
  const std::string several = local + "-[2001:db8::1]:1-[::ffff:192.0.2.1]:65535";
  return {local, local + "-192.0.2.1:7000", several,
          wpl::relayed_id_text(wpl::CommId::parse(several))};
}

}  // namespace

const Target kSettings{"settings", read_settings, settings_seeds, 2000};
const Target kCommIds{"comm_ids", parse_comm_id, comm_id_seeds, 5000};

}  // namespace suite::fuzz
