package link

import "go.uber.org/atomic"

// A session that has lost its link keeps its place: what that link held is not given to newcomers, so at a
// limit it is they who are turned away.

// A placeState says whether a session counts on a link's resources.
type placeState = uint32

const (
	placeNone  placeState = iota
	placeInUse            // by the link
	placeKept             // the link has failed, and is counted in its free list's kept
)

// KeepPlace has the link's resources kept from newcomers after its failure, until GiveUpPlace.
func (l *Link) KeepPlace() {
	l.place.Store(placeInUse)
	if l.failed.Load() {
		l.vacate()
	}
}

// GiveUpPlace follows the session's next link, or its end.
func (l *Link) GiveUpPlace() {
	if l.place.Swap(placeNone) == placeKept {
		l.keptCount().Dec()
	}
}

func (l *Link) vacate() {
	if l.place.CompareAndSwap(placeInUse, placeKept) {
		l.keptCount().Inc()
	}
}

func (l *Link) keptCount() *atomic.Int32 { return &l.dom.freeList(l.Shared()).kept }

// keptPlaces returns how many absent sessions last had a link of this kind.
func (s *freeList) keptPlaces() int {
	return max(0, int(s.kept.Load())) // giving a place up can be counted a moment before keeping it
}

// keptFrom returns how many places of each kind a link in this role must leave alone. A resuming link is equipped
// before it names its session, and may take the other kind, so any absent session may come to need either.
func (d *Domain) keptFrom(role Role) int {
	if role == Resumed || role == Redialed {
		return 0
	}
	return d.freeList(false).keptPlaces() + d.freeList(true).keptPlaces()
}

// KeptPlaces returns how many places are kept on all devices.
func (r *Resources) KeptPlaces() (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.domains {
		n += d.keptFrom(Accepted)
	}
	return n
}
