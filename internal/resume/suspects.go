package resume

import "sync"

// A path fails for many sessions at once, and a trial for each would keep them all waiting. So the first
// silent link on a path is tried, and the others wait a while for its verdict.

// A suspicion is the links that have fallen silent on a path since one of them was last answered.
type suspicion struct {
	key   suspicionKey
	tried *candidate // the one of links that holds the trial
	links map[*candidate]struct{}
}

// Sessions with the same suspicionKey would hold the same trial.
type suspicionKey struct {
	reach
	path     path
	spares   bool
	listener uint16 // its instance, since one address may lead to several
}

// suspicions' lock comes after that of a session. A suspicion is listed until its verdict, or its last link's end.
var suspicions = struct {
	sync.Mutex
	byKey map[suspicionKey]*suspicion
}{byKey: make(map[suspicionKey]*suspicion)}

// suspectLocked adds a dialer's silent link to its path's suspicion, and reports whether others are there.
func (s *Session) suspectLocked(c *candidate) (company bool) {
	key := suspicionKey{s.reachLocked(), c.path, s.cfg.Standby || s.cfg.Seat.Siblings != nil, c.peer.Hello.Instance}
	suspicions.Lock()
	defer suspicions.Unlock()
	c.suspicion, company = suspicions.byKey[key]
	if !company {
		c.suspicion = &suspicion{key: key, tried: c, links: make(map[*candidate]struct{})}
		suspicions.byKey[key] = c.suspicion
	}
	c.suspicion.links[c] = struct{}{}
	return company
}

// A finding is why a link leaves its suspicion.
type finding uint8

const (
	foundNothing finding = iota // it has ended for another reason
	foundAlive                  // it has spoken, so the path works, and each other link needs a trial of its own
	foundSilent                 // its trial has shown that the path is at fault
)

// leaveSuspicionLocked does nothing for a link that is in none.
func (c *candidate) leaveSuspicionLocked(found finding) {
	shared := c.suspicion
	if shared == nil {
		return
	}
	c.suspicion = nil
	suspicions.Lock()
	defer suspicions.Unlock()
	delete(shared.links, c)
	switch {
	case suspicions.byKey[shared.key] != shared:
		return
	case found == foundNothing && len(shared.links) > 0:
		if shared.tried == c {
			shared.passOnLocked()
		}
		return
	}
	delete(suspicions.byKey, shared.key)
	others := shared.links
	shared.links = nil
	if found == foundSilent && len(others) > 0 {
		go func() {
			for other := range others {
				other.session.Load().step(event{kind: evConvicted, attempt: other.id})
			}
		}()
	}
}

// passOnLocked has any of the links hold the trial.
func (s *suspicion) passOnLocked() {
	for next := range s.links {
		s.tried = next
		go next.session.Load().step(event{kind: evUntried, attempt: next.id})
		return
	}
}
