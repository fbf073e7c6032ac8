package rpc

import "slices"

// A queue is first in, first out, and allocates only to grow.
type queue[T any] struct {
	items []T
	head  int
}

func (q *queue[T]) len() int { return len(q.items) - q.head }

// all returns the items, oldest first, until the next change.
func (q *queue[T]) all() []T { return q.items[q.head:] }

func (q *queue[T]) peek() T { return q.items[q.head] }

func (q *queue[T]) push(v T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		n := copy(q.items, q.all())
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, v)
}

func (q *queue[T]) pop() T {
	var zero T
	v := q.items[q.head]
	q.items[q.head] = zero
	if q.head++; q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
	return v
}

// unqueue takes v out of q, if it is there. That is quick near the front.
func unqueue[T comparable](q *queue[T], v T) {
	all := q.all()
	if i := slices.Index(all, v); i >= 0 {
		copy(all[1:], all[:i])
		q.pop()
	}
}

func (q *queue[T]) reset() {
	clear(q.items)
	q.items, q.head = q.items[:0], 0
}
