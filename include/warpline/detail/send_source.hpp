// What a send reads: one buffer, or the slices that a kernel has chosen.
#pragma once

#include <warpline/detail/abi.hpp>

namespace warpline::device::detail {

/// The slices that a kernel has selected. Without them, a channel sends its whole buffer.
struct SliceSelection {
  const wpl_slice* slices = nullptr;
  Word count = 0;
  bool is_given = false;
};

struct SendSource {
  const char* data;
  Word bytes;
  const wpl_piece* regions = nullptr;  ///< Null for one buffer.
  const wpl_slice* slices = nullptr;
  Word count = 0;
  Word region_count = 0;

  /// Calls visit(address, bytes, offset in the message) for each contiguous run. Returns false at
  /// the first slice that is out of range, or that takes the length past `bytes`.
  template <class Team, class Visit>
  WPL_ON_GPU bool for_each_run(Visit visit) const {
    if (regions == nullptr) {
      visit(data, bytes, Word{0});
      return true;
    }
    Word at = 0;
    WPL_ROLLED
    for (Word i = 0; i < count; ++i) {
      const wpl_slice slice = Team::read(&slices[i]);
      if (slice.buffer >= region_count) {
        return false;
      }
      const wpl_piece region = Team::read(&regions[slice.buffer]);
      if (slice.offset > region.bytes || slice.bytes > region.bytes - slice.offset ||
          slice.bytes > bytes - at) {
        return false;
      }
      visit(static_cast<const char*>(region.data) + slice.offset, slice.bytes, at);
      at += slice.bytes;
    }
    return true;
  }

  /// Copies the message's bytes from `first` up to `end` to the same place at `to`. A slow copy
  /// shows its progress in `late_write`, if that is given. See Mailbox::writer_threads.
  template <class Team>
  WPL_ON_GPU void gather(Team team, char* to, Word first, Word end,
                         Word* late_write = nullptr) const {
    for_each_run<Team>([&](const char* run, Word length, Word at) {
      const Word from = at > first ? at : first;
      const Word until = at + length < end ? at + length : end;
      if (from >= until) {
        return;
      }
      if (late_write != nullptr && until - from > kBytesPerProgress * team.threads()) {
        team.copy_in_steps(to + from, run + (from - at), until - from, late_write);
      } else {
        team.copy(to + from, run + (from - at), until - from);
      }
    });
  }

  /// Returns the message's four bytes at `first`, in memory order. Those past the end are zero.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU std::uint32_t four_bytes(Word first) const {
    std::uint32_t four = 0;
    for_each_run<Team>([&](const char* run, Word length, Word at) {
      if (at <= first && first + 4 <= at + length &&
          reinterpret_cast<Word>(run + (first - at)) % 4 == 0) {
        four = Team::read_four(run + (first - at));
        return;
      }
      WPL_ROLLED
      for (Word i = at > first ? at : first; i < first + 4 && i < at + length; ++i) {
        const auto byte = static_cast<unsigned char>(Team::read(run + (i - at)));
        four |= std::uint32_t{byte} << 8 * (i - first);
      }
    });
    return four;
  }
};

/// Writes four bytes that are in the order of memory, or as many as there is `room` for.
template <class Team>
WPL_ON_GPU void write_up_to_four(char* to, Word four, Word room) {
  if (room >= 4 && reinterpret_cast<Word>(to) % 4 == 0) {
    Team::write_four(to, static_cast<std::uint32_t>(four));
    return;
  }
  WPL_ROLLED
  for (Word k = 0; k < 4 && k < room; ++k) {
    Team::write(to + k, static_cast<char>(four >> 8 * k));
  }
}

}  // namespace warpline::device::detail
