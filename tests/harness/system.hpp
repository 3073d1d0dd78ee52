// Owners of descriptors and mappings. The tests keep their own, apart from the code under test.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <system_error>
#include <utility>

namespace suite {

/// Returns a system call's result, or throws if it is negative.
template <class Result>
Result checked(Result result, const char* call) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), call);
  }
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (fd_ >= 0) {
      close(fd_);
    }
  }

  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_;
};

inline Descriptor make_memory_file(const char* name, std::size_t bytes = 0) {
  Descriptor file(checked(memfd_create(name, MFD_CLOEXEC), "memfd_create"));
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)), "ftruncate");
  return file;
}

class Pages {
 public:
  /// The arguments are those of mmap.
  Pages(std::size_t bytes, int protection, int flags, int fd = -1, off_t offset = 0)
      : data_(mmap(nullptr, bytes, protection, flags, fd, offset)), bytes_(bytes) {
    checked(data_ == MAP_FAILED ? -1 : 0, "mmap");
  }
  Pages(Pages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  Pages& operator=(Pages&&) = delete;
  ~Pages() {
    if (data_ != nullptr) {
      munmap(data_, bytes_);
    }
  }

  /// Addresses that fault when touched.
  static Pages reserve(std::size_t bytes) {
    return {bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE};
  }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }
  [[nodiscard]] std::size_t size() const { return bytes_; }

 private:
  void* data_;
  std::size_t bytes_;
};

}  // namespace suite
