#pragma once

#include <optional>

#include "gpu.hpp"
#include "proxy.hpp"

namespace mp {

/// All that lives from mp_init to mp_finalize.
class Session {
 public:
  /// Every rank makes one, and all fail if one does.
  Session(const wpl_comm_options& options, const int* peers, int count, int flags);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { close(); }

  /// Returns when no rank needs this one any more.
  void leave();

  [[nodiscard]] Registrations& registrations() { return registrations_; }
  [[nodiscard]] Proxy& proxy() { return *proxy_; }
  [[nodiscard]] bool is_gpu_memory(const void* address) const;
  void check_registered(uint32_t key, const wpl_piece& piece) const;

  /// The address at which the GPU finds a word of the application's.
  template <class Word>
  [[nodiscard]] Word* for_gpu(Word* word) {
    check_word(word, sizeof *word);
    return gpu_ ? static_cast<Word*>(gpu_->reach(word)) : word;
  }

  [[nodiscard]] mp_window_t create_window(void* data, size_t bytes);
  void destroy_window(mp_window_t handle);
  [[nodiscard]] wpl_window* find_window(mp_window_t handle) const;

  [[nodiscard]] mp_send_info_t allocate_send_info(int memory);
  void free_send_info(const mp_send_info_t& info);

  /// For a kernel of the application's.
  [[nodiscard]] Step arm(const Order& order);
  void post(cudaStream_t stream, std::span<const Order> orders);

  /// Returns how many of the requests need no more waiting.
  [[nodiscard]] int progress(std::span<const mp_request_t> requests);
  void wait(std::span<const mp_request_t> requests);
  void wait_word(const uint32_t* word, int condition, uint32_t value);

 private:
  struct Window {
    Region region;
    wpl_window* window;
  };

  static void check_word(const void* word, size_t bytes);
  void open(const wpl_comm_options& options, std::span<const int> peers);
  void close() noexcept;
  void watch(Gpu::Watch how);
  void await(const Queues::Awaited& awaited, mp_request_t request);
  [[nodiscard]] wpl_status wait_watchfully(const uint64_t* word, wpl_comparison comparison,
                                           uint64_t value, uint64_t* seen);

  std::unique_ptr<Gpu> gpu_;
  std::shared_ptr<void> shared_;
  std::unordered_map<void*, std::shared_ptr<void>> send_infos_;
  Registrations registrations_;
  std::unordered_map<mp_window_t, Window> windows_;
  wpl_queue* completions_ = nullptr;
  wpl_comm* comm_ = nullptr;
  std::optional<Proxy> proxy_;
};

}  // namespace mp
