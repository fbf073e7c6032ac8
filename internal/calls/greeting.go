package calls

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/verbs"
)

// The greeting is an ONC RPC call and its reply, with record marking, so that any RPC peer can answer or refuse it.

// maxGreeting is more than either record takes.
const maxGreeting = 1 << 10

// Greet opens a client's session on conn. It returns none, and no error, if the server is not xprt. After an error
// the caller closes conn.
func Greet(conn net.Conn, cfg wire.Config, keys bulk.Config) (*Session, error) {
	s, own := newSession(conn, cfg, keys)
	s.dialer = true
	peer, isXprt, err := greet(conn, own)
	if err != nil || !isXprt {
		s.account.Close()
		return nil, err
	}
	s.agree(peer)
	return s, nil
}

func greet(conn net.Conn, own codec.Greeting) (peer codec.Greeting, isXprt bool, err error) {
	call := codec.CallHeader{
		XID: rand.Uint32(), RPCVersion: codec.RPCVersion,
		Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcGreeting,
	}
	if err := writeRecord(conn, own.Append(call.Append(nil))); err != nil {
		return peer, false, err
	}
	record, err := readShortRecord(conn)
	if err != nil {
		return peer, false, fmt.Errorf("read the reply to the first call: %w", err)
	}
	var reply codec.ReplyHeader
	results, err := reply.Parse(record)
	switch {
	case err != nil:
		return peer, false, err
	case reply.XID != call.XID:
		return peer, false, wire.Violation("its first record does not answer the first call")
	case reply.Status != codec.Success:
		return peer, false, nil
	}
	peer, err = codec.ParseGreeting(results)
	switch {
	case err != nil:
		return peer, false, nil //nolint:nilerr // some servers answer every NULL call
	case peer.Version != codec.CallsVersion:
		return peer, false, versionError(peer)
	case peer.Flags&codec.GreetingClosing != 0:
		return peer, false, wire.ErrGoingAway
	}
	return peer, true, nil
}

// A Caller is a client whose first bytes have been read.
type Caller struct {
	Record []byte // those bytes
	IsXprt bool   // they are a greeting; else they start plain ONC RPC

	conn     net.Conn
	xid      uint32
	greeting codec.Greeting
}

// Await waits for a client's first record. After an error the caller closes conn.
func Await(conn net.Conn) (*Caller, error) {
	c := &Caller{conn: conn, Record: make([]byte, codec.MarkSize)}
	if _, err := io.ReadFull(conn, c.Record); err != nil {
		return nil, err
	}
	size, last := codec.ParseMark([codec.MarkSize]byte(c.Record))
	if !last || size > maxGreeting {
		return c, nil
	}
	c.Record = append(c.Record, make([]byte, size)...)
	record := c.Record[codec.MarkSize:]
	if _, err := io.ReadFull(conn, record); err != nil {
		return nil, err
	}
	if !codec.IsExtensionCall(record, codec.ProcGreeting) {
		return c, nil
	}
	args, err := new(codec.CallHeader).Parse(record)
	if err == nil {
		c.greeting, err = codec.ParseGreeting(args)
	}
	c.IsXprt, c.xid = true, binary.BigEndian.Uint32(record)
	return c, err
}

// Welcome answers the greeting, and returns the server's session. With [codec.GreetingClosing] it fails with
// [wire.ErrGoingAway]. After an error the caller closes the connection.
func (c *Caller) Welcome(cfg wire.Config, keys bulk.Config, flags codec.GreetingFlags) (*Session, error) {
	s, own := newSession(c.conn, cfg, keys)
	own.Flags |= flags
	reply := codec.ReplyHeader{XID: c.xid}
	err := writeRecord(c.conn, own.Append(reply.Append(nil)))
	switch {
	case c.greeting.Version != codec.CallsVersion:
		err = versionError(c.greeting)
	case flags&codec.GreetingClosing != 0:
		err = wire.ErrGoingAway
	}
	if err != nil {
		s.account.Close()
		return nil, err
	}
	s.agree(c.greeting)
	return s, nil
}

func versionError(peer codec.Greeting) error {
	return fmt.Errorf("%w: its RPC has the version %#x, and this one %#x; run releases of xprt that share a version",
		verbs.ErrVersion, peer.Version, codec.CallsVersion)
}

// newSession returns a session that has yet to agree with its peer, and what it states.
func newSession(conn net.Conn, cfg wire.Config, keys bulk.Config) (*Session, codec.Greeting) {
	s := &Session{cfg: cfg, carrier: newCarrier(conn)}
	s.writer.blocked = true // until Start
	s.account = cfg.Quota.Open(s)
	if s.carrier.direct != nil && s.carrier.cipher == nil {
		keys.Account, keys.Counters = s.account, cfg.Counters
		s.bulk = bulk.New(s.carrier.direct, keys)
	}
	own := codec.Greeting{
		Version: codec.CallsVersion, Credits: uint32(cfg.Credits), MaxPayload: uint32(cfg.MaxPayload),
		Streams: uint32(cfg.MaxStreams), Allowance: uint32(s.openAllowance()),
	}
	if cfg.Serve != nil {
		own.Flags = codec.GreetingServes
	}
	return s, own
}

func (s *Session) agree(peer codec.Greeting) {
	s.mu.Lock()
	defer s.mu.Unlock()
	peer.Credits = min(peer.Credits, uint32(s.cfg.Credits))
	s.peer, s.spare = peer, int(peer.Allowance)
	s.limit = int(min(peer.MaxPayload, uint32(s.cfg.MaxPayload)))
	s.calls, s.served = make(map[uint32]*outgoing), make(map[uint32]*incoming)
}

func writeRecord(conn net.Conn, msg []byte) error {
	_, err := conn.Write(append(codec.AppendMark(nil, len(msg)), msg...))
	return err
}

// readShortRecord reads one record, and not a byte more.
func readShortRecord(conn net.Conn) (record []byte, err error) {
	for last := false; !last; {
		var mark [codec.MarkSize]byte
		if _, err := io.ReadFull(conn, mark[:]); err != nil {
			return nil, err
		}
		var size int
		if size, last = codec.ParseMark(mark); size > maxGreeting-len(record) {
			return nil, wire.Violation("its first record is no reply to a NULL call; check that it serves ONC RPC")
		}
		record = append(record, make([]byte, size)...)
		if _, err := io.ReadFull(conn, record[len(record)-size:]); err != nil {
			return nil, err
		}
	}
	return record, nil
}
