#include "bench/cuda_driver.hpp"

#include <fmt/format.h>

#include "bench/quantities.hpp"

namespace warpline::bench {
namespace {

CudaDriver load() try { return {}; } catch (const std::runtime_error& error) {
  throw NoGpu(fmt::format("there is no CUDA driver, or it is too old ({})", error.what()));
}

}  // namespace

const CudaDriver& CudaDriver::get() {
  static const CudaDriver driver = load();
  return driver;
}

void CudaDriver::initialise() const {
  int count = 0;
  CUresult result = init(0);
  if (result == CUDA_SUCCESS) {
    result = device_count(&count);
  }
  if (result != CUDA_SUCCESS || count == 0) {
    throw NoGpu("there is no GPU to use: " +
                describe(result == CUDA_SUCCESS ? CUDA_ERROR_NO_DEVICE : result));
  }
}

void CudaDriver::check(CUresult result, std::string_view action) const {
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error(fmt::format("cannot {}: {}", action, describe(result)));
  }
}

std::string CudaDriver::describe(CUresult result) const {
  const char* text = nullptr;
  if (error_string(result, &text) != CUDA_SUCCESS || text == nullptr) {
    text = "the driver failed";
  }
  return fmt::format("{} (CUDA error {})", text, static_cast<int>(result));
}

void CudaRelease::operator()(std::byte* memory) const {
  CudaDriver::get().free(address_of(memory));
}

void CudaRelease::operator()(CUstream stream) const { CudaDriver::get().destroy_stream(stream); }

void CudaRelease::operator()(CUevent event) const { CudaDriver::get().destroy_event(event); }

void CudaRelease::operator()(CUgraph graph) const { CudaDriver::get().destroy_graph(graph); }

void CudaRelease::operator()(CUgraphExec instance) const {
  CudaDriver::get().destroy_graph_instance(instance);
}

CudaOwner<std::byte*> allocate_on_gpu(std::size_t bytes) {
  const CudaDriver& driver = CudaDriver::get();
  CUdeviceptr address = 0;
  driver.check(driver.allocate(&address, bytes),
               fmt::format("allocate {} of GPU memory", format_bytes(bytes)));
  return CudaOwner<std::byte*>(reinterpret_cast<std::byte*>(address));
}

CudaOwner<CUstream> make_stream() {
  const CudaDriver& driver = CudaDriver::get();
  CUstream stream = nullptr;
  driver.check(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING), "create a CUDA stream");
  return CudaOwner<CUstream>(stream);
}

}  // namespace warpline::bench
