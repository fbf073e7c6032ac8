package resume

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

const (
	maxState      = 64 // the most that [Protocol.AppendState] appends
	handshakeRoom = 32 + maxState
)

// params returns what this side states when it connects or accepts, completing hello.
func (c *candidate) params(cfg *Config, svc *Service, hello codec.Hello) verbs.ConnParams {
	p := verbs.ConnParams{Retries: uint8(max(cfg.Retries, 0)), RNRRetries: uint8(max(cfg.RNRRetries, 0))}
	reads := uint8(min(int(svc.ReadDepth), c.link.Domain().Attr.MaxReadDepth))
	p.InitiatorDepth, p.ResponderDepth = reads, reads
	if svc.Foreign != nil {
		p.Data = append(p.Data, svc.Foreign.Preamble[:]...)
	}
	if !c.peer.Foreign {
		hello.Version, hello.Service = codec.Version, svc.ID
		hello.RecvSize, hello.Credits = uint32(c.link.Shape().RecvSize), uint16(c.link.InitialCredits())
		p.Data = hello.Append(p.Data)
	}
	return p
}

// ipAddrs returns the addresses of l as a hello states them. It drops zones, which mean nothing to the peer.
func ipAddrs(l *link.Link) (local, remote netip.AddrPort) {
	plain := func(a net.Addr) netip.AddrPort {
		if tcp, ok := a.(*net.TCPAddr); ok {
			return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap().WithZone(""), uint16(tcp.Port))
		}
		return netip.AddrPort{}
	}
	a, b := l.Addrs()
	return plain(a), plain(b)
}

// readPeer decodes the other side's private data. With an error it returns the verdict on it.
func readPeer(p verbs.ConnParams, svc *Service) (Peer, codec.Verdict, error) {
	hello, err := codec.ParseHello(p.Data)
	if errors.Is(err, codec.ErrNoMagic) && len(p.Data) > preambleSize {
		hello, err = codec.ParseHello(p.Data[preambleSize:])
	}
	switch {
	case errors.Is(err, codec.ErrNoMagic) && svc.Foreign != nil:
		return Peer{Foreign: true, Params: p}, codec.Accepted, nil
	case err != nil:
		return Peer{}, codec.WrongService, err
	case hello.Version != codec.Version:
		return Peer{}, codec.WrongVersion, fmt.Errorf("version %d was offered, and only %d is spoken", hello.Version, codec.Version)
	case hello.Service != svc.ID:
		return Peer{}, codec.WrongService, errors.New("one side is a Conn and the other is RPC; use the same package on both")
	case hello.Credits < link.MinCredits || hello.Credits > MaxDepth || hello.RecvSize < MinBufferSize:
		return Peer{}, codec.WrongService, fmt.Errorf("a hello with %d credits of %d bytes is out of range", hello.Credits, hello.RecvSize)
	}
	return Peer{Hello: hello, Params: p}, codec.Accepted, nil
}

// send sends a commit or its answer. If it cannot, the link has failed.
func (c *candidate) send(msg []byte) {
	c.peer.spent++
	c.link.SendHandshake(msg)
}

func (c *candidate) answerCommit(verdict codec.Verdict, body []byte) {
	c.send(codec.Confirm{Verdict: verdict, Body: body}.Append(make([]byte, 0, handshakeRoom)))
}

// sendProbe sends a probe or its answer.
func (c *candidate) sendProbe() {
	c.peer.spent++
	c.spokeAt.Store(link.Now())
	c.link.SendZeros(int(min(c.peer.Hello.RecvSize, link.MaxZeros)))
}

// receiveAnswer takes a message that a dialer gets during the handshake. It returns false if the link
// was being attached meanwhile, so that the message is the channel's: a foreign peer answers that fast.
func (c *candidate) receiveAnswer(msg []byte) bool {
	s := c.session.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.channel.Load() != nil {
		return false
	}
	if beat := codec.ParseBeat(msg); beat.Kind != 0 && c.peer.stoodBy {
		s.takeBeatLocked(c, beat)
		return true
	}
	ev := event{kind: evRefused, attempt: c.id}
	confirm, err := codec.ParseConfirm(msg)
	switch {
	case codec.IsProbe(msg):
		ev.kind = evProven
		c.probed.took, c.probed.bytes = link.Now()-c.spokeAt.Load(), min(len(msg), int(c.peer.Hello.RecvSize), link.MaxZeros)
	case err != nil:
		ev.err = fmt.Errorf("%w: %w", verbs.ErrForeignPeer, err)
	case confirm.Verdict == codec.Accepted:
		ev.kind, c.peer.State = evConfirmed, confirm.Body
	case confirm.Verdict == codec.Finished:
		ev.kind, c.peer.State = evPeerFinished, confirm.Body
	default:
		ev.err = verdictError(confirm.Verdict, string(confirm.Body[:min(len(confirm.Body), codec.MaxReason)]))
	}
	if c.opened != nil && err == nil && confirm.Verdict != codec.Accepted {
		c.opened.Refused()
	}
	s.stepLocked(ev)
	return true
}
