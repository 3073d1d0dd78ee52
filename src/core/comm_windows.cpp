// The members of Comm that serve one-sided communication (RMA).
#include "core/comm.hpp"
#include "core/progress/queue.hpp"
#include "core/rma/region.hpp"

namespace wpl {

RegionKey Comm::expose(Region& region) {
  if (&region.context() != context_.get()) {
    throw Error(WPL_ERR_INVALID, "the region and the comm belong to different contexts");
  }
  const std::shared_ptr<ExportedRegion> exported_region = region.expose();
  const Lock comm_lock(*this);
  protocols_.rma_target.add(exported_region);
  progress_flags.serves_peers = true;
  progress_flags.watch();
  RegionKey key = exported_region->key();
  key.comm = state().identity;
  key.rank = rank();
  return key;
}

Window& Comm::add_window(int first_rank, std::span<const RegionKey> keys) {
  // The driver refuses new memory at an old mapping's address, so finish any unmapping first.
  if (std::ranges::any_of(keys, [](const RegionKey& key) { return key.on_gpu != 0; }) &&
      context_->accelerator() != nullptr) {
    context_->accelerator()->release_all_if_due();
  }
  auto window = std::make_unique<Window>(*this, state(), first_rank, keys);
  const Lock comm_lock(*this);
  check_not_aborted();
  return rma_engine().add(std::move(window));
}

Request* Comm::start(RmaParams& params, Queue* queue, void* cookie, bool detached) {
  assert_locked();
  if (queue != nullptr) {
    join_queue(*queue);
  }
  RmaRoute route = rma_engine().try_now(params);
  const bool done = route.kind == RmaRoute::Kind::kOnHost && !params.change;
  if (done && queue == nullptr) {
    state().peer(params.peer).counters.count_mapped_access(params.verb != Verb::kGet, route.bytes);
    return nullptr;
  }
  Request& request = state().requests.create(false, kUserSpace, params.peer, 0);
  request.simple = false;
  request.other_verb = params.verb;
  request.result.cookie = cookie;
  request.detached = detached;
  request.set_stage(Stage::kReceiving);  // An abort can end a request in this stage.
  or_abort([&] {
    if (queue != nullptr) {
      queue->expect();
      request.queue = queue;
    }
    rma_engine().start(params, std::move(route), request);
    if (state().has_work) {  // The caller may compute next, and expects it to be under way.
      progress(reach_for(params.peer));
    }
  });
  return detached ? nullptr : &request;
}

}  // namespace wpl
