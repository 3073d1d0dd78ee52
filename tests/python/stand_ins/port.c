/* Preloaded, this stands in for the library's port on a machine with no GPU. It runs no operation.
 * A test sets `port_failure`, which then sticks as a failure on a stream does. Each call that
 * enqueues adds a line to `port_log`. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <warpline/warpline.h>

wpl_status port_failure = WPL_OK;
char port_log[1 << 16];
const void* last_selection;
const void* last_completion;

#define NOTE(...) snprintf(strchr(port_log, 0), sizeof port_log - strlen(port_log), __VA_ARGS__)

static void note_operation(const wpl_operation* operation) {
  static const char* const verbs[] = {"", "send", "recv", "put", "get", "signal", "wait", "fire"};
  last_selection = operation->selection;
  last_completion = operation->completion;
  NOTE("%s peer=%d tag=%ld bytes=%zu offset=%lu signal=%ld value=%lu sms=%u\n",
       verbs[operation->verb], operation->peer, (long)operation->tag, operation->bytes,
       operation->offset, operation->signal_window != NULL ? (long)operation->signal_offset : -1,
       operation->value, operation->max_sms);
}

static void note_collective(const wpl_collective* collective) {
  if (collective == NULL) {
    NOTE("forfeit\n");
    return;
  }
  NOTE("collective kind=%u sms=%u", collective->kind, collective->max_sms);
  if (collective->type_name != NULL) {
    NOTE(" type=%s", collective->type_name);
  }
  if (collective->input_counts != NULL) {
    NOTE(" count=%lu", collective->input_counts[0]);
  }
  if (collective->factor != NULL) {
    NOTE(" factor=%g", *(const double*)collective->factor);
  }
  NOTE("\n");
}

static void* real(const char* name) {
  return dlsym(dlopen("libwarpline.so.0", RTLD_LAZY | RTLD_NOLOAD), name);
}

wpl_status wpl_port_open(wpl_comm* comm) { return WPL_OK; }

wpl_status wpl_port_status(wpl_comm* comm, uint64_t flags) {
  static wpl_status kept = WPL_OK;
  const wpl_status failure = kept != WPL_OK ? kept : port_failure;
  port_failure = WPL_OK;
  kept = (flags & WPL_PORT_CLEAR) != 0 ? WPL_OK : failure;
  return failure;
}

const char* wpl_last_error(void) {
  __typeof__(wpl_last_error)* const last_error = real("wpl_last_error");
  return port_failure != WPL_OK ? "an earlier failure on the GPU has not been read" : last_error();
}

wpl_status wpl_enqueue(wpl_comm* comm, const wpl_operation* operation, wpl_stream stream) {
  note_operation(operation);
  return port_failure;
}

wpl_status wpl_collective_enqueue(wpl_comm* comm, const wpl_collective* collective,
                                  wpl_stream stream) {
  note_collective(collective);
  return port_failure;
}

wpl_status wpl_enqueue_batch(const wpl_batch_entry* entries, size_t count) {
  NOTE("batch of %zu\n", count);
  for (const wpl_batch_entry* entry = entries; entry != entries + count; ++entry) {
    NOTE("%s %#zx: ", entry->comm == entries->comm ? "first" : "other", (size_t)entry->stream);
    entry->operation != NULL ? note_operation(entry->operation)
                             : note_collective(entry->collective);
  }
  return port_failure;
}

wpl_status wpl_group_create(wpl_comm* comm, const wpl_operation* operations, size_t count,
                            wpl_group** group) {
  NOTE("group of %zu\n", count);
  for (size_t i = 0; i < count; ++i) {
    note_operation(&operations[i]);
  }
  *group = (wpl_group*)comm;
  return WPL_OK;
}

wpl_status wpl_group_enqueue(wpl_group* group, uint64_t phases, wpl_stream stream) {
  NOTE("phases %lu\n", phases);
  return port_failure;
}

void wpl_group_destroy(wpl_group* group) { NOTE("destroy\n"); }

/* A selection needs GPU memory, so an end that has one is noted, and made as a plain one. */
wpl_status wpl_channels_create(wpl_comm* comm, const wpl_channel_options* options, size_t count,
                               int64_t timeout_us, wpl_channel** channels) {
  __typeof__(wpl_channels_create)* const create = real("wpl_channels_create");
  if (count != 1 || options->max_slices == 0) {
    return create(comm, options, count, timeout_us, channels);
  }
  NOTE("end slices=%u", options->max_slices);
  for (size_t i = 0; i < options->more_buffer_count; ++i) {
    NOTE(" bytes=%zu", options->more_buffers[i].bytes);
  }
  NOTE("\n");
  wpl_channel_options plain = *options;
  plain.max_slices = plain.more_buffer_count = 0;
  return create(comm, &plain, 1, timeout_us, channels);
}

wpl_status wpl_comm_close(wpl_comm* comm, const char* reason, uint64_t flags) {
  __typeof__(wpl_comm_close)* const close_comm = real("wpl_comm_close");
  const wpl_status status = close_comm(comm, reason, flags);
  return port_failure != WPL_OK ? wpl_port_status(comm, WPL_PORT_CLEAR) : status;
}
