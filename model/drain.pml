/*
 * The gate, the completion handlers, the drain and the reopening of one set of buffers, over two
 * lives of a link. scripts/model checks it; docs/drain.md explains it.
 *
 * The device is chosen at the start, so one search covers every personality. Both lives have the
 * same QP number. Traffic is bounded and no wait has a time limit, so every run is finite, and a
 * drain that would need its limit shows as an invalid end state.
 *
 * Each of these macros removes one safeguard: FLAG, QUERY, ONE_QUEUE, NO_HOOK, NO_LAST_WQE, NO_SWEEP.
 */

#define LIVES    2
#define DEPTH    2 /* of each queue, without the sentinel's slot */
#define MESSAGES 2 /* from the peer, in all */
#define BATCHES  2 /* that the producer attempts, in all */

#define RQ 0
#define SQ 1

mtype = { Signalled, Quiet, Sentinel, Shared }; /* work requests */
mtype = { Flushes, Strands, Refuses };          /* what a device does with a late post */

/* The device. */
mtype late;
bool srq, raisesLastWQE;
chan wq[2] = [DEPTH + 1] of { mtype, byte };                     /* kind, slot */
chan cq = [2 * DEPTH + 2] of { bit, mtype, byte, byte, bool };   /* queue, kind, slot, life, success */
byte qp;          /* the life that the QP belongs to; 0 if there is none */
bool inError;
byte stranded[2]; /* the newest requests, which only the hook flushes */
byte arrivals = MESSAGES;
bool taken;       /* the QP holds a receive of the SRQ */
bool lastWQE;
bool sealed[2];   /* a sentinel was offered */

/* internal/epoch: a gate for each queue. The first three are one atomic word. */
byte epoch[2], readers[2];
bool open[2];
bool left[2];     /* the hint from the last reader out */

/* recvpool, sendctx and internal/link. */
byte owed;        /* receives */
byte head, awaited, tail;
bool sentinel[2];
bool token;
byte listed;      /* the life that completions are dispatched to */
byte current;     /* the life that the producer knows of */

/* A compare-and-swap that fails changes nothing, so Enter's loop is its last attempt. */
inline enter(q, e, ok) {
	atomic {
		ok = open[q] && epoch[q] == e;
		readers[q] = readers[q] + ok
	}
}

inline exit(q) {
	atomic {
		readers[q]--;
		last = readers[q] == 0 && !open[q]
	}
	if
	:: atomic { last -> last = false; left[q] = true }
	:: else
	fi
}

#if defined(FLAG)
#define beginRefill(e, ok) ok = open[RQ] && epoch[RQ] == e
#define endRefill          skip
#elif defined(QUERY)
#define beginRefill(e, ok) ok = qp == e && !inError
#define endRefill          skip
#else
#define beginRefill(e, ok) enter(RQ, e, ok)
#define endRefill          exit(RQ)
#endif

inline close(q) {
	open[q] = false;
	do
	:: readers[q] == 0 -> break
	:: else -> atomic { left[q] -> left[q] = false }
	od
}

inline reopen(q, e) {
	atomic { assert(readers[q] == 0); epoch[q] = e; open[q] = true }
}

inline post(q, e, kind, slot, ok) {
	atomic {
		assert(!sealed[q]); /* A */
		assert(qp == e);
		sealed[q] = kind == Sentinel;
		ok = !(inError && late == Refuses);
		if
		:: ok ->
			assert(len(wq[q]) <= DEPTH);
			wq[q]!kind, slot;
			stranded[q] = stranded[q] + (inError && late == Strands)
		:: else
		fi
	}
}

inline complete(q, kind, slot, success) {
	assert(len(cq) < 2 * DEPTH + 2);
	cq!q, kind, slot, qp, success
}

/* One poll with its handler. An SRQ receive's life is there only for the assertion. */
inline poll() {
	atomic {
		!token && len(cq) > 0 -> token = true;
		cq?queue, kind, slot, life, ok;
		if
		:: kind == Shared -> assert(listed == 0 || listed == life) /* E */
		:: kind != Shared && life == listed ->
			if
			:: kind == Sentinel && queue == RQ -> assert(owed == 0); sentinel[RQ] = false
			:: kind == Sentinel && queue == SQ -> tail = head; sentinel[SQ] = false
			:: kind != Sentinel && queue == SQ -> tail = slot + 1
			:: kind != Sentinel && queue == RQ -> owed--; refill = ok
			fi
		:: else
		fi;
		queue = 0; kind = 0; slot = 0; ok = false;
		if
		:: !refill -> life = 0; token = false
		:: else
		fi
	}
	if
	:: refill ->
		beginRefill(life, ok);
		if
		:: ok ->
			post(RQ, life, Signalled, 0, ok);
			atomic { owed = owed + ok; ok = false }
			endRefill
		:: else
		fi;
		atomic { token = false; life = 0; refill = false }
	:: else
	fi
}

inline sweep() {
	do
	:: poll()
	:: !token && len(cq) == 0 -> break
	od
}

proctype device() {
	mtype kind;
	byte slot;
end:	do
	:: atomic { qp && !inError -> inError = true }
	:: atomic { /* a message arrives */
		qp && !inError && arrivals && len(wq[RQ]) > 0 ->
		arrivals--; wq[RQ]?kind, slot; complete(RQ, kind, slot, true); kind = 0 }
	:: atomic {
		qp && !inError && len(wq[SQ]) > 0 ->
		wq[SQ]?kind, slot;
		if
		:: kind != Quiet -> complete(SQ, kind, slot, true)
		:: else
		fi;
		kind = 0; slot = 0 }
	:: atomic { qp && inError && len(wq[RQ]) > stranded[RQ] -> wq[RQ]?kind, slot; complete(RQ, kind, slot, false); kind = 0 }
	:: atomic { qp && inError && len(wq[SQ]) > stranded[SQ] -> wq[SQ]?kind, slot; complete(SQ, kind, slot, false); kind = 0; slot = 0 }
	:: atomic { qp && !inError && srq && arrivals && !taken -> arrivals--; taken = true }
	:: atomic { qp && taken -> taken = false; complete(RQ, Shared, 0, true) }
	:: atomic { qp && inError && raisesLastWQE && !taken && !lastWQE -> lastWQE = true }
	od
}

proctype poller() {
	bit queue;
	mtype kind;
	byte slot, life;
	bool ok, last, refill;
end:	do
	:: poll()
	od
}

/* It may learn of a life and try to enter only during the next. */
proctype producer() {
	mtype kind;
	byte mine, n;
	bool ok, last;
	do
	:: n < BATCHES ->
		atomic { current -> mine = current; n++ }
		enter(SQ, mine, ok);
		if
		:: ok ->
			atomic {
				if
				:: kind = Signalled
				:: kind = Quiet
				fi;
				head++
			}
			post(SQ, mine, kind, head - 1, ok);
			atomic {
				if
				:: !ok -> head--
				:: ok && kind == Signalled -> awaited = head
				:: else
				fi;
				kind = 0; ok = false
			}
			exit(SQ)
		:: else
		fi;
		mine = 0
	:: else -> break
	od
}

#define sendsPending (awaited > tail || sentinel[SQ])
#ifdef NO_LAST_WQE
#define receivesPending (owed > 0 || sentinel[RQ])
#else
#define receivesPending (owed > 0 || sentinel[RQ] || raisesLastWQE && !lastWQE)
#endif
#ifdef ONE_QUEUE
#define pending receivesPending
#else
#define pending (sendsPending || receivesPending)
#endif

/*
 * Link.start and Link.teardown. The drain may begin at any moment. A sentinel's post and its entry
 * in the ledger are one step here, since only the drain itself reads that entry.
 */
proctype link() {
	bit queue;
	mtype kind;
	byte slot, life, now;
	bool ok, last, refill;
	for (now : 1 .. LIVES) {
		atomic {
			qp = now; sealed[RQ] = false; sealed[SQ] = false;
			head = 0; awaited = 0; tail = 0; owed = 0; sentinel[RQ] = false; sentinel[SQ] = false;
			reopen(SQ, now)
		}
		atomic { !token -> token = true; listed = now }
		if
		:: !srq ->
			reopen(RQ, now);
			for (slot : 1 .. DEPTH) {
				atomic { post(RQ, now, Signalled, 0, ok); owed = owed + ok; ok = false }
			}
		:: else
		fi;
		atomic { token = false; slot = 0; current = now }

		close(SQ);
		if
		:: !srq ->
			close(RQ);
			atomic { post(RQ, now, Sentinel, 0, ok); sentinel[RQ] = ok; ok = false }
		:: else
		fi;
		inError = true;
		atomic { post(SQ, now, Sentinel, 0, ok); sentinel[SQ] = ok; ok = false }
#ifndef NO_HOOK
		atomic { stranded[RQ] = 0; stranded[SQ] = 0 } /* C */
#endif
		do
		:: sweep();
			if
			:: !pending -> break
			:: else -> len(cq) > 0 || !pending
			fi
		od;

		sweep();
		atomic { /* the destroy */
			assert(len(wq[RQ]) == 0);
			assert(len(wq[SQ]) == 0 || late == Refuses && !wq[SQ]??[Signalled, _]); /* B */
			assert(!raisesLastWQE || !taken && !cq??[_, Shared, _, _, _]);          /* D */
			qp = 0;
			do
			:: len(wq[SQ]) > 0 -> wq[SQ]?_, _
			:: else -> break
			od;
			if
			:: do /* purge */
			   :: len(cq) > 0 -> cq?_, _, _, _, _
			   :: else -> break
			   od
			:: skip
			fi;
			inError = false; lastWQE = false; taken = false; stranded[RQ] = 0; stranded[SQ] = 0
		}
#ifndef NO_SWEEP
		sweep();
#endif
		atomic { !token -> listed = 0 }
		assert(readers[RQ] + readers[SQ] == 0) /* the buffers go to the next life */
	}
}

init {
	atomic {
		if
		:: late = Flushes
		:: late = Strands
		:: late = Refuses
		fi;
		if
		:: srq = true; raisesLastWQE = true
		:: srq = true
		:: skip
		fi;
		run device(); run poller(); run producer(); run link()
	}
}
