// A machine's /sys, /proc and /dev, or a copy of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace warpline::doctor {

/// Throughout the doctor, an empty optional is something that could not be read.
using Text = std::optional<std::string>;
using Number = std::optional<std::uint64_t>;

/// The number that `text` begins with.
Number to_number(const Text& text, int base = 10);

/// Paths are relative to the root. Nothing here blocks or throws, whatever is in the files.
class Files {
 public:
  explicit Files(std::string root) : root_(std::move(root)) {}

  [[nodiscard]] const std::string& root() const { return root_; }
  [[nodiscard]] bool exists(const std::string& path) const;

  /// The first 64 KiB of a regular file.
  [[nodiscard]] Text bytes(const std::string& path) const;

  /// The rest of the first line that begins with `key`, trimmed and printable, unless it is empty.
  [[nodiscard]] Text line(const std::string& path, std::string_view key = "") const;

  /// The names in a folder, with "mlx5_2" before "mlx5_10".
  [[nodiscard]] std::vector<std::string> list(const std::string& path) const;

  /// The last part of where a symbolic link points.
  [[nodiscard]] Text link_name(const std::string& path) const;

  /// With every link followed. Empty if it leads nowhere.
  [[nodiscard]] std::string resolved(const std::string& path) const;

 private:
  [[nodiscard]] std::string whole(const std::string& path) const { return root_ + "/" + path; }

  std::string root_;
};

}  // namespace warpline::doctor
