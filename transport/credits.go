package transport

import (
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// grantBatch is how many credits are always worth a frame of their own.
const grantBatch = 8

// credits is one end's part in the credit rule, which is the same for every kind of receive queue.
//
// A credit stands for a posted receive. It is granted again without waiting for the user, so a reader that stops holds
// up data, through the window, but never control frames. The last credit is spent only on a frame that grants some, so
// the two ends cannot both run out. A frame is sent for its grant alone only when two or more credits are owed, so such
// frames do not answer each other for ever.
type credits struct {
	held    int // messages that this side may send
	granted int // messages that the peer may send
	owed    int // receives posted that the peer has not been granted
	surplus int // held credits that the peer has recalled
}

// setPosted notes how many receives are posted for the peer.
func (c *credits) setPosted(posted int) { c.owed = max(0, posted-c.granted) }

// canSend reports whether a frame may be sent. See spendsLastCreditLocked for the exceptions.
func (c *credits) canSend() bool { return c.held > 1 || c.held == 1 && c.owed > 0 }

// grantDue reports whether a frame is due for its grant alone.
func (c *credits) grantDue() bool { return c.worthGranting(c.owed) }

// worthGranting reports whether n ungranted receives are worth a frame: they are half of all the receives, or a quarter
// if there are many. A receive carries no data until it is granted.
func (c *credits) worthGranting(n int) bool {
	return n >= 2 && n >= c.granted || n >= grantBatch && 3*n >= c.granted
}

// exhausted reports whether neither side can ever send again.
func (c *credits) exhausted() bool { return c.held == 0 && c.granted == 0 }

// send accounts for a frame, and returns its grant.
func (c *credits) send() (grant int) {
	grant, c.owed = c.owed, 0
	c.granted += grant
	c.held--
	return grant
}

// receive accounts for a message from the peer.
func (c *credits) receive(grant int) error {
	if c.granted == 0 {
		return protocolError("it used %d credits and had %d", 1, 0)
	}
	c.granted--
	if c.held += grant; c.held > resume.MaxDepth {
		return protocolError("%d credits are more than %d", uint64(c.held), resume.MaxDepth)
	}
	return nil
}

// spare returns how many credits this side can give up, and still have one for data and one for a grant.
func (c *credits) spare() int { return max(0, c.held-(link.MinCredits-1)) }

// recall marks the spare credits to be given up. A posted receive cannot be withdrawn, so each credit is given up by
// sending an empty message.
func (c *credits) recall() { c.surplus = c.spare() }

// discard reports whether an empty message is due for a recalled credit, and if so spends that credit.
func (c *credits) discard() bool {
	if c.surplus = min(c.surplus, c.spare()); c.surplus == 0 {
		return false
	}
	c.surplus--
	c.held--
	return true
}
