#include "doubles/test_streams.hpp"

#include <pthread.h>

#include "accel/nonblocking/drain_kernel.hpp"
#include "coll/device/pipelined_kernel.hpp"
#include "coll/device/short_kernel.hpp"
#include "coll/device/turn_kernel.hpp"
#include "doubles/test_accelerator.hpp"
#include "gpu/kernels/messages.hpp"
#include "gpu/kernels/upload.hpp"
#include "harness/where.hpp"
#include "sys/biased_lock.hpp"

namespace suite {
namespace {

std::uintptr_t as_number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// The host copies to and from the peer table and the FIFOs while kernels poll and change them. A
/// GPU's copy tears neither a byte nor an aligned word, so copies up to a slot's length are atomic.
void move_bytes(void* to, const void* from, std::size_t bytes) {
  using wpl::on_gpu::Word;
  const auto move_as = [&]<class Unit>(Unit /*unit*/) {
    for (std::size_t i = 0; i < bytes / sizeof(Unit); ++i) {
      const std::atomic_ref source(static_cast<Unit*>(const_cast<void*>(from))[i]);
      std::atomic_ref(static_cast<Unit*>(to)[i])
          .store(source.load(std::memory_order_relaxed), std::memory_order_relaxed);
    }
  };
  const bool overlaps = as_number(to) - as_number(from) < bytes;
  if (bytes == 1) {
    move_as(char{});
  } else if (!overlaps && bytes <= 2 * wpl::on_gpu::kFifoEagerBytes &&
             (as_number(to) | as_number(from) | bytes) % sizeof(Word) == 0) {
    move_as(Word{});
  } else {
    std::memmove(to, from, bytes);
  }
}

}  // namespace

// ---- Kernels -----------------------------------------------------------------------------------

char* TestTeam::Posted::add(void* to, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  // Stores that follow each other are kept as one, if that keeps their alignment.
  const std::thread::id self = std::this_thread::get_id();
  if (std::exchange(latest_, self) != self || stores_.empty() ||
      as_number(stores_.back().first) % 16 != 0 ||
      static_cast<char*>(stores_.back().first) + stores_.back().second.size() != to) {
    stores_.emplace_back(to, std::vector<char>());
  }
  std::vector<char>& data = stores_.back().second;
  data.resize(data.size() + bytes);
  return &data[data.size() - bytes];
}

void TestTeam::Posted::take_from(Posted& other) {
  const std::scoped_lock lock(mutex_, other.mutex_);
  std::ranges::move(std::exchange(other.stores_, {}), std::back_inserter(stores_));
  is_overtaken_ |= std::exchange(other.is_overtaken_, false);
}

void TestTeam::Posted::note_flag() {
  const std::scoped_lock lock(mutex_);
  is_overtaken_ = !stores_.empty();
}

void TestTeam::Posted::land() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [to, data] : std::exchange(stores_, {})) {
    std::memcpy(to, data.data(), data.size());
  }
  is_overtaken_ = false;
}

void TestTeam::Posted::land_late() {
  std::this_thread::sleep_for(std::chrono::milliseconds(is_overtaken_ ? 200 : 0));
  land();
}

void TestTeam::play(Crew& crew, unsigned thread, wpl::BlockPlace block,
                    const std::function<void(TestTeam, wpl::BlockPlace)>& body) {
  own_crew = &crew;
  body({crew, thread}, block);
  own_crew = nullptr;
}

void TestTeam::run(unsigned blocks, unsigned threads,
                   const std::function<void(TestTeam, wpl::BlockPlace)>& body) {
  Posted posted;
  std::deque<Crew> crews;
  std::vector<std::jthread> others;
  const Word newest_id = TestAccelerator::current().newest_id_for_kernel();
  // Backwards, since blocks may start in any order.
  for (unsigned block = blocks; block-- != 0;) {
    Crew& crew = crews.emplace_back(threads, posted);
    crew.newest_id = newest_id;
    for (unsigned thread = block == 0 ? 1 : 0; thread < threads; ++thread) {
      others.emplace_back(play, std::ref(crew), thread, wpl::BlockPlace{block, blocks}, body);
    }
  }
  play(crews.back(), 0, {0, blocks}, body);
  others.clear();
  for (Crew& crew : crews) {
    posted.take_from(crew.posted);
  }
  posted.land_late();
}

void TestTeam::run_narrowly(unsigned blocks, unsigned at_once,
                            const std::function<void(TestTeam, wpl::BlockPlace)>& body) {
  std::atomic<unsigned> started = 0;
  run(at_once, 1, [&](TestTeam team, wpl::BlockPlace /*place*/) {
    for (unsigned block = started++; block < blocks; block = started++) {
      body(team, {block, blocks});
    }
  });
}

char* TestTeam::reach_to_store(void* address, std::size_t bytes) {
  void* const place = reach(address, bytes);
  const bool is_posted = own_crew != nullptr && TestAccelerator::current().is_across_bus(address);
  return is_posted ? own_crew->posted.add(place, bytes) : static_cast<char*>(place);
}

void TestTeam::store(Word* word, Word value) {
  if (own_crew != nullptr && TestAccelerator::current().is_across_bus(word)) {
    own_crew->posted.note_flag();
    own_crew->of_launch.note_flag();
  }
  atomic(word).store(value);
}

void TestTeam::fence_gpu() {
  if (own_crew != nullptr) {
    own_crew->of_launch.take_from(own_crew->posted);
  }
}

void TestTeam::fence_system() {
  if (own_crew != nullptr) {
    fence_gpu();
    own_crew->of_launch.land();
  }
}

void TestTeam::sync() const {
  if (crew_->threads > 1) {
    crew_->barrier.arrive_and_wait();
  }
}

TestTeam::Word TestTeam::broadcast(Word value) const {
  if (is_leader()) {
    crew_->shared = value;
  }
  sync();
  value = crew_->shared;
  sync();
  return value;
}

bool TestTeam::all(bool mine) const {
  crew_->dissenters += mine ? 0 : 1;
  sync();
  return broadcast(is_leader() && crew_->dissenters.exchange(0) == 0) != 0;
}

TestTeam::Word TestTeam::read_scout(Word mine, unsigned scout) const {
  if (scouts() == 1) {
    return mine;
  }
  crew_->of_scouts.at(thread_) = mine;
  crew_->scouts_barrier.arrive_and_wait();
  const Word theirs = crew_->of_scouts.at(scout);
  crew_->scouts_barrier.arrive_and_wait();
  return theirs;
}

unsigned TestTeam::count_leading(bool mine) const {
  unsigned count = 0;
  while (count < scouts() && read_scout(mine ? 1 : 0, count) != 0) {
    ++count;
  }
  return count;
}

void TestTeam::copy(char* to, const char* from, Word bytes) const {
  const Word each = (bytes / threads() / 16 + 1) * 16;
  const Word first = std::min(bytes, each * thread_);
  const Word length = std::min(each, bytes - first);
  // A GPU's aligned copy tears no word, which matters only to a LL packet that is being polled.
  if (bytes == sizeof(wpl::on_gpu::LlPacket) && (as_number(to) | as_number(from)) % 16 == 0) {
    for (Word at = first; at < first + length; at += sizeof(Word)) {
      std::atomic_ref(*static_cast<Word*>(reach(to + at, sizeof(Word))))
          .store(read(reinterpret_cast<const Word*>(from + at)));
    }
  } else if (length != 0) {
    if (length > wpl::on_gpu::kSlotBytes) {
      std::this_thread::sleep_for(TestAccelerator::current().streams().copy_delay.load());
    }
    move_bytes(reach_to_store(to + first, length), reach(from + first, length), length);
  }
}

void TestTeam::copy_fresh(char* to, const char* from, Word bytes) const {
  if (bytes != 0 && !is_global(from)) {
    Where().fail("a kernel loads past the cache from memory that is not global");
  }
  copy(to, from, bytes);
}

void TestTeam::copy_in_steps(char* to, const char* from, Word bytes, Word* late_write) const {
  const Word step = Word{wpl::on_gpu::kBytesPerProgress} * threads();
  for (Word at = 0; at < bytes; at += step) {
    copy(to + at, from + at, std::min(step, bytes - at));
    if (is_leader()) {  // This word announces no data, so it may overtake them.
      atomic(late_write).store((at + step) << wpl::on_gpu::kProgressShift | threads());
    }
  }
}

bool TestTeam::copy_if(char* to, const char* from, unsigned bytes,
                       const std::function<bool()>& may) const {
  if ((as_number(to) | as_number(from) | bytes) % 16 != 0) {
    Where().fail("a kernel makes misaligned loads or stores");
  }
  const bool is_allowed = may();
  copy(to, from, is_allowed ? bytes : 0);
  return is_allowed;
}

std::uint32_t TestTeam::read_four(const char* aligned) {
  return read(reinterpret_cast<const std::uint32_t*>(aligned));
}

void TestTeam::write_four(char* aligned, std::uint32_t four) {
  write(reinterpret_cast<std::uint32_t*>(aligned), four);
}

TestTeam::Word TestTeam::now_ns() {
  return static_cast<Word>(
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
}

void TestTeam::pause() { std::this_thread::yield(); }

bool TestTeam::is_global(const void* address) {
  return TestAccelerator::current().is_global(static_cast<const std::byte*>(address));
}

void* TestTeam::reach(const void* address, std::size_t bytes) {
  return TestAccelerator::current().reach(static_cast<const std::byte*>(address), bytes,
                                          own_crew != nullptr ? own_crew->newest_id : UINT64_MAX);
}

std::atomic_ref<TestTeam::Word> TestTeam::atomic(const Word* word) {
  if (reinterpret_cast<std::uintptr_t>(word) % sizeof *word != 0 || !is_global(word)) {
    Where().fail("a kernel uses a word that is misaligned, or that the GPU cannot reach");
    std::abort();
  }
  return std::atomic_ref(*static_cast<Word*>(reach(word, sizeof *word)));
}

std::atomic_ref<TestTeam::Word> TestTeam::own(Word* word) {
  if (TestAccelerator::current().is_across_bus(word)) {
    Where().fail("a kernel changes another GPU's memory with an atomic of its own GPU's scope");
  }
  return atomic(word);
}

std::atomic_ref<TestTeam::Word> TestTeam::on_gpu(Word* word) {
  if (reach(word, sizeof *word) == word) {
    Where().fail(
        "a kernel makes an atomic change to host memory, which PCIe cannot be trusted with");
  }
  TestAccelerator::current().check_atomic(word);
  if (own_crew != nullptr && TestAccelerator::current().is_across_bus(word)) {
    own_crew->posted.note_flag();
    own_crew->of_launch.note_flag();
  }
  return atomic(word);
}

// ---- Streams -----------------------------------------------------------------------------------

/// A graph waits for the event, and records it, as it is launched.
class TestStreams::Order final : public wpl::LaunchOrder {
 public:
  Order(TestStreams& streams, bool orders_graphs)
      : streams_(streams), orders_graphs_(orders_graphs) {}

  void before_launch(wpl::Stream stream, GraphTail* graph) override {
    orders_all_ &= graph == nullptr || !line_of(stream).capture->is_conditional_body;
    on_each_launch(stream, graph, [&streams = streams_, event = event_](wpl::Stream on) {
      std::unique_lock lock(streams.mutex_);
      const Event awaited = *event;
      lock.unlock();
      streams.push_wait(on, awaited);
    });
  }

  void after_launch(wpl::Stream stream, GraphTail* graph,
                    const wpl::LaunchCounter& /*counter*/) override {
    on_each_launch(stream, graph, [&streams = streams_, event = event_](wpl::Stream on) {
      const std::scoped_lock lock(streams.mutex_);
      *event = {line_of(on).shared_from_this(), line_of(on).pushed};
    });
  }

  [[nodiscard]] bool orders_all() const noexcept override { return orders_all_; }

 private:
  void on_each_launch(wpl::Stream stream, const GraphTail* graph,
                      const std::function<void(wpl::Stream)>& node) const {
    if (graph == nullptr) {
      node(stream);
    } else if (orders_graphs_ && !line_of(stream).capture->is_conditional_body) {
      add_node(line_of(stream), node);
    }
  }

  TestStreams& streams_;
  const bool orders_graphs_;
  bool orders_all_ = orders_graphs_;
  const std::shared_ptr<Event> event_ = std::make_shared<Event>();
};

class TestStreams::Launcher final : public wpl::Launcher {
 public:
  explicit Launcher(TestStreams& streams) : streams_(streams) {}

  [[nodiscard]] unsigned most_blocks() const noexcept override { return kSms / 2; }
  void wait_for(wpl::Stream waiter, wpl::Stream awaited) override {
    streams_.enter_driver();
    streams_.wait_for(waiter, awaited);
  }
  bool is_idle(wpl::Stream stream) override {
    return !capture_of(stream) && streams_.is_idle(stream);
  }
  unsigned sms_of(wpl::Stream stream) override { return line_of(stream).sms; }
  std::optional<std::uint64_t> capture_of(wpl::Stream stream) override {
    const std::scoped_lock lock(streams_.mutex_);
    const std::shared_ptr<Graph>& graph = line_of(stream).capture;
    return graph ? std::optional(graph->id) : std::nullopt;
  }
  void keep_with_graph(wpl::Stream stream, std::shared_ptr<void> token) override {
    line_of(stream).capture->tokens.push_back(std::move(token));
  }
  std::uint64_t identify(wpl::Stream stream) override { return line_of(stream).id; }
  std::unique_ptr<wpl::LaunchOrder> make_order(bool orders_graphs) override {
    return std::make_unique<Order>(streams_, orders_graphs);
  }
  wpl::Stream create_stream() override {
    streams_.enter_driver();
    return streams_.create(false);
  }
  void destroy_stream(wpl::Stream stream) noexcept override { streams_.destroy(stream); }
  void copy(wpl::Stream /*stream*/, const wpl::Copy& copy) override {
    streams_.enter_driver();
    move_bytes(TestTeam::reach(copy.to, copy.bytes), TestTeam::reach(copy.from, copy.bytes),
               copy.bytes);
  }
  void check(wpl::Stream /*stream*/) override { streams_.enter_driver(); }
  void synchronize() noexcept override { streams_.synchronize_context(); }
  void synchronize_to_free() noexcept override { streams_.synchronize_in_driver(); }

 private:
  void launch_kernel(wpl::Stream stream, wpl::KernelId kernel, const void* arguments,
                     unsigned blocks, bool /*may_overlap*/) override {
    if (std::vector<Launched>* const watcher = line_of(stream).watcher) {
      watcher->push_back({kernel, blocks});
    }
    switch (kernel) {
      case wpl::KernelId::kOp:
        return push(stream, *static_cast<const wpl::OpLaunch*>(arguments), blocks);
      case wpl::KernelId::kGroup:
        return push(stream, *static_cast<const wpl::GroupLaunch*>(arguments), blocks);
      case wpl::KernelId::kMessage:
        return push(stream, *static_cast<const wpl::MessageLaunch*>(arguments), blocks);
      case wpl::KernelId::kWideMessage:
        return push(stream, *static_cast<const wpl::WideMessageLaunch*>(arguments), blocks);
      case wpl::KernelId::kUpload:
        return push(stream, *static_cast<const wpl::UploadLaunch*>(arguments), blocks);
      case wpl::KernelId::kMessageGroup:
        return push(stream, *static_cast<const wpl::MessageGroupLaunch*>(arguments), blocks);
      case wpl::KernelId::kCollective:
        return push(stream, *static_cast<const wpl::CollectiveLaunch*>(arguments), blocks);
      case wpl::KernelId::kShortCollective:
        return push(stream, *static_cast<const wpl::ShortCollectiveLaunch*>(arguments), blocks);
      case wpl::KernelId::kLlCollective:
        return push(stream, *static_cast<const wpl::LlCollectiveLaunch*>(arguments), blocks);
      case wpl::KernelId::kCollectiveTurn:
        return push(stream, *static_cast<const wpl::TurnLaunch*>(arguments), blocks);
      case wpl::KernelId::kDrain:
        streams_.push(stream, [&streams = streams_] {
          std::unique_lock lock(streams.mutex_);
          streams.changed_.wait(lock, [&] {
            return !streams.holds_drain_kernels_ || !streams.is_application_busy();
          });
        });
        return push(stream, *static_cast<const wpl::DrainLaunch*>(arguments), std::min(blocks, 2U));
    }
  }

  template <class Launch>
  void push(wpl::Stream stream, const Launch& launch, unsigned blocks) {
    streams_.enter_driver();
    if (line_of(stream).is_applications) {
      streams_.blocks_of_last_launch = blocks;
    }
    streams_.push(stream, [=, &streams = streams_,
                           at_once = std::min(line_of(stream).sms, streams_.room_.load())] {
      const auto body = [&](TestTeam team, wpl::BlockPlace block) {
        while (block.index != 0 && streams.holds_later_blocks_) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        ++streams.running_blocks;
        wpl::run(team, launch, block);
        --streams.running_blocks;
      };
      at_once < kSms ? TestTeam::run_narrowly(blocks, at_once, body)
                     : TestTeam::run(blocks, 1, body);
    });
  }

  TestStreams& streams_;
};

std::unique_ptr<wpl::Launcher> TestStreams::make_launcher() {
  return std::make_unique<Launcher>(*this);
}

TestStreams::~TestStreams() {
  while (!lines_.empty()) {
    Where().fail("a stream outlives the test accelerator");
    destroy(reinterpret_cast<wpl::Stream>(lines_.front().get()));
  }
}

TestStreams::Line& TestStreams::line_of(wpl::Stream stream) {
  return *reinterpret_cast<Line*>(as_number(stream) <= 1 ? legacy : stream);
}

wpl::Stream TestStreams::create(bool is_applications, unsigned sms) {
  const std::scoped_lock lock(mutex_);
  Line& line = *lines_.emplace_back(std::make_shared<Line>());
  line.id = ++last_id_;
  line.sms = sms;
  line.is_applications = is_applications;
  line.thread = std::thread([this, &line] { serve(line); });
  return reinterpret_cast<wpl::Stream>(&line);
}

void TestStreams::destroy(wpl::Stream stream) {
  Line& line = line_of(stream);
  {
    const std::scoped_lock lock(mutex_);
    line.is_ending = true;
    changed_.notify_all();
  }
  line.thread.join();
  const std::scoped_lock lock(mutex_);
  lines_.remove_if([&](const std::shared_ptr<Line>& each) { return each.get() == &line; });
}

void TestStreams::serve(Line& line) {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return line.is_ending || !line.waiting.empty(); });
    if (line.waiting.empty()) {
      return;
    }
    Work work = std::move(line.waiting.front());
    line.waiting.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    ++line.done;
    changed_.notify_all();
  }
}

void TestStreams::push(wpl::Stream stream, Work work) {
  std::unique_lock lock(mutex_);
  Line& line = line_of(stream);
  if (line.capture) {
    add_node(line, [this, work = std::move(work)](wpl::Stream on) { push(on, work); });
    return;
  }
  changed_.wait(lock, [&] { return line.waiting.size() < most_queued_; });
  line.waiting.push_back(std::move(work));
  ++line.pushed;
  changed_.notify_all();
}

void TestStreams::add_node(Line& line, std::function<void(wpl::Stream)> node) {
  line.capture->nodes.emplace_back([branch = line.branch, node = std::move(node)](wpl::Stream on) {
    node(branch != nullptr ? branch : on);
  });
}

TestStreams::Event TestStreams::record(wpl::Stream stream) {
  const std::scoped_lock lock(mutex_);
  return {line_of(stream).shared_from_this(), line_of(stream).pushed};
}

void TestStreams::push_wait(wpl::Stream stream, const Event& awaited) {
  push(stream, [this, awaited] {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !awaited.line || awaited.line->done >= awaited.pushed; });
  });
}

void TestStreams::wait_for(wpl::Stream waiter, wpl::Stream awaited) {
  Line& line = line_of(waiter);
  const std::shared_ptr<Graph> graph = line_of(awaited).capture;
  if (line.capture != nullptr && line.capture != graph) {
    throw wpl::Error(WPL_ERR_DEVICE, "a captured stream waits for work outside its capture");
  }
  if (!graph) {
    return push_wait(waiter, record(awaited));
  }
  if (!line.capture) {
    line.branch = create(false);
    graph->tokens.emplace_back(nullptr,
                               [this, branch = line.branch](void* /*null*/) { destroy(branch); });
  }
  const std::scoped_lock lock(mutex_);
  line.capture = graph;
  graph->nodes.emplace_back(
      [this, to = line.branch, from = line_of(awaited).branch](wpl::Stream on) {
        push_wait(to != nullptr ? to : on, record(from != nullptr ? from : on));
      });
}

std::vector<TestStreams::Launched> TestStreams::watch(wpl::Stream stream, const Work& enqueue) {
  std::vector<Launched> launched;
  const auto stop = [](Line* line) { line->watcher = nullptr; };
  const std::unique_ptr<Line, decltype(stop)> watched(&line_of(stream), stop);
  watched->watcher = &launched;
  enqueue();
  return launched;
}

void TestStreams::synchronize(wpl::Stream stream) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&line = line_of(stream)] { return line.done == line.pushed; });
}

bool TestStreams::is_idle(wpl::Stream stream) {
  const std::scoped_lock lock(mutex_);
  return line_of(stream).done == line_of(stream).pushed;
}

void TestStreams::begin_capture(wpl::Stream stream) {
  const std::scoped_lock lock(mutex_);
  line_of(stream).capture = std::make_shared<Graph>(Graph{++last_id_, {}, {}});
}

void TestStreams::make_conditional_body(wpl::Stream stream) {
  const std::scoped_lock lock(mutex_);
  line_of(stream).capture->is_conditional_body = true;
}

std::shared_ptr<TestStreams::Graph> TestStreams::end_capture(wpl::Stream stream) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Graph> graph = line_of(stream).capture;
  for (const std::shared_ptr<Line>& line : lines_) {
    if (line->capture == graph) {
      line->capture = nullptr;
      line->branch = nullptr;
    }
  }
  return graph;
}

void TestStreams::launch(const std::shared_ptr<Graph>& graph, wpl::Stream stream) {
  for (const auto& node : graph->nodes) {
    node(stream);
  }
  push(stream, [graph] {});  // It lives until it has run.
}

// ---- The driver --------------------------------------------------------------------------------

void TestStreams::synchronize() {
  std::unique_lock lock(mutex_);
  std::vector<std::pair<std::shared_ptr<Line>, std::uint64_t>> awaited;
  for (const std::shared_ptr<Line>& line : lines_) {
    awaited.emplace_back(line, line->pushed);
  }
  for (const auto& each : awaited) {
    changed_.wait(lock, [&] { return each.first->done >= each.second; });
  }
}

void TestStreams::synchronize_context() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::any_of(lines_, [](const auto& line) { return line->capture != nullptr; })) {
      Where().fail("the library synchronises the GPU, which breaks a capture");
    }
  }
  synchronize();
}

void TestStreams::synchronize_in_driver() {
  enter_driver();
  {
    const std::scoped_lock lock(mutex_);
    ++in_driver_;
  }
  synchronize();
  const std::scoped_lock lock(mutex_);
  --in_driver_;
  changed_.notify_all();
}

bool TestStreams::is_application_busy() const {
  return std::any_of(lines_.begin(), lines_.end(), [](const std::shared_ptr<Line>& line) {
    return line->is_applications && line->done != line->pushed;
  });
}

bool TestStreams::enter_driver() {
  std::unique_lock lock(mutex_);
  if (is_application_busy()) {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    if (std::string_view(name.data()) == "warpline") {
      Where().fail("the progress thread calls the driver while a stream may be waiting for it");
    }
  }
  const bool is_held_up = in_driver_ != 0;
  changed_.wait(lock, [&] { return in_driver_ == 0; });
  return is_held_up;
}

void TestStreams::check_may_wait() {
  const std::scoped_lock lock(mutex_);
  if (is_application_busy() && wpl::BiasedLock::is_any_locked_here()) {
    Where().fail("a comm's lock is held in a call that may wait for a stream");
  }
}

void TestStreams::hold_drain_kernels(bool held) {
  const std::scoped_lock lock(mutex_);
  holds_drain_kernels_ = held;
  changed_.notify_all();
}

}  // namespace suite
