package region

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/mem"
)

const (
	// pinPatience is how long a transfer waits for memory that no other transfer will return.
	pinPatience = 2 * time.Second
	pinRetry    = 20 * time.Millisecond
)

var (
	// ErrStopped means that the link that needed the memory has gone.
	ErrStopped = errors.New("stopped waiting for memory")
	// ErrGaveUp means that the caller of Pin would wait no longer.
	ErrGaveUp = errors.New("the call was waiting")
)

// Pin registers all the claims or none, so that nobody holds some memory and waits for more. It waits in line while
// other transfers have the memory, unless stop is closed first, for ErrGaveUp, or gone, for ErrStopped. If the memory is
// missing even without them, it leaves the line and tries for pinPatience more.
func (a *Arena) Pin(account *Account, claims []Claim, stop, gone <-chan struct{}) error {
	s, w, limit := a.share, new(waiter), a.budget()
	defer s.leave(w)
	var giveUp time.Time
	for {
		memory.mu.Lock()
		need := a.planLocked(account, claims)
		verdict, only := a.admitLocked(claims), s.busy == 0 && Servers.busy == 0
		w.capped = verdict == accountFull
		goes := need <= limit && verdict == admitted && !s.yieldsLocked(w)
		var released <-chan struct{}
		if goes {
			for i := range claims {
				a.reserveLocked(&claims[i])
			}
		} else {
			released = s.waitLocked(w, giveUp.IsZero())
		}
		memory.mu.Unlock()

		if need > limit {
			return overWholeLimit(need, limit)
		}
		if goes {
			switch err := a.registerAll(claims); {
			case errors.Is(err, errHuge): // the next attempt registers ranges
				continue
			case !errors.Is(err, mem.ErrLimit), limit == mem.Unlimited, !giveUp.IsZero() && time.Now().After(giveUp):
				return err
			case only && giveUp.IsZero():
				giveUp = time.Now().Add(pinPatience)
				s.leave(w)
			}
		}
		select {
		case <-released:
		case <-time.After(pinRetry): // links free memory too
		case <-stop:
			return stillWaiting(need, limit, verdict)
		case <-gone:
			return ErrStopped
		}
	}
}

// planLocked decides whether the claims register their spans or their blocks, and returns what they then pin.
func (a *Arena) planLocked(account *Account, claims []Claim) (need int64) {
	alone := slices.ContainsFunc(claims, Claim.needsOwn) || a.oversizeLocked(claims)
	for i := range claims {
		c := &claims[i]
		if c.account, c.alone = account, alone; alone || !repeats(claims, i) {
			need += a.cost(c.memory())
		}
	}
	return need
}

// oversizeLocked reports whether the claims are on Buffers that are too large to pin whole, beside what keys hold.
func (a *Arena) oversizeLocked(claims []Claim) bool {
	whole, onBuffer := memory.kept, false
	for i, c := range claims {
		onBuffer = onBuffer || c.Block.origin != pooled
		if r := c.Block.registrationIn(a); (r == nil || r.keys.count == 0) && !repeats(claims, i) {
			whole += a.cost(c.Block.mem)
		}
	}
	return onBuffer && whole > a.forBulk()
}

// repeats reports whether claim i is on the block of an earlier one.
func repeats(claims []Claim, i int) bool {
	return slices.ContainsFunc(claims[:i], func(c Claim) bool { return c.Block == claims[i].Block })
}

func (a *Arena) registerAll(claims []Claim) error {
	for i := range claims {
		if err := a.register(&claims[i]); err != nil {
			a.Unpin(claims)
			return err
		}
	}
	return nil
}

// Unpin releases the claims, and reports whether every registration that the peer could use is gone.
func (a *Arena) Unpin(claims []Claim) (revoked bool) {
	revoked = true
	for i := range claims {
		revoked = a.Release(&claims[i]) && revoked
	}
	return revoked
}

func overWholeLimit(need, limit int64) error {
	return fmt.Errorf("%w: a transfer needs %d bytes, and the process may pin %d; raise `ulimit -l` to %d (KiB) or more",
		mem.ErrLimit, need, limit, 2*need/1024)
}

func stillWaiting(need, limit int64, verdict admission) error {
	holders := "other transfers"
	if verdict == accountFull {
		holders = "unanswered calls to this server"
	}
	return fmt.Errorf("%w for %d bytes of pinned memory, which %s hold (%w); raise `ulimit -l` from %d (KiB)",
		ErrGaveUp, need, holders, mem.ErrLimit, limit/1024)
}
