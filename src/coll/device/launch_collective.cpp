#include "coll/device/launch_collective.hpp"

#include "coll/device/short_kernel.hpp"

namespace wpl {

void launch_collective(Launcher& launcher, Stream stream, const CollectiveLaunch& launch,
                       unsigned blocks) {
  if (launch.plan.signature == 0 || launch.plan.own == nullptr ||
      launch.plan.algorithm == DeviceAlgorithm::kPipelined || blocks < launch.plan.lanes) {
    launcher.launch(stream, launch, blocks);
  } else if (launch.plan.algorithm == DeviceAlgorithm::kLl) {
    launcher.launch(stream, LlCollectiveLaunch{launch}, blocks);
  } else {
    launcher.launch(stream, ShortCollectiveLaunch{launch}, blocks);
  }
}

}  // namespace wpl
