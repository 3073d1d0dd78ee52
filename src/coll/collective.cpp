#include "coll/collective.hpp"

#include "core/await.hpp"

namespace wpl {
namespace {

std::uint64_t next_tag(Comm& comm) {
  const Comm::Pass pass(comm);
  return comm.next_collective();
}

}  // namespace

Collective::Collective(Comm& comm, Duration timeout)
    : comm_(comm),
      deadline_(timeout < Duration::zero() ? comm.context().settings().timeout : timeout),
      tag_(next_tag(comm)) {}

Collective::~Collective() {
  for (Message& message : messages_) {
    if (message.request != nullptr) {
      withdraw_and_drain(*message.request, abandoned());
      release(message);
    }
  }
  if (std::uncaught_exceptions() > exceptions_) {
    const Comm::Pass pass(comm_);
    comm_.give_up_collective(tag_);
  }
}

std::size_t Collective::start(bool is_send, int peer, Buffer buffer) {
  Message& message = messages_.emplace_back();
  const Comm::Pass pass(comm_);
  if (!is_send || !buffer.plain() ||
      !comm_.sender().try_send_now(kCollectiveSpace, peer, tag_, buffer.data, buffer.bytes)) {
    try {
      message.request = &comm_.start({.is_send = is_send,
                                      .space = kCollectiveSpace,
                                      .peer = peer,
                                      .tag = tag_,
                                      .buffer = std::move(buffer)});
    } catch (const Error& error) {
      message.outcome.failure = error;
    }
  }
  return messages_.size() - 1;
}

Collective::Outcome Collective::wait(std::size_t message) {
  Message& awaited = messages_.at(message);
  Request* request = awaited.request;
  if (request == nullptr) {
    return awaited.outcome;
  }
  bool ended = false;
  {
    const Comm::Pass pass(comm_);
    ended = spin_for(comm_, *request, true);
  }
  if (!ended && await(*request, deadline_.left())) {
    withdraw_and_drain(*request, Error(WPL_ERR_TIMEOUT, "timed out after {}, waiting for rank {}",
                                       deadline_.describe(), request->peer));
  }
  release(awaited);
  return awaited.outcome;
}

void Collective::release(Message& message) noexcept {
  const Comm::Pass pass(comm_);
  message.outcome = {message.request->result.message_bytes, message.request->failure};
  comm_.requests().release(*message.request);
  message.request = nullptr;
}

}  // namespace wpl
