/* Warpline's C interface: messages, one-sided access and collectives, in host and GPU memory.
 *
 * Rules that hold for every function:
 *  - If it can fail, it returns a wpl_status. After a negative one, wpl_last_error() names the
 * cause.
 *  - A refused argument changes nothing, and the comm stays usable. A refused collective fails on
 *    the other ranks too.
 *  - An options pointer may be NULL. Otherwise zero the struct, set struct_bytes to its sizeof,
 *    and fill in what you need: zero always means the default.
 *  - A comm, with its requests, is used by one thread at a time unless it was created with
 *    WPL_COMM_THREAD_SAFE. Contexts, regions and queues are thread-safe.
 */
#ifndef WARPLINE_WARPLINE_H
#define WARPLINE_WARPLINE_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WPL_API __attribute__((visibility("default")))

#define WPL_VERSION_MAJOR 0
#define WPL_VERSION_MINOR 1
#define WPL_VERSION_PATCH 0

/* The library's version, such as "0.1.0". The text is static. */
WPL_API const char* wpl_version(void);

/* ---- Statuses ------------------------------------------------------------------------------- */

typedef int32_t wpl_status;
enum {
  WPL_OK = 0,
  WPL_PENDING = 1,          /* Not an error: nothing has ended or arrived yet. */
  WPL_ERR_INVALID = -1,     /* A bad argument, option or setting. */
  WPL_ERR_TRUNCATED = -2,   /* The message was longer than the receive buffer. */
  WPL_ERR_TIMEOUT = -3,     /* The deadline passed. */
  WPL_ERR_CANCELLED = -4,   /* wpl_cancel ended the operation; no message was delivered. */
  WPL_ERR_PEER_LOST = -5,   /* The peer died, aborted or closed its comm. */
  WPL_ERR_ABORTED = -6,     /* This comm was aborted or destroyed. */
  WPL_ERR_UNSUPPORTED = -7, /* This build or machine cannot do it. */
  WPL_ERR_RESOURCE = -8,    /* Memory, file descriptors or a stated limit ran out. */
  WPL_ERR_SYSTEM = -9,      /* A system call failed. */
  WPL_ERR_DEVICE = -10,     /* A GPU or a NIC, or its driver, failed. */
  WPL_ERR_PROTOCOL = -11,   /* A peer runs another version or sent something malformed. */
  WPL_ERR_OUT_OF_STEP = -12 /* An earlier collective failed on only some ranks. */
};

/* A short static name for a status, such as "peer lost". */
WPL_API const char* wpl_status_name(wpl_status status);

/* What the calling thread's latest failure was about. Valid until that thread's next failure. */
WPL_API const char* wpl_last_error(void);

/* ---- Timeouts ------------------------------------------------------------------------------- */
/* A timeout is in microseconds, and a wait that outlasts it gives WPL_ERR_TIMEOUT. As an argument,
 * 0 is a deadline that has passed already. In a struct it is the default, like any other member. */

/* WARPLINE_TIMEOUT, which is off unless it has been set. */
#define WPL_DEFAULT_TIMEOUT INT64_C(-1)

/* No deadline, whatever that setting is. */
#define WPL_FOREVER INT64_MAX

/* Looks once, and gives WPL_PENDING instead of waiting. Only the calls that name it take it. */
#define WPL_NO_WAIT INT64_MIN

/* ---- Contexts ------------------------------------------------------------------------------- */

/* A process's devices and settings. Wherever one is asked for, NULL means the default context,
 * which takes its settings from the environment. */
typedef struct wpl_context wpl_context;

typedef struct wpl_context_options {
  size_t struct_bytes;
  /* Settings that override the environment's, such as "eager_limit = 8K; log = warn". */
  const char* settings;
} wpl_context_options;

/* Fails with WPL_ERR_INVALID on a bad setting. Never initialises CUDA. */
WPL_API wpl_status wpl_context_create(const wpl_context_options* options, wpl_context** context);

/* Gives up the handle. Comms made from the context keep working. NULL is ignored. */
WPL_API void wpl_context_destroy(wpl_context* context);

/* Its texts are cut short if they do not fit. */
typedef struct wpl_setting {
  char name[64];             /* Its variable, such as "WARPLINE_EAGER_LIMIT". */
  char value[256];           /* As it was written, or else the default. */
  const char* default_value; /* Static text, */
  const char* meaning;       /* and a static sentence. */
  uint64_t reserved[2];      /* Zero. */
} wpl_setting;

/* Stores how many settings there are in *count, and the first `capacity` of them in `settings`,
 * which may be NULL if that is 0. */
WPL_API wpl_status wpl_settings_query(wpl_context* context, wpl_setting* settings, size_t capacity,
                                      size_t* count);

/* Stores the value of a setting that is a time, or WPL_FOREVER if there is no limit. `name` is its
 * variable, such as "WARPLINE_TIMEOUT". Any other name gives WPL_ERR_INVALID. */
WPL_API wpl_status wpl_setting_time(wpl_context* context, const char* name, int64_t* time_us);

/* ---- Regions -------------------------------------------------------------------------------- */

/* Memory that is registered with the context's RDMA device, if it has one. Messages never need a
 * region, but one whose buffer lies in a region finds it by itself and goes without a copy or a
 * registration of its own. Regions may overlap or repeat. Destroy one before its memory is freed or
 * unmapped, unless it is paged on demand.
 *
 * A region, like a comm, prefers the devices nearest the calling thread's GPU. So choose the GPU
 * before making either. */
typedef struct wpl_region wpl_region;

enum {
  WPL_REGION_READ_ONLY =
      1, /* It is only sent from, or read by peers, so it need not be writable. */
  WPL_REGION_ON_DEMAND = 2, /* Host memory that is not pinned, and need not be mapped yet. */
  WPL_REGION_DMA_BUF = 4    /* The options give a dma-buf of the memory. */
};

typedef struct wpl_region_options {
  size_t struct_bytes;
  uint64_t flags;
  uint64_t dma_buf_offset; /* Where the region starts in the dma-buf, */
  int32_t dma_buf_fd;      /* whose descriptor stays the caller's and may be closed on return. */
  uint32_t reserved;       /* Zero. */
  const void* next;        /* An extension: a struct that begins with its size and its kind. */
} wpl_region_options;

enum { WPL_EXTENSION_GDRCOPY_MAPPING = 1 };

/* An extension that hands in a mapping which the caller made with libgdrapi.so.2, and which holds
 * all of the region. It stays the caller's, who unmaps it after destroying the region. */
typedef struct wpl_gdrcopy_mapping {
  size_t struct_bytes;
  uint64_t kind;           /* WPL_EXTENSION_GDRCOPY_MAPPING. */
  uint64_t handle;         /* The integer in the handle from gdr_pin_buffer. */
  uint64_t device_address; /* Where the mapping starts on the GPU: `va` from gdr_get_info. */
  void* cpu_address;       /* From gdr_map, */
  uint64_t bytes;          /* and the length given to it. */
} wpl_gdrcopy_mapping;

/* Where there is no RDMA device, or it cannot take this GPU memory, the region is made all the same
 * and wpl_region_query says why. Otherwise what the device refuses is an error: a limit
 * gives WPL_ERR_RESOURCE, and a kind of registration that it lacks WPL_ERR_UNSUPPORTED. */
WPL_API wpl_status wpl_region_create(wpl_context* context, const void* data, size_t bytes,
                                     const wpl_region_options* options, wpl_region** region);

enum {
  WPL_ALLOCATE_GPU = 1 /* On the calling thread's GPU, and not in host memory. */
};

/* Allocates zeroed memory, aligned to 256 bytes or more, as a region that peers on this machine can
 * map. It is freed with the region. Host memory holds a file descriptor, and a forked child shares
 * it. GPU memory comes in multiples of 2 MiB. */
WPL_API wpl_status wpl_region_allocate(wpl_context* context, size_t bytes, uint64_t flags,
                                       void** data, wpl_region** region);

/* All host memory of the process, now and later, paged on demand. However often it is asked for,
 * the context has one registration. Peers get no access through it. Fails as wpl_region_create. */
WPL_API wpl_status wpl_region_create_whole_address_space(wpl_context* context, wpl_region** region);

/* Its keys stop working. This rank's messages in flight are not affected, unless the region
 * allocated their memory. An operation that a peer has already begun may still touch the memory, so
 * have the peers flush first. NULL is ignored, and so is a region that a forked child inherited. */
WPL_API void wpl_region_destroy(wpl_region* region);

/* As wpl_region_destroy, but it does not wait until the peers' GPUs have heard, which takes a
 * second if a peer is stopped. It is for a region on which no peer will start a put, a get or a
 * signal. */
WPL_API void wpl_region_abandon(wpl_region* region);

/* Maps part of a region that is paged on demand, so that its first message meets no page fault. It
 * does nothing for other regions, or if the device cannot be asked to. */
WPL_API wpl_status wpl_region_prefetch(wpl_region* region, const void* data, size_t bytes);

typedef uint32_t wpl_registration;
enum {
  WPL_REGISTRATION_NONE = 0,
  WPL_REGISTRATION_PINNED = 1,
  WPL_REGISTRATION_ON_DEMAND = 2,
  WPL_REGISTRATION_DMA_BUF = 3,
  WPL_REGISTRATION_PEER_MEMORY = 4 /* GPU memory, through the module nvidia_peermem. */
};

/* Through whose GDRCopy mapping the CPU copies small messages to and from a GPU region. */
typedef uint32_t wpl_gdrcopy;
enum { WPL_GDRCOPY_NONE = 0, WPL_GDRCOPY_OWN = 1, WPL_GDRCOPY_CALLERS = 2 };

/* Its texts last as long as the region. */
typedef struct wpl_region_info {
  size_t struct_bytes; /* The caller sets this, and the library fills in the rest. */
  wpl_registration registration;
  wpl_gdrcopy gdrcopy;
  const char* nic;    /* The context's RDMA port, such as "mlx5_0:1", or empty if it has none. */
  const char* reason; /* Why the registration is WPL_REGISTRATION_NONE, or else empty. */
  const char* gdrcopy_reason; /* The same for WPL_GDRCOPY_NONE. */
} wpl_region_info;

WPL_API wpl_status wpl_region_query(const wpl_region* region, wpl_region_info* info);

/* ---- Comms ---------------------------------------------------------------------------------- */

/* A group of ranks, which are processes or threads, with a tag space of its own. */
typedef struct wpl_comm wpl_comm;

/* Names a comm that is yet to be made. It is printable, NUL-terminated text that holds a secret:
 * pass it to the other ranks privately, and use it for one comm. */
typedef struct wpl_comm_id {
  char text[1024];
} wpl_comm_id;

enum {
  /* The ranks may be on other machines. This process then listens on the network until it joins
   * the comm, which it must do as rank 0. Without the flag, any process may make the id. */
  WPL_ID_NETWORK = 1,
  /* The same, but rank 0 may be anywhere too: a thread of this process tells the other ranks where.
   * So this process must live until all have joined. The text has at most WPL_RELAYED_ID_BYTES. */
  WPL_ID_RELAYED = 2
};
#define WPL_RELAYED_ID_BYTES 128 /* With its NUL. */

WPL_API wpl_status wpl_comm_id_create(wpl_context* context, uint64_t flags, wpl_comm_id* id);

/* Gathers `bytes` from every rank into `all`, in rank order, and returns 0 on success. It is called
 * only inside wpl_comm_create, on the calling thread, with host memory. */
typedef int (*wpl_allgather_fn)(const void* mine, void* all, size_t bytes, void* user);

enum {
  WPL_COMM_THREAD_SAFE = 1, /* Any number of threads may use the comm at once. */
  /* A failure on a stream or in a graph goes to wpl_port_status as usual, but holds the stream's
   * later work until the comm is aborted or closed. Another thread must then see to that. */
  WPL_COMM_HOLD_ON_FAILURE = 2
};

/* With neither `id` nor `allgather`, rank and size come from the launcher's environment, and a
 * process that has no launcher is a comm of one rank. */
typedef struct wpl_comm_options {
  size_t struct_bytes;
  uint64_t flags;
  int32_t rank;   /* With `id` or `allgather`: this rank, */
  int32_t size;   /* and how many there are. */
  const char* id; /* The text of a wpl_comm_id. */
  wpl_allgather_fn allgather;
  void* allgather_user;
  int64_t timeout_us; /* For all ranks to join. Default: WARPLINE_START_TIMEOUT. */
} wpl_comm_options;

/* Every rank calls this. Ranks that make several comms from the launcher's environment make them
 * in the same order. WPL_ERR_TIMEOUT names the ranks that did not come. */
WPL_API wpl_status wpl_comm_create(wpl_context* context, const wpl_comm_options* options,
                                   wpl_comm** comm);

/* Closes this rank's end. Sends that have ended are still delivered, so it waits, for at most
 * WARPLINE_NETWORK_TIMEOUT, until other machines have acknowledged them, and gives WPL_ERR_TIMEOUT,
 * or the failure of the network, if they have not. The comm is gone either way. Operations in
 * flight end with WPL_ERR_ABORTED, and the handles of its requests, windows, channels and groups
 * become invalid. If its port is open, it waits for this comm's operations on streams, and returns
 * a failure on the GPU that wpl_port_status has not. Those of a graph or a kernel may use their
 * buffers after it has returned, and their failure is then reported as for WPL_CLOSE_UNCHECKED. It
 * waits for all the GPU's work, as cudaFree does, only where it frees memory that the GPU may use:
 * with the context's last port, or with a window or channel. No other thread may be using the comm.
 * NULL is ignored, and so is a comm that a forked child inherited. */
WPL_API wpl_status wpl_comm_destroy(wpl_comm* comm);

enum {
  WPL_CLOSE_UNCHECKED = 1 /* A failure also goes to stderr, and turns an exit status of 0 into 1. */
};

/* As wpl_comm_destroy. The peers' errors give `reason`, which may be NULL. A caller that cannot act
 * on the status, such as a destructor, passes WPL_CLOSE_UNCHECKED. Unknown flags close nothing. */
WPL_API wpl_status wpl_comm_close(wpl_comm* comm, const char* reason, uint64_t flags);

/* Does the part of wpl_comm_destroy that the peers see, and frees nothing: it delivers the sends
 * that have ended, or fails as that does. The comm is then as one that has been aborted. */
WPL_API wpl_status wpl_comm_leave(wpl_comm* comm);

/* Ends every operation and wait on the comm with WPL_ERR_ABORTED, and refuses later ones. The other
 * ranks see this one as lost. Any thread may call it on any comm, but not from a signal handler.
 * `reason` may be NULL; it goes into the error text here, and at the peers that are connected. */
WPL_API wpl_status wpl_comm_abort(wpl_comm* comm, const char* reason);

/* How a peer has gone. A later value is a worse way. */
typedef uint32_t wpl_departure;
enum {
  /* It is still there, or it has left or closed the comm, or has aborted it with nothing amiss, or
   * has called exit() while its comm had a port or a network, or is seen to end with status 0. */
  WPL_DEPARTURE_ORDERLY = 0,
  WPL_DEPARTURE_ABORTED = 1, /* It aborted the comm with work unfinished, or after a failure. */
  WPL_DEPARTURE_DIED = 2     /* It ended in any other way, or its connection has failed. */
};

/* Returns WPL_ERR_PEER_LOST if a peer has gone in a way that is not orderly, even if no operation
 * needs it. Of several, it names one that has gone in the worst way, which *departure gets. It does
 * not poll, as a wait and WPL_PORT_POLL do. It knows of a peer on another machine only once the two
 * have a connection, which they make at first use. */
WPL_API wpl_status wpl_comm_check_peers(wpl_comm* comm, wpl_departure* departure);

/* Any thread may call these. They return -1 for NULL. */
WPL_API int wpl_comm_rank(const wpl_comm* comm);
WPL_API int wpl_comm_size(const wpl_comm* comm);

/* What this rank has exchanged with one peer on one path, in operations that have ended well. Puts
 * and atomic operations count as sent and gets as received, and only on the rank that starts them.
 * The library's own messages count too, except those that open a collective. What the GPU moves
 * without the CPU does not. */
typedef struct wpl_counter {
  const char* path; /* Static text, as in a completion. */
  int32_t peer;
  uint32_t padding; /* Zero. */
  uint64_t sends;
  uint64_t sent_bytes;
  uint64_t receives;
  uint64_t received_bytes;
  uint64_t reserved[2]; /* Zero. */
} wpl_counter;

/* As wpl_settings_query, for a counter of each peer and path that has carried anything since the
 * comm was made, in the order of peers and then of paths. It works on an aborted comm too. */
WPL_API wpl_status wpl_counters_query(wpl_comm* comm, wpl_counter* counters, size_t capacity,
                                      size_t* count);

/* ---- Messages ------------------------------------------------------------------------------- */

/* An operation in flight. It ends exactly once. NULL stands for one that has ended well, and
 * a wait for that gives a completion with no peer, tag, length or path. */
typedef struct wpl_request wpl_request;

/* Collects the completions of operations on any number of comms. */
typedef struct wpl_queue wpl_queue;

#define WPL_ANY_SOURCE (-1)
#define WPL_ANY_TAG UINT64_MAX /* Every other 64-bit value is a tag. */
#define WPL_MAX_PIECES 1024

/* One piece of a scatter-gather list. A send only reads it. */
typedef struct wpl_piece {
  void* data;
  size_t bytes;
} wpl_piece;

typedef uint32_t wpl_protocol;
enum {
  WPL_PROTOCOL_AUTO = 0,
  WPL_PROTOCOL_INLINE = 1,   /* With the header: host memory, at most WPL_MAX_INLINE_BYTES. */
  WPL_PROTOCOL_BUFFERED = 2, /* Never straight from buffer to buffer; inline if it fits. */
  WPL_PROTOCOL_DIRECT = 3    /* Waits for the receive, then copies buffer to buffer if it can. */
};
#define WPL_MAX_INLINE_BYTES 48

typedef uint32_t wpl_memory;
enum {
  WPL_MEMORY_AUTO = 0, /* The library finds out. */
  WPL_MEMORY_HOST = 1  /* A promise that the CPU may touch it, which saves asking the GPU driver. */
};

typedef struct wpl_op_options {
  size_t struct_bytes;
  wpl_protocol protocol; /* Sends only. */
  wpl_memory memory;
  /* A list to use instead of the call's buffer, which must then be NULL and 0 bytes. The pieces are
   * all in host memory or all on one GPU. The list itself is copied before the call returns. */
  const wpl_piece* pieces;
  size_t piece_count;
  int64_t timeout_us; /* Blocking calls only. Default: WARPLINE_TIMEOUT. */
  wpl_queue* queue;   /* Non-blocking calls only: gets exactly one completion for the operation. */
  void* cookie;       /* Comes back in the completion. */
} wpl_op_options;

/* How an operation ended. */
typedef struct wpl_completion {
  wpl_status status;
  int32_t peer; /* The source of a receive, the destination of a send. */
  uint64_t tag;
  uint64_t bytes;         /* Sent, or written to the receive buffer. */
  uint64_t message_bytes; /* The message's length, which exceeds `bytes` after truncation. */
  void* cookie;
  const char* path;     /* Static text such as "shm/inline"; empty if nothing travelled. */
  uint64_t reserved[2]; /* Zero. Completions come in arrays, so the struct can never grow. */
} wpl_completion;

/* Sends, and returns once the buffer may be reused. A message above WARPLINE_EAGER_LIMIT waits for
 * its receive. GPU work that writes the buffer must have finished before the call.
 * After WPL_ERR_TIMEOUT the buffer is free, and the message is withdrawn as by wpl_withdraw. */
WPL_API wpl_status wpl_send(wpl_comm* comm, const void* data, size_t bytes, int dest, uint64_t tag,
                            const wpl_op_options* options);

/* Receives the earliest matching message. A longer one fills the buffer and gives
 * WPL_ERR_TRUNCATED. After WPL_ERR_TIMEOUT the buffer is free, and a message that had begun to
 * arrive is kept for the next receive. `completion` may be NULL. */
WPL_API wpl_status wpl_recv(wpl_comm* comm, void* data, size_t bytes, int source, uint64_t tag,
                            const wpl_op_options* options, wpl_completion* completion);

/* Start a send or a receive. The buffer belongs to the library until the operation ends.
 * *request gets a handle, which a test, a wait or wpl_abandon must release; a send that ended at
 * once gets NULL. With options->queue, `request` itself may be NULL if no handle is wanted.
 * An error here means that nothing was started and that no queue gets a completion. */
WPL_API wpl_status wpl_isend(wpl_comm* comm, const void* data, size_t bytes, int dest, uint64_t tag,
                             const wpl_op_options* options, wpl_request** request);
WPL_API wpl_status wpl_irecv(wpl_comm* comm, void* data, size_t bytes, int source, uint64_t tag,
                             const wpl_op_options* options, wpl_request** request);

/* Describes the message that a receive would get, without receiving it. Both lengths are the
 * message's. Another thread's receive may take it first. It takes WPL_NO_WAIT, and `completion` may
 * be NULL. */
WPL_API wpl_status wpl_probe(wpl_comm* comm, int source, uint64_t tag, int64_t timeout_us,
                             wpl_completion* completion);

typedef uint32_t wpl_receiver;
enum { WPL_RECEIVER_ALIKE = 0, WPL_RECEIVER_HOST = 1, WPL_RECEIVER_GPU = 2 };

/* The caller sets the first two members, and the library fills in the rest. The texts have one
 * clause a line, and are cut short if they do not fit. */
typedef struct wpl_path_info {
  size_t struct_bytes;
  wpl_receiver receiver; /* The memory of the receiver's buffer. Default: the same as ours. */
  uint32_t is_fallback;  /* 1 if a faster path was refused, which WARPLINE_STRICT forbids. */
  const char* path;      /* Static text: what the send's completion would say. */
  char rejected[1024];   /* "path: why not", for each faster one. */
  char assumed[512];     /* What the answer takes for granted, since only the receiver knows. */
} wpl_path_info;

/* Says which path wpl_send would take with these arguments, and sends no message. It exports or
 * registers the buffer as the send would, so it can take as long. Of the options it heeds
 * `protocol`, `memory` and the pieces. A fallback is no error here, even in strict mode. */
WPL_API wpl_status wpl_path_query(wpl_comm* comm, const void* data, size_t bytes, int dest,
                                  const wpl_op_options* options, wpl_path_info* info);

/* ---- Ending requests ------------------------------------------------------------------------ */
/* When one of these finds a request ended, it releases it, sets the handle to NULL, and reports the
 * operation's own status. After WPL_PENDING or WPL_ERR_TIMEOUT the other requests are still in
 * flight. Completion pointers may be NULL. The requests of one call may belong to different comms,
 * and only one thread at a time may wait for a given request. */

/* Returns WPL_PENDING if the operation has not ended. */
WPL_API wpl_status wpl_test(wpl_request** request, wpl_completion* completion);

WPL_API wpl_status wpl_wait(wpl_request** request, int64_t timeout_us, wpl_completion* completion);

/* As wpl_wait, but it never releases the request. WPL_OK means that the operation has ended, and
 * wpl_test then gives its outcome. NULL gives WPL_OK. */
WPL_API wpl_status wpl_await(wpl_request* request, int64_t timeout_us);

/* Ends one request and stores its position in *index. It skips NULL handles, so a send that ended
 * at once is never reported here; a queue reports every operation. It stores `count` if there are
 * no other handles or the deadline passes. */
WPL_API wpl_status wpl_wait_any(wpl_request** requests, size_t count, int64_t timeout_us,
                                size_t* index, wpl_completion* completion);

/* Returns when all have ended, when one has failed, or at the deadline. `completions` has `count`
 * entries; that of a request still in flight has the status WPL_PENDING. */
WPL_API wpl_status wpl_wait_all(wpl_request** requests, size_t count, int64_t timeout_us,
                                wpl_completion* completions);

/* Asks for an operation to end early. It then ends with WPL_ERR_CANCELLED, or as usual if it had
 * already been matched; test or wait to learn which. A send that the peer has heard of needs the
 * peer's answer. NULL is ignored. */
WPL_API wpl_status wpl_cancel(wpl_request* request);

enum {
  WPL_WITHDRAW_TIMED_OUT = 1, /* It ends with WPL_ERR_TIMEOUT, as do a collective's other ranks. */
  WPL_WITHDRAW_UNDO = 2       /* A receive or a collective that has ended well is undone. */
};

/* Ends an operation now, whatever the peer does, and leaves the request for wpl_test. The outcome
 * is WPL_ERR_CANCELLED, or the operation's own if it got through first. A receive's message is kept
 * for the next receive. A send waits up to 10 ms, or 1 s if all its bytes have gone, to hear
 * whether it got through; if its receiver is stopped or the network is slower than that, its
 * message may still arrive, whole. Undoing a receive reads its buffer, and puts the message back in
 * its place in the order. Undoing a collective counts it as failed on this rank. NULL is ignored.
 */
WPL_API wpl_status wpl_withdraw(wpl_request* request, uint64_t flags);

/* Releases a request without the peer's help and without learning its outcome. The buffer is free
 * on return, and not before. It withdraws the operation, and undoes it unless it names a queue. A
 * message that was truncated cannot be put back, and gives WPL_ERR_TRUNCATED. NULL is ignored. */
WPL_API wpl_status wpl_abandon(wpl_request* request);

/* ---- Completion queues ---------------------------------------------------------------------- */

WPL_API wpl_status wpl_queue_create(wpl_queue** queue);

/* Fails with WPL_ERR_INVALID while operations that name the queue are in flight. */
WPL_API wpl_status wpl_queue_destroy(wpl_queue* queue);

/* Takes from 1 to `capacity` completions, oldest first, and returns WPL_OK. A failed operation is
 * the last of its batch, and wpl_last_error() describes it. It takes WPL_NO_WAIT. The call counts
 * as a use of every comm that has posted to the queue. */
WPL_API wpl_status wpl_queue_wait(wpl_queue* queue, wpl_completion* completions, size_t capacity,
                                  int64_t timeout_us, size_t* count);

/* For event loops: a descriptor, owned by the queue, that is readable while completions wait.
 * From this call on, the progress thread takes up the queue's operations at once. */
WPL_API wpl_status wpl_queue_fd(wpl_queue* queue, int* fd);

/* ---- Windows -------------------------------------------------------------------------------- */

/* Regions of some of a comm's ranks, at most one for each, which this rank can read and write with
 * no call by their owners. It has the comm's thread rule, and must not outlive the comm. */
typedef struct wpl_window wpl_window;

/* Opens all of a region to whichever rank of one comm has it, until the region is destroyed. It is
 * plain bytes, to be sent like any others. */
typedef struct wpl_region_key {
  unsigned char bytes[1024];
} wpl_region_key;

/* The region and the comm must belong to one context. */
WPL_API wpl_status wpl_region_key_create(wpl_region* region, wpl_comm* comm, wpl_region_key* key);

/* A window with the one region. No other rank takes part in the call. */
WPL_API wpl_status wpl_window_from_key(wpl_comm* comm, const wpl_region_key* key,
                                       wpl_window** window);

/* A collective: a window with each rank's region. A rank that has none to give passes NULL. */
WPL_API wpl_status wpl_window_create(wpl_comm* comm, wpl_region* region, int64_t timeout_us,
                                     wpl_window** window);

/* Abandons this rank's operations on it, and does not affect other ranks. If the GPU has been given
 * it, or it maps a peer's GPU memory, this first waits for all the GPU's work, as cudaFree does.
 * NULL is ignored. */
WPL_API void wpl_window_destroy(wpl_window* window);

/* The length of a rank's region, or 0 if it has none. Any thread may call it. */
WPL_API uint64_t wpl_window_bytes(const wpl_window* window, int rank);

typedef struct wpl_extent {
  uint64_t offset;
  uint64_t bytes;
} wpl_extent;

/* Which bytes of a buffer or a window an operation takes, in order: `count` pieces, and then the
 * same again for each further plane. It is a list of extents if `extents` is given, of pages if
 * `pages` is, and otherwise of evenly spaced rows. Nothing in it is used after the call returns. */
typedef struct wpl_layout {
  size_t struct_bytes;
  size_t count;
  uint64_t bytes;        /* Of each row or page. */
  uint64_t stride;       /* From the start of one row or page to the next. Default: `bytes`. */
  const uint64_t* pages; /* Piece i starts at pages[i] * stride. */
  const wpl_extent* extents;
  size_t planes; /* Default: 1. */
  uint64_t plane_stride;
} wpl_layout;
#define WPL_MAX_LAYOUT_PIECES 16777216 /* In all its planes. */

typedef uint32_t wpl_atomic_op;
enum {
  WPL_ATOMIC_ADD = 0,         /* Wraps around. */
  WPL_ATOMIC_SWAP = 1,        /* Stores the operand, */
  WPL_ATOMIC_COMPARE_SWAP = 2 /* or does so only if the word is as expected. */
};

typedef struct wpl_access_options {
  size_t struct_bytes;
  /* Both sides must come to the same length. Default: all of the buffer, and as much of the window.
   * The remote layout starts at the call's offset. Pieces that are written must not overlap. */
  const wpl_layout* local_layout;
  const wpl_layout* remote_layout;
  /* A word of the same rank's to add to or to swap, once all the bytes of a put or a get have
   * landed. The window may be the operation's own or another of its comm. */
  wpl_window* signal_window;
  uint64_t signal_offset;
  uint64_t signal_value;
  wpl_atomic_op signal_op;
  wpl_memory memory;
  wpl_queue* queue; /* As in wpl_op_options. */
  void* cookie;
} wpl_access_options;

/* These two and wpl_iatomic start an operation, which ends when its bytes and its signal are
 * visible where they landed. Until then the buffer belongs to the library. Operations are not
 * ordered with each other or with messages. *request gets a handle, or NULL if it ended at once. If
 * `request` is NULL and the options name no queue, only wpl_flush tells how it ended. An error
 * here, as for an access outside the window, means that nothing was touched. An operation that
 * fails later or is abandoned may have been done in part, and wpl_cancel has no effect on one. */
WPL_API wpl_status wpl_iput(wpl_window* window, const void* data, size_t bytes, int rank,
                            uint64_t offset, const wpl_access_options* options,
                            wpl_request** request);
WPL_API wpl_status wpl_iget(wpl_window* window, void* data, size_t bytes, int rank, uint64_t offset,
                            const wpl_access_options* options, wpl_request** request);

/* Changes an aligned 64-bit word, atomically with respect to all other such changes and signals.
 * `expected` is for WPL_ATOMIC_COMPARE_SWAP. `before` is NULL or host memory, and gets the word's
 * old value. */
WPL_API wpl_status wpl_iatomic(wpl_window* window, wpl_atomic_op op, uint64_t expected,
                               uint64_t operand, uint64_t* before, int rank, uint64_t offset,
                               const wpl_access_options* options, wpl_request** request);

typedef uint32_t wpl_direction;
enum { WPL_DIRECTION_PUT = 0, WPL_DIRECTION_GET = 1 };

/* As wpl_path_query, for a put or a get with these arguments. It ignores `info->receiver`. */
WPL_API wpl_status wpl_window_path_query(wpl_window* window, wpl_direction direction,
                                         const void* data, size_t bytes, int rank, uint64_t offset,
                                         const wpl_access_options* options, wpl_path_info* info);

#define WPL_ALL_RANKS (-1)

/* Waits until this rank's operations on the window, with one rank or with all, have ended. Reports,
 * once, the first failure with each rank of those that had neither a handle nor a queue. */
WPL_API wpl_status wpl_flush(wpl_window* window, int rank, int64_t timeout_us);

typedef uint32_t wpl_comparison;
enum { WPL_WORD_AT_LEAST = 0, WPL_WORD_EQUAL = 1, WPL_WORD_NOT_EQUAL = 2 };

/* Waits until an aligned word of this rank's host or GPU memory compares so with `value`. It fails
 * if `source`, the rank that is to change the word, is lost first; WPL_ANY_SOURCE is as for a
 * receive. It takes WPL_NO_WAIT. `seen` may be NULL, and gets the latest value. */
WPL_API wpl_status wpl_wait_word(wpl_comm* comm, const uint64_t* word, uint64_t value, int source,
                                 wpl_comparison comparison, int64_t timeout_us, uint64_t* seen);

/* ---- The GPU as the starter ----------------------------------------------------------------- */
/* Streams, graphs and kernels reach a comm through its port, which is on one GPU. Every call below
 * that needs the port opens it on the calling thread's GPU, if it is not yet open. */

/* Of the handles that kernels are given, which warpline/device.cuh takes by value. They are valid
 * for as long as what they stand for, on the port's GPU. A library refuses a version other than its
 * own, and the kernels must then be compiled again. */
#define WPL_DEVICE_VERSION 4

typedef struct wpl_device_port {
  uint64_t opaque[16];
} wpl_device_port;

typedef struct wpl_device_window {
  uint64_t opaque[24];
} wpl_device_window;

typedef struct wpl_device_channel {
  uint64_t opaque[32];
} wpl_device_channel;

/* Opening loads kernels and allocates memory, which may wait for the GPU's earlier work. No other
 * rank takes part. */
WPL_API wpl_status wpl_port_open(wpl_comm* comm);

/* Here and in the calls like it, `version` is WPL_DEVICE_VERSION. */
WPL_API wpl_status wpl_port_device_handle(wpl_comm* comm, uint32_t version,
                                          wpl_device_port* handle);

enum {
  WPL_PORT_CLEAR = 1, /* Forget the failure that is returned. */
  /* First wait for all the GPU's work, as cudaDeviceSynchronize does. */
  WPL_PORT_SYNCHRONIZE = 2,
  /* First wait until the comm's collectives on streams and its WPL_ENTRY_IN_ORDER operations have
   * ended, or the port has a failure. It waits for no other work, and disturbs no graph capture. */
  WPL_PORT_FLUSH = 4,
  /* First look for lost peers, which the progress thread does only four times a second while it has
   * nothing else to do. */
  WPL_PORT_POLL = 8,
  /* Leave out the failure of a collective that its own call has refused, and has thus reported. */
  WPL_PORT_SKIP_REFUSED = 16
};

/* The first failure of an operation that a stream or a kernel started which has not been read, or
 * else the first that has not been cleared, or WPL_OK. A failure releases its stream, unless the
 * comm has WPL_COMM_HOLD_ON_FAILURE, and does not stop operations that were already enqueued. Until
 * this has read it, every call that enqueues on the comm returns it, and so does closing the comm.
 */
WPL_API wpl_status wpl_port_status(wpl_comm* comm, uint64_t flags);

/* Maps the window's regions for the port's GPU, where they can be mapped, which may wait for the
 * GPU's earlier work. A stream's first operation on the window does so otherwise. */
WPL_API wpl_status wpl_window_device_handle(wpl_window* window, uint32_t version,
                                            wpl_device_window* handle);

/* How an operation ended, for the GPU to read. The members are those of wpl_completion. */
typedef struct wpl_device_completion {
  wpl_status status;
  int32_t peer;
  uint64_t tag;
  uint64_t bytes;
  uint64_t message_bytes;
} wpl_device_completion;

/* ---- Channels ------------------------------------------------------------------------------- */

/* One end of a send and a receive that are matched once and fired many times, by the host, a
 * stream, a graph or a kernel. The firings of one end must not overlap. It has the comm's thread
 * rule, and must not outlive the comm. */
typedef struct wpl_channel wpl_channel;

enum {
  WPL_CHANNEL_SEND = 1,
  WPL_CHANNEL_RECV = 2,
  /* With one of those. It has no other end: each firing is an ordinary send or receive. */
  WPL_CHANNEL_UNPAIRED = 4
};

#define WPL_MAX_CHANNEL_BUFFERS 16
#define WPL_MAX_SLICES 16

typedef struct wpl_channel_options {
  size_t struct_bytes;
  uint64_t flags;
  uint64_t tag; /* Ends with the same tag pair up in the order of their making. */
  int32_t peer;
  uint32_t max_slices; /* Of a selection. Default: the GPU does not choose what is sent. */
  void* data;          /* What a firing sends, or where it receives. For a selection, buffer 0. */
  size_t bytes;
  const wpl_piece* more_buffers; /* Buffers 1 and up, on the same GPU. The list is copied. */
  size_t more_buffer_count;
} wpl_channel_options;

/* What the GPU has chosen to send: some slices of a channel's buffers, one after another. If any is
 * out of range, or they come to more than the other end's buffer, the firing fails with
 * WPL_ERR_INVALID and sends nothing. It must stay unchanged until the firing has ended. */
typedef struct wpl_slice {
  uint64_t buffer;
  uint64_t offset;
  uint64_t bytes;
} wpl_slice;

typedef struct wpl_selection {
  uint64_t count;
  wpl_slice slices[WPL_MAX_SLICES];
} wpl_selection;

/* Makes `count` ends, or none, and waits until the peers have made the other ends. Ends that ranks
 * would make in different orders must be made in one call. The buffers outlive the channels.
 * For GPU memory it may also wait for the GPU's earlier work. */
WPL_API wpl_status wpl_channels_create(wpl_comm* comm, const wpl_channel_options* options,
                                       size_t count, int64_t timeout_us, wpl_channel** channels);

/* Ends the firings that wait, here with WPL_ERR_CANCELLED and at the other end with
 * WPL_ERR_PEER_LOST. If the GPU has been given it, or its ends are mapped, this then waits for all
 * the GPU's work, as cudaFree does. Afterwards nothing writes its buffer. NULL is ignored. */
WPL_API void wpl_channel_destroy(wpl_channel* channel);

/* Fires it from the host, as wpl_isend or wpl_irecv would. Of the options it takes `queue` and
 * `cookie`. After a receive has failed or been
 * abandoned, whoever fired it, a send that had already begun may still write its buffer; the next
 * firing then gets that message. */
WPL_API wpl_status wpl_channel_start(wpl_channel* channel, const wpl_op_options* options,
                                     wpl_request** request);

/* As wpl_path_query, for the path that was chosen when it was made. */
WPL_API wpl_status wpl_channel_path_query(wpl_channel* channel, wpl_path_info* info);

WPL_API wpl_status wpl_channel_device_handle(wpl_channel* channel, uint32_t version,
                                             wpl_device_channel* handle);

/* ---- Streams and graphs --------------------------------------------------------------------- */
/* These calls return at once, and may be captured. Each replay of a graph does the operation anew,
 * and replays of one graph must not overlap. An error here means that nothing was enqueued; a later
 * failure goes to wpl_port_status, and until that has read it these calls return it. */

/* A cudaStream_t or a CUstream of the port's GPU. NULL is the legacy default stream. */
typedef struct CUstream_st* wpl_stream;

typedef uint32_t wpl_verb;
enum {
  WPL_VERB_SEND = 1,      /* data, bytes, peer, tag */
  WPL_VERB_RECV = 2,      /* data, bytes, peer, tag */
  WPL_VERB_PUT = 3,       /* data, bytes, peer, window, offset, and a signal or none */
  WPL_VERB_GET = 4,       /* The same. */
  WPL_VERB_SIGNAL = 5,    /* peer, and a signal */
  WPL_VERB_WAIT_WORD = 6, /* data, which the GPU can read; comparison, value, and peer as source */
  WPL_VERB_FIRE = 7,      /* channel, and a selection or none */
  /* data, source, bytes. It copies within this rank, in the launch of the operations beside it.
   * Both buffers are on the port's GPU or pinned, and are either the same or apart. */
  WPL_VERB_COPY = 8
};

/* The members mean what they do in the host's calls. Those that the verb does not use are zero. */
typedef struct wpl_operation {
  size_t struct_bytes;
  wpl_verb verb;
  int32_t peer;
  uint64_t tag;
  void* data; /* On the port's GPU, or in host memory. */
  size_t bytes;
  wpl_window* window;
  uint64_t offset;
  wpl_window* signal_window;
  uint64_t signal_offset;
  uint64_t signal_value;
  wpl_atomic_op signal_op;
  wpl_comparison comparison;
  uint64_t value;
  wpl_channel* channel;
  const wpl_selection* selection;    /* The GPU reads it when the operation starts. */
  wpl_device_completion* completion; /* NULL, or GPU or pinned memory that gets how it ended. */
  int64_t timeout_us;                /* From its start on the GPU. Default: WARPLINE_TIMEOUT. */
  uint32_t max_sms;                  /* The most SMs that it may take. Default: WARPLINE_MAX_SMS. */
  uint32_t reserved;                 /* Zero. */
  const void* source;                /* What a copy reads. */
} wpl_operation;

/* Starts the operation after the stream's earlier work, and holds the later until it has ended. */
WPL_API wpl_status wpl_enqueue(wpl_comm* comm, const wpl_operation* operation, wpl_stream stream);

/* Holds the stream's later work until a request of the host's has ended. It takes the request, and
 * sets the handle to NULL. With a handle that is NULL already it does nothing. In a graph, the
 * replays after the first find that the request has ended. It refuses a collective's. */
WPL_API wpl_status wpl_enqueue_wait(wpl_request** request, int64_t timeout_us, wpl_stream stream);

/* Operations that start together, in one launch, so that their order cannot deadlock. Sends, and
 * receives, are matched in the order of the list. Its runs must not overlap. It has the comm's
 * thread rule, and must not outlive the comm. */
typedef struct wpl_group wpl_group;
#define WPL_MAX_GROUP_OPERATIONS 256

WPL_API wpl_status wpl_group_create(wpl_comm* comm, const wpl_operation* operations, size_t count,
                                    wpl_group** group);

/* Waits for the group's launches. If a graph that has captured it still exists, it waits for all
 * the GPU's work, as cudaFree does. NULL is ignored. */
WPL_API void wpl_group_destroy(wpl_group* group);

enum {
  WPL_GROUP_START = 1, /* Starts the operations, and lets the stream go on. */
  WPL_GROUP_WAIT = 2   /* Holds the stream until those that were started have ended. */
};

/* `phases` is one of those or both. Each start needs its wait before the next. */
WPL_API wpl_status wpl_group_enqueue(wpl_group* group, uint64_t phases, wpl_stream stream);

/* ---- Collectives ---------------------------------------------------------------------------- */
/* Every rank starts the same collectives in the same order, and they run one after another. Those
 * on streams have an order of their own. Their traffic never matches a receive.
 *
 * No rank's ends well before all have started theirs. Ranks that disagree on the kind, the type,
 * the reduction, the root or the length of a part all get WPL_ERR_INVALID. One that fails, times
 * out, is cancelled or has an argument refused fails on the ranks that wait for it, and leaves its
 * output undefined. It keeps its place in the order, so that the ranks stay in step, and later ones
 * can succeed. A caller that refuses the arguments itself passes NULL for the description. */

/* Each has its input and its output, in parts of one length. N is the comm's size. */
typedef uint32_t wpl_collective_kind;
enum {
  WPL_COLLECTIVE_BARRIER = 1,        /* None. */
  WPL_COLLECTIVE_BROADCAST = 2,      /* 1 at the root; 1. */
  WPL_COLLECTIVE_REDUCE = 3,         /* 1; 1 at the root. */
  WPL_COLLECTIVE_ALLREDUCE = 4,      /* 1; 1. */
  WPL_COLLECTIVE_REDUCE_SCATTER = 5, /* N; 1. */
  WPL_COLLECTIVE_GATHER = 6,         /* 1; N at the root. */
  WPL_COLLECTIVE_ALLGATHER = 7,      /* 1; N. */
  WPL_COLLECTIVE_SCATTER = 8,        /* N at the root; 1. */
  WPL_COLLECTIVE_ALLTOALL = 9,       /* N; N. */
  WPL_COLLECTIVE_ALLTOALLV = 10      /* N; N. Their lengths are listed. */
};

typedef uint32_t wpl_type;
enum {
  WPL_TYPE_BYTE = 0, /* Cannot be reduced. */
  WPL_TYPE_INT8 = 1,
  WPL_TYPE_UINT8 = 2,
  WPL_TYPE_INT32 = 3,
  WPL_TYPE_UINT32 = 4,
  WPL_TYPE_INT64 = 5,
  WPL_TYPE_UINT64 = 6,
  WPL_TYPE_FLOAT16 = 7,  /* These two are accumulated in 32 bits, */
  WPL_TYPE_BFLOAT16 = 8, /* and rounded once. */
  WPL_TYPE_FLOAT32 = 9,
  WPL_TYPE_FLOAT64 = 10,
  WPL_TYPE_FLOAT8_E4M3 = 11, /* These two are accumulated in 32 bits, rounded once, */
  WPL_TYPE_FLOAT8_E5M2 = 12, /* and saturate. E4M3 is the form with no infinity. */
  WPL_TYPE_COMPLEX64 = 13,   /* These two are pairs of float32 and of float64. */
  WPL_TYPE_COMPLEX128 = 14   /* They have no product, minimum or maximum. */
};

typedef uint32_t wpl_reduction;
enum {
  WPL_REDUCTION_SUM = 0,     /* For integers, these two */
  WPL_REDUCTION_PRODUCT = 1, /* wrap around. */
  WPL_REDUCTION_MIN = 2,     /* These two give a NaN */
  WPL_REDUCTION_MAX = 3,     /* if any rank has one. */
  WPL_REDUCTION_AVERAGE = 4, /* For integers it is exact, and then rounded toward zero. */
  /* Each rank's elements are multiplied by its own `factor`, rounded to the type, and summed. */
  WPL_REDUCTION_PREMULTIPLIED_SUM = 5,
  /* For integers only: the sum wraps around before it is divided, as in NCCL's average. */
  WPL_REDUCTION_WRAPPED_AVERAGE = 6
};

enum { WPL_IN_PLACE = 1 };

/* Counts and offsets are in elements, and buffers need no alignment. A reduction's two buffers are
 * in one kind of memory, which may differ between ranks. Members that the kind does not use are
 * zero, but a buffer that only the root uses is ignored on the other ranks.
 *
 * With WPL_IN_PLACE there is only `output`, which is as long as the longer of the two; the shorter
 * is this rank's part of it. Two buffers that lie so are in place too. No other overlap is
 * allowed. */
typedef struct wpl_collective {
  size_t struct_bytes;
  wpl_collective_kind kind;
  wpl_type type;
  wpl_reduction op;
  int32_t root;
  const void* input;
  size_t input_count;
  void* output;
  size_t output_count;

  /* For WPL_COLLECTIVE_ALLTOALLV: lists with an entry for each rank. One in host memory is copied
   * before the call returns, and one on a GPU is read when the collective's turn comes. Without
   * offsets, the parts follow each other. In place, the offsets are those of the output on both
   * sides. */
  const uint64_t* input_counts;
  const uint64_t* input_offsets;
  const uint64_t* output_counts;
  const uint64_t* output_offsets;
  /* NULL, or host or GPU memory that gets the counts that came. Then `output_counts` are only the
   * most that may come. */
  uint64_t* received_counts;

  uint64_t flags;
  wpl_memory memory;
  uint32_t reserved;  /* Zero. */
  int64_t timeout_us; /* Not for wpl_collective_start. Default: WARPLINE_TIMEOUT. */
  wpl_queue* queue;   /* These two are only for wpl_collective_start, */
  void* cookie;       /* and mean what they do in wpl_op_options. */

  /* For elements that have no wpl_type, such as structs: their size, with WPL_TYPE_BYTE as `type`.
   * They can be moved and not reduced. Default: the size of `type`. */
  size_t element_bytes;
  /* NULL, or a name that tells the elements from others of their size, such as "int16". Ranks must
   * agree on it and on the size, as they do on `type`. It is not used after the call. */
  const char* type_name;

  /* For WPL_REDUCTION_PREMULTIPLIED_SUM: one element, or for a complex type one real. In host
   * memory it is copied before the call returns. On the buffers' GPU it is read while the
   * collective runs, and must lie outside the output. */
  const void* factor;

  uint64_t max_sms; /* As in wpl_operation. Ranks need not agree on it. */
} wpl_collective;

/* Returns when this rank's share is done. GPU work that uses the buffers must have finished before
 * the call. The first collective in GPU memory allocates there, which may wait for the GPU's
 * earlier work. One in GPU memory launches kernels, and outlasts its timeout if they cannot start,
 * as behind a stream that waits with CUDA_DEVICE_MAX_CONNECTIONS=1. */
WPL_API wpl_status wpl_collective_run(wpl_comm* comm, const wpl_collective* collective);

/* Only starts it, as wpl_isend does. Its completion has the kind as its tag, the output's length,
 * and the algorithm as its path. */
WPL_API wpl_status wpl_collective_start(wpl_comm* comm, const wpl_collective* collective,
                                        wpl_request** request);

/* As wpl_enqueue, except that one whose arguments are refused still fails in its place on the
 * stream. A comm's collectives run in the order of the calls, on whichever streams, and those of a
 * graph when it is launched. One that fails fills its GPU output with all-ones bytes. */
WPL_API wpl_status wpl_collective_enqueue(wpl_comm* comm, const wpl_collective* collective,
                                          wpl_stream stream);

enum {
  /* The comm's operations in this batch take a place in the order of its collectives. So they start
   * after those of earlier calls, and after earlier operations with this flag, on whichever
   * streams. */
  WPL_ENTRY_IN_ORDER = 1
};

/* One entry of a batch. It has either an operation or a collective, and the other is NULL. */
typedef struct wpl_batch_entry {
  size_t struct_bytes;
  wpl_comm* comm;
  wpl_stream stream;
  const wpl_operation* operation;
  const wpl_collective* collective;
  uint64_t flags;
} wpl_batch_entry;

/* Enqueues any number of operations and collectives, of any comms, so that they start together and
 * their order cannot deadlock. There is no object to keep. A comm's sends, its receives and its
 * collectives each keep the order of the list. A comm's entries start after the earlier work of all
 * the streams that they name, and hold the later work of those streams until they have ended. If an
 * entry is refused, no operation is enqueued, and each collective fails in its place. A failure of
 * the driver or of a comm during the call may leave the batch partly enqueued, so its buffers must
 * then be kept until the streams have passed it. */
WPL_API wpl_status wpl_enqueue_batch(const wpl_batch_entry* entries, size_t count);

/* Runs a WPL_COLLECTIVE_BARRIER. */
WPL_API wpl_status wpl_barrier(wpl_comm* comm, int64_t timeout_us);

#define WPL_NO_COLOR (-1)

/* A collective. The ranks with one color, which is 0 or more, get a new comm, in the order of their
 * keys and then of their ranks. It has this one's context and flags, and may outlive it. With
 * WPL_NO_COLOR, *part gets NULL. Its default timeout is WARPLINE_START_TIMEOUT. */
WPL_API wpl_status wpl_comm_split(wpl_comm* comm, int color, int key, int64_t timeout_us,
                                  wpl_comm** part);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
