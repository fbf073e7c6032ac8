package quota

import (
	"cmp"
	"context"
	"slices"
	"time"
)

// A Direction says which way a payload travels.
type Direction uint8

// Directions.
const (
	Inbound Direction = iota
	Outbound
)

// Payloads in transit are counted in classes, by direction and size, so that a modest one passes a huge one.
const classes = 4

// A Claim is the memory of one call. One goroutine at a time uses it.
type Claim struct {
	account *Account
	level   int

	// Guarded by the quota's lock. Its user may read the first two without.
	small, large int64
	age          uint64 // its place among the account's waiters, which it keeps until Release
	class        int
	transit      int64 // bytes that have yet to move
	wants        int64 // the bytes that it last asked for
	wasIdle      bool  // at the last check it had the reserve, and nothing in transit
	granted      chan struct{}
}

// Claim returns an empty claim for a call at the given depth of nesting.
func (a *Account) Claim(level int) Claim { return Claim{account: a, level: min(level, Levels-1)} }

// Acquire adds n bytes, and waits for room if it must. They are in transit until they have Moved, or until Settle.
func (c *Claim) Acquire(ctx context.Context, n int, way Direction) error {
	if n == 0 {
		return nil
	}
	granted := c.ask(int64(n), way)
	if granted == nil {
		return nil
	}
	select {
	case <-granted:
		return nil
	case <-ctx.Done():
		c.withdraw()
		return ctx.Err()
	}
}

// ask returns a channel that is closed at the grant, or nil if the grant was immediate.
func (c *Claim) ask(n int64, way Direction) <-chan struct{} {
	a, q := c.account, c.account.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	c.setTransitLocked(0)
	c.class, c.wants = q.classOf(n, way), n
	if c.takeSmallLocked() {
		a.serveLocked()
		return nil
	}
	if c.large > 0 {
		a.running[c.level]--
	}
	if c.age == 0 {
		a.claims++
		c.age = a.claims
	}
	if len(a.waiters) == 0 && c.mayStartLocked() && c.fitsLocked() {
		c.grantLocked()
		return nil
	}
	c.granted = make(chan struct{})
	at, _ := slices.BinarySearchFunc(a.waiters, c, func(x, y *Claim) int { return cmp.Compare(x.age, y.age) })
	a.waiters = slices.Insert(a.waiters, at, c)
	q.waiting++
	a.serveLocked()
	return c.granted
}

// withdraw leaves the queue. A grant that came first stays with the claim.
func (c *Claim) withdraw() {
	a, q := c.account, c.account.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	if at := slices.Index(a.waiters, c); at >= 0 {
		a.waiters = slices.Delete(a.waiters, at, at+1)
		q.waiting--
		c.resumeLocked()
	}
	c.setTransitLocked(0)
	a.serveLocked()
}

// resumeLocked counts the claim as running again, when its wait has ended without a grant of a large amount.
func (c *Claim) resumeLocked() {
	if c.large > 0 {
		c.account.running[c.level]++
	}
}

// takeSmallLocked reports whether what the claim wants is a small amount, and has been taken as one.
func (c *Claim) takeSmallLocked() bool {
	if c.wants > Small || !c.account.takeLocked(c.wants) {
		return false
	}
	c.small += c.wants
	c.setTransitLocked(c.wants)
	return true
}

func (q *Quota) classOf(n int64, way Direction) int {
	if n > q.transitLimit()/4 {
		return 2*int(way) + 1
	}
	return 2 * int(way)
}

// mayStartLocked reports whether the peer has little enough in transit for what the claim wants to start.
func (c *Claim) mayStartLocked() bool {
	return c.wants <= Small || c.account.transit[c.class] < c.account.quota.transitLimit()
}

// fitsLocked reports whether there is room for what the claim wants. If only the reserve has room, it takes that.
func (c *Claim) fitsLocked() bool {
	a, q := c.account, c.account.quota
	held := a.small + a.large
	leftByOthers := q.general() - (q.used - held)
	entitled := held+c.wants <= q.fairShareLocked() || a.running[c.level] == 0
	switch {
	case held+c.wants <= leftByOthers/2, q.reserve[c.level] == c:
		return true
	case entitled && q.used+c.wants <= q.largeCeiling():
		return true
	case (entitled || c.large > 0) && q.reserve[c.level] == nil:
		q.reserve[c.level], c.wasIdle = c, false
		return true
	}
	return q.borrower == c && q.used+c.wants <= q.limit
}

func (c *Claim) grantLocked() {
	c.large += c.wants
	c.account.addLargeLocked(c.wants)
	c.account.running[c.level]++
	c.setTransitLocked(c.wants)
}

func (c *Claim) setTransitLocked(n int64) {
	a := c.account
	if n > 0 && !a.inTransitLocked() {
		a.movedAt = time.Now()
	}
	a.transit[c.class] += n - c.transit
	c.transit = n
}

// Moved reports that n bytes of the call have crossed the wire, whether or not they are the claim's.
func (c *Claim) Moved(n int) {
	a, q := c.account, c.account.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	a.movedAt = time.Now()
	wasClosed := a.transit[c.class] >= q.transitLimit()
	left := max(0, c.transit-int64(n))
	if Direction(c.class/2) == Outbound { // one byte stays in transit, so that a peer which never confirms the end counts as stalled
		left = max(left, min(c.transit, 1))
	}
	c.setTransitLocked(left)
	if wasClosed && a.transit[c.class] < q.transitLimit() {
		a.serveLocked()
	}
}

// Settle reports that the claim's memory waits for the peer no longer.
func (c *Claim) Settle() {
	a, q := c.account, c.account.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	c.setTransitLocked(0)
	a.serveLocked()
}

// HoldUntilSent reports that the claim is held only until n bytes have been sent.
func (c *Claim) HoldUntilSent(n int) {
	if c.empty() {
		return
	}
	q := c.account.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	c.setTransitLocked(0)
	c.class = q.classOf(int64(n), Outbound)
	c.setTransitLocked(max(1, int64(n)))
}

func (c *Claim) empty() bool { return c.small+c.large == 0 }

// Release gives all of the claim back.
func (c *Claim) Release() {
	if c.empty() {
		return
	}
	a, q := c.account, c.account.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	if c.transit > 0 { // a modest reply reports no progress but its end
		a.movedAt = time.Now()
	}
	c.setTransitLocked(0)
	a.giveLocked(c.small)
	if c.large > 0 {
		a.addLargeLocked(-c.large)
		a.running[c.level]--
	}
	if q.reserve[c.level] == c {
		q.reserve[c.level] = nil
	}
	if q.borrower == c {
		q.borrower = nil
	}
	c.small, c.large, c.age = 0, 0, 0
	q.serveLocked()
	a.serveLocked()
}
