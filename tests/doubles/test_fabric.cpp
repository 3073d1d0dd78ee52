#include "doubles/test_fabric.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "doubles/test_accelerator.hpp"
#include "transport/ofi/api.hpp"

namespace suite {
namespace fabric {
namespace {

using Bytes = std::vector<std::byte>;
using Lock = std::scoped_lock<std::mutex>;

constexpr std::size_t kLongestMessageBytes = 300'000;
constexpr std::size_t kMostPosted = 24;
constexpr unsigned kRefusingPeriod = 7;
constexpr int kScribble = 0xa5;

struct Object {
  virtual ~Object() = default;
};

struct FakeDomain : Object, fid_domain {
  std::uint64_t capabilities = 0;
  bool ignores_descriptors = false;
  bool is_locked = false;  ///< An endpoint's close has its lock.
};

struct FakeTable : Object, fid_av {
  std::vector<std::uint64_t> names;
};

struct FakeQueue : Object, fid_cq {
  std::deque<fi_cq_err_entry> entries;
  struct FakeEndpoint* endpoint = nullptr;
};

struct Posted {
  enum Kind { kSend, kReceive, kRead, kWrite } kind;
  std::span<std::byte> local;
  void* descriptor;
  void* context;
  std::uint64_t peer = 0;
  fi_rma_iov remote = {};
  Bytes message = {};
};

struct FakeEndpoint : Object, fid_ep {
  FakeDomain* domain = nullptr;
  std::uint64_t name = 0;
  FakeTable* table = nullptr;
  FakeQueue* queue = nullptr;
  bool has_event_queue = false;
  bool may_call_cuda = true;
  bool ignores_descriptors = false;
  bool is_enabled = false;
  unsigned posts = 0;
  std::deque<Posted> outgoing;
  std::deque<Posted> receives;
  std::deque<Bytes> arrived;
};

struct FakeRegion : Object, fid_mr {
  FakeDomain* domain = nullptr;
  std::span<std::byte> range;
  std::uint64_t access = 0;
  std::uint64_t number = 0;
  bool is_on_gpu = false;
  FakeEndpoint* endpoint = nullptr;

  [[nodiscard]] bool covers(std::span<const std::byte> part) const {
    return part.data() >= range.data() && part.data() + part.size() <= range.data() + range.size();
  }
};

struct FakeFabric : Object, fid_fabric {};
struct FakeEvents : Object, fid_eq {};

struct State {
  explicit State(const FabricFeatures& chosen) : features(chosen) {}

  const FabricFeatures features;
  std::mutex mutex;
  std::map<const fid*, std::unique_ptr<Object>> objects;
  std::uint64_t last_number = 0;
  std::vector<std::uint64_t> free_keys;  ///< A stack.
  TestFabric::Counts counts;
  std::function<void(Bytes&)> interceptor;
  bool closes_blocked = false;
  bool transfers_held = false;
  bool transfers_fail = false;
  bool sends_fail = false;
  bool sends_refused = false;
  bool endpoints_refused = false;
};

std::optional<State> state;

bool has_mode(int mode) { return (state->features.mr_mode & mode) != 0; }

/// Fails the test unless `condition` holds, and returns it.
bool insist(bool condition, const char* misuse) {
  EXPECT_TRUE(condition) << "libfabric was misused: " << misuse;
  return condition;
}

template <class Fake>
Fake* as(const fid* handle) {
  const auto found = state->objects.find(handle);
  return found != state->objects.end() ? dynamic_cast<Fake*>(found->second.get()) : nullptr;
}

template <class Fake, class Test>
Fake* find_one(Test test) {
  for (const auto& [handle, object] : state->objects) {
    if (auto* const fake = dynamic_cast<Fake*>(object.get()); fake != nullptr && test(*fake)) {
      return fake;
    }
  }
  return nullptr;
}

std::optional<wpl::Device> gpu_of(const void* address) {
  wpl::Allocation found;
  TestAccelerator* const gpus = TestAccelerator::if_any();
  return gpus != nullptr && gpus->look_up(address, found) ? std::optional(found.device)
                                                          : std::nullopt;
}

/// The caller holds the mutex, and lets go of it for a moment.
void let_others_run() {
  state->mutex.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  state->mutex.lock();
}

void await_lock(const FakeDomain& domain) {
  while (domain.is_locked) {
    let_others_run();
  }
}

// ---- Moving bytes ----

void copy(std::span<std::byte> to, const std::byte* from) {
  Bytes bytes(to.size());
  if (gpu_of(from)) {
    TestAccelerator::current().read_as_nic(from, bytes);
  } else {
    std::copy_n(from, bytes.size(), bytes.data());
  }
  gpu_of(to.data()) ? TestAccelerator::current().write_as_nic(to.data(), bytes)
                    : write_untorn(to.data(), bytes);
}

void check_descriptor(const FakeEndpoint& endpoint, const Posted& posted) {
  constexpr std::array<std::uint64_t, 4> kAccess{FI_SEND, FI_RECV, FI_READ, FI_WRITE};
  const bool is_on_gpu = gpu_of(posted.local.data()).has_value();
  insist(!is_on_gpu || !endpoint.may_call_cuda, "GPU memory on an endpoint that may call CUDA");
  if (endpoint.ignores_descriptors &&
      (posted.kind == Posted::kRead || posted.kind == Posted::kWrite)) {
    insist(!is_on_gpu, "GPU memory that the provider would register itself, by calling CUDA");
    ++state->counts.own_registrations;
  }
  if (posted.descriptor == nullptr) {
    insist(!has_mode(FI_MR_LOCAL) && !is_on_gpu, "a buffer without its descriptor");
    return;
  }
  const auto* const region = as<FakeRegion>(static_cast<fid*>(posted.descriptor));
  insist(region != nullptr && region->domain == endpoint.domain && region->covers(posted.local) &&
             (region->access & kAccess.at(posted.kind)) != 0 &&
             (!has_mode(FI_MR_ENDPOINT) || region->endpoint == &endpoint),
         "a descriptor that is closed, or does not serve this operation");
}

void complete(FakeEndpoint& endpoint, const Posted& posted, std::size_t bytes, int error) {
  check_descriptor(endpoint, posted);
  if (state->features.mode != 0) {
    const Bytes scribble(sizeof(fi_context2), std::byte{kScribble});
    insist(std::memcmp(posted.context, scribble.data(), scribble.size()) == 0,
           "a context was changed while the provider had it");
  }
  fi_cq_err_entry entry{};
  entry.op_context = posted.context;
  entry.len = bytes;
  entry.err = error;
  std::deque<fi_cq_err_entry>& entries = endpoint.queue->entries;
  entries.insert(entries.size() % 2 == 1 ? entries.end() - 1 : entries.end(), entry);
}

FakeEndpoint* endpoint_named(std::uint64_t name) {
  return find_one<FakeEndpoint>([&](const FakeEndpoint& each) { return each.name == name; });
}

int transfer(const Posted& posted, const FakeEndpoint& target) {
  const auto* const region = find_one<FakeRegion>([&](const FakeRegion& each) {
    return each.domain == target.domain && each.key == posted.remote.key &&
           (!has_mode(FI_MR_ENDPOINT) || each.endpoint == &target);
  });
  const bool writes = posted.kind == Posted::kWrite;
  if (region == nullptr || (region->access & (writes ? FI_REMOTE_WRITE : FI_REMOTE_READ)) == 0) {
    return FI_EACCES;
  }
  const std::span remote(has_mode(FI_MR_VIRT_ADDR)
                             ? reinterpret_cast<std::byte*>(posted.remote.addr)
                             : region->range.data() + posted.remote.addr,
                         posted.remote.len);
  if (!region->covers(remote)) {
    return FI_EACCES;
  }
  writes ? copy(remote, posted.local.data()) : copy(posted.local, remote.data());
  return 0;
}

void progress(FakeEndpoint& endpoint) {
  for (; !endpoint.outgoing.empty(); endpoint.outgoing.pop_front()) {
    Posted& posted = endpoint.outgoing.front();
    const bool is_send = posted.kind == Posted::kSend;
    if (!is_send && state->transfers_held) {
      break;
    }
    FakeEndpoint* const target = endpoint_named(posted.peer);
    int error = 0;
    if (target == nullptr || (is_send ? state->sends_fail : state->transfers_fail)) {
      error = FI_EIO;
    } else if (is_send) {
      target->arrived.push_back(std::move(posted.message));
    } else {
      error = transfer(posted, *target);
    }
    if (posted.context != nullptr) {
      complete(endpoint, posted, 0, error);
    }
  }
  while (!endpoint.arrived.empty() && !endpoint.receives.empty()) {
    const Bytes& message = endpoint.arrived.front();
    const Posted& receive = endpoint.receives.front();
    const std::size_t bytes = std::min(message.size(), receive.local.size());
    std::copy_n(message.data(), bytes, receive.local.data());
    complete(endpoint, receive, bytes, bytes < message.size() ? FI_ETRUNC : 0);
    endpoint.arrived.pop_front();
    endpoint.receives.pop_front();
  }
}

ssize_t post(fid_ep* handle, Posted posted, fi_addr_t address) {
  const Lock lock(state->mutex);
  auto& endpoint = *static_cast<FakeEndpoint*>(handle);
  await_lock(*endpoint.domain);
  const bool is_send = posted.kind == Posted::kSend;
  const bool is_receive = posted.kind == Posted::kReceive;
  const bool is_inject = posted.context == nullptr;
  const std::uint64_t needed = is_send || is_receive ? FI_MSG : FI_RMA;
  if (!insist(endpoint.is_enabled && (endpoint.domain->capabilities & needed) != 0,
              "an operation that the endpoint is not ready for") ||
      !insist(is_receive || address < endpoint.table->names.size(), "an unknown address") ||
      !insist(
          posted.local.size() <= (is_inject ? state->features.inject_bytes : kLongestMessageBytes),
          "an operation that is too long") ||
      !insist(!is_send || !gpu_of(posted.local.data()), "GPU memory in a send or an inject")) {
    return -FI_EINVAL;
  }
  if (++endpoint.posts % kRefusingPeriod == 0 || (is_send && state->sends_refused) ||
      (!is_receive && endpoint.outgoing.size() == kMostPosted)) {
    ++state->counts.refusals;
    return -FI_EAGAIN;
  }
  if (!is_inject) {
    check_descriptor(endpoint, posted);
    std::memset(posted.context, kScribble, state->features.mode != 0 ? sizeof(fi_context2) : 0);
  }
  if (is_send) {
    ++(is_inject ? state->counts.injects : state->counts.sends);
    posted.message.assign(posted.local.begin(), posted.local.end());
    if (state->interceptor) {
      state->interceptor(posted.message);
    }
  }
  posted.peer = is_receive ? 0 : endpoint.table->names[address];
  (is_receive ? endpoint.receives : endpoint.outgoing).push_back(std::move(posted));
  return 0;
}

std::span<std::byte> span_of(const void* data, std::size_t bytes) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), bytes};
}

template <Posted::Kind kKind>
ssize_t post_transfer(fid_ep* endpoint, const fi_msg_rma* message, std::uint64_t flags) {
  insist((flags & FI_INJECT) == 0 && message->context != nullptr, "a transfer was injected");
  insist(kKind == Posted::kRead || (flags & FI_DELIVERY_COMPLETE) != 0,
         "a write whose completion would not say that it has landed");
  return post(endpoint,
              {kKind, span_of(message->msg_iov->iov_base, message->msg_iov->iov_len),
               *message->desc, message->context, 0, *message->rma_iov},
              message->addr);
}

ssize_t read_queue(fid_cq* handle, void* buffer, std::size_t most) {
  const Lock lock(state->mutex);
  auto& queue = *static_cast<FakeQueue*>(handle);
  await_lock(*queue.endpoint->domain);
  progress(*queue.endpoint);
  std::size_t count = 0;
  for (; count < most && !queue.entries.empty() && queue.entries.front().err == 0; ++count) {
    const fi_cq_err_entry& entry = queue.entries.front();
    static_cast<fi_cq_msg_entry*>(buffer)[count] = {entry.op_context, 0, entry.len};
    queue.entries.pop_front();
  }
  const ssize_t none = queue.entries.empty() ? -FI_EAGAIN : -FI_EAVAIL;
  return count != 0 ? static_cast<ssize_t>(count) : none;
}

ssize_t read_failure(fid_cq* handle, fi_cq_err_entry* entry, std::uint64_t /*flags*/) {
  const Lock lock(state->mutex);
  auto& queue = *static_cast<FakeQueue*>(handle);
  *entry = queue.entries.front();
  queue.entries.pop_front();
  return 1;
}

// ---- Objects ----

// The NIC refuses a transfer whose local registration is closed.
void go_on_while_closing(FakeEndpoint& endpoint) {
  for (; !endpoint.outgoing.empty() && !state->transfers_held; endpoint.outgoing.pop_front()) {
    const Posted& posted = endpoint.outgoing.front();
    const auto* const region = as<FakeRegion>(static_cast<fid*>(posted.descriptor));
    const FakeEndpoint* const target = endpoint_named(posted.peer);
    if (posted.kind != Posted::kSend && target != nullptr && region != nullptr &&
        region->covers(posted.local)) {
      transfer(posted, *target);
    }
  }
}

void block_if_asked(FakeEndpoint& endpoint) {
  await_lock(*endpoint.domain);
  endpoint.domain->is_locked = true;
  state->counts.blocked_closes += state->closes_blocked ? 1 : 0;
  while (state->closes_blocked) {
    let_others_run();
    go_on_while_closing(endpoint);
  }
  endpoint.domain->is_locked = false;
}

int close_object(fid* handle) {
  const Lock lock(state->mutex);
  if (auto* const endpoint = as<FakeEndpoint>(handle)) {
    block_if_asked(*endpoint);
  }
  const Object* const object = as<Object>(handle);
  const bool is_used =
      find_one<FakeRegion>([&](const FakeRegion& each) {
        return each.endpoint == object || each.domain == object;
      }) != nullptr ||
      find_one<FakeEndpoint>([&](const FakeEndpoint& each) {
        return each.domain == object || each.table == object || each.queue == object;
      }) != nullptr;
  if (!insist(!is_used, "an object was closed before those that are bound to it")) {
    return -FI_EBUSY;
  }
  if (const auto* region = as<FakeRegion>(handle)) {
    state->counts.gpu_registrations -= region->is_on_gpu ? 1 : 0;
    state->free_keys.push_back(region->number);
  }
  state->objects.erase(handle);
  return 0;
}

int bind_object(fid* handle, fid* other, std::uint64_t /*flags*/) {
  const Lock lock(state->mutex);
  auto* const endpoint = as<FakeEndpoint>(handle);
  if (endpoint == nullptr) {
    as<FakeRegion>(handle)->endpoint = as<FakeEndpoint>(other);
  } else if (auto* const queue = as<FakeQueue>(other)) {
    endpoint->queue = queue;
    queue->endpoint = endpoint;
  } else if (auto* const table = as<FakeTable>(other)) {
    endpoint->table = table;
  } else {
    endpoint->has_event_queue = true;
  }
  return 0;
}

int enable_object(fid* handle, int command, void* /*argument*/) {
  const Lock lock(state->mutex);
  if (command != FI_ENABLE) {
    return -FI_ENOSYS;
  }
  if (auto* const region = as<FakeRegion>(handle)) {
    insist(region->endpoint != nullptr, "memory was enabled before it was bound");
    region->key = region->number;
    return 0;
  }
  FakeEndpoint& endpoint = *as<FakeEndpoint>(handle);
  insist(endpoint.has_event_queue || std::string_view(state->features.name) != "efa",
         "an EFA endpoint without an event queue, which aborts on errors");
  endpoint.is_enabled = insist(endpoint.queue != nullptr && endpoint.table != nullptr,
                               "an endpoint was enabled before it was bound");
  return 0;
}

/// A table of libfabric's, with the entries that `fill` sets.
template <class Table, class Fill>
Table* table_of(Fill fill) {
  static Table table = [&] {
    Table made{};
    made.size = sizeof made;
    fill(made);
    return made;
  }();
  return &table;
}

int enable_hybrid_descriptors(fid* handle, bool enable) {
  const Lock lock(state->mutex);
  as<FakeDomain>(handle)->ignores_descriptors = !enable;
  return 0;
}

int open_extension(fid* handle, const char* name, std::uint64_t /*flags*/, void** ops,
                   void* /*context*/) {
  static std::array<int (*)(fid*, bool), 3> table{nullptr, nullptr, enable_hybrid_descriptors};
  const Lock lock(state->mutex);
  insist(as<FakeDomain>(handle) != nullptr && std::string_view(state->features.name) == "cxi",
         "an extension was asked of an object that has none");
  *ops = table.data();
  return state->features.has_hybrid_descriptors && std::string_view(name) == "dom_ops_v3"
             ? 0
             : -FI_EINVAL;
}

template <class Fake>
Fake& add_object() {
  auto made = std::make_unique<Fake>();
  Fake& fake = *made;
  fake.fid.ops = table_of<fi_ops>([](fi_ops& table) {
    table.close = close_object;
    table.bind = bind_object;
    table.control = enable_object;
    table.ops_open = open_extension;
  });
  state->objects.emplace(&fake.fid, std::move(made));
  return fake;
}

std::uint64_t take_key() {
  if (state->free_keys.empty()) {
    return ++state->last_number << 32;
  }
  ++state->counts.reused_keys;
  const std::uint64_t key = state->free_keys.back();
  state->free_keys.pop_back();
  return key;
}

int register_memory(fid* handle, const fi_mr_attr* asked, std::uint64_t /*flags*/, fid_mr** made) {
  const Lock lock(state->mutex);
  auto* const domain = as<FakeDomain>(handle);
  const std::optional<wpl::Device> gpu = gpu_of(asked->mr_iov->iov_base);
  insist(asked->iface == (gpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM), "the wrong interface");
  insist(!gpu || asked->device.cuda == *gpu, "the wrong device");
  insist(!gpu || (domain->capabilities & FI_HMEM) != 0, "GPU memory without FI_HMEM");
  const std::size_t key_bytes = state->features.key_bytes;
  if (!has_mode(FI_MR_PROV_KEY) && key_bytes < 8 && asked->requested_key >> 8 * key_bytes != 0) {
    return -FI_EKEYREJECTED;
  }
  if (!has_mode(FI_MR_PROV_KEY) && find_one<FakeRegion>([&](const FakeRegion& each) {
                                     return each.domain == domain &&
                                            each.number == asked->requested_key;
                                   }) != nullptr) {
    return -FI_ENOKEY;
  }
  auto& region = add_object<FakeRegion>();
  region.domain = domain;
  region.range = span_of(asked->mr_iov->iov_base, asked->mr_iov->iov_len);
  region.access = asked->access;
  region.is_on_gpu = gpu.has_value();
  region.number = has_mode(FI_MR_PROV_KEY) ? take_key() : asked->requested_key;
  region.key = has_mode(FI_MR_ENDPOINT) ? FI_KEY_NOTAVAIL : region.number;
  region.mem_desc = &region.fid;
  state->counts.gpu_registrations += gpu ? 1 : 0;
  *made = &region;
  return 0;
}

int set_option(fid* handle, int /*level*/, int option, const void* value, std::size_t bytes) {
  const Lock lock(state->mutex);
  FakeEndpoint& endpoint = *as<FakeEndpoint>(handle);
  insist(!endpoint.is_enabled, "an option was set too late");
  if (option != wpl::ofi::kCudaApiPermitted || bytes != sizeof(bool)) {
    return -FI_ENOPROTOOPT;
  }
  if (state->features.copies_by_cuda) {
    return -FI_EOPNOTSUPP;
  }
  endpoint.may_call_cuda = *static_cast<const bool*>(value);
  return 0;
}

int get_option(fid* /*handle*/, int /*level*/, int option, void* value, std::size_t* /*bytes*/) {
  constexpr int kEmulatedRead = -(0xefa << 16) + 1;  // As in fi_ext.h, where the write is next.
  if (option != kEmulatedRead && option != kEmulatedRead + 1) {
    return -FI_ENOPROTOOPT;
  }
  const FabricFeatures& features = state->features;
  *static_cast<bool*>(value) =
      option == kEmulatedRead ? features.emulates_reads : features.emulates_writes;
  return 0;
}

int get_name(fid* handle, void* name, std::size_t* bytes) {
  const Lock lock(state->mutex);
  *bytes = sizeof(std::uint64_t);
  std::memcpy(name, &as<FakeEndpoint>(handle)->name, *bytes);
  return 0;
}

void fill_message_calls(fi_ops_msg& table) {
  table.recv = [](fid_ep* endpoint, void* data, std::size_t bytes, void* descriptor, fi_addr_t from,
                  void* context) {
    return post(endpoint, {Posted::kReceive, span_of(data, bytes), descriptor, context}, from);
  };
  table.send = [](fid_ep* endpoint, const void* data, std::size_t bytes, void* descriptor,
                  fi_addr_t to, void* context) {
    return post(endpoint, {Posted::kSend, span_of(data, bytes), descriptor, context}, to);
  };
  table.inject = [](fid_ep* endpoint, const void* data, std::size_t bytes, fi_addr_t to) {
    return post(endpoint, {Posted::kSend, span_of(data, bytes), nullptr, nullptr}, to);
  };
}

int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** made, void* /*context*/) {
  const Lock lock(state->mutex);
  await_lock(*static_cast<FakeDomain*>(domain));
  if (state->endpoints_refused) {
    return -FI_ENOSPC;
  }
  auto& endpoint = add_object<FakeEndpoint>();
  endpoint.domain = static_cast<FakeDomain*>(domain);
  endpoint.ignores_descriptors = endpoint.domain->ignores_descriptors;
  endpoint.name = ++state->last_number;
  endpoint.ops = table_of<fi_ops_ep>([](fi_ops_ep& table) {
    table.setopt = set_option;
    table.getopt = get_option;
  });
  endpoint.cm = table_of<fi_ops_cm>([](fi_ops_cm& table) { table.getname = get_name; });
  endpoint.msg = table_of<fi_ops_msg>(fill_message_calls);
  endpoint.rma = table_of<fi_ops_rma>([](fi_ops_rma& table) {
    table.readmsg = post_transfer<Posted::kRead>;
    table.writemsg = post_transfer<Posted::kWrite>;
  });
  *made = &endpoint;
  return 0;
}

int open_queue(fid_domain* /*domain*/, fi_cq_attr* asked, fid_cq** made, void* /*context*/) {
  const Lock lock(state->mutex);
  if (asked->wait_obj != FI_WAIT_NONE || asked->format != FI_CQ_FORMAT_MSG) {
    return -FI_ENOSYS;
  }
  *made = &add_object<FakeQueue>();
  (*made)->ops = table_of<fi_ops_cq>([](fi_ops_cq& table) {
    table.read = read_queue;
    table.readerr = read_failure;
  });
  return 0;
}

int insert_name(fid_av* handle, const void* name, std::size_t /*count*/, fi_addr_t* address,
                std::uint64_t /*flags*/, void* /*context*/) {
  const Lock lock(state->mutex);
  std::vector<std::uint64_t>& names = static_cast<FakeTable*>(handle)->names;
  *address = names.size();
  std::memcpy(&names.emplace_back(), name, sizeof(std::uint64_t));
  return 1;
}

int open_table(fid_domain* /*domain*/, fi_av_attr* /*asked*/, fid_av** made, void* /*context*/) {
  const Lock lock(state->mutex);
  *made = &add_object<FakeTable>();
  (*made)->ops = table_of<fi_ops_av>([](fi_ops_av& table) { table.insert = insert_name; });
  return 0;
}

int open_domain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** made, void* /*context*/) {
  const Lock lock(state->mutex);
  auto& domain = add_object<FakeDomain>();
  domain.capabilities = info->caps;
  domain.ignores_descriptors = std::string_view(state->features.name) == "cxi";
  domain.mr = table_of<fi_ops_mr>([](fi_ops_mr& table) { table.regattr = register_memory; });
  domain.ops = table_of<fi_ops_domain>([](fi_ops_domain& table) {
    table.av_open = open_table;
    table.cq_open = open_queue;
    table.endpoint = open_endpoint;
  });
  *made = &domain;
  return 0;
}

int open_events(fid_fabric* /*fabric*/, fi_eq_attr* /*asked*/, fid_eq** made, void* /*context*/) {
  const Lock lock(state->mutex);
  *made = &add_object<FakeEvents>();
  (*made)->ops = table_of<fi_ops_eq>([](fi_ops_eq& table) {
    table.readerr = [](fid_eq*, fi_eq_err_entry*, std::uint64_t) -> ssize_t { return -FI_EAGAIN; };
  });
  return 0;
}

int open_fabric(fi_fabric_attr* /*asked*/, fid_fabric** made, void* /*context*/) {
  const Lock lock(state->mutex);
  *made = &add_object<FakeFabric>();
  (*made)->ops = table_of<fi_ops_fabric>([](fi_ops_fabric& table) {
    table.domain = open_domain;
    table.eq_open = open_events;
  });
  return 0;
}

// ---- Offers ----

struct Offer : fi_info {
  fi_tx_attr sending{};
  fi_rx_attr receiving{};
  fi_ep_attr endpoint{};
  fi_domain_attr domain{};
  fi_fabric_attr fabric{};
};

fi_info* copy_offer(const fi_info* from) {
  auto* const made = from != nullptr ? new Offer(*static_cast<const Offer*>(from)) : new Offer();
  made->tx_attr = &made->sending;
  made->rx_attr = &made->receiving;
  made->ep_attr = &made->endpoint;
  made->domain_attr = &made->domain;
  made->fabric_attr = &made->fabric;
  made->fabric.prov_name = from != nullptr ? strdup(made->fabric.prov_name) : nullptr;
  return made;
}

void free_offer(fi_info* offer) {
  std::free(offer->fabric_attr->prov_name);
  delete static_cast<Offer*>(offer);
}

int make_offer(std::uint32_t /*version*/, const char* /*node*/, const char* /*service*/,
               std::uint64_t /*flags*/, const fi_info* hints, fi_info** made) {
  static std::string domain_name = "test_nic0";
  const FabricFeatures& features = state->features;
  const char* const wanted = hints->fabric_attr->prov_name;
  if (wanted == nullptr || std::string_view(wanted) != features.name ||
      (features.mode & ~hints->mode) != 0 ||
      (features.mr_mode & ~hints->domain_attr->mr_mode) != 0 ||
      ((hints->caps & FI_HMEM) != 0 && !features.has_hmem)) {
    return -FI_ENODATA;
  }
  fi_info& offer = *(*made = copy_offer(hints));
  offer.mode = features.mode;
  offer.tx_attr->inject_size = features.inject_bytes;
  offer.rx_attr->size = kMostPosted;
  offer.ep_attr->max_msg_size = kLongestMessageBytes;
  offer.domain_attr->mr_mode = features.mr_mode;
  offer.domain_attr->mr_key_size = features.key_bytes;
  offer.domain_attr->name = offer.fabric_attr->name = domain_name.data();
  return 0;
}

constexpr wpl::ofi::Api kApi{[]() -> std::uint32_t { return FI_VERSION(2, 0); },
                             make_offer,
                             copy_offer,
                             free_offer,
                             open_fabric,
                             [](int code) -> const char* { return std::strerror(code); }};

void set(bool State::*flag, bool value) {
  const Lock lock(state->mutex);
  *state.*flag = value;
}

}  // namespace
}  // namespace fabric

TestFabric::TestFabric(const FabricFeatures& features) {
  fabric::state.emplace(features);
  wpl::ofi::substitute_api(&fabric::kApi);
}

TestFabric::~TestFabric() {
  wpl::ofi::substitute_api(nullptr);
  fabric::state.reset();
}

TestFabric::Counts TestFabric::counts() {
  const fabric::Lock lock(fabric::state->mutex);
  fabric::state->counts.open_objects = fabric::state->objects.size();
  return fabric::state->counts;
}

void TestFabric::intercept(std::function<void(std::vector<std::byte>&)> interceptor) {
  const fabric::Lock lock(fabric::state->mutex);
  fabric::state->interceptor = std::move(interceptor);
}

void TestFabric::send_as_stranger(std::span<const std::byte> message) {
  const fabric::Lock lock(fabric::state->mutex);
  fabric::find_one<fabric::FakeEndpoint>([&](fabric::FakeEndpoint& each) {
    each.arrived.emplace_back(message.begin(), message.end());
    return false;
  });
}

void TestFabric::block_closes(bool blocked) {
  fabric::set(&fabric::State::closes_blocked, blocked);
}
void TestFabric::hold_transfers(bool held) { fabric::set(&fabric::State::transfers_held, held); }
void TestFabric::fail_transfers(bool failed) {
  fabric::set(&fabric::State::transfers_fail, failed);
}
void TestFabric::fail_sends(bool failed) { fabric::set(&fabric::State::sends_fail, failed); }
void TestFabric::refuse_sends(bool refused) { fabric::set(&fabric::State::sends_refused, refused); }
void TestFabric::refuse_endpoints(bool refused) {
  fabric::set(&fabric::State::endpoints_refused, refused);
}

}  // namespace suite
