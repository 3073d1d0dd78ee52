/* libmp's interface, on Warpline. docs/moving.md has the differences.
 *
 * Rules that hold for every function:
 *  - It returns MP_SUCCESS, or writes the cause to stderr and returns MP_FAILURE.
 *  - A refused argument changes nothing. But the first operation or wait that fails, as when a peer
 *    dies or WARPLINE_TIMEOUT passes, ends all others, here and then from peer to peer. Its cause
 *    is written once, and only mp_finalize is left.
 *  - One thread calls at a time.
 *  - Sends, puts and gets to one peer start in the order of the calls that made their requests.
 */
#ifndef WARPLINE_MP_H
#define WARPLINE_MP_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* Programs count on these being included. The library itself is built without them. */
#ifndef WPL_MP_LIBRARY
#include <mpi.h>
#if __has_include(<cuda_runtime.h>)
#include <cuda.h>
#include <cuda_runtime.h>
#endif
#endif
#ifndef __DRIVER_TYPES_H__
typedef struct CUstream_st* cudaStream_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define MP_SUCCESS 0
#define MP_FAILURE 1

#define MP_API_MAJOR_VERSION 2
#define MP_API_MINOR_VERSION 0
#define MP_API_VERSION (MP_API_MAJOR_VERSION * 0x10000 + MP_API_MINOR_VERSION)
#define MP_API_VERSION_COMPATIBLE(version) \
  ((version) / 0x10000 == MP_API_MAJOR_VERSION && (version) >= MP_API_VERSION)

typedef enum mp_param { MP_PARAM_VERSION, MP_NUM_PARAMS } mp_param_t;

int mp_query_param(mp_param_t param, int* value);

/* ---- Set-up --------------------------------------------------------------------------------- */

/* These placed a NIC's queues. They are accepted, and have no effect. */
enum mp_init_flags {
  MP_INIT_DEFAULT,
  MP_INIT_WQ_ON_GPU,
  MP_INIT_RX_CQ_ON_GPU,
  MP_INIT_TX_CQ_ON_GPU,
  MP_INIT_DBREC_ON_GPU
};

/* For mp_init, which is inline so that one library serves every MPI. */
int wpl_mp_init(int rank, int size, int (*allgather)(const void*, void*, size_t, void*), void* user,
                const int* peers, int count, int flags);

#ifndef WPL_MP_LIBRARY
static inline int wpl_mp_allgather(const void* mine, void* all, size_t bytes, void* comm) {
  return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm*)comm);
}

/* Every rank of `comm` calls it, with the ranks that it will name as peers. The GPU is the calling
 * thread's, whatever `gpu_id` is. Without one, the calls that take a stream fail. */
static inline int mp_init(MPI_Comm comm, int* peers, int count, int flags, int gpu_id) {
  int is_initialized = 0;
  int rank = 0;
  int size = 0;
  (void)gpu_id;
  MPI_Initialized(&is_initialized);
  if (is_initialized && comm != MPI_COMM_NULL) {
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
  }
  return wpl_mp_init(rank, size, wpl_mp_allgather, &comm, peers, count, flags);
}
#endif

/* Every rank calls it. It ends what is in flight, waits for all the GPU's work, and frees every
 * registration, window and send info. mp_init may follow. */
void mp_finalize(void);

/* ---- Registration --------------------------------------------------------------------------- */

typedef struct mp_reg* mp_reg_t;

/* As `flags`: the registration covers all host memory, whatever `addr` and `length` are, and pages
 * it on demand. */
#ifndef IBV_EXP_ACCESS_ON_DEMAND
#define IBV_EXP_ACCESS_ON_DEMAND (UINT64_C(1) << 46)
#endif

/* `flags` may be left out. A buffer must lie in the registration that is passed with it. */
#ifdef __cplusplus
int mp_register(void* addr, size_t length, mp_reg_t* reg, uint64_t flags = 0);
#else
int mp_register(void* addr, size_t length, mp_reg_t* reg, uint64_t flags);
#define WPL_MP_REGISTER(addr, length, reg, flags, ...) mp_register(addr, length, reg, flags)
#define mp_register(...) WPL_MP_REGISTER(__VA_ARGS__, 0, 0)
#endif
int mp_deregister(mp_reg_t* reg);

/* ---- Messages ------------------------------------------------------------------------------- */

/* It holds no memory, and stays valid until mp_finalize: it may be waited for often, or never. The
 * buffer belongs to the library until the operation has ended. */
typedef struct mp_request* mp_request_t;

/* There are no tags: a peer's messages fill the receives in order. A longer one is a failure. */
int mp_irecv(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req);
int mp_isend(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req);

/* A vector has at most 1,024 blocks, and is copied before the call returns. */
int mp_irecvv(struct iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req);
int mp_isendv(struct iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req);

/* If a stream or a kernel waits for a request too, these return only after it has done so. */
int mp_wait(mp_request_t* req);
int mp_wait_all(uint32_t count, mp_request_t* reqs);

/* Returns for how many of the requests mp_wait would return at once, or -MP_FAILURE. */
int mp_progress_all(uint32_t count, mp_request_t* reqs);

/* ---- Streams -------------------------------------------------------------------------------- */
/* An operation starts after the stream's earlier work. A `send` holds the later work until it has
 * ended, and an `isend` or an `iput` does not. None of these can be captured in a graph. */

int mp_send_on_stream(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                      cudaStream_t stream);
int mp_isend_on_stream(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                       cudaStream_t stream);
int mp_isendv_on_stream(struct iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req,
                        cudaStream_t stream);

int mp_wait_on_stream(mp_request_t* req, cudaStream_t stream);
int mp_wait_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream);

/* A prepared request has its place in the order. It is posted once: by the calls below, by a
 * descriptor queue or by a kernel. Until then it holds up the later ones to its peer. */
int mp_send_prepare(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req);
int mp_sendv_prepare(struct iovec* v, int nblocks, int peer, mp_reg_t* reg, mp_request_t* req);

int mp_send_post_on_stream(mp_request_t* req, cudaStream_t stream);
int mp_isend_post_on_stream(mp_request_t* req, cudaStream_t stream);
int mp_send_post_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream);
int mp_isend_post_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream);

/* ---- Sends whose size, key and address a kernel sets ---------------------------------------- */

/* The GPU reads these when it starts the send. A pointer that is NULL, and a key or an address that
 * is 0, leave what was prepared. A choice outside the key's registration is a failure. */
typedef struct mp_send_info {
  uint32_t* ptr_to_size;
  uint32_t* ptr_to_lkey;
  uintptr_t* ptr_to_addr;
  int mem_type;
} mp_send_info_t;

enum mp_mem_type { MP_HOSTMEM, MP_HOSTMEM_PINNED, MP_GPUMEM };

/* The three values start at 0. Freeing them may wait for all the GPU's work. */
int mp_alloc_send_info(mp_send_info_t* info, int mem_type);
int mp_dealloc_send_info(mp_send_info_t* info);

/* Returns 0, which is no key, on failure. */
uint32_t mp_get_lkey_from_mr(mp_reg_t* reg);

int mp_prepare_send_exp(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                        mp_send_info_t* info);
int mp_post_send_on_stream_exp(int peer, mp_request_t* req, cudaStream_t stream);
int mp_isend_on_stream_exp(void* buf, int size, int peer, mp_reg_t* reg, mp_request_t* req,
                           mp_send_info_t* info, cudaStream_t stream);

/* ---- Windows -------------------------------------------------------------------------------- */

typedef struct mp_window* mp_window_t;

/* Every rank creates it. Destroying it waits for this rank's puts and gets, and for no peer's. */
int mp_window_create(void* addr, size_t size, mp_window_t* window);
int mp_window_destroy(mp_window_t* window);

enum mp_put_flags {
  MP_PUT_INLINE = 1, /* The source is any host memory, and is copied before the call returns. */
  MP_PUT_NOWAIT = 2  /* No effect, since no request needs a wait. */
};

/* A put has landed before any later operation to its peer starts. */
int mp_iput(void* src, int size, mp_reg_t* reg, int peer, size_t displ, mp_window_t* window,
            mp_request_t* req, int flags);
int mp_iget(void* dst, int size, mp_reg_t* reg, int peer, size_t displ, mp_window_t* window,
            mp_request_t* req);
int mp_iput_on_stream(void* src, int size, mp_reg_t* reg, int peer, size_t displ,
                      mp_window_t* window, mp_request_t* req, int flags, cudaStream_t stream);

int mp_put_prepare(void* src, int size, mp_reg_t* reg, int peer, size_t displ, mp_window_t* window,
                   mp_request_t* req, int flags);
int mp_iput_post_on_stream(mp_request_t* req, cudaStream_t stream);
int mp_iput_post_all_on_stream(uint32_t count, mp_request_t* reqs, cudaStream_t stream);

/* ---- Words ---------------------------------------------------------------------------------- */

enum mp_wait_flags {
  MP_WAIT_GEQ, /* The word minus the value, as an int32_t, is 0 or more. So counters may wrap. */
  MP_WAIT_EQ,
  MP_WAIT_AND /* They have a bit in common. */
};

/* The word is aligned, in host or GPU memory. Host memory that the GPU is given is pinned if it is
 * not yet, and must then stay mapped until mp_finalize. A wait reads the aligned 8 bytes around the
 * word, and its deadline counts from their latest change. */
int mp_wait32(uint32_t* ptr, uint32_t value, int flags);
int mp_wait32_on_stream(uint32_t* ptr, uint32_t value, int flags, cudaStream_t stream);
int mp_wait_dword_geq_on_stream(uint32_t* ptr, uint32_t value, cudaStream_t stream);
int mp_wait_dword_eq_on_stream(uint32_t* ptr, uint32_t value, cudaStream_t stream);

/* ---- Descriptor queues ---------------------------------------------------------------------- */

/* A list of steps that a stream does in order. Posting empties it. `flags` is 0. */
typedef struct mp_desc_queue* mp_desc_queue_t;

int mp_desc_queue_alloc(mp_desc_queue_t* dq);
int mp_desc_queue_free(mp_desc_queue_t* dq);
int mp_desc_queue_add_send(mp_desc_queue_t* dq, mp_request_t* req);
int mp_desc_queue_add_wait_send(mp_desc_queue_t* dq, mp_request_t* req);
int mp_desc_queue_add_wait_recv(mp_desc_queue_t* dq, mp_request_t* req);
int mp_desc_queue_add_wait_value32(mp_desc_queue_t* dq, uint32_t* ptr, uint32_t value, int flags);
int mp_desc_queue_add_write_value32(mp_desc_queue_t* dq, uint32_t* ptr, uint32_t value);
int mp_desc_queue_post_on_stream(cudaStream_t stream, mp_desc_queue_t* dq, int flags);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
