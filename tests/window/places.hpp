// Regions of every kind, on every transport, for the tests of windows.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <optional>
#include <vector>

#include "harness/routes.hpp"

namespace suite {

using warpline::Region;
using warpline::Window;
using Bytes = std::vector<std::byte>;
using Shape = warpline::Layout;

/// The standard library's would compare a byte at a time.
inline bool operator==(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

inline Bytes pattern(std::uint64_t number, std::size_t bytes) {
  Bytes made(bytes);
  write_pattern(made, number);
  return made;
}

/// Zeroed memory in a region: the library's own, or else the test's.
class Place {
 public:
  Place(Rank& self, std::size_t bytes, Kind kind, bool allocated) : memory_(memory(kind)) {
    if (allocated) {
      region_ = Region::allocate(bytes, {.context = self.context(), .gpu = kind != Kind::kHost});
      range_ = region_->allocated();
    } else {
      range_ = payload_.emplace(bytes, kind, 24);
      write(Bytes(bytes));
      region_ = Region(range_, {.context = self.context()});
    }
  }

  [[nodiscard]] const Region* region() const { return &*region_; }
  void destroy_region() { region_.reset(); }
  [[nodiscard]] std::span<std::byte> span(std::size_t from = 0,
                                          std::size_t bytes = SIZE_MAX) const {
    return range_.subspan(from, bytes);
  }
  [[nodiscard]] const std::uint64_t* word(std::size_t offset) const {
    return reinterpret_cast<const std::uint64_t*>(range_.data() + offset);
  }

  void write(const Bytes& contents, std::size_t offset = 0) {
    memory_.write(span(offset, contents.size()), [&](std::span<std::byte> image) {
      std::memcpy(image.data(), contents.data(), contents.size());
    });
  }
  [[nodiscard]] Bytes read(std::size_t from = 0, std::size_t bytes = SIZE_MAX) const {
    Bytes contents;
    memory_.read(span(from, bytes),
                 [&](std::span<std::byte> image) { contents.assign(image.begin(), image.end()); });
    return contents;
  }

 private:
  Memory& memory_;
  std::optional<Payload> payload_;
  std::optional<Region> region_;
  std::span<std::byte> range_;
};

/// Rank 0 works on rank 1's region.
struct Setting {
  Transport transport;
  Kind local;
  Kind remote;
  bool allocated;

  [[nodiscard]] Place place(Rank& self, std::size_t bytes) const {
    return self.rank() == 0 ? Place(self, bytes, local, false)
                            : Place(self, bytes, remote, allocated);
  }
  [[nodiscard]] bool is_on_host() const { return local == Kind::kHost && remote == Kind::kHost; }
  [[nodiscard]] std::string relayed_path() const {
    return is_on_host() ? transport.stream_path : fmt::format("{}/staged", transport.link);
  }

  /// Of an operation with no signal, from a buffer that is in a region.
  [[nodiscard]] std::string path(const char* verb) const {
    if (transport.is_rdma()) {
      return is_on_host() || transport.gpu_path != nullptr ? transport.path(verb) : relayed_path();
    }
    if (is_on_host() && allocated && transport.link == std::string_view("shm")) {
      return "shm/mapped";
    }
    const bool on_gpus = local != Kind::kHost && remote != Kind::kHost;
    return on_gpus && transport.gpu_path != nullptr ? transport.gpu_path : relayed_path();
  }
};

class WindowTest : public testing::TestWithParam<Platform> {
 protected:
  static void on_every_setup(const std::function<void(Rank& self, const Setting& setup)>& body) {
    const Platform& platform = GetParam();
    const Kind gpu = platform.gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble;
    using Ends = std::vector<std::pair<Kind, Kind>>;
    const Ends ends = platform.gpu == Gpu::kNone
                          ? Ends{{Kind::kHost, Kind::kHost}}
                          : Ends{{gpu, gpu}, {gpu, Kind::kHost}, {Kind::kHost, gpu}};
    run(platform.job(), [&](Rank& self) {
      for (const Transport& transport : transports(platform.nic())) {
        if (transport.rendezvous != std::string_view("auto")) {
          continue;
        }
        self.reconnect(transport.settings());
        for (const auto& [local, remote] : ends) {
          for (const bool allocated : {true, false}) {
            const Step step(
                self, fmt::format("{} to {}{} on {}", name(local), allocated ? "allocated " : "",
                                  name(remote), transport.name));
            body(self, {transport, local, remote, allocated});
            self.comm().barrier();
          }
        }
      }
    });
  }
};

/// Rank 1 gives its region, and rank 0 none.
inline Window window_on_rank_1(Rank& self, const Place& place) {
  return {self.comm(), self.rank() == 1 ? place.region() : nullptr};
}

}  // namespace suite
