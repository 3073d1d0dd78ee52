// The test accelerator's streams and kernels. A stream is a thread, and so is each thread of each
// block. They run the code that a GPU runs. Of a GPU's weaker ordering of memory they show only
// this: between two GPUs, a flag overtakes the data that no system fence has pushed ahead of it.
//
// The driver has the hazards of the real one: its calls block while another thread frees memory,
// and freeing or unmapping waits for every stream.
#pragma once

#include <array>
#include <barrier>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "accel/launcher.hpp"
#include "gpu/kernels/ops.hpp"

namespace suite {

class TestTeam {
 public:
  using Word = wpl::on_gpu::Word;

  static constexpr unsigned kHeldUnits = 4;
  static constexpr unsigned kUnitsInFlight = 4;
  static constexpr bool kStreamsInput = true;

  /// Runs `body` on so many blocks of so many threads, all at once, and waits for them.
  static void run(unsigned blocks, unsigned threads,
                  const std::function<void(TestTeam, wpl::BlockPlace)>& body);

  /// The same for blocks of one thread, of which only so many run at once, in order.
  static void run_narrowly(unsigned blocks, unsigned at_once,
                           const std::function<void(TestTeam, wpl::BlockPlace)>& body);

  [[nodiscard]] unsigned thread() const { return thread_; }
  [[nodiscard]] unsigned threads() const { return crew_->threads; }
  [[nodiscard]] bool is_leader() const { return thread_ == 0; }
  void sync() const;
  [[nodiscard]] Word broadcast(Word value) const;
  [[nodiscard]] bool all(bool mine) const;
  [[nodiscard]] unsigned scouts() const { return std::min(threads(), kScouts); }
  [[nodiscard]] unsigned count_leading(bool mine) const;
  [[nodiscard]] Word read_scout(Word mine, unsigned scout) const;
  void copy(char* to, const char* from, Word bytes) const;
  void copy_fresh(char* to, const char* from, Word bytes) const;
  void copy_in_steps(char* to, const char* from, Word bytes, Word* late_write) const;
  bool copy_if(char* to, const char* from, unsigned bytes, const std::function<bool()>& may) const;

  static Word load(const Word* word) { return atomic(word).load(); }
  static Word load_acquire(const Word* word) { return load(word); }
  static void store(Word* word, Word value);
  static wpl::on_gpu::LlPair load_pair(const wpl::on_gpu::LlPair* from) {
    return {load(&from->low), load(&from->high)};
  }
  static void store_pair(wpl::on_gpu::LlPair* to, wpl::on_gpu::LlPair pair) {
    store(&to->high, pair.high);
    store(&to->low, pair.low);
  }
  static Word set_own_bits(Word* word, Word bits) { return own(word).fetch_or(bits); }
  static void clear_own_bits(Word* word, Word bits) { own(word).fetch_and(~bits); }
  static Word compare_swap_own(Word* word, Word expected, Word value) {
    own(word).compare_exchange_strong(expected, value);
    return expected;
  }
  static Word add(Word* word, Word operand) { return on_gpu(word).fetch_add(operand); }
  static Word add_global(Word* word, Word operand) { return add(word, operand); }
  static Word swap(Word* word, Word value) { return on_gpu(word).exchange(value); }
  static Word compare_swap(Word* word, Word expected, Word value) {
    on_gpu(word).compare_exchange_strong(expected, value);
    return expected;
  }
  static void fence_gpu();
  static void fence_system();

  template <class Value>
  static const Value& read(const Value* from) {
    return *static_cast<const Value*>(reach(from, sizeof *from));
  }
  template <class Value>
  static void write(Value* to, const Value& value) {
    std::memcpy(reach_to_store(to, sizeof value), &value, sizeof value);
  }
  static std::uint32_t read_four(const char* aligned);
  static void write_four(char* aligned, std::uint32_t four);

  /// Where the bytes are. Memory that the accelerator does not know stands for a kernel's own.
  static void* reach(const void* address, std::size_t bytes);
  /// Where to store them, at once.
  static char* reach_to_store(void* address, std::size_t bytes);

  /// Only the library's kernels use it, and their blocks have one thread.
  template <class Value>
  static Value& of_block() {
    static thread_local Value value;
    return value;
  }

  static Word now_ns();
  static void pause();
  static bool is_global(const void* address);
  static Word spread() { return 0; }

 private:
  static constexpr unsigned kScouts = 2;

  /// Plain stores to another GPU, which are on their way.
  class Posted {
   public:
    /// Returns where the bytes wait, which is good until this thread's next call.
    char* add(void* to, std::size_t bytes);
    void take_from(Posted& other);
    void note_flag();
    void land();
    /// For the end of a kernel. A flag that has gone ahead first gets time to be seen.
    void land_late();

   private:
    std::mutex mutex_;
    std::vector<std::pair<void*, std::vector<char>>> stores_;
    std::thread::id latest_;  ///< Who added the last. No other thread may make that one grow.
    bool is_overtaken_ = false;
  };

  struct Crew {
    Crew(unsigned count, Posted& launchs)
        : threads(count),
          barrier(count),
          scouts_barrier(std::min(count, kScouts)),
          of_launch(launchs) {}

    unsigned threads;
    std::barrier<> barrier;
    std::barrier<> scouts_barrier;
    std::array<Word, kScouts> of_scouts{};
    Word newest_id = 0;  ///< Of the memory that it may touch.
    Word shared = 0;
    std::atomic<unsigned> dissenters{0};
    Posted posted;
    Posted& of_launch;  ///< Those that a fence for the GPU has shown to the other blocks.
  };

  TestTeam(Crew& crew, unsigned thread) : crew_(&crew), thread_(thread) {}

  static void play(Crew& crew, unsigned thread, wpl::BlockPlace block,
                   const std::function<void(TestTeam, wpl::BlockPlace)>& body);
  static std::atomic_ref<Word> atomic(const Word* word);
  static std::atomic_ref<Word> on_gpu(Word* word);
  static std::atomic_ref<Word> own(Word* word);

  static inline thread_local Crew* own_crew = nullptr;  // NOLINT(readability-identifier-naming)

  Crew* crew_;
  unsigned thread_;
};

class TestStreams {
 public:
  using Work = std::function<void()>;

  struct Graph {
    std::uint64_t id = 0;
    std::vector<std::function<void(wpl::Stream)>> nodes;  ///< Each enqueues itself.
    std::vector<std::shared_ptr<void>> tokens;
    bool is_conditional_body = false;
  };

  static constexpr unsigned kSms = 8;

  ~TestStreams();

  /// `is_applications` is false for the library's own. With fewer `SMs` than all, as in
  /// a green context, only so many blocks of the library's kernels run at once.
  [[nodiscard]] wpl::Stream create(bool is_applications, unsigned sms = kSms);
  void destroy(wpl::Stream stream);
  /// The handles 0 and 1 then name this stream, as both name CUDA's legacy stream.
  static void make_legacy(wpl::Stream stream) { legacy = stream; }
  void push(wpl::Stream stream, Work work);
  void synchronize(wpl::Stream stream);
  [[nodiscard]] bool is_idle(wpl::Stream stream);
  void begin_capture(wpl::Stream stream);
  /// Makes the stream's capture stand for the body of a conditional node, which has no events.
  void make_conditional_body(wpl::Stream stream);
  [[nodiscard]] std::shared_ptr<Graph> end_capture(wpl::Stream stream);
  void launch(const std::shared_ptr<Graph>& graph, wpl::Stream stream);

  struct Launched {
    wpl::KernelId kernel;
    unsigned blocks;
  };

  /// Returns the library's kernels that `enqueue` launches on the stream.
  [[nodiscard]] static std::vector<Launched> watch(wpl::Stream stream, const Work& enqueue);

  /// Waits for what all the streams have been given so far.
  void synchronize();

  /// As cudaDeviceSynchronize: the same, and it fails the test during a capture.
  void synchronize_context();

  /// As cudaFree: the same, with the driver closed to other threads meanwhile.
  void synchronize_in_driver();

  /// Comes first in every call of the driver. Fails the test if the progress thread makes one while
  /// a stream of the application's has work. True if it was held up.
  bool enter_driver();

  /// Fails the test if a call that may wait for the application's streams is made under a lock.
  void check_may_wait();

  /// Each long copy of a kernel then takes this much longer.
  std::atomic<std::chrono::milliseconds> copy_delay{};

  // These count the blocks of the library's kernels.
  std::atomic<unsigned> running_blocks{0};
  std::atomic<unsigned> blocks_of_last_launch{0};  ///< On a stream of the application's.

  /// As with one hardware queue, drain kernels then wait until the application's streams are idle.
  void hold_drain_kernels(bool held);

  /// From now on, only so many blocks of each of the library's kernels run at once.
  void leave_room_for(unsigned blocks) { room_ = blocks; }

  /// From now on, a launch waits while its stream has so much work that has not begun.
  void limit_queues(std::size_t most) { most_queued_ = most; }

  /// While they are held, no block of the library's kernels starts but each kernel's first.
  void hold_later_blocks(bool held) { holds_later_blocks_ = held; }

  [[nodiscard]] std::unique_ptr<wpl::Launcher> make_launcher();

 private:
  class Launcher;
  class Order;

  struct Line : std::enable_shared_from_this<Line> {
    std::uint64_t id = 0;
    unsigned sms = kSms;
    bool is_applications = false;
    bool is_ending = false;
    std::deque<Work> waiting;
    std::uint64_t pushed = 0;
    std::uint64_t done = 0;
    std::shared_ptr<Graph> capture;
    wpl::Stream branch = nullptr;  ///< The graph's own stream for it, if it has joined the capture.
    std::vector<Launched>* watcher = nullptr;
    std::thread thread;
  };

  /// As an event does, it remembers how far a stream had been filled.
  struct Event {
    std::shared_ptr<Line> line;
    std::uint64_t pushed = 0;
  };

  [[nodiscard]] static Line& line_of(wpl::Stream stream);
  static void add_node(Line& line, std::function<void(wpl::Stream)> node);
  [[nodiscard]] Event record(wpl::Stream stream);
  void push_wait(wpl::Stream stream, const Event& awaited);
  void wait_for(wpl::Stream waiter, wpl::Stream awaited);
  [[nodiscard]] bool is_application_busy() const;
  void serve(Line& line);

  static inline wpl::Stream legacy = nullptr;  // NOLINT(readability-identifier-naming)

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Line>> lines_;
  std::uint64_t last_id_ = 0;
  int in_driver_ = 0;
  std::atomic<bool> holds_later_blocks_{false};
  std::atomic<unsigned> room_{kSms};
  std::atomic<std::size_t> most_queued_{SIZE_MAX};
  bool holds_drain_kernels_ = false;
};

}  // namespace suite
