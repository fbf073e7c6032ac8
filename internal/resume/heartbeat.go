package resume

import (
	"github.com/goxprt/xprt/codec"
)

// beats is the state of the heartbeats on a standby link, which has no channel and no credits. So few are in flight
// that they always find a receive; see [Peer.Left]. The session's lock guards it.
type beats struct {
	standing bool // the link is the standby
	awaited  bool // an answer is owed: a pong to a dialer, or an ack of its alarm to a listener
	ackDue   bool // on a dialer
	pongDue  bool // on a listener
}

// beatLocked asks the peer of a standby link to speak.
func (s *Session) beatLocked(c *candidate) {
	if !c.beats.standing || c.beats.awaited {
		return
	}
	beat := codec.BeatPing
	switch {
	case s.server != nil:
		beat = codec.BeatAlarm
	case c.beats.ackDue:
		beat = codec.BeatAck
	}
	c.beats.awaited, c.beats.ackDue = true, false
	c.link.SendHandshake(codec.Beat{Kind: beat}.Append(nil))
}

func (s *Session) takeBeatLocked(c *candidate, beat codec.Beat) {
	switch dialer := s.dialer != nil; {
	case dialer && beat.Kind == codec.BeatPong:
		c.beats.awaited = false
		if c.beats.ackDue {
			s.beatLocked(c)
		}
		r := s.reportLocked()
		r.out.arrived, r.in.pending = beat.Arrived, uint64(beat.Pending)
		s.stepLocked(event{kind: evReport, attempt: c.id, report: r})
	case dialer && beat.Kind == codec.BeatAlarm:
		c.beats.ackDue = true
		s.beatLocked(c)
		s.stepLocked(event{kind: evAlarm, attempt: c.id})
	case !dialer && (beat.Kind == codec.BeatPing || beat.Kind == codec.BeatAck) && !c.beats.pongDue:
		c.beats.awaited = c.beats.awaited && beat.Kind != codec.BeatAck
		c.beats.pongDue = true
		go s.afterCatchingUp(s.activeLocked(), c, s.pongLocked)
	default:
		c.link.Fail(errOutOfTurn)
	}
}

func (s *Session) pongLocked(c *candidate) {
	c.beats.pongDue = false
	if c.beats.standing {
		r := s.reportLocked()
		c.link.SendHandshake(codec.Beat{Kind: codec.BeatPong, Arrived: r.in.arrived, Pending: uint32(r.out.pending)}.Append(nil))
	}
}

// reportLocked returns what this end knows of the active link.
func (s *Session) reportLocked() (r report) {
	c := s.activeLocked()
	if c == nil {
		return r
	}
	_, pending := c.opened.Owed()
	_, r.in.arrived = c.opened.Traffic()
	r.out.pending = uint64(pending)
	if s.dialer != nil {
		r.sharers = s.dialer.dest.silentBeside(c)
	}
	return r
}

// afterCatchingUp sends on c once all that has arrived on the active link, if there is one, is handled. Otherwise an
// active link whose poller or sender only lacks a processor would be overtaken by c, and pass for silent.
func (s *Session) afterCatchingUp(active, c *candidate, speakLocked func(*candidate)) {
	if active != nil {
		active.link.CatchUp()
	}
	s.mu.Lock()
	speakLocked(c)
	s.mu.Unlock()
	c.link.Arm()
}
