package soft

import (
	"errors"
	"net"
	"os"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"
)

const havePoller = true

const (
	// After spinningPolls polls of an unarmed CQ, its user is taken to be spinning on it.
	spinningPolls = 4
	// A CQ that is never empty still serves its sockets once in pollsPerServe polls.
	pollsPerServe = 4
	// A socket that was the only ready one hotStreak times in a row is hot, and is read without asking
	// epoll. Epoll is still asked every epollInterval, for the sake of the others.
	hotStreak     = 8
	epollInterval = 10 * time.Microsecond
	// The watcher takes over when the CQ has not been polled for pollTimeout.
	pollTimeout = 3 * time.Millisecond
)

// A poller serves the sockets of one CQ: from Poll while somebody polls, and otherwise from the
// watcher, a goroutine that lives as long as the CQ.
//
// A socket in Go's netpoller wakes an idle thread with every packet, even if a spinning goroutine is
// about to read it. So the sockets are in an inner epoll set, which is the only member of an outer
// one. The watcher waits for the outer set in the netpoller. While the CQ is being polled unarmed, the
// outer set ignores the inner one, and nothing wakes.
type poller struct {
	armed   *atomic.Bool // the CQ's
	innerFD int
	outer   *os.File
	outerFD int
	done    chan struct{} // closed when the watcher has ended

	polls    atomic.Uint32 // since the last Arm or checkPolling
	watching atomic.Bool   // the watcher serves the sockets; changed under watch.mu
	watch    struct {
		mu     sync.Mutex
		timer  *time.Timer // calls checkPolling while watching is false
		closed bool
	}

	count   atomic.Int32
	sole    atomic.Pointer[polledSocket] // the only socket, or nil unless there is exactly one
	members struct {
		mu     sync.Mutex
		byID   map[int32]*polledSocket
		lastID int32
	}

	// serving.mu is held while sockets are served, and is taken before the locks of their queue pairs.
	serving struct {
		mu        sync.Mutex
		stage     []byte
		events    [64]unix.EpollEvent
		last      *polledSocket // the socket that was ready last
		streak    int           // how many times in a row no other socket was ready
		lastEpoll time.Time     // when a hot socket last gave way to epoll
	}
}

func newPoller(armed *atomic.Bool) (*poller, error) {
	p := &poller{armed: armed, done: make(chan struct{})}
	p.members.byID = map[int32]*polledSocket{}
	var err error
	if p.innerFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if p.outerFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		_ = unix.Close(p.innerFD)
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = errors.Join(
		unix.SetNonblock(p.outerFD, true),
		unix.EpollCtl(p.outerFD, unix.EPOLL_CTL_ADD, p.innerFD, &unix.EpollEvent{Events: unix.EPOLLIN}),
	)
	p.outer = os.NewFile(uintptr(p.outerFD), "epoll")
	raw, rawErr := p.outer.SyscallConn()
	// Setting a deadline fails if the netpoller did not take the descriptor.
	if err = errors.Join(err, rawErr, p.outer.SetDeadline(time.Time{})); err != nil {
		_ = p.outer.Close()
		_ = unix.Close(p.innerFD)
		return nil, err
	}
	p.watching.Store(true)
	go func() {
		defer close(p.done)
		for errors.Is(raw.Read(p.serveWhileWatching), os.ErrDeadlineExceeded) { // a deadline comes from wakeWatcher; any other error, from close
			_ = p.outer.SetReadDeadline(time.Time{})
		}
	}()
	return p, nil
}

// serveWhileWatching is the watcher's work. It serves until nothing is left, because the netpoller is
// edge-triggered and wakes it only for new events.
func (p *poller) serveWhileWatching(uintptr) bool {
	for p.watching.Load() {
		p.serving.mu.Lock()
		more := p.serveReadyLocked()
		p.serving.mu.Unlock()
		if !more {
			break
		}
		runtime.Gosched()
	}
	return false
}

// wakeWatcher makes the watcher look at the sockets, unless Poll is serving them.
func (p *poller) wakeWatcher() {
	if p.watching.Load() {
		_ = p.outer.SetReadDeadline(time.Unix(1, 0))
	}
}

// poll is called by each Poll of the CQ, and reports whether it looked at the sockets.
func (p *poller) poll(empty bool) bool {
	if p.count.Load() == 0 {
		return false
	}
	n := p.polls.Inc()
	if n >= spinningPolls && p.watching.Load() && !p.armed.Load() {
		p.unwatch()
	}
	if !empty && n%pollsPerServe != 0 || !p.serving.mu.TryLock() {
		return false
	}
	if s := p.hotSocketLocked(); s != nil && !s.needsEpoll.Load() {
		s.link.readable(p.stageLocked(), false) // one system call rather than two
	} else {
		p.serveReadyLocked()
	}
	p.serving.mu.Unlock()
	return true
}

// hotSocketLocked returns the socket that is likely to be the only ready one, or nil to ask epoll.
func (p *poller) hotSocketLocked() *polledSocket {
	if s := p.sole.Load(); s != nil {
		return s
	}
	r := &p.serving
	if r.streak < hotStreak {
		return nil
	}
	if now := time.Now(); now.Sub(r.lastEpoll) >= epollInterval {
		r.lastEpoll = now
		return nil
	}
	return r.last
}

func (p *poller) stageLocked() []byte {
	if p.serving.stage == nil {
		p.serving.stage = make([]byte, stageSize)
	}
	return p.serving.stage
}

// serveReadyLocked serves the sockets that are ready, and reports whether it may have left work
// undone.
func (p *poller) serveReadyLocked() (more bool) {
	events := p.serving.events[:]
	n := epollNow(p.innerFD, events)
	for _, ev := range events[:n] {
		p.members.mu.Lock()
		s := p.members.byID[ev.Fd]
		p.members.mu.Unlock()
		if s == nil {
			continue
		}
		if s != p.serving.last {
			p.serving.last, p.serving.streak = s, 0
		}
		p.serving.streak = min(p.serving.streak+1, hotStreak)
		if ev.Events&^unix.EPOLLOUT != 0 {
			hungUp := ev.Events&(unix.EPOLLRDHUP|unix.EPOLLHUP|unix.EPOLLERR) != 0
			more = s.link.readable(p.stageLocked(), hungUp) || more
		}
		if ev.Events&unix.EPOLLOUT != 0 {
			s.link.writable()
		}
	}
	return more || n == len(events)
}

func (p *poller) arm() {
	p.polls.Store(0)
	p.watch.mu.Lock()
	defer p.watch.mu.Unlock()
	p.setWatchingLocked(true)
}

func (p *poller) unwatch() {
	p.watch.mu.Lock()
	defer p.watch.mu.Unlock()
	if p.armed.Load() || p.watch.closed {
		return
	}
	p.setWatchingLocked(false)
	if p.watch.timer == nil {
		p.watch.timer = time.AfterFunc(pollTimeout, p.checkPolling)
	} else {
		p.watch.timer.Reset(pollTimeout)
	}
}

// checkPolling hands the sockets back to the watcher if the polling has stopped.
func (p *poller) checkPolling() {
	p.watch.mu.Lock()
	defer p.watch.mu.Unlock()
	switch {
	case p.watching.Load() || p.watch.closed:
	case p.polls.Swap(0) == 0:
		p.setWatchingLocked(true)
	default:
		p.watch.timer.Reset(pollTimeout)
	}
}

func (p *poller) setWatchingLocked(on bool) {
	if p.watch.closed || p.watching.Swap(on) == on {
		return
	}
	var ev unix.EpollEvent
	if on {
		ev.Events = unix.EPOLLIN // wakes the watcher at once if a socket is ready
	}
	_ = unix.EpollCtl(p.outerFD, unix.EPOLL_CTL_MOD, p.innerFD, &ev) // cannot fail for a member of the set
	if !on {
		// If the inner set stayed on the outer one's ready list, turning it on again would wake
		// nobody. A wait takes it off.
		epollNow(p.outerFD, []unix.EpollEvent{{}})
	}
}

// epollNow returns the number of events that are ready. With a time-out of zero the call cannot be
// interrupted.
func epollNow(fd int, events []unix.EpollEvent) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(fd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// adopt takes conn's descriptor away from the netpoller. That needs a second descriptor for a moment;
// without one the connection gets the slower, portable socket. It takes over conn even if it fails.
func (p *poller) adopt(conn *net.TCPConn, l *tcpLink) (socket, error) {
	s := &polledSocket{poller: p, link: l, waitRead: true}
	raw, err := conn.SyscallConn()
	if err == nil {
		var dupErr error
		err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
		err = errors.Join(err, os.NewSyscallError("fcntl", dupErr))
	}
	if errors.Is(err, unix.EMFILE) {
		return newPortableSocket(conn, l), nil
	}
	_ = conn.Close()
	if err != nil {
		return nil, err
	}
	p.members.mu.Lock()
	for s.id = p.members.lastID + 1; p.members.byID[s.id] != nil; {
		s.id++
	}
	p.members.lastID = s.id
	p.members.byID[s.id] = s
	p.recountLocked()
	p.members.mu.Unlock()
	if err := s.register(unix.EPOLL_CTL_ADD, true, false); err != nil {
		s.close(closeReset)
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return s, nil
}

// forget is called before s is closed. The close itself takes the descriptor out of the epoll set.
func (p *poller) forget(s *polledSocket) {
	p.members.mu.Lock()
	defer p.members.mu.Unlock()
	delete(p.members.byID, s.id)
	p.recountLocked()
}

func (p *poller) recountLocked() {
	var sole *polledSocket
	if len(p.members.byID) == 1 {
		for _, sole = range p.members.byID {
			break
		}
	}
	p.sole.Store(sole)
	p.count.Store(int32(len(p.members.byID)))
}

func (p *poller) close() {
	p.watch.mu.Lock()
	p.watch.closed = true
	p.watching.Store(false)
	if p.watch.timer != nil {
		p.watch.timer.Stop()
	}
	p.watch.mu.Unlock()
	_ = p.outer.Close()
	<-p.done
	_ = unix.Close(p.innerFD)
}
