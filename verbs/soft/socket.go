package soft

// A socket is a TCP connection whose calls never wait. It calls its link's readable and writable when
// there may be something to do. The caller holds rq.mu for read, both locks for close, and sq.mu for
// the rest.
type socket interface {
	// read fills a and then b. It returns 0 and true if there is nothing yet, and false at the end.
	read(a, b []byte) (n int, ok bool)
	// write sends as much of bufs as fits, and keeps no reference to it. On a broken connection it
	// returns 0, and read reports the failure.
	write(bufs *vector) int
	// want says whether the link is waiting to read and to write. A hang-up always counts as readable.
	want(read, write bool)
	closeWrite()
	close(how closeMode)
}

// A closeMode is a way to close a socket.
type closeMode uint8

const (
	closeReset     closeMode = iota // the peer has closed; a reset leaves neither side in TIME_WAIT
	closeGraceful                   // what was written must still arrive
	closePeerFirst                  // graceful too, but the socket may send a frameClose so that the peer closes first
)
