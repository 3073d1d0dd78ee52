// The verbs link on the test NIC: its limits, its failures and its choice over TCP.
#include <thread>

#include "core/comm.hpp"
#include "rdma/steps.hpp"

namespace suite {
namespace {

void flood(Rank& self, std::size_t count, std::size_t bytes) {
  std::vector<Payload> payloads;
  std::vector<Request> requests;
  payloads.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (self.rank() == 0) {
      requests.push_back(self.comm().isend(payloads.emplace_back(Payload::of(i, bytes)), 1, i));
    } else {
      requests.push_back(self.comm().irecv(payloads.emplace_back(bytes), 0, i));
    }
  }
  warpline::wait_all(requests);
  for (std::size_t i = 0; i < count; ++i) {
    payloads[i].expect(i);
  }
}

std::size_t transfers_posted() {
  const TestNic::Counts now = TestNic::current().counts();
  return now.reads + now.writes;
}

/// Starts a message and returns once the NIC has been given it, and holds it.
wpl_request* start_held(Rank& self, Payload& payload, Tag tag) {
  TestNic::current().hold_transfers(true);
  const std::size_t before = self.value_of(0, transfers_posted());
  wpl_request* request = nullptr;
  if (self.rank() == 0) {
    payload.fill(tag);
    request = isend(self, payload, 1, tag);
  } else {
    request = irecv(self, payload, 0, tag);
  }
  while (transfers_posted() == before) {
    self.progress_for(100us);
  }
  self.sync();
  return request;
}

/// News of a cut lane may come after later frames, and until then a transfer is streamed.
class Lanes {
 public:
  explicit Lanes(Rank& self) : self_(self) {
    expect_usable(self);
    made_ = counts(self).queue_pairs;
  }

  /// Until both ranks have made a new one.
  void await_renewal() {
    made_ += 2;
    while (TestNic::current().counts().queue_pairs < made_) {
      self_.progress_for(100us);
    }
  }

 private:
  Rank& self_;
  std::size_t made_;
};

TEST(VerbsLink, SmallSendsAreInlineAndSeldomSignalled) {
  on_test_nic({}, "", [](Rank& self) {
    expect_usable(self);
    const TestNic::Counts before = counts(self);
    flood(self, 3200, 8);
    const TestNic::Counts after = counts(self);
    EXPECT_GE(after.inline_sends - before.inline_sends, 3200);
    EXPECT_LE(after.signalled_sends - before.signalled_sends, 110);
  });
}

TEST(VerbsLink, UsesAllTheInlineRoomThatADeviceGrants) {
  on_test_nic({.max_inline = 96}, "", [](Rank& self) {
    expect_usable(self);
    const TestNic::Counts before = counts(self);
    flood(self, 100, 80);  // With their header, these have 96 bytes.
    EXPECT_GE(counts(self).inline_sends - before.inline_sends, 100);
  });
}

TEST(VerbsLink, KnowsTheSpeedOfXdr) {
  expect_in(on_test_nic({.infiniband = true, .xdr = true}, "log = info", [](Rank&) {}),
            "InfiniBand at 800 Gb/s");
}

TEST(VerbsLink, KeepsWithinASmallDevicesLimits) {
  for (const NicFeatures& features : {
           NicFeatures{.infiniband = true, .max_inline = 0},
           NicFeatures{
               .max_inline = 60, .max_message_bytes = 8192, .max_qp_wr = 16, .max_srq_wr = 5},
           NicFeatures{.max_srq_wr = 100, .max_cqe = 130},
       }) {
    for (const char* settings : {"rendezvous = get", "rendezvous = put"}) {
      on_test_nic(features, settings, [](Rank& self) {
        flood(self, 400, 8);
        flood(self, 100, 32 * kKiB);
        flood(self, 160, 40 * kKiB);
      });
    }
  }
}

TEST(VerbsLink, IsPreferredToTcpAndSaysWhyWhenItIsNot) {
  EXPECT_EQ(pass_between({}, "", "verbs/stream"), "");
  EXPECT_EQ(pass_between({}, "transport = tcp", "tcp/stream"), "");
  expect_in(pass_between({}, "nic = absent", "tcp/stream"), "not RDMA: on rank 1");
  expect_in(pass_between({.locked_limit_bytes = 64 * kKiB}, "", "tcp/stream"), "cannot register");
}

TEST(VerbsLink, WithoutTcpEveryRankLearnsWhatIsWrong) {
  const auto refusal = [](const NicFeatures& features, const char* settings_1, wpl_status status,
                          const char* words) {
    run({.layout = Layout::kThreads, .nic = &features, .transport = "verbs", .connected = false},
        [&](Rank& self) {
          expect_refusal([&] { self.reconnect(self.rank() == 1 ? settings_1 : ""); }, status,
                         {words});
        });
  };
  refusal({}, "nic = absent", WPL_ERR_UNSUPPORTED, "WARPLINE_NIC");
  refusal({}, "gid_index = 6", WPL_ERR_UNSUPPORTED, "GID");
  refusal({}, "transport = tcp", WPL_ERR_UNSUPPORTED, "does not allow verbs");
  refusal({.max_qp_wr = 8}, "", WPL_ERR_RESOURCE, "cannot serve");
}

class VerbsTransfer : public testing::TestWithParam<std::string> {
 protected:
  static void on_both_ranks(const Body& body) {
    on_test_nic({}, "rendezvous = " + GetParam(), body);
  }
  static std::string path() { return "verbs/" + GetParam(); }
};
INSTANTIATE_TEST_SUITE_P(, VerbsTransfer, testing::Values("get", "put"));

// The regions keep the keys good, so only the cutting of the lane can stop the NIC.
TEST_P(VerbsTransfer, AnAbandonedReceiveIsNeverWrittenTo) {
  on_both_ranks([](Rank& self) {
    Lanes lanes(self);
    Payload payload(kMiddling);
    const warpline::Region region = region_of(self, payload);
    wpl_request* request = start_held(self, payload, 1);
    if (self.rank() == 1) {
      expect_ok(wpl_abandon(request));
      payload.blank();
      TestNic::current().hold_transfers(false);
      expect_arrival(self, 0, 1, 1, kMiddling);
      payload.expect_blank();
    } else {
      expect_ok(await(request));
    }
    lanes.await_renewal();
    pass(self, payload, path());
  });
}

TEST_P(VerbsTransfer, AnAbandonedSendIsNeverReadFrom) {
  on_both_ranks([](Rank& self) {
    Lanes lanes(self);
    Payload payload(kMiddling);
    const warpline::Region region = region_of(self, payload);
    wpl_request* request = start_held(self, payload, 1);
    if (self.rank() == 0) {
      expect_ok(wpl_abandon(request));
      payload.fill(2);
      TestNic::current().hold_transfers(false);
      std::this_thread::sleep_for(20ms);
      self.comm().send(Payload::of(3, 8), 1, 1);
    } else {
      Completion completion;
      expect_ok(await(request, &completion));
      expect_message(completion, 0, 1, 8);
      payload.expect_part(3, 8);
    }
    lanes.await_renewal();
    pass(self, payload, path());
  });
}

TEST_P(VerbsTransfer, ANeighbourOfAnAbandonedOneIsStreamed) {
  on_both_ranks([](Rank& self) {
    Payload abandoned(kMiddling);
    Payload neighbour(kMiddling);
    wpl_request* first = start_held(self, abandoned, 1);
    wpl_request* second = start_held(self, neighbour, 2);
    expect_ok(wpl_abandon(first));
    Completion completion;
    expect_ok(await(second, &completion));
    EXPECT_STREQ(completion.path, "verbs/stream");
    neighbour.expect(2);
  });
}

TEST_P(VerbsTransfer, OneThatFailsIsStreamedAndTheNextIsNot) {
  on_both_ranks([](Rank& self) {
    Lanes lanes(self);
    for (const ibv_wc_status status : {IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_PROT_ERR}) {
      if (self.rank() == 0) {
        TestNic::current().fail_next_transfer(status);
      }
      Payload payload(kMiddling);
      pass(self, payload, "verbs/stream");
      lanes.await_renewal();
      pass(self, payload, path());
    }
  });
}

TEST_P(VerbsTransfer, OnesThatKeepFailingAreNoLongerTried) {
  on_both_ranks([](Rank& self) {
    Lanes lanes(self);
    Payload payload(kMiddling);
    for (int round = 0; round < 3; ++round) {
      if (self.rank() == 0) {
        TestNic::current().fail_next_transfer(IBV_WC_REM_OP_ERR);
      }
      pass(self, payload, "verbs/stream");
      lanes.await_renewal();
    }
    const std::size_t before = self.value_of(0, transfers_posted());
    pass(self, payload, "verbs/stream");
    EXPECT_EQ(transfers_posted(), before);
  });
}

TEST_P(VerbsTransfer, AFatalEventEndsEveryWait) {
  on_both_ranks([](Rank& self) {
    Payload payload(kMiddling);
    wpl_request* request = start_held(self, payload, 1);
    if (self.rank() == 0) {
      TestNic::current().fail_device();
    }
    // Each hears it from its own NIC or from its peer, whichever is first.
    const wpl_status status = await(request);
    EXPECT_TRUE(status == WPL_ERR_DEVICE || status == WPL_ERR_PEER_LOST) << status;
    expect_in(wpl_last_error(), "test_nic0:1 reports");
  });
}

TEST(VerbsLink, APortThatStaysDownIsNamed) {
  const std::string log = on_test_nic({}, "network_timeout = 100ms; log = warn", [](Rank& self) {
    expect_usable(self);
    self.sync();
    TestNic::current().set_link_up(false);
    expect_status(send(self, Payload(kLong), self.peer(), 0), WPL_ERR_PEER_LOST,
                  {"port test_nic0:1 is down"});
  });
  expect_in(log, "test_nic0:1 reports");
}

TEST(VerbsLink, DestroyingSaysThatTheLastMessagesWereLost) {
  on_test_nic({}, "network_timeout = 400ms", [](Rank& self) {
    const std::string id = self.agree_on_id();
    const wpl_comm_options options{sizeof options, 0,       self.rank(), 2,
                                   id.c_str(),     nullptr, nullptr,     0};
    wpl_comm* comm = nullptr;
    expect_ok(wpl_comm_create(self.context()->handle(), &options, &comm));
    expect_ok(wpl_barrier(comm, WPL_DEFAULT_TIMEOUT));
    self.sync();
    if (self.rank() == 0) {
      TestNic::current().set_link_up(false);
      expect_ok(wpl_send(comm, nullptr, 0, 1, 0, nullptr));
      expect_status(wpl_comm_destroy(std::exchange(comm, nullptr)), WPL_ERR_PEER_LOST,
                    {"last messages", "is down"});
    }
    self.sync();
    std::ignore = wpl_comm_destroy(comm);
  });
}

// More than the receive queue holds, and fewer than it and the send queue hold together.
TEST(VerbsLink, ASenderMayLeaveWhileItsReceiverIsBusy) {
  on_test_nic({.max_srq_wr = 64}, "network_timeout = 4s", [](Rank& self) {
    constexpr std::uint64_t kMessages = 200;
    expect_usable(self);
    self.sync();
    for (std::uint64_t i = 0; i < kMessages && self.rank() == 0; ++i) {
      self.comm().send(Payload::of(i, 8), 1);
    }
    if (self.rank() == 0) {
      self.close();
    }
    self.sync();
    for (std::uint64_t i = 0; i < kMessages && self.rank() == 1; ++i) {
      expect_arrival(self, 0, 0, i, 8);
    }
  });
}

TEST(VerbsLink, ABadDescriptionCutsOffItsSender) {
  on_test_nic({}, "rendezvous = put", [](Rank& self) {
    expect_usable(self);
    self.sync();
    Payload payload(kMiddling);
    if (self.rank() == 0) {
      expect_status(send(self, payload, 1, 5), WPL_ERR_PROTOCOL, {"rank 1 sent", "fewer bytes"});
      return;
    }
    self.comm().probe(0, 5);
    auto& comm = *reinterpret_cast<wpl::Comm*>(self.handle());
    const wpl::Comm::Lock comm_lock(comm);
    const std::array<std::uint64_t, 5> accept{1, kMiddling, 4096, 10, 0};
    EXPECT_TRUE(comm.peer(0).link->try_send(0, wpl::kCts, comm.probe(0, 5)->rts->id,
                                            reinterpret_cast<const std::byte*>(accept.data()),
                                            sizeof accept));
  });
}

}  // namespace
}  // namespace suite
