// Package fifo has queues for hot paths, which do not allocate in a steady state.
package fifo

import "slices"

// A Queue is first in, first out, and allocates only to grow. The zero Queue is empty.
type Queue[T any] struct {
	items []T
	head  int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return len(q.items) - q.head }

// All returns the items, oldest first, until the next change.
func (q *Queue[T]) All() []T { return q.items[q.head:] }

// Peek returns the oldest item. There must be one.
func (q *Queue[T]) Peek() T { return q.items[q.head] }

// Push adds an item.
func (q *Queue[T]) Push(v T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		n := copy(q.items, q.All())
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, v)
}

// Pop removes and returns the oldest item. There must be one.
func (q *Queue[T]) Pop() T {
	var zero T
	v := q.items[q.head]
	q.items[q.head] = zero
	q.head++
	if q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
	return v
}

// Reset removes all items.
func (q *Queue[T]) Reset() {
	clear(q.items)
	q.items, q.head = q.items[:0], 0
}

// Remove takes v out of q, if it is there. That is quick near the front.
func Remove[T comparable](q *Queue[T], v T) {
	all := q.All()
	if i := slices.Index(all, v); i >= 0 {
		copy(all[1:], all[:i])
		q.Pop()
	}
}
