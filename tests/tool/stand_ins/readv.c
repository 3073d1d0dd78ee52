/* Preloaded, it makes process_vm_readv fail, or spoil a byte of each long read, as STAND_IN_READV
 * is "refuse" or "spoil". */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t process_vm_readv(pid_t pid, const struct iovec* local, unsigned long local_count,
                         const struct iovec* remote, unsigned long remote_count,
                         unsigned long flags) {
  if (strcmp(getenv("STAND_IN_READV"), "refuse") == 0) {
    errno = EPERM;
    return -1;
  }
  const ssize_t got =
      syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
  if (got > 4096) {
    *(char*)local[local_count - 1].iov_base ^= 1;
  }
  return got;
}
