// The entry points of mp.h and mp/device.cuh, and their argument checks.
#include <utility>

#include "session.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
struct mp_desc_queue {
  std::vector<mp::Order> orders;
};

namespace mp {
namespace {

/// It has no destructor, since a program may exit without mp_finalize while the GPU is waiting.
Session* current = nullptr;

Session& session() {
  if (current == nullptr) {
    throw Refusal("mp_init has not been called, or mp_finalize has");
  }
  return *current;
}

template <class Body>
int guarded(const char* call, Body body) noexcept {
  try {
    body();
    return MP_SUCCESS;
  } catch (const Broken&) {
    return MP_FAILURE;
  } catch (const std::exception& error) {
    report(call, error.what());
    return MP_FAILURE;
  }
}

// ---- Describing work ---------------------------------------------------------------------------

Work blank(wpl_verb verb, int peer, const mp_reg_t* reg) {
  return {
      .verb = verb, .peer = peer, .key = session().registrations().key_of(required(reg, "reg"))};
}

wpl_piece piece_of(void* data, int size) {
  if (size < 0) {
    throw Refusal(text("the size is %d", size));
  }
  return {data, static_cast<size_t>(size)};
}

Work transfer(wpl_verb verb, void* data, int size, int peer, const mp_reg_t* reg) {
  Work work = blank(verb, peer, reg);
  work.buffer = piece_of(data, size);
  session().check_registered(work.key, work.buffer);
  return work;
}

/// A NIC reads no key for data that is inline, so programs pass a registration of other memory.
Work inline_put(void* data, int size, int peer) {
  Work work{.verb = WPL_VERB_PUT, .peer = peer, .buffer = piece_of(data, size)};
  if (size != 0) {
    const char* const first = &required(static_cast<const char*>(data), "src");
    if (session().is_gpu_memory(first)) {
      throw Refusal("MP_PUT_INLINE needs a source in host memory");
    }
    work.inlined.assign(first, first + size);
  }
  return work;
}

Work vector_transfer(wpl_verb verb, const iovec* blocks, int count, int peer, const mp_reg_t* reg) {
  if (count < 0 || count > WPL_MAX_PIECES) {
    throw Refusal(text("`nblocks` is %d, and must be from 0 to %d", count, WPL_MAX_PIECES));
  }
  Work work = blank(verb, peer, reg);
  for (int i = 0; i < count; ++i) {
    const iovec& block = (&required(blocks, "v"))[i];
    work.pieces.push_back({block.iov_base, block.iov_len});
    session().check_registered(work.key, work.pieces.back());
  }
  return work;
}

Work chosen_send(void* data, int size, int peer, const mp_reg_t* reg, const mp_send_info_t* info) {
  Work work = transfer(WPL_VERB_SEND, data, size, peer, reg);
  const auto for_gpu = [](auto* word) { return word != nullptr ? session().for_gpu(word) : word; };
  work.choice = {for_gpu(required(info, "info").ptr_to_size), for_gpu(info->ptr_to_lkey),
                 for_gpu(info->ptr_to_addr), info->mem_type};
  return work;
}

Work in_window(Work work, size_t offset, const mp_window_t* window) {
  work.window = session().find_window(required(window, "window"));
  work.offset = offset;
  const uint64_t room = wpl_window_bytes(work.window, work.peer);
  if (room == 0 || offset > room || work.buffer.bytes > room - offset) {
    throw Refusal(text("the %zu bytes at offset %zu are outside rank %d's window, which has %lu",
                       work.buffer.bytes, offset, work.peer, room));
  }
  return work;
}

Work put(void* data, int size, const mp_reg_t* reg, int peer, size_t offset,
         const mp_window_t* window, int flags) {
  if ((flags & ~(MP_PUT_INLINE | MP_PUT_NOWAIT)) != 0) {
    throw Refusal(text("the flags are %d, which are not of mp_put_flags", flags));
  }
  return in_window((flags & MP_PUT_INLINE) != 0 ? inline_put(data, size, peer)
                                                : transfer(WPL_VERB_PUT, data, size, peer, reg),
                   offset, window);
}

int checked_condition(int flags) {
  if (flags < MP_WAIT_GEQ || flags > MP_WAIT_AND) {
    throw Refusal(text("the flags are %d, which is not one of mp_wait_flags", flags));
  }
  return flags;
}

Order word_order(Action action, uint32_t* word, uint32_t value, int flags = MP_WAIT_GEQ) {
  const int condition = checked_condition(flags);
  return {action, nullptr, session().for_gpu(word), value, condition};
}

// ---- Making and posting requests ---------------------------------------------------------------

mp_request_t add(Work work, bool is_prepared) {
  return session().proxy().change(
      [&](Queues& queues) { return queues.add(std::move(work), is_prepared); });
}

// `req` is checked first, so that a refused call adds nothing.
void start(Work work, mp_request_t* req) {
  mp_request_t& request = required(req, "req");
  request = add(std::move(work), false);
}

void prepare(Work work, mp_request_t* req) {
  mp_request_t& request = required(req, "req");
  request = add(std::move(work), true);
}

std::span<const mp_request_t> list_of(uint32_t count, const mp_request_t* reqs) {
  return {count != 0 ? &required(reqs, "req") : reqs, count};
}

using Actions = std::initializer_list<Action>;
const Actions kStart{Action::kSend};
const Actions kStartAndWait{Action::kSend, Action::kWait};

/// Each action is done for all the requests before the next.
void post(uint32_t count, const mp_request_t* reqs, Actions actions, cudaStream_t stream) {
  std::vector<Order> orders;
  for (const Action action : actions) {
    for (const mp_request_t request : list_of(count, reqs)) {
      orders.push_back({action, request});
    }
  }
  session().post(stream, orders);
}

void start_on_stream(Work work, mp_request_t* req, Actions actions, cudaStream_t stream) {
  mp_request_t& request = required(req, "req");
  const mp_request_t made = add(std::move(work), true);
  try {
    post(1, &made, actions, stream);
  } catch (const Refusal&) {
    session().proxy().look([&](Queues& queues) { queues.retract(made); });
    throw;
  }
  request = made;
}

void post_word_wait(uint32_t* word, uint32_t value, int flags, cudaStream_t stream) {
  const Order order = word_order(Action::kWaitWord, word, value, flags);
  session().post(stream, {&order, 1});
}

std::vector<Order>& orders_of(const mp_desc_queue_t* dq) {
  return required(required(dq, "dq"), "*dq").orders;
}

void add_order(const mp_desc_queue_t* dq, Action action, const mp_request_t* req, bool receives) {
  const mp_request_t request = required(req, "req");
  if (session().proxy().look([&](Queues& queues) { return queues.is_receive(request); }) !=
      receives) {
    throw Refusal(receives ? "the request is not a receive" : "the request is a receive");
  }
  orders_of(dq).push_back({action, request});
}

}  // namespace

// ---- Descriptors for kernels -------------------------------------------------------------------

int mlx5::get_descriptors(isem32_t* sem, uint32_t* ptr, uint32_t value) {
  return guarded(__func__, [&] {
    isem32_t& result = required(sem, "sem");
    result = session().arm(word_order(Action::kWaitWord, ptr, value)).word;
  });
}

int mlx5::get_descriptors(send_desc_t* desc, mp_request_t* req) {
  return guarded(__func__, [&] {
    send_desc_t& result = required(desc, "desc");
    result = session().arm({Action::kSend, required(req, "req")}).send;
  });
}

int mlx5::get_descriptors(wait_desc_t* desc, mp_request_t* req) {
  return guarded(__func__, [&] {
    wait_desc_t& result = required(desc, "desc");
    result = session().arm({Action::kWait, required(req, "req")}).wait;
  });
}

}  // namespace mp

using namespace mp;

// ---- Set-up and registration -------------------------------------------------------------------

int mp_query_param(mp_param_t param, int* value) {
  return guarded(__func__, [&] {
    if (param != MP_PARAM_VERSION) {
      throw Refusal(text("there is no parameter %d", param));
    }
    required(value, "value") = MP_API_VERSION;
  });
}

int wpl_mp_init(int rank, int size, wpl_allgather_fn allgather, void* user, const int* peers,
                int count, int flags) {
  return guarded("mp_init", [&] {
    if (size < 1 || allgather == nullptr) {
      throw Refusal("MPI_Init has not been called, or the communicator is MPI_COMM_NULL");
    }
    if (current != nullptr) {
      throw Refusal("it has been called already, and mp_finalize has not");
    }
    wpl_comm_options options{};
    options.struct_bytes = sizeof options;
    options.flags = WPL_COMM_THREAD_SAFE;
    options.rank = rank;
    options.size = size;
    options.allgather = allgather;
    options.allgather_user = user;
    current = new Session(options, peers, count, flags);
  });
}

void mp_finalize() {
  guarded(__func__, [] { session().leave(); });
  delete std::exchange(current, nullptr);
}

int mp_register(void* addr, size_t length, mp_reg_t* reg, uint64_t flags) {
  return guarded(__func__, [&] {
    mp_reg_t& result = required(reg, "reg");
    result = session().registrations().add(addr, length, flags);
  });
}

int mp_deregister(mp_reg_t* reg) {
  return guarded(__func__, [&] {
    session().registrations().remove(required(reg, "reg"));
    *reg = nullptr;
  });
}

// ---- Messages ----------------------------------------------------------------------------------

int mp_irecv(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req) {
  return guarded(__func__, [&] { start(transfer(WPL_VERB_RECV, buf, size, peer, reg), req); });
}

int mp_isend(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req) {
  return guarded(__func__, [&] { start(transfer(WPL_VERB_SEND, buf, size, peer, reg), req); });
}

int mp_irecvv(iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req) {
  return guarded(__func__,
                 [&] { start(vector_transfer(WPL_VERB_RECV, v, nblocks, peer, reg), req); });
}

int mp_isendv(iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req) {
  return guarded(__func__,
                 [&] { start(vector_transfer(WPL_VERB_SEND, v, nblocks, peer, reg), req); });
}

int mp_wait(mp_request_t* req) {
  return guarded(__func__, [&] { session().wait(list_of(1, req)); });
}

int mp_wait_all(uint32_t count, mp_request_t* reqs) {
  return guarded(__func__, [&] { session().wait(list_of(count, reqs)); });
}

int mp_progress_all(uint32_t count, mp_request_t* reqs) {
  int ended = 0;
  const int result = guarded(__func__, [&] { ended = session().progress(list_of(count, reqs)); });
  return result == MP_SUCCESS ? ended : -result;
}

// ---- Streams -----------------------------------------------------------------------------------

int mp_send_on_stream(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                      cudaStream_t stream) {
  return guarded(__func__, [&] {
    start_on_stream(transfer(WPL_VERB_SEND, buf, size, peer, reg), req, kStartAndWait, stream);
  });
}

int mp_isend_on_stream(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                       cudaStream_t stream) {
  return guarded(__func__, [&] {
    start_on_stream(transfer(WPL_VERB_SEND, buf, size, peer, reg), req, kStart, stream);
  });
}

int mp_isendv_on_stream(iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req,
                        cudaStream_t stream) {
  return guarded(__func__, [&] {
    start_on_stream(vector_transfer(WPL_VERB_SEND, v, nblocks, peer, reg), req, kStart, stream);
  });
}

int mp_wait_on_stream(mp_request_t* req, cudaStream_t stream) {
  return guarded(__func__, [&] { post(1, req, {Action::kWait}, stream); });
}

int mp_wait_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream) {
  return guarded(__func__, [&] { post(count, reqs, {Action::kWait}, stream); });
}

int mp_send_prepare(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req) {
  return guarded(__func__, [&] { prepare(transfer(WPL_VERB_SEND, buf, size, peer, reg), req); });
}

int mp_sendv_prepare(iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req) {
  return guarded(__func__,
                 [&] { prepare(vector_transfer(WPL_VERB_SEND, v, nblocks, peer, reg), req); });
}

int mp_send_post_on_stream(mp_request_t* req, cudaStream_t stream) {
  return guarded(__func__, [&] { post(1, req, kStartAndWait, stream); });
}

int mp_isend_post_on_stream(mp_request_t* req, cudaStream_t stream) {
  return guarded(__func__, [&] { post(1, req, kStart, stream); });
}

int mp_send_post_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream) {
  return guarded(__func__, [&] { post(count, reqs, kStartAndWait, stream); });
}

int mp_isend_post_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream) {
  return guarded(__func__, [&] { post(count, reqs, kStart, stream); });
}

// ---- Sends whose size, key and address a kernel sets -------------------------------------------

int mp_alloc_send_info(mp_send_info_t* info, int mem_type) {
  return guarded(__func__, [&] {
    mp_send_info_t& result = required(info, "info");
    result = session().allocate_send_info(mem_type);
  });
}

int mp_dealloc_send_info(mp_send_info_t* info) {
  return guarded(__func__, [&] {
    session().free_send_info(required(info, "info"));
    *info = {};
  });
}

uint32_t mp_get_lkey_from_mr(mp_reg_t* reg) {
  uint32_t key = 0;
  guarded(__func__, [&] { key = session().registrations().key_of(required(reg, "reg")); });
  return key;
}

int mp_prepare_send_exp(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                        mp_send_info_t* info) {
  return guarded(__func__, [&] { prepare(chosen_send(buf, size, peer, reg, info), req); });
}

int mp_post_send_on_stream_exp(int peer, mp_request_t* req, cudaStream_t stream) {
  return guarded(__func__, [&] {
    const int prepared_for = session().proxy().look(
        [&](Queues& queues) { return queues.peer_of(required(req, "req")); });
    if (peer != prepared_for) {
      throw Refusal(text("the peer is %d, but the request is for rank %d", peer, prepared_for));
    }
    post(1, req, kStart, stream);
  });
}

int mp_isend_on_stream_exp(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                           mp_send_info_t* info, cudaStream_t stream) {
  return guarded(__func__, [&] {
    start_on_stream(chosen_send(buf, size, peer, reg, info), req, kStart, stream);
  });
}

// ---- Windows -----------------------------------------------------------------------------------

int mp_window_create(void* addr, size_t size, mp_window_t* window) {
  return guarded(__func__, [&] {
    const mp_window_t made = session().create_window(addr, window != nullptr ? size : 0);
    required(window, "window") = made;  // Only now, since the other ranks wait for this one.
  });
}

int mp_window_destroy(mp_window_t* window) {
  return guarded(__func__, [&] {
    session().destroy_window(required(window, "window"));
    *window = nullptr;
  });
}

int mp_iput(void* src, int size, mp_reg_t* reg, int peer, size_t displ, mp_window_t* window,
            mp_request_t* req, int flags) {
  return guarded(__func__, [&] { start(put(src, size, reg, peer, displ, window, flags), req); });
}

int mp_iget(void* dst, int size, mp_reg_t* reg, int peer, size_t displ, mp_window_t* window,
            mp_request_t* req) {
  return guarded(__func__, [&] {
    start(in_window(transfer(WPL_VERB_GET, dst, size, peer, reg), displ, window), req);
  });
}

int mp_iput_on_stream(void* src, int size, mp_reg_t* reg, int peer, size_t displ,
                      mp_window_t* window, mp_request_t* req, int flags, cudaStream_t stream) {
  return guarded(__func__, [&] {
    start_on_stream(put(src, size, reg, peer, displ, window, flags), req, kStart, stream);
  });
}

int mp_put_prepare(void* src, int size, mp_reg_t* reg, int peer, size_t displ, mp_window_t* window,
                   mp_request_t* req, int flags) {
  return guarded(__func__, [&] { prepare(put(src, size, reg, peer, displ, window, flags), req); });
}

int mp_iput_post_on_stream(mp_request_t* req, cudaStream_t stream) {
  return guarded(__func__, [&] { post(1, req, kStart, stream); });
}

int mp_iput_post_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream) {
  return guarded(__func__, [&] { post(count, reqs, kStart, stream); });
}

// ---- Words -------------------------------------------------------------------------------------

int mp_wait32(uint32_t* ptr, uint32_t value, int flags) {
  return guarded(__func__, [&] { session().wait_word(ptr, checked_condition(flags), value); });
}

int mp_wait32_on_stream(uint32_t* ptr, uint32_t value, int flags, cudaStream_t stream) {
  return guarded(__func__, [&] { post_word_wait(ptr, value, flags, stream); });
}

int mp_wait_dword_geq_on_stream(uint32_t* ptr, uint32_t value, cudaStream_t stream) {
  return guarded(__func__, [&] { post_word_wait(ptr, value, MP_WAIT_GEQ, stream); });
}

int mp_wait_dword_eq_on_stream(uint32_t* ptr, uint32_t value, cudaStream_t stream) {
  return guarded(__func__, [&] { post_word_wait(ptr, value, MP_WAIT_EQ, stream); });
}

// ---- Descriptor queues -------------------------------------------------------------------------

int mp_desc_queue_alloc(mp_desc_queue_t* dq) {
  return guarded(__func__, [&] {
    mp_desc_queue_t& result = required(dq, "dq");
    result = new mp_desc_queue;
  });
}

int mp_desc_queue_free(mp_desc_queue_t* dq) {
  return guarded(__func__, [&] { delete std::exchange(required(dq, "dq"), nullptr); });
}

int mp_desc_queue_add_send(mp_desc_queue_t* dq, mp_request_t* req) {
  return guarded(__func__, [&] { add_order(dq, Action::kSend, req, /*receives*/ false); });
}

int mp_desc_queue_add_wait_send(mp_desc_queue_t* dq, mp_request_t* req) {
  return guarded(__func__, [&] { add_order(dq, Action::kWait, req, /*receives*/ false); });
}

int mp_desc_queue_add_wait_recv(mp_desc_queue_t* dq, mp_request_t* req) {
  return guarded(__func__, [&] { add_order(dq, Action::kWait, req, /*receives*/ true); });
}

int mp_desc_queue_add_wait_value32(mp_desc_queue_t* dq, uint32_t* ptr, uint32_t value, int flags) {
  return guarded(
      __func__, [&] { orders_of(dq).push_back(word_order(Action::kWaitWord, ptr, value, flags)); });
}

int mp_desc_queue_add_write_value32(mp_desc_queue_t* dq, uint32_t* ptr, uint32_t value) {
  return guarded(__func__,
                 [&] { orders_of(dq).push_back(word_order(Action::kWriteWord, ptr, value)); });
}

int mp_desc_queue_post_on_stream(cudaStream_t stream, mp_desc_queue_t* dq, int flags) {
  return guarded(__func__, [&] {
    if (flags != 0) {
      throw Refusal(text("the flags are %d, and must be 0", flags));
    }
    session().post(stream, orders_of(dq));
    orders_of(dq).clear();
  });
}
