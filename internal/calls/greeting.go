package calls

import (
	"cmp"
	"encoding/binary"
	"errors"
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

// ErrUnknownPeer refuses a connection that would join a group.
var ErrUnknownPeer = errors.New("the server has no such client to add a connection to; check that all paths lead to one server")

var errTooManyLinks = fmt.Errorf("the client has %d connections already", codec.MaxLinks)

// Greet opens a client's first trunk on conn. It returns none, and no error, if the server is not xprt. After an
// error the caller closes conn.
func Greet(conn net.Conn, cfg wire.Config, keys bulk.Config) (*Trunk, error) {
	g := newGroup(cfg, keys)
	g.dialer = true
	t, own := g.newTrunk(conn)
	peer, isXprt, err := greet(conn, own)
	if err != nil || !isXprt {
		g.account.Close()
		return nil, err
	}
	g.agree(peer)
	return t, g.add(t, peer.Allowance)
}

// Join opens a further trunk of a client's group on conn. After an error the caller aborts conn.
func (g *Group) Join(conn net.Conn) (*Trunk, error) {
	t, own := g.newTrunk(conn)
	own.Secret = g.peer.Secret
	peer, isXprt, err := greet(conn, own)
	if err != nil || !isXprt || peer.Secret != own.Secret {
		g.account.Give(int(own.Allowance))
		return nil, cmp.Or(err, ErrUnknownPeer)
	}
	t.sendControlLocked(codec.CallFrame{Kind: codec.KindAllow}) // any frame proves the trunk; nobody else has it yet
	return t, g.add(t, peer.Allowance)
}

func greet(conn net.Conn, own codec.Greeting) (peer codec.Greeting, isXprt bool, err error) {
	call := codec.CallHeader{
		XID: rand.Uint32(), RPCVersion: codec.RPCVersion,
		Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcGreeting,
	}
	unsent := writeRecord(conn, own.Append(call.Append(nil)))
	if unsent != nil && cipherOf(conn) == nil { // else a server that has hung up may have said why, in a TLS alert
		return peer, false, unsent
	}
	record, err := readShortRecord(conn)
	if err = cmp.Or(err, unsent); err != nil {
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

// A Greeter is a client whose first bytes have been read.
type Greeter struct {
	Record []byte // those bytes
	IsXprt bool   // they are a greeting; else they start plain ONC RPC

	conn     net.Conn
	xid      uint32
	greeting codec.Greeting
}

// Await waits for a client's first record. After an error the caller closes conn.
func Await(conn net.Conn) (*Greeter, error) {
	c := &Greeter{conn: conn, Record: make([]byte, codec.MarkSize)}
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

// Secret returns that of the group which the caller would join, and whether it would.
func (c *Greeter) Secret() (codec.Secret, bool) {
	return c.greeting.Secret, c.greeting.Secret != codec.Secret{}
}

// Welcome returns the first trunk of a new group, which others join with secret. Its Start answers the greeting.
// With [codec.GreetingClosing] it fails with [wire.ErrGoingAway]. After an error the caller closes the connection.
func (c *Greeter) Welcome(cfg wire.Config, keys bulk.Config, flags codec.GreetingFlags, secret codec.Secret) (*Trunk, error) {
	switch {
	case c.greeting.Version != codec.CallsVersion:
		return nil, c.Refuse(versionError(c.greeting))
	case flags&codec.GreetingClosing != 0:
		return nil, c.Refuse(wire.ErrGoingAway)
	}
	g := newGroup(cfg, keys)
	t, own := g.newTrunk(c.conn)
	own.Flags, own.Secret = own.Flags|flags, secret
	t.welcome = func() error { return c.answer(own) }
	g.agree(c.greeting)
	return t, g.add(t, c.greeting.Allowance)
}

// Join is Welcome for a caller that has shown its right to join g.
func (c *Greeter) Join(g *Group) (*Trunk, error) {
	t, own := g.newTrunk(c.conn)
	own.Secret, t.unproven = c.greeting.Secret, true
	t.welcome = func() error { return c.answer(own) }
	if err := g.add(t, c.greeting.Allowance); err != nil {
		return nil, c.Refuse(err)
	}
	return t, nil
}

// Refuse answers the greeting with one that opens no trunk, and returns why. The caller then closes the connection.
func (c *Greeter) Refuse(why error) error {
	_ = c.answer(codec.Greeting{Version: codec.CallsVersion, Credits: 1, MaxPayload: 1, Flags: codec.GreetingClosing})
	return why
}

func (c *Greeter) answer(own codec.Greeting) error {
	reply := codec.ReplyHeader{XID: c.xid}
	return writeRecord(c.conn, own.Append(reply.Append(nil)))
}

func versionError(peer codec.Greeting) error {
	return fmt.Errorf("%w: its RPC has the version %#x, and this one %#x; run releases of xprt that share a version",
		verbs.ErrVersion, peer.Version, codec.CallsVersion)
}

// newTrunk returns a trunk that has yet to be added, and what it states.
func (g *Group) newTrunk(conn net.Conn) (*Trunk, codec.Greeting) {
	cfg := &g.cfg
	t := &Trunk{
		group: g, cfg: cfg, account: g.account, mu: &g.mu, carrier: newCarrier(conn),
		calls: make(map[uint32]*outgoing), served: make(map[uint32]*incoming),
	}
	t.writer.blocked = true // until Start
	if t.carrier.raw != nil && t.carrier.cipher == nil {
		t.bulk = bulk.New(t.carrier.raw, g.keys)
	}
	own := codec.Greeting{
		Version: codec.CallsVersion, Credits: uint32(cfg.Credits), MaxPayload: uint32(cfg.MaxPayload),
		Streams: uint32(cfg.MaxStreams), Allowance: uint32(t.openAllowance()),
	}
	if cfg.Serve != nil {
		own.Flags = codec.GreetingServes
	}
	return t, own
}

// agree takes the peer's first greeting, whose limits hold for all trunks.
func (g *Group) agree(peer codec.Greeting) {
	peer.Credits = min(peer.Credits, uint32(g.cfg.Credits))
	g.peer, g.limit = peer, int(min(peer.MaxPayload, uint32(g.cfg.MaxPayload)))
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
