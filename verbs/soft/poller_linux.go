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
	pollsToUnwatch = 4 // polls of an unarmed CQ that show someone to be spinning on it
	pollsPerRound  = 4 // a CQ that always has completions still looks at its sockets this often
	// A socket that was the only ready one favourAfter times in a row is read without asking epoll, unless
	// that was last asked lookAround ago.
	favourAfter = 8
	lookAround  = 10 * time.Microsecond
	neglect     = 3 * time.Millisecond // without a poll, after which the watcher takes over
)

// A poller drives the sockets of one CQ: from Poll while somebody polls, and otherwise from its
// watcher, a goroutine that lives as long as the CQ.
//
// A socket in Go's netpoller wakes an idle thread with every packet, even if a spinning goroutine
// is about to read it. So the sockets are in an epoll set of their own, which is the one member of
// a second set, the bell. The netpoller holds the bell, and the bell is switched off while the CQ
// is being polled unarmed.
type poller struct {
	armed  *atomic.Bool // the CQ's
	set    int
	bell   *os.File
	bellFD int
	done   chan struct{} // the watcher has ended

	polls    atomic.Uint32 // since the last Arm or tick
	watching atomic.Bool   // the bell is on; changed under watch.mu
	watch    struct {
		mu     sync.Mutex
		timer  *time.Timer // runs while the bell is off
		closed bool
	}

	count   atomic.Int32
	sole    atomic.Pointer[rawSocket] // the only one, if so
	members struct {
		mu     sync.Mutex
		byID   map[int32]*rawSocket
		lastID int32
	}

	// round is held while sockets are driven, and comes before the locks of their queue pairs.
	round struct {
		mu     sync.Mutex
		stage  []byte
		events [64]unix.EpollEvent
		last   *rawSocket // that was ready
		streak int        // times in a row that it alone was
		looked time.Time  // at all of them
	}
}

func newPoller(armed *atomic.Bool) (*poller, error) {
	p := &poller{armed: armed, done: make(chan struct{})}
	p.members.byID = map[int32]*rawSocket{}
	var err error
	if p.set, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if p.bellFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		_ = unix.Close(p.set)
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = errors.Join(
		unix.SetNonblock(p.bellFD, true),
		unix.EpollCtl(p.bellFD, unix.EPOLL_CTL_ADD, p.set, &unix.EpollEvent{Events: unix.EPOLLIN}),
	)
	p.bell = os.NewFile(uintptr(p.bellFD), "epoll")
	raw, rawErr := p.bell.SyscallConn()
	// Setting a deadline fails if the netpoller did not take the descriptor.
	if err = errors.Join(err, rawErr, p.bell.SetDeadline(time.Time{})); err != nil {
		_ = p.bell.Close()
		_ = unix.Close(p.set)
		return nil, err
	}
	p.watching.Store(true)
	go func() {
		defer close(p.done)
		for errors.Is(raw.Read(p.answerBell), os.ErrDeadlineExceeded) { // until the bell is closed
			_ = p.bell.SetReadDeadline(time.Time{})
		}
	}()
	return p, nil
}

// answerBell leaves nothing undone unless the bell is off, since it rings only for news.
func (p *poller) answerBell(uintptr) bool {
	for p.watching.Load() {
		p.round.mu.Lock()
		more := p.driveLocked()
		p.round.mu.Unlock()
		if !more {
			break
		}
		runtime.Gosched()
	}
	return false
}

// nudge makes the watcher look at the sockets, if it is in charge.
func (p *poller) nudge() {
	if p.watching.Load() {
		_ = p.bell.SetReadDeadline(time.Unix(1, 0))
	}
}

// poll is called by each Poll of the CQ, and reports whether it looked at the sockets.
func (p *poller) poll(empty bool) bool {
	if p.count.Load() == 0 {
		return false
	}
	n := p.polls.Inc()
	if n >= pollsToUnwatch && p.watching.Load() && !p.armed.Load() {
		p.unwatch()
	}
	if !empty && n%pollsPerRound != 0 || !p.round.mu.TryLock() {
		return false
	}
	if s := p.favouriteLocked(); s != nil && !s.choosy.Load() {
		s.link.readable(p.stageLocked(), false) // one system call rather than two
	} else {
		p.driveLocked()
	}
	p.round.mu.Unlock()
	return true
}

// favouriteLocked returns the socket that is likely to be the only one with news, or nil.
func (p *poller) favouriteLocked() *rawSocket {
	if s := p.sole.Load(); s != nil {
		return s
	}
	r := &p.round
	if r.streak < favourAfter {
		return nil
	}
	if now := time.Now(); now.Sub(r.looked) >= lookAround {
		r.looked = now
		return nil
	}
	return r.last
}

func (p *poller) stageLocked() []byte {
	if p.round.stage == nil {
		p.round.stage = make([]byte, stageSize)
	}
	return p.round.stage
}

// driveLocked serves the sockets that are ready, and reports whether it may have left work undone.
func (p *poller) driveLocked() (more bool) {
	events := p.round.events[:]
	n := epollNow(p.set, events)
	for _, ev := range events[:n] {
		p.members.mu.Lock()
		s := p.members.byID[ev.Fd]
		p.members.mu.Unlock()
		if s == nil {
			continue
		}
		if s != p.round.last {
			p.round.last, p.round.streak = s, 0
		}
		p.round.streak = min(p.round.streak+1, favourAfter)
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
	p.switchBellLocked(true)
}

func (p *poller) unwatch() {
	p.watch.mu.Lock()
	defer p.watch.mu.Unlock()
	if p.armed.Load() || p.watch.closed {
		return
	}
	p.switchBellLocked(false)
	if p.watch.timer == nil {
		p.watch.timer = time.AfterFunc(neglect, p.tick)
	} else {
		p.watch.timer.Reset(neglect)
	}
}

// tick switches the bell back on if the polling has stopped.
func (p *poller) tick() {
	p.watch.mu.Lock()
	defer p.watch.mu.Unlock()
	switch {
	case p.watching.Load() || p.watch.closed:
	case p.polls.Swap(0) == 0:
		p.switchBellLocked(true)
	default:
		p.watch.timer.Reset(neglect)
	}
}

func (p *poller) switchBellLocked(on bool) {
	if p.watch.closed || p.watching.Swap(on) == on {
		return
	}
	var ev unix.EpollEvent
	if on {
		ev.Events = unix.EPOLLIN // rings at once if a socket is ready
	}
	_ = unix.EpollCtl(p.bellFD, unix.EPOLL_CTL_MOD, p.set, &ev) // cannot fail for a member of the set
	if !on {
		// It would not ring if the set were still on the bell's ready list. A wait takes it off.
		epollNow(p.bellFD, []unix.EpollEvent{{}})
	}
}

// epollNow returns the number of events ready. A wait of no time can be neither interrupted nor refused.
func epollNow(set int, events []unix.EpollEvent) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(set), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// adopt takes conn's descriptor away from the netpoller. That needs a second descriptor for a
// moment; without one the connection gets the slower, portable socket. It owns conn in any case.
func (p *poller) adopt(conn *net.TCPConn, l *tcpLink) (socket, error) {
	s := &rawSocket{poller: p, link: l, waitRead: true}
	raw, err := conn.SyscallConn()
	if err == nil {
		var dupErr error
		err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
		err = errors.Join(err, os.NewSyscallError("fcntl", dupErr))
	}
	if errors.Is(err, unix.EMFILE) {
		return newPumpedSocket(conn, l), nil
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
		s.close(endReset)
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return s, nil
}

// forget precedes the close of s, which takes it out of the set.
func (p *poller) forget(s *rawSocket) {
	p.members.mu.Lock()
	defer p.members.mu.Unlock()
	delete(p.members.byID, s.id)
	p.recountLocked()
}

func (p *poller) recountLocked() {
	var sole *rawSocket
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
	_ = p.bell.Close()
	<-p.done
	_ = unix.Close(p.set)
}
