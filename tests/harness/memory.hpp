// The kinds of memory that tests send from and receive into, behind one interface.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>

namespace suite {

enum class Kind {
  kHost,
  kDouble,              ///< On the test accelerator's first GPU,
  kDoublePrivate,       ///< there but not shareable,
  kDoubleSecond,        ///< or on its second GPU.
  kCuda,                ///< cuMemAlloc
  kCudaManaged,         ///< cuMemAllocManaged
  kCudaPinned,          ///< cuMemAllocHost
  kCudaPool,            ///< cuMemAllocAsync
  kCudaChunks,          ///< cuMemCreate, in chunks of 2 MiB mapped side by side,
  kCudaExportable,      ///< and the same with exportable handles, for NICs too.
  kCudaExportablePool,  ///< cuMemAllocFromPoolAsync, from a pool that can be exported
  kCudaRegistered,      ///< cuMemHostRegister
  kDoubleChunks,        ///< The test accelerator's kCudaExportable,
  kDoublePinned,        ///< and its kCudaPinned.
};

/// The granularity of cuMemCreate on every GPU so far.
inline constexpr std::size_t kChunkBytes = std::size_t{2} << 20;

constexpr std::size_t whole_chunks(std::size_t bytes) {
  return (bytes + kChunkBytes - 1) / kChunkBytes * kChunkBytes;
}

/// Its members throw on failure. They never call the library.
class Memory {
 public:
  using Access = std::function<void(std::span<std::byte> image)>;

  virtual ~Memory() = default;

  /// Aligned to 256 bytes.
  [[nodiscard]] virtual std::byte* allocate(std::size_t bytes) = 0;
  virtual void release(std::span<std::byte> allocation) = 0;

  /// Lets `reader` see the contents of `range` in host memory.
  virtual void read(std::span<std::byte> range, const Access& reader) { reader(range); }

  /// Replaces all of `range` with what `writer` produces, and waits until that has landed.
  virtual void write(std::span<std::byte> range, const Access& writer) { writer(range); }

  /// For the kinds that have chunks. The one that is mapped is new memory.
  virtual void map_chunk(std::byte* /*base*/) { throw std::logic_error("it has no chunks"); }
  virtual void unmap_chunk(std::byte* /*base*/) { throw std::logic_error("it has no chunks"); }
};

[[nodiscard]] Memory& memory(Kind kind);
[[nodiscard]] const char* name(Kind kind);

}  // namespace suite
