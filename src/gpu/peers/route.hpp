#pragma once

namespace wpl {

/// What becomes of a matchable message that has come to the proxy.
enum class Route {
  kProxy,  ///< The proxy starts it.
  kGate,   ///< Its gate is open now, so it is to try again there.
  kLater,  ///< The gate is opening or closing.
};

}  // namespace wpl
