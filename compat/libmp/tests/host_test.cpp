// The layer in host memory. Where a kernel would ring a descriptor's bell, the CPU does.
#include <mp/device.cuh>

#include "checks.hpp"

extern "C" int register_from_c(void* data, size_t bytes, mp_reg_t* range, mp_reg_t* everything);

namespace suite {
namespace {

/// On both sides of the eager limits.
constexpr int kSizes[] = {0, 1, 49, 4097, 40'000, 300'000};
constexpr int kLongest = 300'000;

/// Long enough for an operation that is wrongly let go to arrive.
constexpr useconds_t kSettleUs = 30'000;

struct Buffer {
  explicit Buffer(std::vector<char> content)
      : bytes(std::move(content)), reg(registered(bytes.data(), bytes.size())) {}
  explicit Buffer(size_t length) : Buffer(std::vector<char>(length)) {}

  char* at(size_t offset = 0) { return bytes.data() + offset; }
  bool has(size_t offset, const char* expected, size_t length) {
    return std::memcmp(at(offset), expected, length) == 0;
  }

  std::vector<char> bytes;
  mp_reg_t reg;
};

template <class Descriptor>
void ring(const Descriptor& descriptor) {
  __atomic_store_n(&descriptor.bell->ticket, descriptor.ticket, __ATOMIC_RELEASE);
}

void messages_fill_receives_in_order() {
  Buffer out(pattern(rank, 0, kLongest + 1));
  Buffer in(std::size(kSizes) * kLongest);
  std::vector<mp_request_t> requests;
  for (const int bytes : kSizes) {
    OK(mp_isend(out.at(1), bytes, next, &out.reg, &requests.emplace_back()));
  }
  barrier();
  for (size_t i = 0; i < std::size(kSizes); ++i) {
    OK(mp_irecv(in.at(i * kLongest), kLongest, previous, &in.reg, &requests.emplace_back()));
  }
  const auto count = static_cast<uint32_t>(requests.size());
  OK(mp_wait_all(count, requests.data()));
  const std::vector<char> expected = pattern(previous, 0, kLongest + 1);
  for (size_t i = 0; i < std::size(kSizes); ++i) {
    CHECK(in.has(i * kLongest, expected.data() + 1, kSizes[i]));
    CHECK(kSizes[i] == kLongest || *in.at(i * kLongest + kSizes[i]) == 0);
  }
  OK(mp_wait_all(count, requests.data()));
  CHECK(mp_progress_all(count, requests.data()) == static_cast<int>(count));
}

void vectors_are_cut_differently_on_each_side() {
  Buffer out(pattern(rank, 0, 100));
  Buffer in(100);
  iovec from[] = {{out.at(50), 30}, {out.at(0), 0}, {out.at(0), 10}};
  iovec to[] = {{in.at(90), 5}, {in.at(0), 35}};
  mp_request_t requests[2];
  OK(mp_irecvv(to, 2, previous, &in.reg, &requests[0]));
  OK(mp_isendv(from, 3, next, &out.reg, &requests[1]));
  OK(mp_wait_all(2, requests));
  const std::vector<char> sent = pattern(previous, 0, 100);
  CHECK(in.has(90, &sent[50], 5) && in.has(0, &sent[55], 25) && in.has(25, &sent[0], 10));
}

void registration_has_two_forms() {
  std::vector<char> out = pattern(rank, 0, 64);
  std::vector<char> in(64);
  mp_reg_t range = nullptr;
  mp_reg_t everything = nullptr;
  mp_request_t requests[2];
  OK(register_from_c(out.data(), out.size(), &range, &everything));
  FAILS(mp_irecv(in.data(), 64, previous, &range, &requests[0]), "outside the registration");
  OK(mp_irecv(in.data(), 64, previous, &everything, &requests[0]));
  OK(mp_isend(out.data(), 64, next, &range, &requests[1]));
  OK(mp_wait_all(2, requests));
  CHECK(in == pattern(previous, 0, 64));
  mp_reg_t copy = range;
  OK(mp_deregister(&range));
  FAILS(mp_deregister(&copy), "has been deregistered");
  FAILS(mp_register(in.data(), 64, &range, 1), "IBV_EXP_ACCESS_ON_DEMAND");
}

void a_flag_follows_its_data() {
  Buffer out(pattern(rank, 0, kLongest));
  Buffer exposed(kLongest + 8);
  uint32_t one = 1;
  mp_window_t window = nullptr;
  mp_request_t request = nullptr;
  OK(mp_window_create(exposed.at(), kLongest + 8, &window));
  OK(mp_iput(out.at(), kLongest, &out.reg, next, 0, &window, &request, MP_PUT_NOWAIT));
  OK(mp_iput(&one, 4, &out.reg, next, kLongest + 4, &window, &request, MP_PUT_INLINE));
  one = 7;
  OK(mp_wait32(reinterpret_cast<uint32_t*>(exposed.at(kLongest + 4)), 1, MP_WAIT_EQ));
  CHECK(exposed.has(0, pattern(previous, 0, kLongest).data(), kLongest));

  Buffer back(1000);
  OK(mp_iget(back.at(), 1000, &back.reg, next, 3, &window, &request));
  OK(mp_wait(&request));
  CHECK(back.has(0, out.at(3), 1000));
  FAILS(mp_iget(back.at(), 9, &back.reg, next, kLongest, &window, &request), "outside rank");
  FAILS(mp_iput(out.at(), 4, &out.reg, next, 0, &window, &request, 4), "mp_put_flags");
  FAILS(mp_iput(&one, 4, &out.reg, next, 0, &window, &request, 0), "outside the registration");
  FAILS(mp_iput(nullptr, 4, &out.reg, next, 0, &window, &request, MP_PUT_INLINE), "is NULL");
  barrier();
  mp_window_t copy = window;
  OK(mp_window_destroy(&window));
  FAILS(mp_iput(out.at(), 4, &out.reg, next, 0, &copy, &request, 0), "has been destroyed");
}

// The send is too long to end before its receive, so only the layer holds the put back.
void a_put_waits_for_the_send_before_it() {
  Buffer out(kLongest);
  Buffer in(kLongest);
  alignas(8) uint32_t words[2] = {};
  uint32_t one = 1;
  mp_window_t window = nullptr;
  mp_request_t requests[3];
  OK(mp_window_create(words, sizeof words, &window));
  OK(mp_isend(out.at(), kLongest, next, &out.reg, &requests[0]));
  OK(mp_iput(&one, 4, &out.reg, next, 0, &window, &requests[1], MP_PUT_INLINE));
  barrier();
  usleep(kSettleUs);
  CHECK(__atomic_load_n(words, __ATOMIC_ACQUIRE) == 0);
  OK(mp_irecv(in.at(), kLongest, previous, &in.reg, &requests[2]));
  OK(mp_wait32(words, 1, MP_WAIT_EQ));
  OK(mp_wait_all(3, requests));
  barrier();
}

void word_waits_keep_their_conditions() {
  struct Case {
    int condition;
    uint32_t value, before, after;
  };
  alignas(8) uint32_t words[2] = {};
  mp_reg_t reg = registered(words, sizeof words);
  mp_window_t window = nullptr;
  OK(mp_window_create(words, sizeof words, &window));
  for (const Case& each : {Case{MP_WAIT_GEQ, 5, 4, 6}, Case{MP_WAIT_GEQ, 2, 0xfffffff0, 2},
                           Case{MP_WAIT_EQ, 5, 6, 5}, Case{MP_WAIT_AND, 6, 9, 2}}) {
    words[0] = rank == 0 ? each.after : each.before;
    barrier();
    if (rank == 0) {
      for (const size_t offset : {4, 0}) {  // A change of its neighbour must not end the wait.
        mp_request_t request = nullptr;
        usleep(kSettleUs / 4);
        OK(mp_iput(words, 4, &reg, 1, offset, &window, &request, 0));
        OK(mp_wait(&request));
      }
    } else if (rank == 1) {
      OK(mp_wait32(words, each.value, each.condition));
      CHECK(words[0] == each.after);
    }
    barrier();
  }
}

void a_prepared_send_keeps_its_place() {
  Buffer out(16);
  Buffer in(16);
  mp_request_t sends[2];
  mp_request_t receives[2];
  OK(mp_irecv(in.at(0), 8, previous, &in.reg, &receives[0]));
  OK(mp_irecv(in.at(8), 8, previous, &in.reg, &receives[1]));
  iovec block{out.at(0), 8};
  OK(mp_sendv_prepare(&block, 1, next, &out.reg, &sends[0]));
  OK(mp_isend(out.at(8), 8, next, &out.reg, &sends[1]));
  FAILS(mp_wait(&sends[0]), "prepared but not posted");
  FAILS(mp_wait(&sends[1]), "an earlier send");
  mp::mlx5::send_desc_t send{};
  mp::mlx5::wait_desc_t wait{};
  FAILS(mp::mlx5::get_descriptors(&wait, &sends[0]), "prepared but not posted");
  OK(mp::mlx5::get_descriptors(&send, &sends[0]));
  FAILS(mp::mlx5::get_descriptors(&send, &sends[0]), "posted already");
  usleep(kSettleUs);
  CHECK(mp_progress_all(2, receives) == 0);
  barrier();

  std::memcpy(out.at(), pattern(rank, 0, 16).data(), 16);
  ring(send);
  OK(mp_wait_all(2, receives));
  CHECK(in.bytes == pattern(previous, 0, 16));
  OK(mp_wait_all(2, sends));
}

void send_info_is_read_when_the_bell_rings() {
  Buffer prepared(8);
  Buffer chosen(pattern(rank, 0, 64));
  Buffer in(64);
  mp_send_info_t info{};
  mp_request_t requests[2];
  mp::mlx5::send_desc_t send{};
  OK(mp_alloc_send_info(&info, MP_HOSTMEM));
  OK(mp_irecv(in.at(), 64, previous, &in.reg, &requests[0]));
  OK(mp_prepare_send_exp(prepared.at(), 8, next, &prepared.reg, &requests[1], &info));
  OK(mp::mlx5::get_descriptors(&send, &requests[1]));
  CHECK(send.size == info.ptr_to_size && send.key == info.ptr_to_lkey &&
        send.address == info.ptr_to_addr);
  *send.bell = {0, reinterpret_cast<uintptr_t>(chosen.at(4)), 20, mp_get_lkey_from_mr(&chosen.reg)};
  ring(send);
  OK(mp_wait_all(2, requests));
  CHECK(in.has(0, &pattern(previous, 0, 64)[4], 20) && *in.at(20) == 0);
  OK(mp_dealloc_send_info(&info));
  FAILS(mp_dealloc_send_info(&info), "has been freed");
}

void polling_counts_a_request_after_its_signal() {
  Buffer buffer(8);
  mp_request_t requests[2];
  mp::mlx5::wait_desc_t wait{};
  OK(mp_irecv(buffer.at(), 0, previous, &buffer.reg, &requests[0]));
  OK(mp_isend(buffer.at(), 0, next, &buffer.reg, &requests[1]));
  OK(mp_wait_all(2, requests));
  OK(mp::mlx5::get_descriptors(&wait, &requests[0]));
  CHECK(mp_progress_all(2, requests) == 1);
  ring(wait);
  CHECK(mp_progress_all(2, requests) == 2);
}

void handles_end_with_their_session() {
  char byte = 0;
  mp_reg_t regs[2];
  mp_window_t windows[2];
  for (const int i : {0, 1}) {
    mp_finalize();
    OK(mp_init(MPI_COMM_WORLD, nullptr, 0, MP_INIT_DEFAULT, 0));
    regs[i] = registered(&byte, 1);
    OK(mp_window_create(&byte, 1, &windows[i]));
  }
  FAILS(mp_deregister(&regs[0]), "has been deregistered");
  FAILS(mp_window_destroy(&windows[0]), "has been destroyed");
  OK(mp_deregister(&regs[1]));
  OK(mp_window_destroy(&windows[1]));
}

void bells_run_out_and_come_back() {
  constexpr int kLimit = 16384;
  Buffer buffer(8);
  mp_request_t requests[2];
  OK(mp_irecv(buffer.at(), 0, previous, &buffer.reg, &requests[0]));
  OK(mp_isend(buffer.at(), 0, next, &buffer.reg, &requests[1]));
  std::vector<mp::mlx5::wait_desc_t> waits(kLimit);
  for (mp::mlx5::wait_desc_t& wait : waits) {
    OK(mp::mlx5::get_descriptors(&wait, &requests[0]));
  }
  FAILS(mp::mlx5::get_descriptors(&waits[0], &requests[0]), "at most 16384");
  ring(waits[0]);
  OK(mp::mlx5::get_descriptors(&waits[0], &requests[0]));
  for (const mp::mlx5::wait_desc_t& wait : waits) {
    ring(wait);
  }
  OK(mp_wait_all(2, requests));
}

void misuse_is_refused_and_changes_nothing() {
  Buffer buffer(pattern(rank, 0, 8));
  mp_request_t request = nullptr;
  mp_desc_queue_t queue = nullptr;
  std::vector<iovec> blocks(1025, {buffer.at(), 0});
  FAILS(mp_init(MPI_COMM_WORLD, &next, 1, 0, 0), "called already");
  FAILS(mp_wait(&request), "which no call has made");
  FAILS(mp_wait(nullptr), "is NULL");
  FAILS(mp_isend(buffer.at(), 8, next, &buffer.reg, nullptr), "`req` is NULL");
  FAILS(mp_isend(buffer.at(), 8, next, nullptr, &request), "`reg` is NULL");
  FAILS(mp_isend(buffer.at(), -1, next, &buffer.reg, &request), "the size is -1");
  FAILS(mp_isend(buffer.at(1), 8, next, &buffer.reg, &request), "outside the registration");
  FAILS(mp_isend(buffer.at(), 8, rank, &buffer.reg, &request), "not one of the peers");
  FAILS(mp_isendv(blocks.data(), 1025, next, &buffer.reg, &request), "from 0 to 1024");
  FAILS(mp_wait32(reinterpret_cast<uint32_t*>(buffer.at(1)), 0, MP_WAIT_EQ), "not aligned");
  FAILS(mp_wait32(reinterpret_cast<uint32_t*>(buffer.at()), 0, 3), "mp_wait_flags");
  FAILS(mp_desc_queue_add_write_value32(&queue, reinterpret_cast<uint32_t*>(buffer.at()), 0),
        "is NULL");
  FAILS(mp_isend_on_stream(buffer.at(), 8, next, &buffer.reg, &request, nullptr), "needs a GPU");

  OK(mp_isendv(blocks.data(), 1024, next, &buffer.reg, &request));
  OK(mp_desc_queue_alloc(&queue));
  FAILS(mp_desc_queue_add_wait_recv(&queue, &request), "not a receive");
  OK(mp_desc_queue_free(&queue));
  OK(mp_wait(&request));
  OK(mp_irecv(buffer.at(), 0, previous, &buffer.reg, &request));
  OK(mp_wait(&request));
}

void one_ranks_bad_argument_fails_init_on_all() {
  mp_finalize();
  mp_reg_t reg = nullptr;
  FAILS(mp_register(&reg, 1, &reg), "mp_init has not been called");
  int peer = rank == 1 ? size : next;
  FAILS(mp_init(MPI_COMM_WORLD, &peer, 1, 0, 0), rank == 1 ? "is not one of" : "failed on rank 1");
  FAILS(mp_init(MPI_COMM_NULL, &next, 1, 0, 0), "MPI_COMM_NULL");
  OK(mp_init(MPI_COMM_WORLD, nullptr, 0, MP_INIT_WQ_ON_GPU, 0));
  int version = 0;
  OK(mp_query_param(MP_PARAM_VERSION, &version));
  CHECK(version == 0x20000 && MP_API_VERSION_COMPATIBLE(version));
  CHECK(!MP_API_VERSION_COMPATIBLE(0x30000));
}

/// A rank is told why a peer has failed only if the two were connected.
void connect_the_ring() {
  Buffer buffer(1);
  mp_request_t requests[2];
  OK(mp_irecv(buffer.at(), 0, previous, &buffer.reg, &requests[0]));
  OK(mp_isend(buffer.at(), 0, next, &buffer.reg, &requests[1]));
  OK(mp_wait_all(2, requests));
  barrier();
}

/// Every rank waits for a message that nobody sends, and must hear the words.
void expect_all_to_fail(Buffer& buffer, const char* words) {
  mp_request_t request = nullptr;
  FAILS(mp_irecv(buffer.at(), 1, next, &buffer.reg, &request) || mp_wait(&request), words);
  CHECK(mp_isend(buffer.at(), 1, next, &buffer.reg, &request) == MP_FAILURE);
  CHECK(mp_progress_all(0, nullptr) == -MP_FAILURE);
}

void a_message_too_long_fails_every_rank() {
  connect_the_ring();
  Buffer buffer(pattern(rank, 0, 16));
  mp_request_t request = nullptr;
  if (rank < 2) {
    OK(rank == 0 ? mp_isend(buffer.at(), 16, 1, &buffer.reg, &request)
                 : mp_irecv(buffer.at(), 8, 0, &buffer.reg, &request));
  }
  expect_all_to_fail(buffer, "receive from rank 0");
  CHECK(buffer.has(8, &pattern(rank, 0, 16)[8], 8));
}

void a_choice_outside_its_registration_fails() {
  connect_the_ring();
  Buffer buffer(8);
  uint32_t bytes = 0;
  if (rank == 0) {
    mp_send_info_t info{&bytes, nullptr, nullptr, MP_HOSTMEM};
    mp_request_t request = nullptr;
    mp::mlx5::send_desc_t send{};
    OK(mp_prepare_send_exp(buffer.at(), 8, next, &buffer.reg, &request, &info));
    OK(mp::mlx5::get_descriptors(&send, &request));
    send.bell->size = 9;
    ring(send);
  }
  expect_all_to_fail(buffer, "the 9 bytes");
}

void a_dead_rank_ends_a_wait_for_a_word() {
  connect_the_ring();
  alignas(8) uint32_t words[2] = {};
  lose_the_last_rank();
  FAILS(mp_wait32(words, 1, MP_WAIT_GEQ), "rank 2");
}

void a_receive_times_out() {
  Buffer buffer(8);
  expect_all_to_fail(buffer, "timed out");
}

void a_wait_that_never_signals_times_out() {
  Buffer buffer(8);
  mp_request_t request = nullptr;
  mp::mlx5::wait_desc_t wait{};
  OK(mp_isend(buffer.at(), 8, next, &buffer.reg, &request));
  OK(mp::mlx5::get_descriptors(&wait, &request));
  FAILS(mp_wait(&request), "has not signalled");
}

}  // namespace
}  // namespace suite

// With an argument, it runs the tests that need a short WARPLINE_TIMEOUT. It needs three ranks.
int main(int argc, char** /*argv*/) {
  using namespace suite;
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  start();
  if (argc > 1) {
    RUN(a_receive_times_out);
    RUN(a_wait_that_never_signals_times_out);
    return MPI_Finalize();
  }
  RUN(messages_fill_receives_in_order);
  RUN(vectors_are_cut_differently_on_each_side);
  RUN(registration_has_two_forms);
  RUN(a_flag_follows_its_data);
  RUN(a_put_waits_for_the_send_before_it);
  RUN(word_waits_keep_their_conditions);
  RUN(a_prepared_send_keeps_its_place);
  RUN(send_info_is_read_when_the_bell_rings);
  RUN(polling_counts_a_request_after_its_signal);
  RUN(handles_end_with_their_session);
  RUN(bells_run_out_and_come_back);
  RUN(misuse_is_refused_and_changes_nothing);
  RUN(one_ranks_bad_argument_fails_init_on_all);
  RUN(a_message_too_long_fails_every_rank);
  RUN(a_choice_outside_its_registration_fails);
  RUN(a_dead_rank_ends_a_wait_for_a_word);
}
