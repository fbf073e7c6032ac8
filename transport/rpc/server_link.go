package rpc

import (
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcrdma"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A serverSession is the [resume.Protocol] of a client's session on links.
type serverSession struct {
	peer    *peer
	session *resume.Session
}

// welcome runs in a link's handler, for each new session.
func (s *Server) welcome(session *resume.Session) resume.Protocol {
	p := newPeer(new(sync.Mutex), &s.shared, session, s.retire)
	s.enter(p)
	return serverSession{peer: p, session: session}
}

func (s serverSession) AppendState(b []byte) []byte {
	p := s.peer
	state := p.server.state()
	p.mu.Lock()
	defer p.mu.Unlock()
	if state.Closing && p.state == peerNew {
		s.session.MarkFinished() // a new client reads that, and hangs up
	}
	return state.Append(b)
}

func (s serverSession) Attach(l *link.Link, from resume.Peer) (resume.Channel, error) {
	client, err := codec.ParseRPCState(from.State)
	if err != nil && len(from.State) > 0 {
		return nil, err
	}
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if from.Foreign && p.server.responder.Closing.Load() {
		return nil, errClosing
	}
	in := p.newInlet(rpcwire.LinkID(from.Generation))
	channel := p.server.responder.AttachLocked(p.mu, in, &p.count.traffic, s.session, l, from)
	_, remote := l.Addrs()
	p.resumes, in.retire = !from.Foreign, channel.RetireLocked
	var both resume.Channel = channel
	if d := p.openCallbacksLocked(client); d != nil {
		var back *rpcrdma.ClientChannel
		out := d.newLane(in.id)
		if back, both, err = channel.SendCallbacksLocked(out, len(d.slots), from); err != nil {
			return nil, err
		}
		d.attachLocked(out, back, from.Joined)
	}
	p.attachLocked(in, channel, remote, from.Foreign, client)
	p.identity.exports.addLinkLocked(in.id, channel)
	in.retireIfLeftLocked()
	return both, nil
}

func (s serverSession) End(err error) {
	s.peer.mu.Lock()
	defer s.peer.mu.Unlock()
	s.peer.endLocked(err)
}
