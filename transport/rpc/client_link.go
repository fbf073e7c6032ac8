package rpc

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// A clientSession is the [resume.Protocol] of one of a client's sessions on links. Those do not overlap.
type clientSession struct {
	client  *Client
	session *resume.Session
}

func (s clientSession) AppendState(b []byte) []byte { return s.client.cfg.state().Append(b) }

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
	d.attachLocked(channel)
	return channel, nil
}

func (s clientSession) End(err error) {
	d := &s.client.calls
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.session != nil { // else the dial failed
		d.endSessionLocked(err)
	}
}
