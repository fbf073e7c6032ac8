package fifo

// A List is a queue that any item can leave in constant time. It never allocates, since each item brings
// its own [Node]. The zero List is empty.
type List[T any] struct {
	first, last *Node[T]
	len         int
}

// A Node is an item's place in one List at a time. The zero Node is in none.
type Node[T any] struct {
	item       T
	list       *List[T]
	prev, next *Node[T]
}

// Len returns the number of items.
func (l *List[T]) Len() int { return l.len }

// Peek returns the oldest item. There must be one.
func (l *List[T]) Peek() T { return l.first.item }

// Push adds item, whose node leaves any list that it is in.
func (l *List[T]) Push(n *Node[T], item T) {
	n.Remove()
	*n = Node[T]{item: item, list: l, prev: l.last}
	if l.last == nil {
		l.first = n
	} else {
		l.last.next = n
	}
	l.last = n
	l.len++
}

// Pop removes and returns the oldest item. There must be one.
func (l *List[T]) Pop() T {
	item := l.first.item
	l.first.Remove()
	return item
}

// All yields the items, oldest first. The item that it has just yielded may be removed.
func (l *List[T]) All(yield func(T) bool) {
	for n := l.first; n != nil; {
		item := n.item
		n = n.next
		if !yield(item) {
			return
		}
	}
}

// Listed reports whether the node is in a list.
func (n *Node[T]) Listed() bool { return n.list != nil }

// Remove takes the node out of its list, if it is in one.
func (n *Node[T]) Remove() {
	l := n.list
	if l == nil {
		return
	}
	if n.prev == nil {
		l.first = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.last = n.prev
	} else {
		n.next.prev = n.prev
	}
	l.len--
	*n = Node[T]{}
}
