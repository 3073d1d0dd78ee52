// The test accelerator's streams and kernels. A stream is a thread, and so is each thread of each
// block. They run the code that a GPU runs, but cannot show what its weaker ordering of memory
// does.
//
// The driver has the hazards of the real one: its calls block while another thread frees memory,
// and freeing or unmapping waits for every stream.
#pragma once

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

#include "memory/launcher.hpp"
#include "memory/steps.hpp"

namespace suite {

class TestTeam {
 public:
  using Word = wpl::on_gpu::Word;

  /// Runs `body` on so many blocks of so many threads, all at once, and waits for them.
  static void run(unsigned blocks, unsigned threads,
                  const std::function<void(TestTeam, wpl::BlockPlace)>& body);

  [[nodiscard]] unsigned thread() const { return thread_; }
  [[nodiscard]] unsigned threads() const { return crew_->threads; }
  [[nodiscard]] bool is_leader() const { return thread_ == 0; }
  void sync() const;
  [[nodiscard]] Word share(Word value) const;
  [[nodiscard]] bool all(bool mine) const;
  void copy(char* to, const char* from, Word bytes) const;
  void copy_fresh(char* to, const char* from, Word bytes) const;
  bool copy_if(char* to, const char* from, unsigned bytes, const std::function<bool()>& may) const;

  static Word load(const Word* word) { return atomic(word).load(); }
  static Word load_acquire(const Word* word) { return load(word); }
  static void store(Word* word, Word value) { atomic(word).store(value); }
  static Word add(Word* word, Word operand) { return on_gpu(word).fetch_add(operand); }
  static Word add_global(Word* word, Word operand) { return add(word, operand); }
  static Word swap(Word* word, Word value) { return on_gpu(word).exchange(value); }
  static Word compare_swap(Word* word, Word expected, Word value) {
    on_gpu(word).compare_exchange_strong(expected, value);
    return expected;
  }
  static void fence_gpu() {}
  static void fence_system() {}

  template <class Value>
  static const Value& read(const Value* from) {
    return *static_cast<const Value*>(reach(from, sizeof *from));
  }
  template <class Value>
  static void write(Value* to, const Value& value) {
    std::memcpy(reach(to, sizeof value), &value, sizeof value);
  }
  static std::uint32_t read_four(const char* aligned);
  static void write_four(char* aligned, std::uint32_t four);

  /// Where the bytes are. Memory that the accelerator does not know stands for a kernel's own.
  static void* reach(const void* address, std::size_t bytes);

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
  struct Crew {
    explicit Crew(unsigned count) : threads(count), barrier(count) {}

    unsigned threads;
    std::barrier<> barrier;
    Word shared = 0;
    std::atomic<unsigned> dissenters{0};
  };

  TestTeam(Crew& crew, unsigned thread) : crew_(&crew), thread_(thread) {}

  static std::atomic_ref<Word> atomic(const Word* word);
  static std::atomic_ref<Word> on_gpu(Word* word);

  Crew* crew_;
  unsigned thread_;
};

class TestStreams {
 public:
  using Work = std::function<void()>;
  using Graph = std::vector<Work>;

  ~TestStreams();

  /// `is_applications` is false for the library's own.
  [[nodiscard]] wpl::Stream create(bool is_applications);
  void destroy(wpl::Stream stream);
  void push(wpl::Stream stream, Work work);
  void synchronize(wpl::Stream stream);
  [[nodiscard]] bool is_idle(wpl::Stream stream);
  void begin_capture(wpl::Stream stream);
  [[nodiscard]] Graph end_capture(wpl::Stream stream);
  [[nodiscard]] bool is_capturing(wpl::Stream stream);

  /// Waits for what all the streams have been given so far.
  void synchronize();

  /// As cudaFree: the same, with the driver closed to other threads meanwhile.
  void synchronize_in_driver();

  /// Comes first in every call of the driver. Fails the test if the progress thread makes one while
  /// a stream of the application's has work. True if it was held up.
  bool enter_driver();

  /// Fails the test if a call that may wait for the application's streams is made under a gate.
  void check_may_wait();

  /// As with one hardware queue, sweepers then wait until the application's streams are idle.
  void hold_sweepers(bool held);

  [[nodiscard]] std::unique_ptr<wpl::Launcher> make_launcher();

 private:
  class Launcher;

  struct Line {
    bool is_applications = false;
    bool is_ending = false;
    std::deque<Work> waiting;
    std::uint64_t pushed = 0;
    std::uint64_t done = 0;
    std::optional<Graph> capture;
    std::thread thread;
  };

  [[nodiscard]] static Line& line_of(wpl::Stream stream);
  [[nodiscard]] bool is_application_busy() const;
  void serve(Line& line);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Line>> lines_;
  int in_driver_ = 0;
  bool holds_sweepers_ = false;
};

}  // namespace suite
