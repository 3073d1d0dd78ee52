#include "transport/verbs/nic.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <bit>

#include "transport/verbs/fork_support.hpp"
#include "transport/verbs/link.hpp"
#include "transport/verbs/region_set.hpp"

#ifdef WARPLINE_HAS_MLX5
#include "transport/verbs/mlx5/queue.hpp"
#endif

namespace wpl::verbs {
namespace {

class VerbsNic final : public Nic, private Registrar {
 public:
  VerbsNic(const Settings& settings, Accelerator* accelerator, std::optional<Error> why_no_pinning)
      : settings_(settings),
        why_no_pinning_(std::move(why_no_pinning)),
        domains_(settings, accelerator),
        name_(domains_[domains_.nearest().front()].port.name),
        mr_cache_(*this, accelerator) {
    if (why_no_pinning_) {
      Log(settings.log).warn("host memory will be streamed: {}", why_no_pinning_->what());
    }
#ifdef WARPLINE_HAS_MLX5
    for (std::size_t port = 0; port < domains_.size(); ++port) {
      doorbells_.emplace_back(domains_[port], accelerator);
    }
#endif
  }

  [[nodiscard]] const char* name() const noexcept override { return name_.c_str(); }

  [[nodiscard]] Transport transport() const noexcept override { return kVerbs; }

  std::unique_ptr<NicRegion> add_region(const RegionRequest& request) override {
    return mr_cache_.add_region(request);
  }

  std::unique_ptr<NicRegion> add_address_space() override { return mr_cache_.add_address_space(); }

  std::unique_ptr<NicLink> make_link(int rank, int size, bool /*on_one_host*/,
                                     AsyncTaskRunner& async_tasks,
                                     Link::Listener& listener) override {
    return std::make_unique<VerbsLink>(domains_, mr_cache_, settings_, rank, size, async_tasks,
                                       listener);
  }

  std::unique_ptr<WorkQueue> make_work_queue([[maybe_unused]] std::span<std::byte> memory,
                                             [[maybe_unused]] std::uint32_t depth) override {
#ifdef WARPLINE_HAS_MLX5
    const std::size_t port = domains_.nearest().front();
    return mlx5::make_queue(domains_[port], settings_, *mr_cache_.accelerator(), doorbells_[port],
                            memory, depth);
#else
    throw Error(WPL_ERR_UNSUPPORTED, "this Warpline was built without mlx5dv.h");
#endif
  }

 private:
  /// The nearest ports that a link uses or, if there is none yet, the very nearest.
  [[nodiscard]] PortSet likely_ports() {
    const std::vector<std::size_t>& nearest = domains_.nearest();
    PortSet ports = 0;
    for (const std::size_t port : nearest) {
      ports |= domains_.in_use() & PortSet{1} << port;
    }
    return ports != 0 ? ports : PortSet{1} << nearest.front();
  }

  /// Registers memory on the first of `ports` with `make`, and on the rest as far as they take it.
  /// A port that refuses and is down, as that of a failed device is, yields to the next.
  template <class Make>
  Pin pin_on(PortSet ports, MemorySource source, Make make) {
    ports = ports != 0 ? ports : likely_ports();
    std::size_t first = 0;
    RegionPin pin;
    while (!pin) {
      first = static_cast<std::size_t>(std::countr_zero(ports));
      try {
        pin = make(domains_[first]);
      } catch (const Error&) {
        ports &= ports - 1;
        if (ports == 0 || domains_[first].is_active()) {
          throw;
        }
      }
    }
    auto made = std::make_shared<RegionSet>(domains_, first, std::move(pin), std::move(source));
    made->extend_to(ports);
    return made;
  }

  // The link's own bounce buffers are not registered here. No child inherits them, so they are
  // safe.
  Pin pin_host(std::span<std::byte> range, unsigned uses, PortSet ports) override {
    if (why_no_pinning_) {
      throw Error(*why_no_pinning_);
    }
    return pin_on(ports, {},
                  [&](const Domain& domain) { return register_pinned(domain, range, uses); });
  }
  Pin pin_on_demand(std::span<std::byte> range, unsigned uses) override {
    return pin_on({}, {},
                  [&](const Domain& domain) { return register_on_demand(domain, range, uses); });
  }
  Pin pin_address_space() override { return pin_on({}, {}, register_address_space); }
  Pin pin_dma_buf(const Piece& piece, unsigned uses, RegionRequest::DmaBuf dma_buf) override {
    MemorySource source;
    if (domains_.size() > 1) {  // The caller may close its descriptor before another port needs it.
      source.dma_buf =
          Fd::checked(::fcntl(dma_buf.fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "keep a dma-buf");
      source.dma_buf_offset = dma_buf.offset;
    }
    return pin_on({}, std::move(source), [&](const Domain& domain) {
      return register_dma_buf(domain, piece, uses, dma_buf);
    });
  }
  Pin pin_gpu(const Piece& piece, unsigned uses, PortSet ports) override {
    Accelerator* const accelerator = mr_cache_.accelerator();
    return pin_on(ports, {accelerator, piece.allocation.device, {}, 0}, [&](const Domain& domain) {
      return register_gpu(domain, *accelerator, piece, uses);
    });
  }

  const Settings& settings_;
  const std::optional<Error> why_no_pinning_;
  Domains domains_;
  const std::string name_;
  RegistrationCache mr_cache_;
#ifdef WARPLINE_HAS_MLX5
  std::deque<mlx5::Doorbell> doorbells_;  ///< There is one for each port.
#endif
};

}  // namespace

std::unique_ptr<Nic> open_nic(const Settings& settings, Accelerator* accelerator) {
  return std::make_unique<VerbsNic>(settings, accelerator, start_fork_support());
}

}  // namespace wpl::verbs
