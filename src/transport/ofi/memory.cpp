#include "transport/ofi/memory.hpp"

#include <cstring>

#include "accel/discovery.hpp"
#include "sys/secret.hpp"
#include "transport/ofi/cxi.hpp"
#include "transport/ofi/endpoint.hpp"
#include "transport/ofi/locks.hpp"
#include "transport/ofi/provider.hpp"
#include "transport/ofi/wire.hpp"

namespace wpl::ofi {
namespace {

std::uint64_t access_for(unsigned uses) {
  return ((uses & kReadByPeer) != 0 ? FI_REMOTE_READ : 0) |
         ((uses & kWrittenByPeer) != 0 ? FI_REMOTE_WRITE : 0) |
         ((uses & kReadInto) != 0 ? FI_READ : 0) | ((uses & kWrittenFrom) != 0 ? FI_WRITE : 0);
}

}  // namespace

Memory::Memory(SharedDomain& shared, const Range& what, const Extent& facts)
    : Registration(facts),
      range(what),
      origin(shared.domain().requires_mode(FI_MR_VIRT_ADDR) ? 0 : facts.start),
      shared_(shared),
      id_((facts.uses & kLasting) != 0 ? Secret::random().words[0] | 1 : 0) {
  if (!shared.has_mr_per_endpoint()) {
    handle_ = shared.domain().register_range(range, nullptr);
    key_ = fi_mr_key(handle());
    const std::lock_guard lock(shared.handles_mutex_);
    shared.check_not_overdue();
    shared.with_handles_.insert(this);
  }
}

void Memory::close_handle() const noexcept {
  const std::lock_guard lock(shared_.handles_mutex_);
  shared_.with_handles_.erase(this);
  handle_.reset();
}

Memory::~Memory() {
  close_handle();
  if (!shared_.has_mr_per_endpoint() && !is_published_) {
    return;
  }
  const std::lock_guard lock(shared_.mutex_);
  shared_.published_.erase(this);
  for (MemoryUser* user : shared_.users_) {
    const NonOwnerLock user_lock(user->biased_lock());
    user->unbind(*this);
  }
}

// An endpoint that registers for itself may do so on the progress thread, which must not call CUDA.
NicKey Memory::lasting_key() const noexcept {
  if (shared_.has_mr_per_endpoint() && range.gpu) {
    return {};
  }
  is_published_ = true;
  if (!shared_.try_publish(*this)) {
    return {};
  }
  const bool is_writable = (extent.uses & kWrittenByPeer) != 0 && !shared_.why_no_writes();
  NicKey made{(extent.uses & kReadByPeer) != 0, is_writable, {}, {}};
  const RemoteKey lasting{id_, origin, RemoteKey::kAnyEpoch};
  static_assert(sizeof lasting <= sizeof made.key);
  std::memcpy(made.key.data(), &lasting, sizeof lasting);
  return made;
}

// A provider that copies by CPU checks a key only when a transfer starts, so closing the MR stops
// none. Every endpoint is reset first, and stays locked until the MR is closed.
void Memory::revoke() const noexcept {
  const std::lock_guard lock(shared_.mutex_);
  shared_.published_.erase(this);
  for (MemoryUser* user : shared_.users_) {
    NonOwnerLock::enter(user->biased_lock());
    user->reset_endpoint();
    user->unbind(*this);
  }
  is_published_ = false;
  is_revoked_ = true;
  close_handle();
  for (MemoryUser* user : shared_.users_) {
    NonOwnerLock::leave(user->biased_lock());
  }
}

SharedDomain::SharedDomain(const fi_info& frames, NonBlockingAccelerator* gpus) : gpus_(gpus) {
  try {
    if (gpus == nullptr) {
      throw no_accelerator_error();
    }
    domain_.emplace(*find_for_transfers(frames, true));
    if (!try_honour_descriptors(*domain_)) {
      throw Error(
          WPL_ERR_UNSUPPORTED,
          "libfabric's {} has no hybrid MR descriptors, so it would call CUDA in every transfer",
          domain_->name);
    }
    const RdmEndpoint trial(*domain_, {1, true});
  } catch (const Error& error) {
    why_no_gpu_ = Error(WPL_ERR_UNSUPPORTED, "{}", error.what());
    domain_.emplace(*find_for_transfers(frames, false));
    static_cast<void>(
        try_honour_descriptors(*domain_));  // Host memory is only slower without them.
  }
  has_private_domains_ =
      uses_sockets(frames) && why_no_gpu_ && !domain_->requires_mode(FI_MR_PROV_KEY);
  if (may_block_in_close(frames) && api().version() < FI_VERSION(2, 3)) {
    refuse_emulation();
  }
}

// Before 2.3, a blocked close of EFA's goes on copying the packets of emulated reads and writes
// into their buffers, which closing a registration does not stop.
void SharedDomain::refuse_emulation() {
  const RdmEndpoint trial(*domain_, {1, true});
  const auto refusal = [&](const char* operations) {
    return Error(WPL_ERR_UNSUPPORTED,
                 "libfabric's {} emulates RDMA {}, and cannot stop them before version 2.3",
                 domain_->name, operations);
  };
  if (trial.option(kEfaEmulatedRead).value_or(true)) {
    throw refusal("reads");
  }
  if (trial.option(kEfaEmulatedWrite).value_or(true)) {
    why_no_writes_ = refusal("writes");
  }
}

void SharedDomain::close_registrations() noexcept {
  const std::lock_guard lock(handles_mutex_);
  for (const Memory* memory : with_handles_) {
    memory->is_revoked_ = true;
    memory->handle_.reset();
  }
  with_handles_.clear();
}

void SharedDomain::add(MemoryUser& user) {
  const std::lock_guard lock(mutex_);
  for (const Memory* memory : published_) {
    user.publish(*memory);
  }
  users_.push_back(&user);
}

bool SharedDomain::try_publish(const Memory& memory) noexcept {
  try {
    const std::lock_guard lock(mutex_);
    published_.insert(&memory);
    for (MemoryUser* user : users_) {
      const NonOwnerLock user_lock(user->biased_lock());
      user->publish(memory);
    }
    return true;
  } catch (...) {
    return false;
  }
}

void SharedDomain::remove(MemoryUser& user) noexcept {
  const std::lock_guard lock(mutex_);
  std::erase(users_, &user);
}

Pin SharedDomain::pin(const Piece& piece, unsigned uses, wpl_registration kind) {
  check_not_overdue();
  Range range{{piece.data, piece.bytes}, access_for(uses), {}};
  if (piece.allocation.device != kHost) {
    range.gpu = gpus_->ordinal(piece.allocation.device);
  }
  const auto start = reinterpret_cast<std::uintptr_t>(piece.data);
  return std::make_shared<Memory>(
      *this, range, Registration::Extent{kind, uses, start, piece.bytes, piece.allocation.id});
}

Pin SharedDomain::pin_host(std::span<std::byte> range, unsigned uses, PortSet /*ports*/) {
  return pin({range.data(), range.size(), 0, {}}, uses, WPL_REGISTRATION_PINNED);
}

Pin SharedDomain::pin_on_demand(std::span<std::byte> range, unsigned uses) {
  if (domain_->requires_mode(FI_MR_ALLOCATED)) {
    throw Error(WPL_ERR_UNSUPPORTED, "libfabric's {} has no on-demand paging", domain_->name);
  }
  return pin({range.data(), range.size(), 0, {}}, uses, WPL_REGISTRATION_ON_DEMAND);
}

Pin SharedDomain::pin_address_space() {
  throw Error(WPL_ERR_UNSUPPORTED, "libfabric's {} cannot be given the whole address space",
              domain_->name);
}

Pin SharedDomain::pin_dma_buf(const Piece& /*piece*/, unsigned /*uses*/,
                              RegionRequest::DmaBuf /*dma_buf*/) {
  throw Error(WPL_ERR_UNSUPPORTED,
              "libfabric's {} cannot be given a dma-buf; leave `dma_buf_fd` out, and it finds the "
              "GPU's memory itself",
              domain_->name);
}

Pin SharedDomain::pin_gpu(const Piece& piece, unsigned uses, PortSet /*ports*/) {
  if (why_no_gpu_) {
    throw Error(*why_no_gpu_);
  }
  check_gpu_calls();
  gpus_->check_nic_access(piece.allocation.device, piece.data);
  return pin(piece, uses, WPL_REGISTRATION_PEER_MEMORY);
}

// An endpoint that has yet to close still takes the old keys, and a new registration may get one.
void SharedDomain::check_not_overdue() const {
  if (domain_->closer().is_overdue()) {
    throw domain_->overdue();
  }
}

void SharedDomain::check_gpu_calls() const {
  check_not_overdue();  // The registration cache calls this before it would cache a refusal.
  if (!why_no_gpu_ && gpus_->forbids_calls()) {
    throw Error(WPL_ERR_UNSUPPORTED,
                "libfabric calls CUDA to register GPU memory, which is not safe while a stream or "
                "kernel may be waiting for the library; make the buffer a region");
  }
}

}  // namespace wpl::ofi
