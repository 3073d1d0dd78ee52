// A GPU in trouble fails the operations that need it, and the comm lives on.
#include "doubles/test_accelerator.hpp"
#include "harness/routes.hpp"

namespace suite {
namespace {

TEST(FaultGpu, AHandleThatCannotBeOpenedMeansStaging) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    TestAccelerator::current().refuse_open(true);
    for (const Protocol protocol : {Protocol::kAuto, Protocol::kDirect}) {
      for (const std::size_t bytes : {std::size_t{8}, 3 * kMiB}) {
        if (self.rank() == 0) {
          self.comm().send(Payload::of(1, bytes, Kind::kDouble), 1, 0, {.protocol = protocol});
        } else {
          EXPECT_EQ(expect_arrival(self, 0, 0, 1, bytes, Kind::kDouble), "shm/staged");
        }
      }
    }
  });
}

/// A send that fails delivers nothing, so the receive is cancelled then. A receive that fails must
/// end the send by itself.
wpl_status attempt(Rank& self, const Route& route) {
  if (self.rank() == 0) {
    self.await_signal(1);
    const wpl_status status = send(self, route.source(1), 1, 0, route.options());
    if (status != WPL_OK) {
      self.signal(1);
    }
    return status;
  }
  Payload in = route.destination();
  wpl_request* request = irecv(self, in, 0, 0);
  self.signal(0);
  wpl_status status = WPL_ERR_TIMEOUT;
  while ((status = wpl_wait(&request, us(1ms), nullptr)) == WPL_ERR_TIMEOUT) {
    if (self.take_signal(0)) {
      self.progress_for(0us);
      expect_ok(wpl_cancel(request));
    }
  }
  if (status == WPL_OK) {
    in.expect(1);
  }
  return status;
}

/// Runs every route with `trouble` on one side and then on the other.
void trouble_on_every_route(const std::function<void(TestAccelerator&)>& trouble,
                            wpl_status failure, std::string_view words) {
  for (const Route& route : routes(Gpu::kDouble)) {
    for (const int troubled : {0, 1}) {
      SCOPED_TRACE(fmt::format("{}, trouble on rank {}", route.name, troubled));
      run({.gpu = Gpu::kDouble, .settings = route.settings}, [&](Rank& self) {
        if (self.rank() == troubled) {
          trouble(TestAccelerator::current());
        }
        const wpl_status status = attempt(self, route);
        if (self.rank() == troubled && status != WPL_OK) {
          expect_status(status, failure, {words});
        }
        expect_usable(self);
      });
    }
  }
}

TEST(FaultGpu, FailsInMidCopy) {
  trouble_on_every_route([](TestAccelerator& gpu) { gpu.fail_gpu_at_next_batch(); }, WPL_ERR_DEVICE,
                         "the test GPU has failed");
}

TEST(FaultGpu, RunsOutOfPinnedMemory) {
  trouble_on_every_route([](TestAccelerator& gpu) { gpu.refuse_pinned(true); }, WPL_ERR_RESOURCE,
                         "no pinned memory left");
}

}  // namespace
}  // namespace suite
