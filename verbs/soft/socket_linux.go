package soft

import (
	"unsafe"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"
)

type sysVector [batchBuffers]unix.Iovec

// A polledSocket is a non-blocking descriptor in a poller's epoll set, unknown to Go's netpoller. None
// of its system calls sleeps, so they are raw, which saves the scheduler's book-keeping.
type polledSocket struct {
	fd         int
	id         int32 // names it in events, since a descriptor is reused at once
	poller     *poller
	link       *tcpLink
	needsEpoll atomic.Bool // it is stalled or waits to write, so a read alone would not serve it

	waitRead, waitWrite bool
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

func (s *polledSocket) read(a, b []byte) (int, bool) {
	var n uintptr
	var errno unix.Errno
	if len(a) == 0 {
		n, _, errno = unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), 0, 0, 0)
	} else {
		iov := [2]unix.Iovec{iovec(a), iovec(b)}
		msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
		n, _, errno = unix.RawSyscall(unix.SYS_RECVMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), 0)
	}
	if errno != 0 {
		return 0, errno == unix.EAGAIN || errno == unix.EINTR
	}
	raceSync()
	return int(n), n > 0
}

func (s *polledSocket) write(v *vector) int {
	raceSync()
	var n uintptr
	var errno unix.Errno
	if len(v.bufs) == 1 {
		b := v.bufs[0]
		n, _, errno = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), unix.MSG_NOSIGNAL, 0, 0)
	} else {
		for i, b := range v.bufs {
			v.sys[i] = iovec(b)
		}
		msg := unix.Msghdr{Iov: &v.sys[0]}
		msg.SetIovlen(len(v.bufs))
		n, _, errno = unix.RawSyscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_NOSIGNAL)
		clear(v.sys[:len(v.bufs)])
	}
	if errno != 0 {
		return 0
	}
	return int(n)
}

func (s *polledSocket) register(op int, read, write bool) error {
	ev := unix.EpollEvent{Events: unix.EPOLLRDHUP, Fd: s.id}
	if read {
		ev.Events |= unix.EPOLLIN
	}
	if write {
		ev.Events |= unix.EPOLLOUT
	}
	return unix.EpollCtl(s.poller.innerFD, op, s.fd, &ev)
}

func (s *polledSocket) want(read, write bool) {
	if s.waitRead == read && s.waitWrite == write {
		return
	}
	more := read && !s.waitRead || write && !s.waitWrite
	s.waitRead, s.waitWrite = read, write
	s.needsEpoll.Store(!read || write)
	_ = s.register(unix.EPOLL_CTL_MOD, read, write) // cannot fail for a member of the set
	if more {
		s.poller.wakeWatcher() // the change wakes nobody if the socket is still on the set's ready list
	}
}

func (s *polledSocket) closeWrite() { _ = unix.Shutdown(s.fd, unix.SHUT_WR) }

func (s *polledSocket) close(how closeMode) {
	s.poller.forget(s)
	reset := how == closeReset
	if !reset {
		// A reset loses nothing once all is acknowledged, and avoids TIME_WAIT behind a proxy too.
		unacked, err := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)
		reset = err == nil && unacked == 0
	}
	if reset {
		_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	_ = unix.Close(s.fd)
}

// deferPortChoice keeps a bind to a source address from taking a port for all destinations.
func deferPortChoice(fd uintptr) {
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) // if this fails, ports only run out sooner
}
