package rpcrdma

import (
	"errors"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

var errShortQueues = errors.New("the devices' queues are too short for callbacks; leave Config.Callbacks unset")

// An end is a [ClientChannel] or a [ServerChannel].
type end interface {
	resume.Channel
	link.Source
}

// A duplex is a link that carries callbacks too, as in RFC 8167. Each side then has both kinds of
// channel, with one lock and one sender. The backward one has credits of its own, and in place of chunks a splitter.
type duplex struct {
	forward, backward end
	serves            *ServerChannel // whichever of them that is
	calls             *ClientChannel // the other
	parts             *splitter
}

// ServeCallbacksLocked adds a channel that brings the server's calls to service. It returns that, and
// what stands for both towards the session.
func (ch *ClientChannel) ServeCallbacksLocked(
	r *Responder, service rpcwire.Service, peer resume.Peer, serverMaxPayload int,
) (*ServerChannel, resume.Channel, error) {
	back := r.AttachLocked(ch.mu, service, ch.traffic, ch.session, ch.link, peer)
	back.replyLimit = serverMaxPayload
	back.parts = newSplitter(&back.channel, r.MaxPayload, func(uint32) bool { return true })
	d := &duplex{forward: ch, backward: back, serves: back, calls: ch, parts: back.parts}
	forward, _, err := d.join(&ch.channel, &back.channel, peer)
	ch.credits = min(ch.credits, forward)
	return back, d, err
}

// SendCallbacksLocked adds a channel for the server's own calls, in the given number of slots. It returns
// that, and what stands for both towards the session.
func (ch *ServerChannel) SendCallbacksLocked(caller rpcwire.Caller, slots int, peer resume.Peer) (*ClientChannel, resume.Channel, error) {
	r := &Requester{Mu: ch.mu, MaxPayload: ch.server.MaxPayload, Traffic: ch.traffic}
	back := r.AttachLocked(caller, ch.session, ch.link, peer, slots)
	back.parts = newSplitter(&back.channel, r.MaxPayload, func(xid uint32) bool { return back.sentLocked(xid) != nil })
	d := &duplex{forward: ch, backward: back, serves: ch, calls: back, parts: back.parts}
	_, credits, err := d.join(&ch.channel, &back.channel, peer)
	back.credits = credits
	return back, d, err
}

// join makes two channels share their link, and returns the credits of each. Both sides come to the same.
func (d *duplex) join(fore, back *channel, peer resume.Peer) (forward, backward int, err error) {
	forward, backward = split(grant(fore.commonDepth(peer)))
	if forward < 1 {
		return 0, 0, errShortQueues
	}
	fore.sender = new(fore.link.Sender(d, fore.mu))
	back.sender, back.backed, back.backward = fore.sender, backward, true
	d.serves.beside = d.calls
	back.borrower, back.lender = fore.borrower, fore.lender
	return forward, backward, nil
}

func (d *duplex) Receive(msg []byte) {
	if codec.IsBackward(msg, d.serves.backward) {
		d.backward.Receive(msg)
	} else {
		d.forward.Receive(msg)
	}
}

// Polled leaves the sending to the service, which may put it off for a batch of replies.
func (d *duplex) Polled() { d.serves.Polled() }

func (d *duplex) Tick(ping bool) {
	d.forward.Tick(ping)
	d.backward.Tick(false)
}

func (d *duplex) Close() {
	d.calls.mu.Lock()
	defer d.calls.mu.Unlock()
	d.calls.closeLocked()
	d.serves.closeLocked()
}

func (d *duplex) Owed() (owed bool, bytes int) { return d.calls.Owed() }

func (d *duplex) Traffic() (sent, received uint64) {
	sent, received = d.forward.Traffic()
	backSent, backReceived := d.backward.Traffic()
	return sent + backSent, received + backReceived
}

// Due asks about callbacks first, since the forward channel speaks for them if they lack a receive.
func (d *duplex) Due() bool { return d.parts.due() || d.backward.Due() || d.forward.Due() }

// Fill lets callbacks go first: their few credits keep them from starving the rest.
func (d *duplex) Fill(batch *sendctx.Ring) bool {
	added := d.parts.fill(batch)
	added = d.backward.Due() && d.backward.Fill(batch) || added
	return d.forward.Due() && d.forward.Fill(batch) || added
}
