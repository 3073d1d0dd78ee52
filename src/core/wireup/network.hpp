#pragma once

#include "core/comm_state.hpp"
#include "core/context.hpp"
#include "core/links.hpp"
#include "core/wireup/peer_info.hpp"

namespace wpl {

/// Connects the ranks that do not share memory, collectively: each pair by RDMA if that joins it,
/// and otherwise by TCP. It sets `links.network`, the remote peers' `link` and `why_no_rdma`, and
/// the NIC's movers.
void connect_network(Context& context, Bootstrap& bootstrap, const PeerInfos& infos,
                     const Deadline& deadline, CommState& state, Links& links,
                     Link::Listener& listener);

}  // namespace wpl
