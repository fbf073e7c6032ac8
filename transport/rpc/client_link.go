package rpc

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcrdma"
)

// A clientSession is the [resume.Protocol] of one of a client's sessions on links. Those do not overlap.
type clientSession struct {
	client  *Client
	session *resume.Session
}

func (s clientSession) AppendState(b []byte) []byte { return s.client.state().Append(b) }

func (s clientSession) Attach(l *link.Link, peer resume.Peer) (resume.Channel, error) {
	state, err := codec.ParseRPCState(peer.State)
	if err != nil && !peer.Foreign {
		return nil, err
	}
	d := &s.client.calls
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.joinLocked(s.session, peer.Foreign, state); err != nil {
		return nil, err
	}
	channel := s.client.requester.AttachLocked(s.session, l, peer, len(d.slots))
	var both resume.Channel = channel
	if p := s.client.serveCallbacksLocked(); p != nil {
		var back *rpcrdma.ServerChannel
		if back, both, err = channel.ServeCallbacksLocked(&p.server.responder, p, peer, int(state.MaxPayload)); err != nil {
			return nil, err
		}
		_, remote := l.Addrs()
		p.resumes = true
		p.attachLocked(back, remote, false, state)
	}
	d.attachLocked(channel)
	return both, nil
}

func (s clientSession) End(err error) {
	d := &s.client.calls
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.session != nil { // else the dial failed
		s.client.endSessionLocked(err)
	}
}
