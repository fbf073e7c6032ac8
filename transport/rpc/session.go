package rpc

import (
	"net"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcstream"
	"github.com/goxprt/xprt/transport"
)

// A session is the tie between a client and a server, within which a call runs at most once.
// [resume.Session] documents the methods. Only Serial and SetHeld are called under the engine's lock.
type session interface {
	Serial() uint64
	Stats() resume.Stats
	Paths() []resume.PathStats
	SetHeld(bytes int64)
	Reconnect()
	End(err error)
	Done() <-chan struct{}
}

// streamProvider stands in the stats for a net.Conn that is not xprt's.
const streamProvider = "stream"

// streamSerials numbers such connections, far above the sessions of package resume.
var streamSerials = atomic.NewUint64(1 << 48)

// A streamSession is a session that lasts as long as one byte stream.
type streamSession struct {
	stream  *rpcstream.Stream // set by the handshake
	carrier *transport.Conn   // what the stream runs on, if that is xprt's
	serial  uint64
	done    chan struct{}
}

// A carrierConn is an [rpcstream.Carrier].
type carrierConn struct{ *transport.Conn }

func (c carrierConn) Connected() bool { return c.Stats().Connected }

// newStreamSession returns a session on conn, and the settings for its stream.
func newStreamSession(conn net.Conn, cfg *settings) (*streamSession, rpcstream.Config) {
	s := &streamSession{done: make(chan struct{})}
	stream := rpcstream.Config{State: cfg.state()}
	if carrier, ok := rpcstream.Bare(conn).(*transport.Conn); ok {
		s.carrier, s.serial = carrier, carrier.Stats().ID
		stream.Carrier = carrierConn{carrier}
	} else {
		s.serial = streamSerials.Inc()
	}
	stream.Serial = s.serial
	return s, stream
}

// run carries calls until the stream ends. ended runs under the engine's lock.
func (s *streamSession) run(ended func(error)) {
	defer close(s.done)
	s.stream.Run(ended)
}

func (s *streamSession) Serial() uint64        { return s.serial }
func (s *streamSession) End(err error)         { s.stream.Fail(err) }
func (s *streamSession) Done() <-chan struct{} { return s.done }

// SetHeld has nothing to do: a stream keeps no replies.
func (*streamSession) SetHeld(int64) {}

func (s *streamSession) Reconnect() {
	if s.carrier != nil {
		s.carrier.Reconnect()
	}
}

func (s *streamSession) Paths() (paths []resume.PathStats) {
	if s.carrier != nil {
		for _, p := range s.carrier.Paths() {
			paths = append(paths, resume.PathStats(p))
		}
	}
	return paths
}

func (s *streamSession) Stats() resume.Stats {
	stats := resume.Stats{Provider: streamProvider, Connected: true}
	if s.carrier != nil {
		c := s.carrier.Stats()
		stats = resume.Stats{
			Provider: c.Provider, Fallback: c.Fallback, Connected: c.Connected, Reconnects: c.Reconnects,
			DialAttempts: c.DialAttempts, DrainTime: c.DrainTime, DrainTimeouts: c.DrainTimeouts,
		}
	}
	select {
	case <-s.done:
		stats.Connected = false
	default:
	}
	return stats
}
