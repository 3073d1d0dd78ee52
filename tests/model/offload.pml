/* The tag offload of one direction of a pair. It has the GPUs' FIFO, as in
 * include/warpline/detail/message.hpp, and the hosts that hand the matching over and take it back,
 * as in src/core/tag/offload.hpp and src/gpu/peers/. The names are those of the code. Every message
 * must be received once, by the receive that MPI's order gives it, and nothing may wait for ever.
 * If the sender dies, a receive may fail instead, unless its message and all earlier ones had
 * arrived whole and no frame was dropped. If the receiver's driver blocks, its host reaches its GPU
 * only while one of its calls or kernels waits, and everything must still end.
 *
 * check.sh has the programs. An operation outside a run is started in each of three ways: by the
 * host, as a detour, or as a matchable operation, which blocks. A wait may return to the proxy for
 * no reason, as at a deadline, but the host then goes on with the operation.
 *
 * Memory is sequentially consistent, so fences are not checked. A step joins accesses if a pause
 * between them would look like a slow neighbouring step. A look at the ring is one step, and so is
 * a RingReader's whole read. A poll is a guard, so deadlocks are found and livelocks are not.
 *
 * The host starts an operation only when the proxy has dispatched the commands that were posted
 * before it, since a MatchingLock polls the proxy first and then waits until none is held.
 *
 * Not modelled: the set-up of a pair, credit, the steps of the host's rendezvous, operations that
 * time out or are cancelled, truncation, WPL_ANY_SOURCE, chunks, helpers and a shortage of pipes,
 * find_room(), a cursor that is loaded before its gate opens, the wrapping of epochs, late copies
 * of an UrgentCopy, troubles, try_stop(), a GPU that fails, and the loss of the receiver. */

#ifndef SLOTS
#define SLOTS 2
#endif
#ifndef OPENINGS
#define OPENINGS 3 /* The sender's gate opens at most this often. */
#endif
#define MOST 4 /* A side has at most this many operations. */

/* check.sh chooses one of these, and expects an error for each but the first. */
#define NO_FLAW 0
#define NO_DETOUR_COUNT 1
#define NO_UNDO_AT_A_CLOSED_GATE 2
#define NO_EPOCH_IN_UNDO 3
#define NO_WAIT_FOR_THE_DRAIN 4
#define NO_SORTING_OF_RETURNED 5
#define NO_WAIT_FOR_ROOM 6
#define NO_WITHDRAWAL 7
#define NO_TURNS_IN_A_RUN 8
#define NO_STOP_AT_A_HOLE_IN_LOOK 9
#define NO_COMPARE_IN_CLAIM 10
#define NO_GIVING_UP_OF_THE_CLAIM 11
#define NO_TAKE_BACK_FRAME 12
#define NO_RESENT_MARKER 13
#define NO_FORWARDING 14
#define NO_CHECK_FOR_UNEXPECTED 15
#define NO_CHECK_FOR_POSTED 16
#define NO_RETRY_OF_POSTED 17
#define NO_STOP_AT_A_HOLE_IN_EVICTION 18
#define NO_FINAL_READ 19
#define NO_VOID_FOR_A_LOST_MESSAGE 20
#define NO_WAIT_FOR_EVICTION_AT_A_LOSS 21
#define NO_CHECK_FOR_A_WHOLE_RUN 22
#define NO_KEEPING_OF_THE_CLAIM 23
#define NO_PASSING_OF_A_RESENT_HOLE 24
#define NO_ORDER_OF_FORWARDED 25
#define NO_CHECK_FOR_DUPLICATES 26
#define NO_DROP_OF_THE_CLAIMED 27
#define NO_WAIT_FOR_SETTLING 28
#define NO_FRAMES_WITHOUT_THE_GPU 29
#define NO_LATE_DROP_OF_THE_CLAIMED 30
byte flaw;

/* ---- Operations ------------------------------------------------------------------------------ */

#define SENDS 0
#define RECEIVES 1
#define ANY_TAG 2

/* The phases with a k are those of Phase. An operation is idle until its program or its run lets it
 * begin. In `entered` and `refused`, enter() has added to a gate that was open or closed. */
mtype = { idle, taking_back, kGate, entered, refused, kTurn, kRoom, writing, kGrant, kMatch,
          claiming, kData, kCopy, kProxy, in_rendezvous, kDone }

/* The sends come first, and a message has the number of its send. */
typedef Operation {
  mtype phase = kDone;
  unsigned has_deadline : 1;
  unsigned has_returned : 1;
  unsigned is_matchable : 1;
  unsigned pipe : 2;
  unsigned epoch : 3;
  unsigned ticket : 5
}
Operation ops[2 * MOST];

/* The program does not change during a search, so it is no part of a state. */
typedef Call {
  byte follows;   /* It begins once these operations are in `passed`. */
  byte tag;
  byte is_long;
  byte is_in_run; /* It is a member of a run, and not the first. */
  byte length;    /* The first member has the length of its run. */
  byte due        /* A receive may get these messages. */
}
hidden Call calls[2 * MOST];
#define OWN ops[me]
#define BIT(n) (1 << (n))
#define MATCHES(receive, message) \
  (calls[receive].tag == ANY_TAG || calls[receive].tag == calls[message].tag)

byte passed;   /* These operations have ended, or have started and do not block. */
byte received; /* These messages have been received. */
bit may_die, is_dead, is_lost, has_dropped_frames, may_block, is_blocked;

hidden byte i, j, op, other, found, step, word, flag;

/* Here and elsewhere, values that are no longer needed are cleared, which merges states. */
inline conclude(ended) {
  passed = passed | BIT(ended);
  ops[ended].phase = kDone;
  ops[ended].ticket = 0;
  ops[ended].has_returned = 0;
  ops[ended].is_matchable = 0
}

inline deliver(receive, message) {
  assert(calls[receive].due & BIT(message));
  assert(!(received & BIT(message)));
  received = received | BIT(message);
  conclude(receive);
  if
  :: ops[message].phase == in_rendezvous -> conclude(message)
  :: else
  fi
}

#define IS_WHOLE(m) ((received & BIT(m)) || (ops[m].phase == kDone && !calls[m].is_long))
#define IS_MISSED(receive, m) (calls[receive].due >= BIT(m) && !IS_WHOLE(m))

inline fail(receive) {
  assert(has_dropped_frames || IS_MISSED(receive, 0) || IS_MISSED(receive, 1) ||
         IS_MISSED(receive, 2) || IS_MISSED(receive, 3));
  conclude(receive)
}

/* ---- The GPUs' memory ------------------------------------------------------------------------ */

typedef Gate {
  unsigned is_open : 1;
  unsigned epoch : 3;
  unsigned ticket : 5;
  unsigned left : 5;
  unsigned cursor : 5;
  unsigned unseen_detours : 3 /* This is `detours` less `detours_seen`. */
}
Gate gates[2];

/* A flag is one more than a ticket. Each receive has a pipe of its own. */
typedef Flagged { unsigned flag : 5; unsigned value : 3 }
Flagged envelopes[SLOTS], eager[SLOTS], clear_to_send[SLOTS], filled[MOST];
byte claimed[SLOTS], given_up[SLOTS], withdrawn[SLOTS], freed[SLOTS];

#define SLOT(ticket) ((ticket) % SLOTS)
#define HAS(words, ticket) (words[SLOT(ticket)].flag == (ticket) + 1)

/* ---- The hosts' memory ----------------------------------------------------------------------- */

mtype:keeper = { kShut, kOpening, kOpen, kDraining } /* kShut is the code's State::kClosed. */
typedef GateKeeper {
  mtype:keeper state = kShut;
  unsigned is_to_close : 1;
  unsigned tickets : 5;
  unsigned returns : 5;
  unsigned opening_cursor : 5
}
GateKeeper keepers[2];
chan returned[2] = [MOST] of { byte, byte }; /* An entry has a ticket and an operation. */

/* This is the command ring and `held_` in one. An entry has kMatchable and an operation. */
chan commands[2] = [MOST] of { byte, byte };

/* A kForwarded stands for its kForwardedTag too. Its operand is MOST times the ticket, plus the
 * message. */
mtype:frame = { kMessage, kInvite, kOpened, kTakeBack, kForwarded, kResent, kClosed }
chan to_receiver = [4 * MOST] of { mtype:frame, byte };
chan to_sender = [MOST] of { mtype:frame };

bit is_invited; /* SendOffload::is_offloaded_ holds while its keeper is not shut. */
byte senders_first;

mtype:offload = { kOnHost, kInvited, kOffered, kOnGpu, kEvicting }
mtype:offload state = kOnHost;
byte first_ticket;
bit has_opened, has_told_sender, must_look;
#define IS_OFFLOADED (state != kOnHost && state != kInvited)

chan posted = [MOST] of { byte };

/* An entry has a mark and a message. The mark is 0, VOID for a tombstone, or UNSETTLED plus the
 * ticket of a message for which Eviction has only reserved the place. */
#define VOID 1
#define UNSETTLED 2
chan unexpected = [2 * MOST] of { byte, byte };

/* These are a RingReader's entries. Each has a ticket, a kind and a message. */
mtype:entry = { whole, hole_with_tag, hole_without_tag }
chan entries = [2 * SLOTS] of { byte, mtype:entry, byte };
bit is_reading, is_writer_lost;
bit is_ring_read; /* Another read would show nothing new. */

byte next;
bit is_next_resent; /* Eviction's `resent` equals `next`. */
bit is_unsettled, has_looked, has_sender_closed;

/* ---- GateKeeper ------------------------------------------------------------------------------ */

#define ADMITS(side) (keepers[side].state == kOpen && !keepers[side].is_to_close)
#define MAY_CLOSE(side) (keepers[side].state != kShut && !keepers[side].is_to_close)
#define MUST_SHUT(side) (keepers[side].state == kOpen && keepers[side].is_to_close)
#define IS_DRAINED(side) (keepers[side].state == kDraining && (flaw == NO_WAIT_FOR_THE_DRAIN || \
                          gates[side].ticket == gates[side].left + keepers[side].returns))

inline open_gate(side, its_cursor) {
  assert(keepers[side].state == kShut);
  keepers[side].opening_cursor = its_cursor;
  keepers[side].state = kOpening
}

inline complete_opening(side) {
  assert(gates[side].epoch < 7 && keepers[side].tickets < 24); /* The fields are wide enough. */
  gates[side].cursor = keepers[side].opening_cursor;
  gates[side].ticket = keepers[side].tickets;
  gates[side].epoch++;
  gates[side].is_open = 1;
  keepers[side].opening_cursor = 0;
  keepers[side].state = kOpen
}

inline close_gate(side) {
  keepers[side].is_to_close = keepers[side].state != kShut
}

inline shut(side) {
  gates[side].is_open = 0;
  keepers[side].state = kDraining
}

/* The receives' tickets only order those of one epoch, so they can begin at 0 again. */
inline end_drain(side) {
  gates[side].ticket = (side == SENDS -> gates[side].ticket : 0);
  gates[side].left = gates[side].ticket;
  keepers[side].tickets = gates[side].ticket;
  keepers[side].returns = 0;
  keepers[side].state = kShut;
  keepers[side].is_to_close = 0;
  gates[side].cursor = 0
}

/* The code writes its count at the next opening. Until then, no operation compares the counts. */
inline see_detour(side) {
  assert(keepers[side].state == kShut);
  gates[side].unseen_detours--
}

/* ---- What both kinds of operation do on the GPU ---------------------------------------------- */

#define MAY_BEGIN (OWN.phase == idle && (passed & calls[me].follows) == calls[me].follows && \
                   !calls[me].is_in_run)
#define IS_ALONE (calls[me].length == 1 && !calls[me].is_in_run)
#define MAY_CHOOSE (MAY_BEGIN && IS_ALONE)
#define MAY_RETURN(side) (!gates[side].is_open || OWN.has_deadline)

inline post_detour(side, detour) {
  gates[side].unseen_detours++;
  commands[side] ! 0, detour;
  ops[detour].phase = kProxy
}

/* The proxy gathers a run of matchable operations, so its first member stands for all. */
inline post_matchable(side) {
  commands[side] ! 1, me;
  OWN.phase = kProxy
}

/* This has the start of PeerTable::route() too. */
inline return_to_proxy(side) {
  OWN.phase = kProxy;
  OWN.has_returned = OWN.has_returned || OWN.has_deadline; /* A deadline passes only once. */
  OWN.has_deadline = 0;
  OWN.is_matchable = side == RECEIVES && IS_ALONE;
  if
  :: keepers[side].state == kShut -> commands[side] ! 1, me
  :: else ->
     word = (flaw == NO_SORTING_OF_RETURNED -> len(returned[side]) : OWN.ticket);
     returned[side] !! word, me;
     keepers[side].returns++;
     close_gate(side)
  fi
}

inline enter(side, count) {
  if
  :: gates[side].is_open ->
     OWN.ticket = gates[side].ticket;
     OWN.phase = entered;
     gates[side].ticket = gates[side].ticket + count
  :: !gates[side].is_open && gates[side].epoch != 0 ->
     OWN.epoch = gates[side].epoch;
     OWN.phase = refused;
     gates[side].ticket = gates[side].ticket + count
  :: else -> post_matchable(side) /* Nobody reads the ticket of epoch 0. */
  fi
}

inline undo(side, count) {
  if
  :: (gates[side].epoch == OWN.epoch || flaw == NO_EPOCH_IN_UNDO) &&
     flaw != NO_UNDO_AT_A_CLOSED_GATE -> gates[side].ticket = gates[side].ticket - count
  :: else
  fi;
  OWN.epoch = 0;
  post_matchable(side)
}

#define IS_AFTER_DETOUR(side) (gates[side].unseen_detours != 0 && flaw != NO_DETOUR_COUNT)

inline follow_detour(side, count) {
  gates[side].left = gates[side].left + count;
  OWN.ticket = 0;
  for (i : me .. me + count - 1) {
    post_detour(side, i)
  }
  skip
}

/* ---- The sender ------------------------------------------------------------------------------ */

inline start_send(send, blocks) {
  to_receiver ! kMessage, send;
  if
  :: blocks && calls[send].is_long ->
     ops[send].phase = in_rendezvous;
     ops[send].ticket = 0;
     ops[send].has_returned = 0
  :: else -> conclude(send)
  fi
}

inline write_envelope() {
  envelopes[SLOT(OWN.ticket)].flag = OWN.ticket + 1;
  envelopes[SLOT(OWN.ticket)].value = me;
  is_ring_read = 0;
  OWN.phase = (calls[me].is_long -> kGrant : writing)
}

#define HAS_ROOM (OWN.ticket < gates[SENDS].cursor || \
                  freed[SLOT(OWN.ticket)] + SLOTS > OWN.ticket || flaw == NO_WAIT_FOR_ROOM)

proctype send(byte me) provided (!is_dead) {
end:
  do
  :: d_step { /* The host starts it, under a MatchingLock. */
       (MAY_CHOOSE || OWN.phase == taking_back) && keepers[SENDS].state == kShut &&
       len(commands[SENDS]) == 0;
       start_send(me, 0)
     }
  :: d_step {
       (MAY_CHOOSE || OWN.phase == taking_back) && MAY_CLOSE(SENDS);
       close_gate(SENDS);
       OWN.phase = taking_back
     }
  :: d_step { MAY_CHOOSE; post_detour(SENDS, me); passed = passed | BIT(me) }
  :: d_step { MAY_BEGIN || OWN.phase == kGate; enter(SENDS, calls[me].length) }
  :: d_step { OWN.phase == refused; undo(SENDS, calls[me].length) }
  :: d_step {
       OWN.phase == entered && IS_AFTER_DETOUR(SENDS);
       follow_detour(SENDS, calls[me].length)
     }
  :: d_step {
       OWN.phase == entered && !IS_AFTER_DETOUR(SENDS);
       for (i : 0 .. calls[me].length - 1) {
         ops[me + i].ticket = OWN.ticket + i;
         ops[me + i].phase = kRoom
       }
       skip
     }
  :: d_step { OWN.phase == kRoom && HAS_ROOM; write_envelope() }
  :: d_step {
       OWN.phase == kRoom && HAS_ROOM && calls[me].is_long && !OWN.has_returned;
       write_envelope();
       OWN.has_deadline = 1
     }
  :: d_step { OWN.phase == kRoom; return_to_proxy(SENDS) }
  :: d_step {
       OWN.phase == writing;
       eager[SLOT(OWN.ticket)].flag = OWN.ticket + 1;
       eager[SLOT(OWN.ticket)].value = me;
       is_ring_read = 0;
       gates[SENDS].left++;
       conclude(me)
     }
  :: d_step { /* This is take_grant(). */
       OWN.phase == kGrant && HAS(clear_to_send, OWN.ticket);
       OWN.pipe = clear_to_send[SLOT(OWN.ticket)].value;
       OWN.has_deadline = 0;
       OWN.phase = kCopy;
       freed[SLOT(OWN.ticket)] = OWN.ticket + 1;
       gates[SENDS].left++
     }
  :: d_step { /* The grant may have come since the last attempt. */
       OWN.phase == kGrant && MAY_RETURN(SENDS);
       withdrawn[SLOT(OWN.ticket)] = (flaw == NO_WITHDRAWAL -> 0 : OWN.ticket + 1);
       return_to_proxy(SENDS)
     }
  :: d_step {
       OWN.phase == kCopy;
       filled[OWN.pipe].flag = OWN.ticket + 1;
       filled[OWN.pipe].value = me;
       OWN.pipe = 0;
       conclude(me)
     }
  od
}

/* A pause looks like a kInvite that comes late. The one after the last opening never ends. */
inline route_sends() {
  if
  :: keepers[SENDS].state != kShut -> commands[SENDS] ? _, op; ops[op].phase = kGate
  :: keepers[SENDS].state == kShut && is_invited && gates[SENDS].epoch < OPENINGS ->
     to_receiver ! kOpened, keepers[SENDS].tickets;
     senders_first = keepers[SENDS].tickets;
     open_gate(SENDS, keepers[SENDS].tickets + SLOTS);
     is_invited = 0
  :: else ->
     commands[SENDS] ? _, op;
     for (i : op .. op + calls[op].length - 1) {
       start_send(i, 1)
     }
     skip
  fi
}

inline forward_below(end) {
  do
  :: senders_first < end ->
     j = senders_first;
     if
     :: claimed[SLOT(j)] <= j && HAS(envelopes, j) && !calls[envelopes[SLOT(j)].value].is_long &&
        flaw != NO_FORWARDING ->
        assert(HAS(eager, j)); /* Only weak memory can make the code read it again. */
        to_receiver ! kForwarded, MOST * j + eager[SLOT(j)].value
     :: else
     fi;
     senders_first++
  :: else -> break
  od;
  skip
}

/* A later read of the ring would look like a later drain. */
inline finish_sends() {
  do
  :: returned[SENDS] ? _, op ->
     word = (flaw == NO_ORDER_OF_FORWARDED -> keepers[SENDS].tickets : ops[op].ticket);
     forward_below(word);
     if
     :: flaw != NO_RESENT_MARKER -> to_receiver ! kResent, ops[op].ticket
     :: else
     fi;
     start_send(op, 1)
  :: empty(returned[SENDS]) -> break
  od;
  forward_below(keepers[SENDS].tickets);
  senders_first = 0;
  to_receiver ! kClosed, keepers[SENDS].tickets
}

/* What only the sender could have read is cleared. */
inline die() {
  is_dead = 1;
  is_invited = 0;
  senders_first = 0;
  for (i : 0 .. MOST - 1) {
    ops[i].phase = (ops[i].phase == kDone -> kDone : idle);
    ops[i].ticket = 0;
    ops[i].epoch = 0;
    ops[i].pipe = 0;
    ops[i].has_deadline = 0;
    ops[i].has_returned = 0
  }
  do
  :: commands[SENDS] ? _, _
  :: returned[SENDS] ? _, _
  :: to_sender ? _
  :: empty(commands[SENDS]) && empty(returned[SENDS]) && empty(to_sender) -> break
  od;
  gates[SENDS].is_open = 0;
  gates[SENDS].epoch = 0;
  gates[SENDS].ticket = 0;
  gates[SENDS].unseen_detours = 0;
  keepers[SENDS].opening_cursor = 0;
  end_drain(SENDS)
}

proctype senders_host() provided (!is_dead) {
end:
  do
  :: d_step {
       commands[SENDS] ? [1, _] && (keepers[SENDS].state == kShut || ADMITS(SENDS));
       route_sends()
     }
  :: d_step { commands[SENDS] ? [0, _] && MAY_CLOSE(SENDS); close_gate(SENDS) }
  :: d_step {
       commands[SENDS] ? [0, _] && keepers[SENDS].state == kShut;
       commands[SENDS] ? _, op;
       see_detour(SENDS);
       start_send(op, !(passed & BIT(op)))
     }
  :: d_step { to_sender ? kInvite; is_invited = 1 }
  :: d_step { to_sender ? kTakeBack; close_gate(SENDS) }
  :: d_step { keepers[SENDS].state == kOpening; complete_opening(SENDS) }
  :: d_step { MUST_SHUT(SENDS); shut(SENDS) }
  :: d_step { IS_DRAINED(SENDS); end_drain(SENDS); finish_sends() }
  :: d_step { may_die; die() }
  od
}

/* ---- The host's matching --------------------------------------------------------------------- */

#define NONE 255

/* A queue is searched by turning it once. The bound makes up for the entry that is taken out. */
inline match_or_keep(message, is_void) {
  found = NONE;
  for (j : 1 .. len(posted) + (found != NONE)) {
    posted ? other;
    if
    :: found == NONE && MATCHES(other, message) -> found = other
    :: else -> posted ! other
    fi
  }
  if
  :: found == NONE -> unexpected ! is_void, message
  :: found != NONE && is_void -> fail(found)
  :: else -> deliver(found, message)
  fi
}

/* The RTS of a sender that is lost is a tombstone. */
inline start_receive(receive) {
  ops[receive].ticket = 0;
  found = NONE;
  for (j : 1 .. len(unexpected) + (found != NONE)) {
    unexpected ? word, other;
    if
    :: found == NONE && MATCHES(receive, other) ->
       found = other;
       flag = word == VOID || (is_lost && calls[other].is_long)
    :: else -> unexpected ! word, other
    fi
  }
  if
  :: found != NONE && !flag -> deliver(receive, found)
  :: found == NONE && !is_lost -> posted ! receive
  :: else -> fail(receive)
  fi
}

inline fail_hopeless() {
  do
  :: posted ? op -> fail(op)
  :: empty(posted) -> break
  od;
  skip
}

/* ---- Eviction -------------------------------------------------------------------------------- */

/* Only the host treats a claim that has been given up as no claim. */
#define IS_GIVEN_UP(slot) (claimed[slot] != 0 && given_up[slot] == claimed[slot])

/* Each slot has its least ticket that is neither done with nor claimed, and a hole a lap later. No
 * entry behind a hole without a tag is ever used. */
inline read_ring() {
  i = next;
  flag = 1;
  do
  :: !flag -> break
  :: else ->
     word = claimed[SLOT(i)] - IS_GIVEN_UP(SLOT(i));
     word = (word > next -> word : next);
     if
     :: i < word
     :: i >= word && (i >= word + SLOTS || !HAS(envelopes, i)) ->
        entries ! i, hole_without_tag, 0;
        flag = 0
     :: i >= word && i < word + SLOTS && HAS(envelopes, i) && HAS(eager, i) ->
        entries ! i, whole, eager[SLOT(i)].value
     :: else ->
        entries ! i, hole_with_tag, envelopes[SLOT(i)].value;
        flag = is_lost || flaw == NO_STOP_AT_A_HOLE_IN_EVICTION
     fi;
     i++
  od;
  is_reading = 1;
  is_writer_lost = is_lost;
  is_ring_read = 1
}

inline stop_reading() {
  do
  :: entries ? _, _, _
  :: empty(entries) -> break
  od;
  is_reading = 0;
  is_writer_lost = 0
}

inline pass_to(ticket) {
  if
  :: ticket > next -> next = ticket; is_next_resent = 0; is_ring_read = 0
  :: else
  fi
}

#define IS_CLAIMED(t) (claimed[SLOT(t)] > (t))

inline take_forwarded(ticket, message) {
  if
  :: ticket < next && flaw != NO_CHECK_FOR_DUPLICATES
  :: else ->
     pass_to(ticket + 1);
     if
     :: is_unsettled -> unexpected ! UNSETTLED + ticket, message
     :: !is_unsettled && IS_CLAIMED(ticket) && flaw != NO_LATE_DROP_OF_THE_CLAIMED
     :: else -> match_or_keep(message, 0)
     fi
  fi
}

inline settle() {
  assert(!is_unsettled || len(posted) == 0 || flaw == NO_WAIT_FOR_SETTLING);
  word = len(unexpected);
  for (j : 1 .. word) {
    unexpected ? flag, other;
    if
    :: flag < UNSETTLED -> unexpected ! flag, other
    :: flag >= UNSETTLED && (!IS_CLAIMED(flag - UNSETTLED) || flaw == NO_DROP_OF_THE_CLAIMED) ->
       unexpected ! 0, other
    :: else
    fi
  }
  is_unsettled = 0
}

#define MAY_VOID (is_writer_lost && step == hole_with_tag)

inline take_entries() {
  do
  :: entries ? i, step, op ->
     if
     :: i < next
     :: i >= next && (step == whole || MAY_VOID) ->
        next = i + 1;
        is_next_resent = 0;
        if
        :: step == whole -> match_or_keep(op, 0)
        :: step != whole && flaw != NO_VOID_FOR_A_LOST_MESSAGE -> match_or_keep(op, VOID)
        :: else
        fi
     :: i >= next && step != whole && flaw == NO_STOP_AT_A_HOLE_IN_EVICTION
     :: else -> break
     fi
  :: empty(entries) -> break
  od;
  has_looked = 1
}

/* ---- ReceiveOffload -------------------------------------------------------------------------- */

#define ROUTES_TO_GATE (state == kOnGpu && ADMITS(RECEIVES))
#define ROUTES_TO_PROXY (state != kOnGpu && !(IS_OFFLOADED && is_lost) && \
                         (!is_unsettled || flaw == NO_WAIT_FOR_SETTLING))
#define IS_TAKEN_BACK (ROUTES_TO_PROXY && (!IS_OFFLOADED || has_looked))
#define HAS_TO_CLOSE ((IS_OFFLOADED && !has_told_sender) || MAY_CLOSE(RECEIVES) || \
                      state == kOffered)

inline tell_sender(frame) {
  if
  :: !is_dead -> to_sender ! frame
  :: else
  fi
}

inline close() {
  if
  :: IS_OFFLOADED && !has_told_sender && flaw != NO_TAKE_BACK_FRAME -> tell_sender(kTakeBack)
  :: else
  fi;
  has_told_sender = IS_OFFLOADED;
  close_gate(RECEIVES);
  state = (state == kOffered -> kEvicting : state);
  must_look = 0
}

inline invite_if_clear() {
  if
  :: state == kOnHost && len(unexpected) == 0 -> tell_sender(kInvite); state = kInvited
  :: else
  fi
}

/* A run's receives are matched in order, and one that has ended is no longer matchable. */
#define IS_RETRYABLE(r) (ops[r].is_matchable && (!calls[r].is_in_run || ops[r - 1].is_matchable || \
                                                 flaw == NO_CHECK_FOR_A_WHOLE_RUN))

inline open_if_clear() {
  must_look = 0;
  flag = len(unexpected) == 0 || flaw == NO_CHECK_FOR_UNEXPECTED;
  for (i : 1 .. len(posted)) {
    posted ? op;
    posted ! op;
    flag = flag && (IS_RETRYABLE(op) || flaw == NO_CHECK_FOR_POSTED)
  }
  if
  :: len(posted) == 0
  :: len(posted) > 0 && !flag -> close()
  :: else ->
     open_gate(RECEIVES, first_ticket);
     state = kOnGpu;
     has_opened = 1;
     is_unsettled = 1;
     word = len(posted);
     for (i : 1 .. word) { /* This is Proxy::retry_posted(). */
       posted ? op;
       if
       :: ops[op].is_matchable && flaw != NO_RETRY_OF_POSTED ->
          ops[op].is_matchable = 0;
          ops[op].phase = (calls[op].is_in_run -> idle : kGate)
       :: else -> posted ! op
       fi
     }
     skip
  fi
}

inline start_returned() {
  do
  :: returned[RECEIVES] ? _, op -> start_receive(op)
  :: empty(returned[RECEIVES]) -> break
  od;
  skip
}

inline finish_receives() {
  state = kOnHost;
  if
  :: has_opened -> invite_if_clear()
  :: else
  fi;
  stop_reading();
  first_ticket = 0;
  next = 0;
  is_next_resent = 0;
  has_opened = 0;
  has_told_sender = 0;
  has_sender_closed = 0;
  has_looked = 0;
  is_ring_read = 0
}

/* This is the rest of evict(), once a read has ended. */
inline end_read() {
  settle();
  take_entries();
  if
  :: ROUTES_TO_PROXY -> start_returned()
  :: else
  fi;
  if
  :: !has_sender_closed && !is_writer_lost -> stop_reading()
  :: has_sender_closed && !is_lost -> finish_receives()
  :: else -> finish_receives(); fail_hopeless(); start_returned()
  fi
}

inline take_frame() {
  to_receiver ? step, op;
  if
  :: step == kMessage ->
     if
     :: is_next_resent && calls[op].is_long && flaw != NO_PASSING_OF_A_RESENT_HOLE ->
        pass_to(next + 1) /* This is on_rts(). */
     :: else
     fi;
     match_or_keep(op, 0)
  :: step == kOpened ->
     assert(state == kInvited);
     state = kOffered;
     first_ticket = op;
     next = op;
     must_look = 1
  :: else -> /* This is on_closing_frame(). */
     assert(IS_OFFLOADED && !has_sender_closed);
     has_told_sender = 1;
     close();
     if
     :: step == kForwarded -> i = op / MOST; op = op % MOST; take_forwarded(i, op)
     :: step == kResent -> assert(op >= next); pass_to(op); is_next_resent = 1
     :: step == kClosed && is_unsettled -> pass_to(op); has_sender_closed = 1
     :: else -> finish_receives()
     fi
  fi
}

/* The frames that are dropped here stand for those that had not left the sender's outbox. */
inline on_peer_lost() {
  is_lost = 1;
  has_dropped_frames = len(to_receiver) > 0;
  do
  :: to_receiver ? _, _
  :: empty(to_receiver) -> break
  od;
  if
  :: flaw == NO_FINAL_READ && has_looked -> finish_receives()
  :: else
  fi;
  if
  :: !IS_OFFLOADED || flaw == NO_WAIT_FOR_EVICTION_AT_A_LOSS -> fail_hopeless()
  :: else
  fi
}

/* A detour that the proxy holds counts as a call that is taking the matching back. */
#define WAITS(r) (ops[r].phase != idle && ops[r].phase != kDone && !(passed & BIT(r)))
#define REACHES_GPU (!is_blocked || len(commands[RECEIVES]) > 0 || WAITS(4) || WAITS(5) || \
                     WAITS(6) || WAITS(7))

proctype receivers_host() {
end:
  do
  :: d_step {
       commands[RECEIVES] ? [1, _] && (ROUTES_TO_GATE || ROUTES_TO_PROXY);
       commands[RECEIVES] ? _, op;
       if
       :: ROUTES_TO_GATE -> ops[op].phase = kGate
       :: else ->
          for (i : op .. op + calls[op].length - 1) {
            ops[i].is_matchable = 1;
            start_receive(i)
          }
       fi;
       must_look = state == kOffered;
       invite_if_clear()
     }
  :: d_step {
       commands[RECEIVES] ? [0, _] && (HAS_TO_CLOSE || IS_TAKEN_BACK);
       close();
       if
       :: IS_TAKEN_BACK ->
          commands[RECEIVES] ? _, op;
          see_detour(RECEIVES);
          start_receive(op)
       :: else
       fi
     }
  :: d_step {
       len(to_receiver) > 0 && (REACHES_GPU || flaw != NO_FRAMES_WITHOUT_THE_GPU);
       take_frame()
     }
  :: d_step { must_look && !is_lost; open_if_clear() }
  :: d_step { must_look && len(posted) > 0 && received != 0; close() } /* Its patience has ended. */
  :: d_step { REACHES_GPU && keepers[RECEIVES].state == kOpening; complete_opening(RECEIVES) }
  :: d_step { REACHES_GPU && MUST_SHUT(RECEIVES); shut(RECEIVES); close() }
  :: d_step {
       REACHES_GPU && IS_DRAINED(RECEIVES);
       end_drain(RECEIVES);
       state = kEvicting;
       if
       :: ROUTES_TO_PROXY -> start_returned()
       :: else
       fi
     }
  :: d_step {
       REACHES_GPU && state == kEvicting && !is_reading && (!is_ring_read || is_lost);
       read_ring()
     }
  :: d_step { is_reading; end_read() }
  :: d_step { may_block && !is_blocked; is_blocked = 1 }
  :: d_step { is_dead && !is_lost; on_peer_lost() }
  :: d_step { /* Only the kForwardedTag has come. */
       is_dead && !is_lost && to_receiver ? [kForwarded, _];
       to_receiver ? <_, op>;
       pass_to(op / MOST);
       on_peer_lost()
     }
  :: d_step { is_lost && HAS_TO_CLOSE; close() }
  od
}

/* ---- A receive ------------------------------------------------------------------------------- */

#define IS_MATCH(t) (!IS_CLAIMED(t) && HAS(envelopes, t) && MATCHES(me, envelopes[SLOT(t)].value))
#define MAY_PASS(t) (IS_CLAIMED(t) || HAS(envelopes, t) || flaw == NO_STOP_AT_A_HOLE_IN_LOOK)
#define FINDS(t, later) (IS_MATCH(t) || (MAY_PASS(t) && later))
#define CURSOR gates[RECEIVES].cursor
#define HAS_MATCH FINDS(CURSOR, FINDS(CURSOR + 1, FINDS(CURSOR + 2, IS_MATCH(CURSOR + 3))))

/* The members of a run have one timeout. */
inline admit_receives(with_deadline) {
  for (i : 0 .. calls[me].length - 1) {
    ops[me + i].ticket = OWN.ticket + i;
    ops[me + i].phase = (i == 0 || flaw == NO_TURNS_IN_A_RUN -> kMatch : kTurn);
    ops[me + i].has_deadline = with_deadline
  }
  skip
}

inline look() {
  cursor = CURSOR;
  ticket = cursor;
  unclaimed = cursor;
  do
  :: IS_MATCH(ticket) -> break
  :: else -> unclaimed = unclaimed + (unclaimed == ticket && IS_CLAIMED(ticket)); ticket++
  od;
  expected = claimed[SLOT(ticket)];
  is_long = calls[envelopes[SLOT(ticket)].value].is_long;
  OWN.phase = claiming
}

inline try_claim() {
  if
  :: claimed[SLOT(ticket)] == expected || flaw == NO_COMPARE_IN_CLAIM ->
     claimed[SLOT(ticket)] = ticket + 1;
     CURSOR = (CURSOR == cursor -> unclaimed + (unclaimed == ticket) : CURSOR);
     if
     :: me + 1 < 2 * MOST && ops[me + 1].phase == kTurn -> ops[me + 1].phase = kMatch
     :: else
     fi;
     OWN.has_deadline = 0;
     if
     :: is_long ->
        clear_to_send[SLOT(ticket)].flag = ticket + 1;
        clear_to_send[SLOT(ticket)].value = me - MOST;
        OWN.phase = kCopy
     :: else -> OWN.phase = kData
     fi
  :: else -> OWN.phase = kMatch; ticket = 0
  fi;
  cursor = 0;
  unclaimed = 0;
  expected = 0;
  is_long = 0
}

#define PIPE filled[me - MOST]
#define HAS_DATA (OWN.phase == kData -> HAS(eager, ticket) : PIPE.flag == ticket + 1)
#define IS_WITHDRAWN (withdrawn[SLOT(ticket)] == ticket + 1)

/* `ticket` is that of the message, and OWN.ticket is that of the receives' gate. */
proctype receive(byte me) {
  byte ticket, cursor, unclaimed, expected;
  bit is_long;
end:
  do
  :: d_step { /* The host starts it, under a MatchingLock. */
       (MAY_CHOOSE || OWN.phase == taking_back) &&
       (HAS_TO_CLOSE || (IS_TAKEN_BACK && len(commands[RECEIVES]) == 0));
       close();
       OWN.phase = taking_back;
       if
       :: IS_TAKEN_BACK && len(commands[RECEIVES]) == 0 ->
          OWN.phase = kProxy;
          passed = passed | BIT(me);
          start_receive(me)
       :: else
       fi
     }
  :: d_step { MAY_CHOOSE; post_detour(RECEIVES, me); passed = passed | BIT(me) }
  :: d_step {
       (MAY_BEGIN && calls[me].tag != ANY_TAG) || OWN.phase == kGate;
       enter(RECEIVES, calls[me].length)
     }
  :: d_step { OWN.phase == refused; undo(RECEIVES, calls[me].length) }
  :: d_step {
       OWN.phase == entered && IS_AFTER_DETOUR(RECEIVES);
       follow_detour(RECEIVES, calls[me].length)
     }
  :: d_step { OWN.phase == entered && !IS_AFTER_DETOUR(RECEIVES); admit_receives(0) }
  :: d_step {
       OWN.phase == entered && !IS_AFTER_DETOUR(RECEIVES) && !OWN.has_returned;
       admit_receives(1)
     }
  :: d_step { OWN.phase == kMatch && HAS_MATCH; look() }
  :: d_step { OWN.phase == claiming; try_claim() }
  :: d_step {
       (OWN.phase == kTurn || OWN.phase == kMatch) && (MAY_RETURN(RECEIVES) || is_dead);
       return_to_proxy(RECEIVES)
     }
  :: d_step {
       (OWN.phase == kData || OWN.phase == kCopy) && HAS_DATA;
       op = (OWN.phase == kData -> eager[SLOT(ticket)].value : PIPE.value);
       freed[SLOT(ticket)] = (OWN.phase == kData -> ticket + 1 : freed[SLOT(ticket)]);
       gates[RECEIVES].left++;
       deliver(me, op);
       PIPE.flag = 0;
       PIPE.value = 0;
       ticket = 0
     }
  :: d_step { /* This is give_up_claim(). */
       OWN.phase == kCopy && IS_WITHDRAWN;
       if
       :: flaw == NO_GIVING_UP_OF_THE_CLAIM
       :: flaw == NO_KEEPING_OF_THE_CLAIM -> claimed[SLOT(ticket)] = ticket
       :: else -> given_up[SLOT(ticket)] = ticket + 1
       fi;
       return_to_proxy(RECEIVES);
       ticket = 0
     }
  :: d_step {
       (OWN.phase == kData || OWN.phase == kCopy) && is_dead && !HAS_DATA && !IS_WITHDRAWN;
       gates[RECEIVES].left++;
       fail(me);
       ticket = 0
     }
  od
}

/* ---- Programs -------------------------------------------------------------------------------- */

/* The environment variable PROGRAM has a program such as "open A+b a|b". Its first word is `fresh`,
 * or `open` if earlier messages have left both gates open. The sends and the receives follow, with
 * a letter for each: the tag a or b, in capitals for a long send, or * for WPL_ANY_TAG. An
 * operation comes after all the earlier ones of its side. With a +, it is the next member of a run
 * instead. With a |, it runs beside the one before it, as in another thread block. A last word
 * `dies` lets the sender die at any time, and `blocks` lets the receiver's driver block for ever.
 *
 * Each message needs a receive, and the program must end even if all its operations block. Sends
 * that run beside each other have no order, so they need different tags and no wildcard. */
hidden byte program[64], counts[2];

inline add(side) {
  op = side * MOST + counts[side];
  counts[side]++;
  ops[op].phase = idle;
  calls[op].tag = (program[i] == '*' -> ANY_TAG : program[i] == 'b' || program[i] == 'B');
  calls[op].is_long = program[i] == 'A' || program[i] == 'B';
  calls[op].is_in_run = program[i - 1] == '+';
  calls[op].follows = (calls[op].is_in_run || program[i - 1] == '|' -> calls[op - 1].follows :
                       BIT(op) - BIT(side * MOST));
  calls[op].length = 1;
  other = op;
  do
  :: calls[other].is_in_run -> other--
  :: else -> break
  od;
  calls[other].length = op - other + 1
}

inline read_program() {
  counts[SENDS] = 0;
  counts[RECEIVES] = 0;
  word = 0;
  for (i : 1 .. 63) {
    if
    :: program[i] == ' ' ->
       word++;
       may_die = word == 3 && program[i + 1] == 'd';
       may_block = word == 3 && program[i + 1] == 'b'
    :: program[i] != ' ' && program[i] != '+' && program[i] != '|' && program[i] != 0 &&
       (word == 1 || word == 2) -> add((word - 1))
    :: else
    fi
  }
  skip
}

/* By MPI's order, each receive gets the first match that the earlier ones have left. Two that run
 * beside each other with one tag may get their messages either way round. */
inline find_due() {
  word = 0;
  for (i : MOST .. MOST + counts[RECEIVES] - 1) {
    j = 0;
    do
    :: (word & BIT(j)) || !MATCHES(i, j) -> j++
    :: else -> break
    od;
    word = word | BIT(j);
    calls[i].due = BIT(j);
    if
    :: i > MOST && calls[i].follows == calls[i - 1].follows && !calls[i].is_in_run &&
       calls[i].tag == calls[i - 1].tag ->
       calls[i].due = calls[i].due | calls[i - 1].due;
       calls[i - 1].due = calls[i].due
    :: else
    fi
  }
  skip
}

inline begin_open() {
  open_gate(SENDS, SLOTS);
  complete_opening(SENDS);
  open_gate(RECEIVES, 0);
  complete_opening(RECEIVES);
  state = kOnGpu;
  has_opened = 1;
  is_unsettled = 1
}

#define HAS_ENDED(n) (ops[n].phase == kDone || (n < MOST && is_dead))
#define IS_AT_REST(side) (keepers[side].state == kShut || ADMITS(side))

init {
  c_code {
    now.flaw = atoi(getenv("FLAW"));
    strncpy((char*)program, getenv("PROGRAM"), sizeof program - 1);
  };
  atomic {
    d_step {
      read_program();
      find_due();
      if
      :: program[0] == 'o' -> begin_open()
      :: else
      fi
    };
    for (i : 0 .. counts[SENDS] - 1) {
      run send(i)
    }
    for (i : MOST .. MOST + counts[RECEIVES] - 1) {
      run receive(i)
    }
    run senders_host();
    run receivers_host()
  }

  /* When nothing can move, everything must have ended. Otherwise this is an invalid end state.
   * A driver that is blocked then goes on, and the hand-over must end too. */
  timeout && HAS_ENDED(0) && HAS_ENDED(1) && HAS_ENDED(2) && HAS_ENDED(3) && HAS_ENDED(4) &&
  HAS_ENDED(5) && HAS_ENDED(6) && HAS_ENDED(7) && IS_AT_REST(SENDS) && len(to_receiver) == 0;
  d_step { may_block = 0; is_blocked = 0 };
  timeout && IS_AT_REST(SENDS) && IS_AT_REST(RECEIVES) && state != kEvicting;
  assert(is_lost || len(unexpected) == 0)
}
