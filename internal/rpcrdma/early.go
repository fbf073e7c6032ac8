package rpcrdma

// A client that resumes sends calls right behind its commit. The handshake's last messages then still
// hold receives, on both sides:
//
//   - At the server, the commit and a standby's ping. They take the place of the two control messages,
//     so the client sends none until it is confirmed. On an SRQ that leaves one receive, for a call.
//   - At the client, the confirmation and a standby's pong and alarm. The first takes the place of the
//     acknowledgement, and the client keeps earlyReserve credits unused for the others.
const earlyReserve = 2

// A commitState says what a client has heard of its link's commit.
type commitState uint8

const (
	confirmed commitState = iota
	unconfirmed
	refused
)

// SendEarlyLocked holds a new channel to what may precede the confirmation.
func (ch *ClientChannel) SendEarlyLocked() {
	ch.commit = unconfirmed
	ch.credits -= earlyReserve
}

// Confirmed implements [resume.Channel].
func (ch *ClientChannel) Confirmed(state []byte) error {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.commit = confirmed
	ch.credits += earlyReserve
	ch.link.RequestTick() // none has reached the channel so far
	return ch.client.ConfirmedLocked(state)
}

// Refused implements [resume.Refusable].
func (ch *ClientChannel) Refused() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.commit = refused
}

// Confirmed implements [resume.Channel]. A server has nothing to wait for.
func (*ServerChannel) Confirmed([]byte) error { return nil }

func (d *duplex) Confirmed(state []byte) error { return d.forward.Confirmed(state) }

func (d *duplex) Refused() { d.calls.Refused() }
