// Contexts and comms.
#include "api/boundary.hpp"
#include "base/trace.hpp"
#include "bootstrap/relay.hpp"
#include "bootstrap/relayed_id.hpp"
#include "core/exit.hpp"

namespace wpl {
namespace {

std::string make_id(wpl_context* context, std::uint64_t flags) {
  if ((flags & WPL_ID_RELAYED) != 0) {
    return relayed_id_text(start_relay(shared(context)->settings()));
  }
  return flags != 0 ? CommId::create_listening(shared(context)->settings()).text()
                    : CommId::create().text();
}

std::unique_ptr<Bootstrap> choose_bootstrap(const wpl_comm_options& options,
                                            const Settings& settings, const Deadline& deadline) {
  if (options.id != nullptr && options.allgather != nullptr) {
    throw Error(WPL_ERR_INVALID, "the options give both `id` and `allgather`");
  }
  if (options.id != nullptr && is_relayed_id(options.id)) {
    return bootstrap_from_relay(parse_relayed_id(options.id), options.rank, options.size, settings);
  }
  if (options.id != nullptr) {
    return bootstrap_from_id(CommId::parse(options.id), options.rank, options.size);
  }
  if (options.allgather != nullptr) {
    return bootstrap_from_allgather(options.allgather, options.allgather_user, options.rank,
                                    options.size);
  }
  if (options.rank != 0 || options.size != 0) {
    throw Error(WPL_ERR_INVALID, "the options give a rank and size, but no `id` or `allgather`");
  }
  return bootstrap_from_environment(settings, deadline);
}

wpl_status close_comm(wpl_comm* handle, const char* reason, std::uint64_t flags) noexcept {
  return guarded("destroy a comm", [&] {
    check_flags(flags, WPL_CLOSE_UNCHECKED);
    if (handle == nullptr || unwrap(handle)->is_inherited()) {
      return;
    }
    const TraceRange range("destroy a comm");
    const std::shared_ptr<Context> context = unwrap(handle)->shared_context();
    const NonBlockingAccelerator::ClosingScope closing;
    const std::unique_ptr<Comm> comm(unwrap(handle));
    try {
      comm->close(reason != nullptr ? reason : "");
    } catch (const Error& failure) {
      if (flags != 0) {
        report_unchecked(comm->rank(), failure);
      }
      throw;
    }
  });
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_context_create(const wpl_context_options* options, wpl_context** context) {
  return guarded("create a context", [&] {
    required(context, "context") = nullptr;
    const char* settings = checked_options(options).settings;
    *context =
        new wpl_context{std::make_shared<Context>(settings != nullptr ? settings : ""), ::getpid()};
  });
}

void wpl_context_destroy(wpl_context* context) {
  if (context != nullptr && context->process == ::getpid()) {
    delete context;
  }
}

wpl_status wpl_comm_id_create(wpl_context* context, uint64_t flags, wpl_comm_id* id) {
  return guarded("create a comm id", [&] {
    required(id, "id") = {};
    check_flags(flags, WPL_ID_NETWORK | WPL_ID_RELAYED);
    make_id(context, flags).copy(id->text, sizeof id->text - 1);
  });
}

wpl_status wpl_comm_create(wpl_context* context, const wpl_comm_options* options, wpl_comm** comm) {
  return guarded("create a comm", [&] {
    required(comm, "comm") = nullptr;
    const wpl_comm_options how = checked_options(options);
    check_flags(how.flags, WPL_COMM_THREAD_SAFE | WPL_COMM_HOLD_ON_FAILURE);
    const Duration timeout = checked_option_timeout(how.timeout_us);
    std::shared_ptr<Context> owner = shared(context);
    const TraceRange range("create a comm");
    const Deadline deadline(timeout.count() < 0 ? owner->settings().start_timeout : timeout);
    const std::unique_ptr<Bootstrap> bootstrap = choose_bootstrap(how, owner->settings(), deadline);
    *comm =
        reinterpret_cast<wpl_comm*>(new Comm(std::move(owner), *bootstrap, how.flags, deadline));
  });
}

wpl_status wpl_comm_destroy(wpl_comm* comm) { return close_comm(comm, nullptr, 0); }

wpl_status wpl_comm_close(wpl_comm* comm, const char* reason, uint64_t flags) {
  return close_comm(comm, reason, flags);
}

wpl_status wpl_comm_leave(wpl_comm* comm) {
  return guarded("leave a comm", [&] {
    if (Comm& left = required(unwrap(comm), "comm"); !left.is_inherited()) {
      left.leave();
    }
  });
}

wpl_status wpl_comm_abort(wpl_comm* comm, const char* reason) {
  return guarded("abort",
                 [&] { required(unwrap(comm), "comm").abort(reason != nullptr ? reason : ""); });
}

wpl_status wpl_comm_check_peers(wpl_comm* comm, wpl_departure* departure) {
  return guarded("check the peers", [&] {
    required(departure, "departure") = WPL_DEPARTURE_ORDERLY;
    Comm& checked = required(unwrap(comm), "comm");
    const Comm::QuietLock comm_lock(checked);
    checked.check_not_aborted();
    const Protocols::WorstLoss worst = checked.worst_loss();
    *departure = worst.departure;
    if (worst.departure != WPL_DEPARTURE_ORDERLY) {
      throw Error(*checked.peer(worst.peer).loss);
    }
  });
}

int wpl_comm_rank(const wpl_comm* comm) {
  return comm != nullptr ? reinterpret_cast<const Comm*>(comm)->rank() : -1;
}

int wpl_comm_size(const wpl_comm* comm) {
  return comm != nullptr ? reinterpret_cast<const Comm*>(comm)->size() : -1;
}
