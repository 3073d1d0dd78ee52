// The test NIC's libmlx5, its thread and parent domains, and its doorbells.
#include "doubles/nic_mlx5.hpp"

#include <algorithm>
#include <bit>

#include "doubles/cuda_memory.hpp"
#include "doubles/test_accelerator.hpp"
#include "transport/verbs/mlx5/api.hpp"

namespace suite::nic {
namespace {

// A real GPU cannot map ordinary memory as it would a register, but it can reach pinned memory.
std::shared_ptr<std::byte> make_register_page(const Nic& nic) {
  if (TestAccelerator::if_any() == nullptr && nic.features.pinned_doorbell) {
    Memory& pinned = cuda_memory(Kind::kCudaPinned);
    std::byte* const page = pinned.allocate(page_bytes());
    std::fill_n(page, page_bytes(), std::byte{0});
    return {page, [&pinned](std::byte* old) { pinned.release({old, page_bytes()}); }};
  }
  const auto pages =
      std::make_shared<Pages>(page_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
  return {pages, pages->data()};
}

ibv_td* alloc_td(Nic& nic, ibv_context* context, ibv_td_init_attr* wanted) {
  require(wanted->comp_mask == 0, EINVAL);
  const auto made = std::make_shared<ThreadDomain>();
  made->context = context;
  made->page = make_register_page(nic);
  ++context_of(nic, context).users;
  nic.handles.insert(nic.thread_domains.emplace_back(made).get());
  return made.get();
}

int dealloc_td(Nic& nic, ibv_td* handle) {
  check_handle(nic, handle);
  require(std::ranges::none_of(nic.domains, [&](Domain& each) { return each.parent.td == handle; }),
          EBUSY);
  --context_of(nic, handle->context).users;
  nic.handles.erase(handle);
  nic.thread_domains.remove_if([&](const auto& each) { return each.get() == handle; });
  return 0;
}

ibv_pd* alloc_parent_domain(Nic& nic, ibv_context* context, ibv_parent_domain_init_attr* wanted) {
  if (wanted->td == nullptr || wanted->comp_mask != (IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
                                                     IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)) {
    forbid("a parent domain without a thread domain or an allocator, which it does not model");
  }
  ++object<Domain>(nic, wanted->pd).users;
  ++context_of(nic, context).users;
  Domain& domain = nic.domains.emplace_back();
  domain.context = context;
  domain.parent = *wanted;
  domain.make_ring = [&](QueuePair& pair) {
    return std::make_unique<EntryRing>(nic, domain, pair);
  };
  nic.handles.insert(static_cast<ibv_pd*>(&domain));
  return &domain;
}

ibv_cq_ex* create_cq_ex(Nic& nic, ibv_context* context, ibv_cq_init_attr_ex* wanted) {
  require(wanted->comp_mask == IBV_CQ_INIT_ATTR_MASK_PD && wanted->wc_flags == 0, EOPNOTSUPP);
  Domain& parent = object<Domain>(nic, wanted->parent_domain);
  require(parent.parent.pd != nullptr, EINVAL);
  auto ring = std::make_unique<CompletionRing>(nic, parent, wanted->cqe);
  ibv_cq* const queue = create_cq(nic, context, static_cast<int>(wanted->cqe), nullptr, nullptr, 0);
  object<CompletionQueue>(nic, queue).ring = std::move(ring);
  return reinterpret_cast<ibv_cq_ex*>(queue);
}

bool is_supported(Nic& nic, ibv_device* device) {
  return device == &nic.devices.front() && nic.features.mlx5 == NicFeatures::kMlx5;
}

int init_obj(Nic& nic, mlx5dv_obj* objects, std::uint64_t types) {
  require(types == (MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ), EOPNOTSUPP);
  const auto& entries = object<QueuePair>(nic, objects->qp.in).ring;
  const auto& completions = object<CompletionQueue>(nic, objects->cq.in).ring;
  if (nic.features.mlx5 != NicFeatures::kMlx5 || !entries || !completions ||
      objects->qp.out->comp_mask != 0) {
    forbid("mlx5dv_init_obj on another device, outside a parent domain, or with a stray mask");
  }
  static_cast<const EntryRing&>(*entries).describe(*objects->qp.out);
  static_cast<const CompletionRing&>(*completions).describe(*objects->cq.out);
  return 0;
}

wpl::verbs::mlx5::Api load_double() {
  if (installed().features.mlx5 == NicFeatures::kNoLibmlx5) {
    return wpl::verbs::mlx5::load_api("libmlx5.so.absent");
  }
  return {Verb<is_supported>::call, Verb<init_obj>::call};
}

// A register that is memory keeps only the latest ring, so that stands for all its queue pairs'.
void answer_doorbell(Nic& nic, const ThreadDomain& domain) {
  const std::uint64_t control = word_at(domain.doorbell()).exchange(0);
  if (control == 0) {
    return;
  }
  const std::uint32_t named = static_cast<std::uint32_t>(be64toh(control)) >> 8;
  bool is_expected = named <= nic.last_queue_pair && !nic.queue_pairs.contains(named);
  for (auto& [number, pair] : nic.queue_pairs) {
    auto* const ring = static_cast<EntryRing*>(pair.ring.get());
    if (ring != nullptr && &ring->thread_domain() == &domain) {
      ring->fetch();
      is_expected |= ring->expects(control);
    }
  }
  if (!is_expected) {
    complain("a doorbell that is not the start of an entry which the record covers");
  }
}

void answer_doorbells(Nic& nic) {
  try {
    for (const std::shared_ptr<ibv_td>& domain : nic.thread_domains) {
      answer_doorbell(nic, static_cast<const ThreadDomain&>(*domain));
    }
  } catch (const Refusal&) {
    nic.failed = true;
  }
}

}  // namespace

Lent::Lent(Domain& parent, std::size_t bytes, std::size_t alignment, std::uint64_t type)
    : parent_(parent),
      type_(type),
      data_(static_cast<std::byte*>(
          parent.parent.alloc(&parent, parent.parent.pd_context, bytes, alignment, type))) {
  require(data_ != nullptr, ENOMEM);
  if (reinterpret_cast<std::uintptr_t>(data_) % alignment != 0 ||
      std::any_of(data_, data_ + bytes, [](std::byte each) { return each != std::byte{0}; })) {
    forbid("memory from a parent domain's allocator that is misaligned, or not zeroed");
  }
  ++parent.users;
}

Lent::~Lent() {
  parent_.parent.free(&parent_, parent_.parent.pd_context, data_, type_);
  --parent_.users;
}

std::uint32_t Lent::number(std::size_t index) const {
  const auto record = std::bit_cast<std::array<__be32, 2>>(word_at(data_).load());
  return be32toh(record.at(index));
}

void add_mlx5_verbs(Nic& nic) {
  nic.operations.alloc_td = Verb<alloc_td>::call;
  nic.operations.dealloc_td = Verb<dealloc_td>::call;
  nic.operations.alloc_parent_domain = Verb<alloc_parent_domain>::call;
  nic.operations.create_cq_ex = Verb<create_cq_ex>::call;
  nic.answer_doorbells = answer_doorbells;
  wpl::verbs::mlx5::substitute_api(load_double);
}

void remove_mlx5_verbs() { wpl::verbs::mlx5::substitute_api(nullptr); }

}  // namespace suite::nic
