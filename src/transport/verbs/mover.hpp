#pragma once

#include <memory>

#include "transport/mover.hpp"
#include "transport/registry.hpp"
#include "transport/verbs/slots.hpp"

namespace wpl::verbs {

class VerbsLink;

/// The mover that has the receiver read, or the one that has the sender write.
[[nodiscard]] std::unique_ptr<Mover> make_mover(MoverId id, VerbsLink& link, Registry& registry,
                                                const SendSlot& scrap);

}  // namespace wpl::verbs
