package rpc

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcrdma"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A clientSession is the [resume.Protocol] of one of a client's sessions on links. Those do not overlap.
type clientSession struct {
	client  *Client
	session *resume.Session
}

func (s clientSession) AppendState(b []byte) []byte { return s.client.state().Append(b) }

func (s clientSession) Attach(l *link.Link, peer resume.Peer) (resume.Channel, error) {
	d := &s.client.calls
	d.mu.Lock()
	defer d.mu.Unlock()
	var err error
	state := d.server
	if !peer.Early && !peer.Foreign {
		if state, err = codec.ParseRPCState(peer.State); err != nil {
			return nil, err
		}
	}
	if err := d.joinLocked(s.session, peer.Foreign, state); err != nil {
		return nil, err
	}
	id := rpcwire.LinkID(peer.Generation)
	out := d.newLane(id)
	channel := s.client.requester.AttachLocked(out, s.session, l, peer, len(d.slots))
	var both resume.Channel = channel
	var in *inlet
	if p := s.client.serveCallbacksLocked(); p != nil {
		var back *rpcrdma.ServerChannel
		in = p.newInlet(id)
		if back, both, err = channel.ServeCallbacksLocked(&p.server.responder, in, peer, int(state.MaxPayload)); err != nil {
			return nil, err
		}
		_, remote := l.Addrs()
		p.resumes, in.retire = true, back.RetireLocked
		p.attachLocked(in, back, remote, false, state)
	}
	if peer.Early {
		channel.SendEarlyLocked()
	}
	d.attachLocked(out, channel, peer.Joined)
	if in != nil {
		in.retireIfLeftLocked()
	}
	return both, nil
}

// confirmedLocked takes what the server has said on a link that was attached early.
func (c *Client) confirmedLocked(stated []byte) error {
	state, err := codec.ParseRPCState(stated)
	if err == nil && state.Closing {
		c.calls.leaveLocked()
	}
	return err
}

func (s clientSession) End(err error) {
	d := &s.client.calls
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.session != nil { // else the dial failed
		s.client.endSessionLocked(err)
	}
}
