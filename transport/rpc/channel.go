package rpc

import (
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/sendctx"
)

// An end is a client or a server's peer.
type end interface {
	Receive(l *link.Link, msg []byte)
	Polled(l *link.Link)
	Tick(l *link.Link, ping bool)
	Detach()
	due(l *link.Link) bool
	fill(batch *sendctx.Ring) bool
}

// A channel ties an end to one link.
type channel struct {
	end    end
	link   *link.Link
	sender link.Sender
}

func (ch *channel) Receive(msg []byte)            { ch.end.Receive(ch.link, msg) }
func (ch *channel) Polled()                       { ch.end.Polled(ch.link) }
func (ch *channel) Tick(ping bool)                { ch.end.Tick(ch.link, ping) }
func (ch *channel) Close()                        { ch.end.Detach() }
func (ch *channel) Due() bool                     { return ch.end.due(ch.link) }
func (ch *channel) Fill(batch *sendctx.Ring) bool { return ch.end.fill(batch) }
