/* A CUDA driver with two GPUs that has only what libnccl.so.2 itself calls, so Warpline cannot use
 * it. It prints what happens to contexts. A context is its GPU's number plus 1. */
#include <stdint.h>
#include <stdio.h>

enum { kInvalidValue = 1, kInvalidContext = 201, kMostDepth = 4 };

static _Thread_local intptr_t stack[kMostDepth];
static _Thread_local int depth;

int cuInit(unsigned flags) { return flags == 0 ? 0 : kInvalidValue; }

int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = device >= 0;
  return 0;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  *context = device + 1;
  dprintf(1, "retain %d\n", device);
  return 0;
}

int cuCtxPushCurrent_v2(intptr_t context) {
  stack[depth++] = context;
  dprintf(1, "push %d\n", (int)context - 1);
  return 0;
}

int cuCtxPopCurrent_v2(intptr_t* context) {
  *context = stack[--depth];
  dprintf(1, "pop %d\n", (int)*context - 1);
  return 0;
}

int cuCtxGetDevice(int* device) {
  *device = depth != 0 ? (int)stack[depth - 1] - 1 : -1;
  return depth != 0 ? 0 : kInvalidContext;
}

int cuGetErrorString(void) { return kInvalidValue; }
int cuPointerGetAttribute(void) { return kInvalidValue; }
