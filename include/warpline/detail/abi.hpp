// The structs that a GPU shares with the host and with peers' GPUs. Users' kernels are compiled
// against them, so WPL_DEVICE_VERSION covers them, as it does those of ll_packet.hpp, wqe.hpp and
// channel_mlx5.hpp. Nothing in this folder is for users to name.
#pragma once

#include <warpline/warpline.h>

#include <warpline/detail/ll_packet.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace warpline::device::detail {

/// A GPU's loads of one sector of host memory are serialised, each for a PCIe round trip, whichever
/// block makes them. So words that are to be loaded in one round trip lie this far apart.
inline constexpr unsigned kSectorBytes = 32;

// ---- The job queue, from the host to the GPU. job_queue.hpp has the protocol. -------------------

struct Job {
  enum Kind : Word { kCopy, kAdd, kSwap, kCompareSwap };

  alignas(kSectorBytes) Word kind;
  alignas(kSectorBytes) Word to;     ///< For an atomic, the word to change.
  alignas(kSectorBytes) Word from;   ///< For an atomic, where the old value goes, or 0.
  alignas(kSectorBytes) Word bytes;  ///< For an atomic, the operand.
  alignas(kSectorBytes) Word expected;
};

inline constexpr Word kJobs = 1024;
inline constexpr Word kMarks = 256;

/// The part of a job queue that is in pinned host memory.
struct JobRing {
  alignas(128) Word posted;
  alignas(128) Word heartbeat;      ///< Changes while any wait is under way.
  alignas(128) Word marks[kMarks];  ///< By stream, the number of its last launch to end.
  alignas(128) Job jobs[kJobs];
  Word done[kJobs];  ///< One more than the number of the last job that ended in each entry.
};

/// Counters with which the blocks of one operation find which of them is the last to reach a point.
/// They are zero between operations.
struct Scratch {
  Word arrivals;
  Word reports;
  Word abort_status;  ///< A share's failure, or in a collective the leading block's Decision.
  Word departures;
  Word plan[2];  ///< What a message's leading block tells its helpers. See fifo_helpers.hpp.
};

/// The counters, in GPU memory, with which teams claim posted work. See try_take_job().
struct ClaimCounters {
  Word known;  ///< Twice the jobs that are known to be posted, plus 1 while a team asks the host.
  Word tried;  ///< Reservations. One that overshoots `known` is taken back.
  Word taken;  ///< Successful reservations, which give each team its job's number.
};

/// The part of a job queue that is in GPU memory.
struct JobCounters {
  ClaimCounters claims;
  alignas(128) Scratch scratch[kMarks];  ///< One for each stream, whose kernels never overlap.
};

struct JobQueue {
  JobRing* ring;
  JobCounters* counters;
};

// ---- The command ring, from the GPU to the proxy. proxy_commands.hpp has the protocol. ----------

enum class Verb : std::uint32_t {
  kSend = WPL_VERB_SEND,
  kReceive = WPL_VERB_RECV,
  kPut = WPL_VERB_PUT,
  kGet = WPL_VERB_GET,
  kSignal = WPL_VERB_SIGNAL,
  kWaitWord = WPL_VERB_WAIT_WORD,
  kFire = WPL_VERB_FIRE,
  kWaitRequest,
  kSkip,  ///< Holds the place in a chain of an operation that was refused.
  kCollective,
  kList,  ///< Stands for commands that the host holds. `value` is their id in the proxy.
};

/// Orders commands that different blocks post: the proxy starts them by `position`.
struct Chain {
  std::uint32_t id;  ///< 0 for none.
  std::uint16_t position;
  std::uint16_t length;
};

struct Command {
  enum Flag : std::uint32_t {
    kInSlot = 1,  ///< The data is staged in the slot's payload.
    kListed = 2,  ///< The payload lists the buffer, as `pieces` entries of wpl_piece.
    kOnHost = 4,  ///< The buffer is host memory, which the GPU must not touch.
    kPaired = 8,  ///< It fires a channel that has another end, so it is in no tagged order.
    // The rest are for tagged messages. See fifo_gate.hpp.
    kMatchable = 16,    ///< A FIFO could carry it, so the answer may be WPL_PENDING: try the gate.
    kReturned = 32,     ///< It has come back from the FIFO, and `value` is its ticket.
    kDetour = 64,       ///< It is counted in its gate's `detours`.
    kBeforePair = 128,  ///< It began before its pair was in the peer table, and stays at the proxy.
  };

  [[nodiscard]] WPL_ON_BOTH bool is_tagged() const {
    return (verb == Verb::kSend || verb == Verb::kReceive) && (flags & kPaired) == 0;
  }

  Verb verb;
  std::int32_t peer;
  Word tag;  ///< For kWaitRequest, the request's number. For kCollective, its kind.
  char* data;
  Word bytes;
  Word timeout_us;  ///< 0 for none.
  Word allocation;  ///< The id of the buffer's allocation, if the host has seen it.
  Word window;
  Word offset;         ///< In the window. A collective has its number here.
  Word signal_window;  ///< 0 for no signal.
  Word signal_offset;
  Word value;         ///< An operand, a firing's number, or a collective's id in the proxy.
  std::uint32_t how;  ///< A wpl_atomic_op, a wpl_comparison, or a collective's FallbackReason.
  std::uint32_t flags;
  Word channel;
  Chain chain;
  Word pieces;
  Word waited_us;  ///< How much of the timeout had passed before the command was posted.
};
static_assert(sizeof(Command) == 128);

inline constexpr Word kSlotBytes = 4096;

/// Receives use the first half of the slots, so they cannot starve the sends that they wait for.
inline constexpr Word kSlots = 1024;

struct Slot {
  /// The proxy repeats the first 8 received bytes in `first` and `second`, four in each, with this
  /// flag. A team can then load a tiny message and its answer in one round trip.
  static constexpr Word kPresent = Word{1} << 32;

  alignas(128) Command command;
  alignas(128) Word answer;  ///< An Answer, or 0. The proxy stores it after all that follows.
  alignas(kSectorBytes) Word first;
  alignas(kSectorBytes) Word second;
  alignas(kSectorBytes) Word started;  ///< 1 from when the proxy starts it until it answers.
  alignas(128) Word tag;
  alignas(kSectorBytes) Word bytes;
  alignas(kSectorBytes) Word message_bytes;
  alignas(128) char payload[kSlotBytes];
};

/// The result of a command, packed into one word.
struct Answer {
  static constexpr Word kMostBytes = (Word{1} << 22) - 1;

  wpl_status status;
  std::int32_t peer;
  Word bytes;
  bool has_details;  ///< The slot's `tag`, `bytes` and `message_bytes` must be loaded too.

  [[nodiscard]] WPL_ON_BOTH Word pack() const {
    return Word{has_details ? 3U : 2U} << 62 | bytes << 40 |
           Word{static_cast<std::uint8_t>(status)} << 32 | static_cast<std::uint32_t>(peer);
  }
  static WPL_ON_BOTH Answer unpack(Word word) {
    return {static_cast<std::int8_t>(word >> 32), static_cast<std::int32_t>(word),
            word >> 40 & kMostBytes, word >> 62 == 3};
  }
};

/// Why the GPU failed an operation. The host makes the error's text from it.
enum class Cause : std::uint8_t {
  kKnownToHost,
  kNone = kKnownToHost,  ///< Nothing has failed.
  kEnded,                ///< The peer is lost, or the channel or the region is gone.
  kDeadline,
  kNoSlot,
  kBadSelection,
  kTooLong,
  kOutsideWindow,
  kBadArgument,
};

/// A port's first failure, in one word.
struct Failure {
  wpl_status status;
  std::int32_t peer;
  Verb verb;
  Cause cause;

  [[nodiscard]] WPL_ON_BOTH Word pack() const {
    return static_cast<Word>(cause) << 48 | static_cast<Word>(verb) << 40 |
           Word{static_cast<std::uint8_t>(status)} << 32 | static_cast<std::uint32_t>(peer);
  }
  static WPL_ON_BOTH Failure unpack(Word word) {
    return {static_cast<std::int8_t>(word >> 32), static_cast<std::int32_t>(word),
            static_cast<Verb>(word >> 40 & 0xff), static_cast<Cause>(word >> 48)};
  }
};

/// An abort status is a word that is 0, or minus the status with which waits must end.
WPL_ON_BOTH Word as_abort_status(wpl_status status) { return static_cast<Word>(-status); }
WPL_ON_BOTH wpl_status status_of(Word abort_status) {
  return -static_cast<wpl_status>(abort_status);
}

/// The part of a port that is in pinned host memory.
struct PortControl {
  alignas(128) Word failure;  ///< The first Failure since the application cleared it, or 0.
  Word unread;                ///< The first Failure since the application last asked.
  alignas(128) Word awaited;  ///< A WordWait's source plus 2, so that the host watches that peer.
  alignas(128) Word closed;   ///< An abort status. Once it is set, no command is answered.
  Word holds_failures;        ///< While it is 1, a launch in which something failed does not end.
  /// The command ring. An entry has the ticket plus 1, above 16 bits for the slot's index.
  alignas(128) Word commands[kSlots];
  Slot slots[kSlots];
};

/// The part of a port that is in GPU memory.
struct PortCounters {
  Word tickets;      ///< How many commands have been posted.
  Word probes;       ///< Spreads the teams that search for a free slot.
  Word turns_begun;  ///< These two are a lock, for collectives that the host cannot order.
  Word turns_ended;
  Word collective_sequence;  ///< The next collective's SequenceWord.
  Word taken[kSlots];        ///< 1 while a team owns the slot.
};

struct PeerEntry;

/// What a kernel may store in PortHandle::troubles.
enum Trouble : Word {
  kNoTrouble,
  kTicketDropped,  ///< A message could not be returned to the proxy, so the offload must end.
  kPeerStalled,    ///< The peer's GPU has stopped in the middle of a message.
};

struct PortHandle {
  Word version;  ///< It is the first member in every version.
  PortControl* control;
  PortCounters* counters;
  const Word* losses;  ///< An abort status for each rank, in pinned memory; [-1] is for any source.
  JobQueue job_queue;
  Word timeout_us;
  std::int32_t rank;
  std::int32_t size;
  PeerEntry* peers;  ///< The peer table, in GPU memory, or null; [-1] is for any source.
  Word* troubles;    ///< A Trouble for each rank, in pinned memory.
};

// ---- The peer table and its FIFOs. message.hpp has the protocol. --------------------------------

inline constexpr Word kFifoSlots = 32;

/// A message this short travels in its slot, and need not wait for its receive.
inline constexpr Word kFifoEagerBytes = Word{32} * 1024;

/// A longer message travels through pipes, each of which holds two chunks.
inline constexpr unsigned kMostPipes = 64;
inline constexpr unsigned kChunkBytes = 32 * 1024;

/// The LL flag of a ticket, in its place in a word. It is never 0, as unused memory is.
WPL_ON_BOTH Word fifo_flag(Word ticket) { return ticket / kFifoSlots << 32 | Word{1} << 63; }

/// Two LL words that hold one Word, low half first.
struct alignas(16) LlPair {
  static WPL_ON_BOTH LlPair of(Word flag, Word value) {
    return {ll_pack(flag, ll_data(value)), ll_pack(flag, value >> 32)};
  }
  [[nodiscard]] WPL_ON_BOTH bool has(Word flag) const {
    return ((low ^ flag) | (high ^ flag)) >> 32 == 0;
  }
  [[nodiscard]] WPL_ON_BOTH Word value() const { return ll_data(low) | high << 32; }

  Word low;
  Word high;
};

struct alignas(32) Envelope {
  LlPair tag;
  LlPair bytes;
};

/// A message with ticket t is in slot t % kFifoSlots.
struct FifoRing {
  Envelope envelopes[kFifoSlots];
  Word claimed[kFifoSlots];  ///< It exceeds every ticket of the slot that a receive has claimed.
  /// It equals `claimed` if that message was then withdrawn. Only the host treats it as unclaimed:
  /// a second receive that claimed it would let a third overtake.
  Word given_up[kFifoSlots];
};

struct alignas(kSectorBytes) PipeFlag {
  Word word;
};

/// One rank's end of a pair, in its GPU memory or else in pinned memory, which the peer maps. The
/// pipes' chunks follow it. A GPU polls only its own Fifo, and only stores to the peer's.
struct Fifo {
  // These serve the messages that the peer sends.
  FifoRing ring;
  Word withdrawn[kFifoSlots];     ///< One more than the ticket of a long send that has given up.
  alignas(128) Word pipes_taken;  ///< A bit for each pipe that a receive holds.
  alignas(128) PipeFlag filled[kMostPipes];

  // These serve the messages that this rank sends.
  Word freed[kFifoSlots];  ///< One more than the slot's last ticket that is no longer needed.
  Word clear_to_send[kFifoSlots];  ///< A Grant.
  PipeFlag drained[kMostPipes];

  alignas(512) LlPair eager[kFifoSlots][kFifoEagerBytes / 8];  ///< The peer's short messages.
};

/// Admits the sends to a peer, or the receives from it, to the FIFO.
struct Gate {
  /// `state` has an open flag in its first byte, an epoch in its second, and then a ticket.
  static constexpr unsigned kEpochShift = 8;
  static constexpr unsigned kTicketShift = 16;

  static WPL_ON_BOTH Word epoch_in(Word word) { return word >> kEpochShift & 0xff; }

  alignas(16) Word state;
  Word left;  ///< How many tickets have been given up, other than to the proxy.
  Word detours_seen;
  /// For sends, the tickets below this have a free slot. For receives it has the form of `state`,
  /// and the messages below its ticket have been claimed.
  Word cursor;
  Word detours;
  Word alive_ns;  ///< When a send last found that the peer was not lost.
};

/// Here one member of a run hears from the others. See Message in fifo_call.hpp.
struct Turn {
  Word admission;  ///< The first member stores it, and this one clears it.
  Word matched;    ///< It names this receive, once the one before it has matched.
};

struct PeerEntry {
  alignas(128) Gate sends;
  Gate receives;
  // The host writes the rest once, before it first opens a gate.
  alignas(16) Fifo* own;
  Fifo* remote;
  /// Twice the number of pipes, plus 1 if both ranks are on one GPU. In the entry for any source,
  /// it is not 0 once the port has any pair.
  Word shape;
};
static_assert(sizeof(PeerEntry) == 128);

// ---- Windows -----------------------------------------------------------------------------------

/// One rank's region of a window. The table of them is in GPU memory.
struct Target {
  static constexpr Word kWritable = 1;
  static constexpr Word kSameGpu = 2;
  static constexpr Word kHasAtomics = 4;

  Word abort_status;
  char* mapped;  ///< Null if only the proxy can reach the region.
  Word bytes;
  Word flags;
};

struct WindowHandle {
  const Target* targets;
  Word id;
  std::uint32_t first_rank;
  std::uint32_t count;
};

// ---- Channels. channel.hpp has the protocol. ----------------------------------------------------

/// Whether the firing with this number may send so many bytes. A long message needs its own receive
/// to have begun. A short one needs receive `number - (kPackets - 1)` to have begun, which shows
/// that its packet is free.
WPL_ON_BOTH bool has_credit(Word receives_begun, Word number, Word bytes) {
  return receives_begun + (bytes <= kPacketBytes ? kPackets - 1 : 0) > number;
}

/// Stands for the length of a message that has not come, or for a time that is not yet set.
inline constexpr Word kNotYet = ~Word{0};

/// The most teams that can send one message with part flags. See part_flags.hpp.
inline constexpr unsigned kMostParts = 64;

/// A sending team shows its progress whenever each of its threads has copied this much.
inline constexpr unsigned kBytesPerProgress = 64 * 1024;
inline constexpr unsigned kProgressShift = 16;

/// One end's state, in GPU memory that the other end maps.
struct Mailbox {
  alignas(128) Word fired;  ///< How many of this end's firings have succeeded.
  Scratch scratch;
  Word parts_ended;                  ///< A sender's teams count themselves here. See end_part().
  alignas(128) Word receives_begun;  ///< The credit, which the receiver stores at the sender.
  LlPacket packets[kPackets];        ///< The sender stores these in the receiver's mailbox.
  Word part_flags[kMostParts];       ///< The sender stores these there too.
  wpl_piece buffers[WPL_MAX_CHANNEL_BUFFERS];
  /// The late-write word, in the receiver's mailbox. The sender stores its team's thread count here
  /// before it checks the credit for a long message, and 0 once it has copied or given up. A
  /// receiver that has taken its credit back waits for 0 before its buffer may be freed, or a copy
  /// could still land there. In case the sender has died, the count bounds that wait. A
  /// slow copy shows its progress in the bits from kProgressShift up, which extends the bound.
  alignas(128) Word writer_threads;
};

struct NicPlan;

struct ChannelHandle {
  enum Flag : std::uint32_t {
    kSends = 1,
    kSameGpu = 2,
    kOnHost = 4,
    kFastPath = 8,  ///< This flag and the next two come from fast_path_flags().
    kTinySend = 16,
    kTinyReceive = 32,
    kPaired = 64,
  };

  Mailbox* own;
  Mailbox* other;  ///< Null unless the other end is mapped.
  char* data;
  Word bytes;
  char* remote_buffer;  ///< The receiver's buffer, as the sender has mapped it.
  Word capacity;        ///< The length of the receiver's buffer.
  const Word* abort_status;
  Word id;
  Word tag;
  std::int32_t peer;
  std::uint32_t flags;
  std::uint32_t buffer_count;
  std::uint32_t max_slices;
  const NicPlan* nic;  ///< Null unless the GPU posts to a NIC for this end.
};

// ---- Operations in flight ----------------------------------------------------------------------

/// The state of an operation. Each thread of the team has its own copy.
struct DeviceRequest {
  static constexpr std::uint32_t kNoSlot = 0xffffffff;

  wpl_device_completion result;  ///< WPL_PENDING until it has ended.
  Word deadline_ns;              ///< 0 for none.
  Word number;                   ///< The number of a channel's firing.
  char* destination;             ///< Where the data received in the slot is to be copied.
  std::uint32_t slot;
  Verb verb;
  bool needs_jobs;  ///< The proxy may post jobs for it, so its wait serves the job queue eagerly.
  bool reports_to_host;  ///< The host reports a failure, so the port does not record it.
};

}  // namespace warpline::device::detail
// NOLINTEND(modernize-avoid-c-arrays)
