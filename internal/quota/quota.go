// Package quota shares a limit on memory among peers, so that none of them starves and no call deadlocks.
//
// Each peer has an [Account], and each of its calls a [Claim]. The limit is divided so:
//
//	three quarters   general   A peer may hold half of what the others leave.
//	an eighth        kept      For peers under their fair share, or with nothing running.
//	an eighth        reserve   For one claim on each level of nesting.
//
// A claim that has its level's reserve is never refused, which is why all work ends: a call waits only for calls
// on its own level or a deeper one. So the limit holds as long as those claims together fit the reserve.
//
// Such a claim may be a long poll's. Once it has been idle for a second, claims that hold memory and wait for more
// borrow what it leaves of the limit, one at a time. If it grows meanwhile, the limit may be passed by what was
// borrowed. Making it wait instead could deadlock, since the borrower may need more too.
//
// Small amounts never queue while they are under a quarter of the limit in all.
package quota

import (
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
)

const (
	// Levels is how many depths of nested calls are kept apart. Deeper calls share the last.
	Levels = 8
	// Small is the most that counts as a small amount: a payload of 64 KiB, with room for its headers.
	Small = 68 << 10
	// checkEvery is how often holders are told of a shortage.
	checkEvery = time.Second
)

// A Quota is one limit. It is safe for concurrent use, and nothing is locked under its lock.
type Quota struct {
	limit int64

	mu       sync.Mutex
	used     int64
	small    int64 // the part of used that is in small amounts
	holders  int   // accounts that hold a large amount
	waiting  int   // claims that wait
	reserve  [Levels]*Claim
	borrower *Claim // may use what the reserve's claims leave of the limit; mostly nil
	accounts fifo.List[*Account]
	queue    fifo.List[*Account] // those with a claim that waits for room, in the order of their turns
	refused  bool                // a small amount has been refused since the last check
	check    *time.Timer         // nil unless there is a shortage
}

// New returns a quota of limit bytes.
func New(limit int64) *Quota { return &Quota{limit: limit} }

func (q *Quota) general() int64 { return q.limit - q.limit/4 }

// ceiling is the most in use without the reserve.
func (q *Quota) ceiling() int64 { return q.limit - q.limit/8 }

// belowCeilingLocked returns the room under the ceiling. Claims that have the reserve take none, however large they are.
func (q *Quota) belowCeilingLocked() int64 {
	room := q.ceiling() - q.used
	for _, c := range q.reserve {
		if c != nil {
			room += c.large
		}
	}
	return room
}

// largeCeiling is where large amounts stop, so that small ones have room.
func (q *Quota) largeCeiling() int64 { return q.ceiling() - q.smallPerPeer() }

func (q *Quota) fairShareLocked() int64 { return q.general() / int64(q.holders+1) }

// smallPerPeer is the most that one peer holds in small amounts.
func (q *Quota) smallPerPeer() int64 { return q.limit / 64 }

func (q *Quota) smallInAll() int64 { return q.limit / 4 }

// transitLimit is how much a peer may have on its way before a further payload of that kind waits. So a peer that
// is slow or has stopped holds few, while a quick one always has the next under way.
func (q *Quota) transitLimit() int64 { return max(1, q.limit/256) }

// Usage returns the bytes in use, and how many claims wait.
func (q *Quota) Usage() (used int64, waiting int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.used, q.waiting
}

// serveLocked gives each account in the queue its turn, after memory was freed.
func (q *Quota) serveLocked() {
	q.freeReserveLocked()
	var served fifo.Queue[*Account]
	for a := range q.queue.All {
		if a.serveLocked() {
			served.Push(a)
		}
	}
	for _, a := range served.All() {
		if a.turn.Listed() {
			q.queue.Push(&a.turn, a)
		}
	}
}

// freeReserveLocked takes the reserve from claims that now fit without it. One may be a long poll's, and the next
// shortage must not wait for that.
func (q *Quota) freeReserveLocked() {
	for level, c := range q.reserve {
		if c != nil && q.used <= q.largeCeiling() && c.account.small+c.account.large <= q.fairShareLocked() {
			q.reserve[level] = nil
		}
	}
}

// findBorrowerLocked picks a waiting claim on a level whose reserve has been with one idle claim since the last check.
func (q *Quota) findBorrowerLocked() {
	var blocked [Levels]bool
	for level, c := range q.reserve {
		if c != nil {
			blocked[level], c.wasIdle = c.wasIdle && c.transit == 0, c.transit == 0
		}
	}
	for a := range q.queue.All {
		for _, c := range a.waiters {
			if blocked[c.level] && c.large > 0 && c.mayStartLocked() && q.used+c.wants <= q.limit {
				q.borrower = c
				a.serveLocked()
				return
			}
		}
	}
}

func (q *Quota) noteShortageLocked() {
	if q.check == nil {
		q.check = time.AfterFunc(checkEvery, q.tellHolders)
	}
}

// tellHolders asks all holders for what they can spare. It runs again for as long as the shortage lasts.
func (q *Quota) tellHolders() {
	type notice struct {
		holder  Holder
		stalled time.Duration
	}
	var notices []notice
	q.mu.Lock()
	q.check = nil
	if q.queue.Len() > 0 || q.refused {
		q.refused = false
		q.noteShortageLocked()
		q.findBorrowerLocked()
		for a := range q.accounts.All {
			n := notice{holder: a.holder}
			if othersWait := q.queue.Len() > 1 || q.queue.Len() == 1 && !a.turn.Listed(); othersWait {
				n.stalled = a.stalledLocked()
			}
			notices = append(notices, n)
		}
	}
	q.mu.Unlock()
	for _, n := range notices {
		n.holder.Shortage(n.stalled)
	}
}
