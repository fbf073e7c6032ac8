//go:build unix

package differ

import (
	"errors"
	"net"
	"sync"

	"github.com/goxprt/xprt/transport"
)

// connections tracks one child's connections, so that a scenario can wait for them and need not sleep.
type connections struct {
	mu       sync.Mutex
	changed  sync.Cond
	open     map[*watchedConn]struct{}
	made     int
	expired  bool // one has met the end of its resume window
	linkless bool // the last change left one without a link
}

func newConnections() *connections {
	cs := &connections{open: make(map[*watchedConn]struct{})}
	cs.changed.L = &cs.mu
	return cs
}

func (cs *connections) update(change func()) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	change()
	cs.changed.Broadcast()
}

// watch takes the results of a dial or an accept.
func (cs *connections) watch(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	w := &watchedConn{c.(halfCloser), cs}
	cs.update(func() {
		cs.open[w] = struct{}{}
		cs.made++
	})
	return w, nil
}

func (cs *connections) count() int {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return cs.made
}

func (cs *connections) noteChange(c transport.Change) {
	cs.update(func() { cs.linkless = c.Kind == transport.LinkLost })
}

func (cs *connections) noteError(err error) {
	if errors.Is(err, transport.ErrResumeExpired) {
		cs.update(func() { cs.expired = true })
	}
}

// dropLinks does now what Config.PeerTimeout would do later. It is for xprt alone.
func (cs *connections) dropLinks() Outcome {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for w := range cs.open {
		w.halfCloser.(*transport.Conn).Reconnect()
	}
	return done
}

func (cs *connections) awaitLinkLoss() Outcome {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for !cs.linkless {
		cs.changed.Wait()
	}
	return done
}

// awaitClosed waits until the software has closed every connection.
func (cs *connections) awaitClosed() Outcome {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for len(cs.open) > 0 {
		cs.changed.Wait()
	}
	if cs.expired {
		return expired
	}
	return closed
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// A watchedConn changes nothing that passes through it.
type watchedConn struct {
	halfCloser
	all *connections
}

func (w *watchedConn) Read(p []byte) (int, error) {
	n, err := w.halfCloser.Read(p)
	w.all.noteError(err)
	return n, err
}

func (w *watchedConn) Write(p []byte) (int, error) {
	n, err := w.halfCloser.Write(p)
	w.all.noteError(err)
	return n, err
}

func (w *watchedConn) Close() error {
	defer w.all.update(func() { delete(w.all.open, w) })
	return w.halfCloser.Close()
}
