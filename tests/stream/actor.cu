#include "stream/actor.hpp"

extern "C" __global__ void act_thread(const suite::Act act) {
  suite::perform(warpline::device::Thread(), act, blockIdx.x);
}

extern "C" __global__ void act_warp(const suite::Act act) {
  suite::perform(warpline::device::Warp(), act, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(128) act_block(const suite::Act act) {
  suite::perform(warpline::device::Block(), act, blockIdx.x);
}
