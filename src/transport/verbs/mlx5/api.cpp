#include "transport/verbs/mlx5/api.hpp"

#include <atomic>

#include "sys/library.hpp"

namespace wpl::verbs::mlx5 {
namespace {

std::atomic<Api (*)()> substitute{nullptr};

}  // namespace

Api load_api(const char* library_name) {
  const Library library(library_name);
  return {library.find<decltype(::mlx5dv_is_supported)>("mlx5dv_is_supported"),
          library.find<decltype(::mlx5dv_init_obj)>("mlx5dv_init_obj")};
}

Api api() {
  if (const auto load = substitute.load()) {
    return load();
  }
  return load_once<Api>([] { return load_api("libmlx5.so.1"); });
}

void substitute_api(Api (*load)()) { substitute = load; }

}  // namespace wpl::verbs::mlx5
