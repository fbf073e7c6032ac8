package quota

import (
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
)

// A Holder is the connection to the peer of an [Account].
type Holder interface {
	// Shortage is called about once a second while the quota is short. stalled is [Account.Stalled] if another
	// peer waits, and else 0.
	Shortage(stalled time.Duration)
}

// An Account is one peer's part of a [Quota], whose lock guards it.
type Account struct {
	quota  *Quota
	holder Holder
	entry  fifo.Node[*Account] // in the quota's accounts, until Close
	turn   fifo.Node[*Account] // in the quota's queue

	small, large int64
	running      [Levels]int // claims that hold a large amount and do not wait
	waiters      []*Claim    // oldest first
	claims       uint64      // how many have asked so far, which gives each its age
	transit      [classes]int64
	movedAt      time.Time // when the peer last made progress
}

// Open returns a new account.
func (q *Quota) Open(holder Holder) *Account {
	a := &Account{quota: q, holder: holder}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.accounts.Push(&a.entry, a)
	return a
}

// Close gives back all small amounts. Claims are still to be released.
func (a *Account) Close() {
	q := a.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	a.giveLocked(a.small)
	a.entry.Remove()
	q.serveLocked()
	if q.accounts.Len() == 0 && q.check != nil {
		q.check.Stop()
		q.check = nil
	}
}

// TryTake takes n bytes as a small amount if there is room now, and reports whether there was.
func (a *Account) TryTake(n int) bool {
	a.quota.mu.Lock()
	defer a.quota.mu.Unlock()
	return a.takeLocked(int64(n))
}

func (a *Account) takeLocked(n int64) bool {
	q := a.quota
	if !a.entry.Listed() || a.small+n > q.smallPerPeer() {
		return false
	}
	if q.small+n > q.smallInAll() || n > q.belowCeilingLocked() {
		q.refused = true
		q.noteShortageLocked()
		return false
	}
	a.small += n
	q.small += n
	q.used += n
	return true
}

// Give gives back what TryTake has taken.
func (a *Account) Give(n int) {
	a.quota.mu.Lock()
	defer a.quota.mu.Unlock()
	a.giveLocked(int64(n))
	a.quota.serveLocked()
}

func (a *Account) giveLocked(n int64) {
	if a.entry.Listed() {
		a.small -= n
		a.quota.small -= n
		a.quota.used -= n
	}
}

// Crowded reports whether small amounts are running short: over half of their limit is taken, or over half of the
// room that large amounts always leave them.
func (a *Account) Crowded() bool {
	q := a.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.small > q.smallInAll()/2 || q.belowCeilingLocked() < q.smallPerPeer()/2
}

// Stalled returns for how long the peer has had memory on its way and moved none of it, or 0.
func (a *Account) Stalled() time.Duration {
	a.quota.mu.Lock()
	defer a.quota.mu.Unlock()
	return a.stalledLocked()
}

func (a *Account) stalledLocked() time.Duration {
	if !a.inTransitLocked() {
		return 0
	}
	return time.Since(a.movedAt)
}

func (a *Account) inTransitLocked() bool { return a.transit != [classes]int64{} }

func (a *Account) addLargeLocked(n int64) {
	q := a.quota
	if a.large == 0 {
		q.holders++
	}
	a.large += n
	q.used += n
	if a.large == 0 {
		q.holders--
	}
}

// serveLocked grants what it can to the claims that wait, oldest first, and reports whether it granted any.
func (a *Account) serveLocked() (granted bool) {
	q := a.quota
	var short [Levels]bool // an older claim waits for room
	a.waiters = slices.DeleteFunc(a.waiters, func(c *Claim) bool {
		// A claim that holds memory frees it by going on, so it may pass. So may a small one.
		mayPass := c.large > 0 || c.wants <= Small
		switch {
		case c.takeSmallLocked():
			c.resumeLocked()
		case !c.mayStartLocked(), short[c.level] && !mayPass:
			return false
		case !c.fitsLocked():
			short[c.level] = true
			return false
		default:
			c.grantLocked()
		}
		close(c.granted)
		q.waiting--
		granted = true
		return true
	})
	switch {
	case short == [Levels]bool{}:
		a.turn.Remove()
	case !a.turn.Listed():
		q.queue.Push(&a.turn, a)
		q.noteShortageLocked()
	}
	return granted
}
