// How the two ends of a channel find each other and agree on a path. kWireVersion covers it.
//
// 1. Each end sends a Hello, with its id, its shared ranges, its QP's address, and the obstacle to
//    each path. The Hello's tag is a hash of the channel's tag and the end's direction, so ends
//    with equal tags pair in the order of their making.
// 2. On the other's Hello, an end maps the memory or connects the QP. It then sends a HelloAck,
//    which says whether that worked. From here on the other end may write its mailbox.
// 3. With both Hellos and both acks, the ends choose alike: mapped, else mlx5, else messages.
//
// An end that gives up before step 2 sends an empty ack. Otherwise the other end would pair with
// that stale Hello; now it waits for the next one.
#pragma once

#include <functional>
#include <span>

#include "gpu/channel/mlx5_channel.hpp"

namespace wpl {

// Tags in the channel space. Those between the first two are the ids of receiving ends.
/// This one is for the workspaces of collectives on streams.
inline constexpr std::uint64_t kWorkspaceTag = 0;
inline constexpr std::uint64_t kHostWorkspaceTag = (std::uint64_t{1} << 62) - 1;
/// A close notice has the id of the end whose other end has closed.
inline constexpr std::uint64_t kCloseNoticeTag = std::uint64_t{1} << 62;
inline constexpr std::uint64_t kHelloAckTags = kCloseNoticeTag;  ///< Plus its sender's id.
inline constexpr std::uint64_t kHelloTags = std::uint64_t{1} << 63;

using ChannelSlot = std::unique_ptr<Channel>;

/// Sends an empty message in the channel space without waiting. It is called with the comm lock.
using SendEmpty = std::function<void(int peer, std::uint64_t tag)>;

/// Makes an end, which must go through pair_up() before it is used. The caller holds no comm lock.
[[nodiscard]] ChannelSlot make_channel(Comm& comm, std::uint64_t id,
                                       const wpl_channel_options& options);

/// Pairs all the ends at once, so that their order does not matter, and replaces each with one of
/// the chosen class. Returns those that use a NIC. The caller holds no comm lock.
[[nodiscard]] std::vector<Mlx5Channel*> pair_up(Comm& comm, std::span<ChannelSlot* const> slots,
                                                Duration timeout, const SendEmpty& send_empty);

}  // namespace wpl
