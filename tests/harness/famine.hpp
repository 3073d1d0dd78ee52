// Makes `operator new` fail on cue, on every thread of the process.
#pragma once

namespace suite {

class Famine {
 public:
  /// Lets `spared` allocations pass. Then the next one fails, and all later ones if it `lasts`.
  Famine(long spared, bool lasts);
  Famine(const Famine&) = delete;
  Famine& operator=(const Famine&) = delete;
  ~Famine();

  /// Whether the latest one made an allocation fail.
  [[nodiscard]] static bool has_struck();
};

}  // namespace suite
