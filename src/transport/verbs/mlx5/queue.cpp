#include "transport/verbs/mlx5/queue.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "sys/cpu.hpp"
#include "transport/verbs/mlx5/api.hpp"
#include "transport/verbs/queue_pair.hpp"
#include "transport/verbs/registration.hpp"

namespace wpl::verbs::mlx5 {
namespace {

namespace format = warpline::device::detail;
using format::Word;

static_assert(format::kWqebbSegments * sizeof(format::Segment) == MLX5_SEND_WQE_BB);

/// Gives libmlx5 the memory for the SQ, the CQ and their doorbell records. Its own would have to be
/// registered with the GPU and unregistered again, which waits for the GPU, and would share pages
/// with other queues.
class Arena {
 public:
  explicit Arena(std::span<std::byte> memory) : whole_(memory), left_bytes_(memory.size()) {
    std::ranges::fill(memory, std::byte{0});
  }

  [[nodiscard]] Owned<ibv_pd> open_domain(const Domain& domain, ibv_td* thread_domain) {
    ibv_parent_domain_init_attr attributes{};
    attributes.pd = domain.pd();
    attributes.td = thread_domain;
    attributes.comp_mask =
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    attributes.alloc = [](ibv_pd*, void* arena, std::size_t bytes, std::size_t alignment,
                          std::uint64_t) {
      return static_cast<Arena*>(arena)->take(bytes, alignment);
    };
    attributes.free = [](ibv_pd*, void*, void*, std::uint64_t) {};
    attributes.pd_context = this;
    return domain.checked(ibv_alloc_parent_domain(domain.device(), &attributes),
                          "create a parent domain");
  }

  [[nodiscard]] bool holds(const void* address) const noexcept {
    return address >= whole_.data() && address < whole_.data() + whole_.size();
  }

 private:
  /// Null if there is no room.
  void* take(std::size_t bytes, std::size_t alignment) noexcept {
    void* start = whole_.last(left_bytes_).data();
    if (std::align(std::max(alignment, kFalseSharingBytes), bytes, start, left_bytes_) == nullptr) {
      return nullptr;
    }
    left_bytes_ -= bytes;
    return start;
  }

  const std::span<std::byte> whole_;
  std::size_t left_bytes_;
};

Owned<ibv_cq> create_cq(const Domain& domain, ibv_pd* parent, std::uint32_t depth) {
  ibv_cq_init_attr_ex attributes{};
  attributes.cqe = depth;
  attributes.comp_mask = IBV_CQ_INIT_ATTR_MASK_PD;
  attributes.parent_domain = parent;
  return domain.checked(ibv_cq_ex_to_cq(ibv_create_cq_ex(domain.device(), &attributes)),
                        "create a completion queue");
}

ibv_wc_status status_of_syndrome(Word syndrome) {
  switch (syndrome) {
    case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR:
      return IBV_WC_LOC_LEN_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR:
      return IBV_WC_LOC_QP_OP_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR:
      return IBV_WC_LOC_PROT_ERR;
    case MLX5_CQE_SYNDROME_WR_FLUSH_ERR:
      return IBV_WC_WR_FLUSH_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR:
      return IBV_WC_REM_ACCESS_ERR;
    case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR:
      return IBV_WC_RETRY_EXC_ERR;
    default:
      return IBV_WC_GENERAL_ERR;
  }
}

class Queue final : public WorkQueue {
 public:
  Queue(const Domain& domain, const Settings& settings, Accelerator& accelerator,
        Doorbell& doorbell, std::span<std::byte> memory, std::uint32_t depth)
      : domain_(domain),
        settings_(settings),
        accelerator_(accelerator),
        doorbell_(doorbell),
        arena_(memory),
        parent_(arena_.open_domain(domain, doorbell.thread_domain())),
        cq_(create_cq(domain, parent_.get(), depth)),
        qp_(domain, {.cq = cq_.get(),
                     .srq = nullptr,
                     .depth = depth,
                     .inline_bytes = 0,
                     .max_sges = WPL_MAX_SLICES,
                     .parent = parent_.get(),
                     .serves_atomics = true}) {
    find_rings(depth);
  }

  std::uint32_t register_source(const Piece& piece) override {
    return register_piece(piece, kWrittenFrom).lkey;
  }
  std::uint32_t register_sink(const Piece& piece) override {
    return register_piece(piece, kReadInto).lkey;
  }
  std::uint32_t register_target(const Piece& piece) override {
    return register_piece(piece, kWrittenByPeer | kAddedToByPeer).rkey;
  }

  std::uint64_t* map_doorbell(Device device) override {
    return reinterpret_cast<Word*>(doorbell_.map(device, static_cast<std::byte*>(register_)));
  }

  [[nodiscard]] Address address() const noexcept override {
    return std::bit_cast<Address>(qp_.address());
  }

  std::uint64_t connect(const Address& peer) override {
    if (qp_.is_connected()) {
      qp_.disconnect();
    }
    // The caller holds the comm's lock, so the wait is short. The link has usually resolved the
    // peer.
    constexpr Duration kPatience = std::chrono::seconds(5);
    qp_.connect(std::bit_cast<QpAddress>(peer), settings_,
                Deadline(std::min(kPatience, settings_.start_timeout)));
    return qp_.max_message_bytes();
  }

  [[nodiscard]] const Rings& rings() const noexcept override { return rings_; }

  void ring(std::uint64_t control) noexcept override {
    fence_for_devices();  // The WQEs and the doorbell record come first.
    std::atomic_ref(*static_cast<Word*>(register_)).store(control, std::memory_order_relaxed);
    fence_for_devices();  // Else the store may linger in a write-combining buffer.
  }

  void halt() noexcept override { qp_.halt(); }

  // Error CQEs are never consumed, so the whole CQ can be searched. Any error but a flush is the
  // cause.
  [[nodiscard]] std::optional<Error> failure() const override {
    Word syndrome = 0;
    for (Word i = 1; i <= rings_.cqe_count; ++i) {
      Word* const end = const_cast<Word*>(rings_.cqes) + i * rings_.cqe_words;
      if (std::atomic_ref(end[-1]).load() >> 60 == MLX5_CQE_REQ_ERR &&
          (syndrome == 0 || syndrome == MLX5_CQE_SYNDROME_WR_FLUSH_ERR)) {
        syndrome = reinterpret_cast<const mlx5_err_cqe*>(end)[-1].syndrome;
      }
    }
    if (syndrome == 0) {
      return std::nullopt;
    }
    return Error(WPL_ERR_DEVICE, "{} failed a WQE: {} (syndrome {:#x})", domain_.port.name,
                 verbs::api().wc_status_str(status_of_syndrome(syndrome)), syndrome);
  }

 private:
  void find_rings(std::uint32_t depth) {
    mlx5dv_qp qp{};
    mlx5dv_cq completions{};
    mlx5dv_obj objects{};
    objects.qp = {qp_.get(), &qp};
    objects.cq = {cq_.get(), &completions};
    if (const int code = api().init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ); code != 0) {
      domain_.fail("find the rings of a queue pair", code);
    }
    const std::initializer_list<const void*> shared{qp.sq.buf, qp.dbrec, completions.buf,
                                                    completions.dbrec};
    if (!std::ranges::all_of(shared, [&](const void* each) { return arena_.holds(each); }) ||
        qp.sq.stride != MLX5_SEND_WQE_BB || qp.sq.wqe_cnt < depth) {
      throw Error(WPL_ERR_UNSUPPORTED, "libmlx5 has not laid out the rings as it was asked to");
    }
    register_ = qp.bf.reg;
    rings_ = {static_cast<Word*>(qp.sq.buf),
              qp.sq.wqe_cnt,
              reinterpret_cast<Word*>(qp.dbrec),
              nullptr,
              format::control_of_qp(qp_.address().number),
              static_cast<const Word*>(completions.buf),
              completions.cqe_cnt,
              completions.cqe_size / sizeof(Word),
              reinterpret_cast<Word*>(completions.dbrec)};
  }

  // The MR is the queue's own. One from the registration cache may have relaxed ordering, and may
  // be revoked or outlive the queue.
  const MemoryRegion& register_piece(const Piece& piece, unsigned uses) {
    return *pins_.emplace_back(piece.allocation.device == kHost
                                   ? register_pinned(domain_, {piece.data, piece.bytes}, uses)
                                   : register_gpu(domain_, accelerator_, piece, uses));
  }

  const Domain& domain_;
  const Settings& settings_;
  Accelerator& accelerator_;
  Doorbell& doorbell_;
  Arena arena_;
  const Owned<ibv_pd> parent_;
  const Owned<ibv_cq> cq_;
  std::vector<RegionPin> pins_;
  QueuePair qp_;  ///< It is destroyed before the MRs and the CQ.
  Rings rings_{};
  void* register_ = nullptr;
};

}  // namespace

// Unmapping waits for the GPU, so it is left until the context goes, when no GPU port is open.
Doorbell::~Doorbell() {
  for (const auto& [device, mapped] : mappings_) {
    accelerator_->unmap_io(device, page_);
  }
}

ibv_td* Doorbell::thread_domain() {
  const std::lock_guard lock(mutex_);
  if (!thread_domain_) {
    ibv_td_init_attr attributes{};
    thread_domain_ =
        domain_.checked(ibv_alloc_td(domain_.device(), &attributes), "reserve a doorbell");
  }
  return thread_domain_.get();
}

std::byte* Doorbell::map(Device device, std::byte* address) {
  const auto page_bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(address) % page_bytes;
  const std::lock_guard lock(mutex_);
  if (!mappings_.contains(device)) {
    // The driver refuses to map what the GPU can reach already.
    if (const Pinned known = accelerator_->find_pinned({address, sizeof(std::uint64_t)}, device);
        known.device == device) {
      return known.data;
    }
    page_ = address - offset;
    mappings_.emplace(device, accelerator_->map_io(device, {page_, page_bytes}));
  }
  return mappings_.at(device) + offset;
}

std::unique_ptr<WorkQueue> make_queue(const Domain& domain, const Settings& settings,
                                      Accelerator& accelerator, Doorbell& doorbell,
                                      std::span<std::byte> memory, std::uint32_t depth) {
  if (!api().is_supported(domain.device()->device)) {
    throw Error(WPL_ERR_UNSUPPORTED, "{} is not an mlx5 device", domain.port.name);
  }
  // The driver reports atomics only if the NIC does them in the host's byte order.
  if (domain.limits().atomic_cap == IBV_ATOMIC_NONE) {
    throw Error(WPL_ERR_UNSUPPORTED, "{} has no atomics, which keep a length behind its message",
                domain.port.name);
  }
  return std::make_unique<Queue>(domain, settings, accelerator, doorbell, memory, depth);
}

}  // namespace wpl::verbs::mlx5
