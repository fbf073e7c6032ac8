package link

// A session that has lost its link keeps its place: what that link held is not given to newcomers, so at a
// limit it is they who are turned away.

// KeepPlace has the link's resources kept from newcomers after its failure, until GiveUpPlace.
func (l *Link) KeepPlace() { l.setPlaces(1) }

// GiveUpPlace follows the session's next link, or its end. l may be nil.
func (l *Link) GiveUpPlace() { l.setPlaces(0) }

func (l *Link) setPlaces(n int32) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause != nil {
		l.dom.freeList(l.Shared()).kept.Add(n - l.places)
	}
	l.places = n
}

// keptPlaces returns how many absent sessions last had a link of this kind.
func (s *freeList) keptPlaces() int { return int(s.kept.Load()) }

// keptFrom returns how many places of each kind a link in this role must leave alone. A resuming link is equipped
// before it names its session, and may take the other kind, so any absent session may come to need either.
func (d *Domain) keptFrom(role Role) int {
	if !role.isNew() {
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
