#include "selftest/rank.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <warpline/collectives.hpp>

#include "bench/quantities.hpp"
#include "bench/work/host_arena.hpp"
#include "doctor/text.hpp"
#include "run/report.hpp"
#include "selftest/gpu.hpp"
#include "selftest/results.hpp"
#include "selftest/transfers.hpp"

namespace warpline::selftest {
namespace {

constexpr int kFailedStatus = 1;

// The second is for the comm that gathers the results, which must outwait the first and CUDA's
// start.
constexpr const char* kTransferTimeout = "timeout = 20s";
constexpr const char* kGatheringTimeout = "timeout = 5min";

class HostPlace final : public Place {
 public:
  void upload(Bytes to, const void* from) override { std::memcpy(to.data(), from, to.size()); }
  void download(void* to, Bytes from) override { std::memcpy(to, from.data(), from.size()); }

 private:
  [[nodiscard]] std::byte* data() const override { return arena_.data(); }

  bench::HostArena arena_{kBytes};
};

/// Settings that bring some paths into use.
struct Setup {
  const char* name;
  std::string settings;
  bool is_rdma = false;
  unsigned only = 0;  ///< Its transfers have all these traits.
};

/// One rank's part of a result.
struct Account {
  Verdict verdict = Verdict::kPassed;
  bool is_echo = false;  ///< It failed only because another rank did.
  std::array<char, 128> paths{};
  std::array<char, 512> note{};
};

Account account_of(Verdict verdict, const std::string& note, bool is_echo = false) {
  Account account{verdict, is_echo || note.empty()};
  note.copy(account.note.data(), account.note.size() - 1);
  return account;
}

Account account_of(const std::exception& error) {
  const auto* const own = dynamic_cast<const Error*>(&error);
  return account_of(Verdict::kFailed, error.what(),
                    own != nullptr && own->status() == WPL_ERR_PEER_LOST);
}

class Tester {
 public:
  Tester(const Arguments& arguments, const Context& context, Comm& world)
      : arguments_(arguments), context_(context), world_(world) {}

  /// False if a transfer failed.
  bool run() {
    print(arguments_.json ? "" : table_heading());
    find_gpu();
    const unsigned only = arguments_.quick ? unsigned{kUsual} : 0;
    run_setup({kDefaultSetup, "", false, only});
    if (arguments_.quick) {
      run_network(kNetworkSetup, {"verbs", "ofi", "tcp"}, {"", "", false, only});
    } else {
      run_network("tcp", {"tcp"}, {});
      if (run_network("verbs", {"verbs"}, {"", "mlx5 = off", true})) {
        run_network("verbs, put", {"verbs"}, {"", "mlx5 = off; rendezvous = put", true});
        run_network("mlx5", {"verbs"}, {"", "mlx5 = on", true, kOnGpu | kChannel});
        run_network("mlx5, cpu", {"verbs"}, {"", "mlx5 = cpu", true, kOnGpu | kChannel});
      }
      if (run_network("ofi", {"ofi"}, {"", "", true})) {
        run_network("ofi, put", {"ofi"}, {"", "rendezvous = put", true});
      }
    }
    print(arguments_.json ? "" : summary(results_));
    return std::none_of(results_.begin(), results_.end(),
                        [](const Result& result) { return result.verdict == Verdict::kFailed; });
  }

 private:
  void print(const std::string& text) const {
    if (world_.rank() == 0) {
      tool::print(text);
    }
  }

  /// A collective. The note is that of the first rank with the worst verdict and a cause of its
  /// own.
  Result gather(const std::string& setup, const std::string& transfer, const Account& own) {
    std::vector<Account> all(static_cast<std::size_t>(world_.size()));
    world_.run(
        allgather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all))));
    const auto worst = std::max_element(all.begin(), all.end(), [](const auto& a, const auto& b) {
      return std::pair(a.verdict, !a.is_echo) < std::pair(b.verdict, !b.is_echo);
    });
    Result result{setup, transfer, worst->verdict, {}, worst->note.data()};
    if (result.verdict == Verdict::kFailed) {
      result.note = fmt::format("rank {}: {}", worst - all.begin(), result.note);
    }
    for (std::size_t rank = 0; rank < all.size() && result.verdict == Verdict::kPassed; ++rank) {
      const std::vector<std::string> paths = tool::split(all[rank].paths.data(), ", ");
      result.paths.insert(paths.begin(), paths.end());
    }
    return result;
  }

  void record(const Result& result) {
    print(arguments_.json ? json_line(result) : table_line(result));
    results_.push_back(result);
  }

  /// A collective, for what transfers need. Records only that it is missing.
  bool all_have(const std::string& setup, const std::string& needed_by, const Account& own) {
    const Result result = gather(setup, needed_by, own);
    if (result.verdict != Verdict::kPassed) {
      record(result);
    }
    return result.verdict == Verdict::kPassed;
  }

  void find_gpu() {
    Account own;
    try {
      std::string why_not;
      gpu_ = open_gpu(world_.rank(), why_not);
      own = gpu_ ? own : account_of(Verdict::kSkipped, why_not);
    } catch (const std::exception& error) {
      own = account_of(error);
    }
    has_gpus_ = all_have("all", "GPU memory", own);
  }

  /// Those of `wanted` that the user's WARPLINE_TRANSPORT allows.
  [[nodiscard]] std::vector<std::string> allowed(std::vector<std::string> wanted) const {
    for (const Setting& setting : context_.settings()) {
      if (std::string_view(setting.name) == "WARPLINE_TRANSPORT") {
        const std::vector<std::string> named = tool::split(bench::folded(setting.value), ", ");
        std::erase_if(wanted, [&](const std::string& transport) {
          return std::count(named.begin(), named.end(), transport) == 0 &&
                 std::count(named.begin(), named.end(), "auto") == 0;
        });
      }
    }
    return wanted;
  }

  bool run_network(const char* name, const std::vector<std::string>& wanted, Setup setup) {
    const std::vector<std::string> transports = allowed(wanted);
    const Account refusal = account_of(Verdict::kSkipped, "WARPLINE_TRANSPORT does not allow it");
    setup.name = name;
    setup.settings += "; transport = " + tool::join(transports);
    return all_have(name, kWholeSetup, transports.empty() ? refusal : Account{}) &&
           run_setup(setup);
  }

  [[nodiscard]] std::vector<Transfer> transfers_of(const Setup& setup) const {
    std::vector<Transfer> chosen;
    const unsigned barred = (has_gpus_ ? 0U : kOnGpu) | (setup.is_rdma ? 0U : kRdmaOnly);
    for (const std::span<const Transfer> list :
         {host_started_transfers(), gpu_started_transfers()}) {
      std::copy_if(list.begin(), list.end(), std::back_inserter(chosen), [&](const Transfer& each) {
        return (each.traits & setup.only) == setup.only && (each.traits & barred) == 0;
      });
    }
    return chosen;
  }

  bool connect(const Setup& setup, const Context& context, std::optional<Comm>& comm) {
    Account own;
    try {
      comm = Comm::world({&context});
    } catch (const Error& error) {
      own = error.status() == WPL_ERR_UNSUPPORTED ? account_of(Verdict::kSkipped, error.what())
                                                  : account_of(error);
    }
    return all_have(setup.name, kWholeSetup, own);
  }

  /// False if it has no comm. A failure spoils one, so the next transfer gets a new one.
  bool run_setup(const Setup& setup) {
    const Context context(fmt::format("{}; {}", kTransferTimeout, setup.settings));
    std::optional<Comm> comm;
    for (const Transfer& transfer : transfers_of(setup)) {
      if (!comm && !connect(setup, context, comm)) {
        return false;
      }
      record(gather(setup.name, transfer.name, attempt(context, *comm, transfer)));
      if (results_.back().verdict == Verdict::kFailed) {
        comm->abort();
        comm.reset();
      }
    }
    return true;
  }

  Account attempt(const Context& context, Comm& comm, const Transfer& transfer) {
    const auto place = [&](Trait on_gpu) -> Place& {
      return (transfer.traits & on_gpu) != 0 ? *gpu_ : host_;
    };
    Trial trial(context, comm, transfer, place(kFromGpu), place(kToGpu), results_.size());
    try {
      transfer.run(trial);
    } catch (const Skipped& skipped) {
      return account_of(Verdict::kSkipped, skipped.why);
    } catch (const std::exception& error) {
      comm.abort(error.what());
      return account_of(error);
    }
    Account account = account_of(Verdict::kPassed, trial.remarks());
    tool::join(trial.paths()).copy(account.paths.data(), account.paths.size() - 1);
    return account;
  }

  const Arguments& arguments_;
  const Context& context_;
  Comm& world_;
  HostPlace host_;
  std::unique_ptr<Place> gpu_;
  bool has_gpus_ = false;  ///< On every rank.
  std::vector<Result> results_;
};

}  // namespace

int run_rank(const Arguments& arguments, std::optional<int> ranks) {
  const Context context(kGatheringTimeout);
  Comm world = Comm::world({&context});
  if (world.size() < 2) {
    throw std::runtime_error("a selftest needs at least 2 ranks, and this job has 1");
  }
  if (ranks.value_or(world.size()) != world.size()) {
    throw std::runtime_error(
        fmt::format("--ranks is {}, but this job has {} ranks", *ranks, world.size()));
  }
  try {
    const bool passed = Tester(arguments, context, world).run();
    world.barrier();
    return passed || world.rank() != 0 ? 0 : kFailedStatus;
  } catch (const std::exception& error) {
    tool::report("rank {}: {}", world.rank(), error.what());
    return kFailedStatus;
  }
}

}  // namespace warpline::selftest
