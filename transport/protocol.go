package transport

import (
	"cmp"
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// protocol is a Conn as its session sees it: the [resume.Protocol] methods, kept out of the API.
type protocol Conn

func (p *protocol) AppendState(b []byte) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	window, maxWindow := windows(p.cfg)
	// The next channel's first frame repeats these counts, so it need not know that they were sent.
	return codec.StreamState{
		Ack: p.in.received, Limit: p.in.advertise(),
		Window: uint32(window), MaxWindow: uint32(maxWindow), MaxMessage: uint32(p.cfg.MaxMessage),
	}.Append(b)
}

// Attach opens the Conn's channel on l, and so starts the replay. After an early commit a dialer does not know yet what
// the listener has received. It sends from its last acknowledged byte, and Confirmed brings the listener's state.
func (p *protocol) Attach(l *link.Link, peer resume.Peer) (resume.Channel, error) {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.unlockAndTell()
	first, early := c.window == 0, peer.Early && c.listener == nil
	ch := newChannel(c, l, peer)
	c.out.sent = c.out.acked // the replay: unacknowledged data is unsent again, and gets frames that suit this link
	if !early {
		if err := ch.confirmLocked(peer.State); err != nil {
			ch.open = false
			return nil, err
		}
	}
	c.channel, c.roundTrip = ch, cmp.Or(peer.RoundTrip, c.roundTrip)
	ch.startTuningLocked()
	c.delivery.refused = nil
	c.delivery.link.Store(l)
	ch.openSidebandLocked()
	c.reportHeldLocked()
	c.noteMovedLocked()
	c.noteFinishedLocked()
	c.wakeAllLocked() // waiters move to the new link's poller
	if first && c.listener != nil {
		c.unaccepted = true
		c.listener.offer(c)
	}
	if early {
		ch.unconfirmed = true
		c.pumpLocked()
	}
	return ch, nil
}

// Move implements [resume.Resumer].
func (p *protocol) Move(port uint16) {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.movedTo = port
	c.pumpLocked()
}

// Finish implements [resume.Resumer].
func (p *protocol) Finish(peer resume.Peer) error {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.applyStateLocked(peer.State); err != nil {
		return err
	}
	if !c.in.fin && c.user == userOpen {
		return fmt.Errorf("%w: it ended before the end of its stream", ErrConnLost)
	}
	c.peerClosedLocked()
	return nil
}

// applyStateLocked takes what the peer has said in a commit or its answer.
func (c *Conn) applyStateLocked(b []byte) error {
	state, err := codec.ParseStreamState(b)
	if err != nil {
		return err
	}
	if c.window == 0 {
		if state.Window < resume.MinWindow {
			return protocolError("a window of %d bytes is below %d", uint64(state.Window), resume.MinWindow)
		}
		c.agreeOnWindow(state)
		c.maxMessage = int(min(uint32(c.cfg.MaxMessage), state.MaxMessage))
	}
	return c.acknowledgeLocked(state.Ack, state.Limit)
}

func (p *protocol) End(err error) {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended, c.err = true, err
	c.out.queue.release()
	c.releaseWindowsLocked()
	c.updateHeldLocked()
	c.stopLingerLocked()
	c.wakeAllLocked()
	if c.listener != nil {
		go c.listener.retire(c)
	}
	if c.delivery.to != nil {
		c.deliverLocked()
	}
}
