package rpcstream

import (
	"fmt"
	"math/rand/v2"
	"net"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// Greet opens a client's stream with a NULL call of the extension's program. A server that is not xprt
// refuses that, or returns nothing. After an error the caller closes conn.
func Greet(conn net.Conn, cfg Config) (*Stream, error) {
	s := newStream(conn, cfg)
	call := codec.CallHeader{
		XID: rand.Uint32(), RPCVersion: codec.RPCVersion,
		Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcGreeting,
	}
	if err := s.writeRecord(cfg.State.Append(call.Append(nil))); err != nil {
		return nil, err
	}
	if err := s.readHead(); err != nil {
		return nil, fmt.Errorf("read the reply to the first call: %w", err)
	}
	var reply codec.ReplyHeader
	results, err := reply.Parse(s.head)
	switch {
	case err != nil:
		return nil, err
	case reply.XID != call.XID || !s.in.ended():
		return nil, rpcwire.ProtocolError("its first record does not answer the first call")
	}
	s.Peer, err = codec.ParseRPCState(results)
	s.Foreign = err != nil || reply.Status != codec.Success
	return s, nil //nolint:nilerr // results that are no state only show a foreign server
}

// Welcome opens a server's stream. It waits for the client's first record, which shows whether that
// is xprt. Confirm must follow. After an error the caller closes conn.
func Welcome(conn net.Conn, cfg Config) (*Stream, error) {
	s := newStream(conn, cfg)
	if err := s.readHead(); err != nil {
		return nil, err
	}
	var call codec.CallHeader
	args, err := call.Parse(s.head)
	if err == nil {
		s.Peer, err = codec.ParseRPCState(args)
	}
	if err != nil || !s.in.ended() || !codec.IsExtensionCall(s.head, codec.ProcGreeting) {
		s.Foreign, s.Peer, s.unread = true, codec.RPCState{}, true
		return s, nil //nolint:nilerr // it is no greeting, so Run judges it
	}
	s.greeting = call.XID
	return s, nil
}

// Confirm answers an xprt client's greeting with the server's state.
func (s *Stream) Confirm(state codec.RPCState) error {
	if s.Foreign {
		return nil
	}
	reply := codec.ReplyHeader{XID: s.greeting}
	return s.writeRecord(state.Append(reply.Append(nil)))
}

func (s *Stream) writeRecord(msg []byte) error {
	_, err := s.conn.Write(append(codec.AppendMark(nil, len(msg)), msg...))
	return err
}
