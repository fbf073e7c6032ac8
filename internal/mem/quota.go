package mem

import "go.uber.org/atomic"

// A Quota shares something scarce fairly, with no queue and no list of holders: each may hold two thirds of what the
// others leave. So a new holder gets some at once. That puts the largest holders over their shares, and as they resize,
// all who want more end up with equal parts. A nil Quota has no limit.
type Quota struct {
	Limit int
	used  atomic.Int64
}

// Resize changes what one holder has from held to want, or to its share if that is less, and returns the result. The
// result is never under least, which is what the holder cannot give up yet.
func (q *Quota) Resize(held, least, want int) int {
	if q == nil {
		return max(least, want)
	}
	for {
		used := q.used.Load()
		others := int(used) - held
		next := max(least, min(want, (q.Limit-others)*2/3))
		if next == held || q.used.CompareAndSwap(used, int64(others+next)) {
			return next
		}
	}
}

// Used returns what all holders have.
func (q *Quota) Used() int { return int(q.used.Load()) }
