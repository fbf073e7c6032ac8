package transport

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/direct"
	"github.com/goxprt/xprt/sendctx"
)

// This file carries what a [direct.Passenger] has for the link: its work requests, and its notices as frames.

func (d *directConn) Share(board direct.Boarder) {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.delivery.board = board; c.channel != nil {
		c.channel.boardLocked()
	}
}

func (d *directConn) Pump() {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pumpLocked()
}

func (ch *channel) boardLocked() {
	if board := ch.conn.delivery.board; board != nil {
		ch.passenger = board(ch.link, ch.carriesReads, int(ch.conn.window))
	}
}

func (ch *channel) passengerDue() bool { return ch.passenger != nil && ch.passenger.Due() }

// addPassengerLocked adds what is due of the passenger's to the batch, and reports whether there was any.
func (ch *channel) addPassengerLocked(batch *sendctx.Ring) bool {
	added, left := ch.passenger.Fill(batch)
	for left > 0 && ch.credits.canSend() {
		buf := batch.Stage(0)
		if buf == nil {
			break
		}
		// Those that have come since Fill may be about a window that is not bound yet.
		n := ch.passenger.Notices(buf[codec.FrameHeaderSize:min(len(buf), ch.maxFrame, codec.FrameHeaderSize+left)])
		frame := codec.Frame{Flags: codec.FrameNotices, Seq: ch.conn.out.sent}
		ch.fillHeaderLocked(&frame)
		frame.Put(buf)
		batch.Send(codec.FrameHeaderSize+n, ch.completerOf(&frame, nil))
		added, left = true, left-n
	}
	return added
}

func (ch *channel) takeNoticesLocked(notices []byte) error {
	if ch.passenger == nil {
		return protocolError("it sends %d bytes of notices at %d, and this Conn takes none", uint64(len(notices)), ch.conn.in.received)
	}
	return ch.passenger.Take(notices)
}
