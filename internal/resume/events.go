package resume

import (
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// An attempt names one link, look-up or timer of a session. Whatever comes of it is reported under
// that name, so a result that nobody waits for any more is recognised. Zero names nothing.
type attempt uint64

// An event is an input of a [machine]. The comments on its fields name the kinds that set them.
type event struct {
	kind     eventKind
	attempt  attempt
	now      time.Time
	finished bool // the protocol needs nothing more from the peer

	err           error
	paths         []path  // resolved
	lookupErrs    []error // resolved
	path          path    // committed, joined
	peer          peerTraits
	generation    uint64        // committed, joined
	activity      link.Activity // failed
	timing        timing        // connected, attached
	timeout       time.Duration // silent: the time-out that has passed
	pathUnderTest bool          // silent: another session's link is being tested on its path
	report        report
	datagram      bool   // requested: see verbs.DeviceAttr.DatagramConnect
	port          uint16 // listenerClosed, listenerMoved: where the session can resume now; 0 for nowhere
}

// peerTraits are what the other side's hello says of it.
type peerTraits struct {
	foreign  bool // it sent none, so it knows no probe, commit or join, and cannot resume
	direct   bool // both sides see the same addresses, so a refusal comes from the peer's own host
	onTCP    bool // a listener serves TCP at its address
	instance uint16
}

type eventKind uint8

const (
	// From the user, the protocol or the listener. These name no attempt.
	evStart          eventKind = iota + 1 // the user dials
	evGiveUp                              // the context of that dial has ended
	evReconnect                           // the user asks for a new link
	evEnd                                 // the user or the protocol ends the session
	evListenerClosed                      // the listener has given up its address
	evListenerMoved                       // the dialer has been told so

	// A commit or a standby's join has arrived: on the standby, or on a new link that the listener named with
	// newAttempt.
	evCommitted
	evJoined

	// Results of an attempt.
	evTimer
	evResolved     // the addresses have been looked up
	evRequested    // the link is set up on this side, and its request is leaving
	evConnected    // the listener's hello has arrived
	evProven       // the probe has been answered
	evConfirmed    // the listener has accepted the commit
	evPeerFinished // the listener has answered it with its last state
	evRefused      // the listener has answered it with anything else
	evAttached     // the protocol has taken the link
	evSilent       // the active link has not answered a ping
	evHeard        // it has spoken again
	evReport       // the listener has answered a ping on the standby
	evPathFailed   // another session's test has shown that this silent link's path is at fault
	evAlarm        // the listener has sent an alarm on the standby
	evStopped      // the link has failed, and is still draining: link.Handler.Stopped
	evFailed       // the link has failed (link.Handler.Down), or could not be made
	evDrained      // nothing is left of the link
)

// An action is something that a [machine] wants done. Actions are done in order.
type action struct {
	kind    actionKind
	attempt attempt

	err        error
	path       path          // dial
	resume     bool          // dial, commit: the listener has confirmed the session before
	generation uint64        // commit, join
	early      bool          // commit, attach
	timer      timerKind     // setTimer, stopTimer
	after      time.Duration // setTimer; lookUp: its limit, or 0 for none; watch: the floor of the time-out, or 0
	shared     bool          // setTimer: the pause is shared in an outage; failPath: other sessions leave the path too
	double     bool          // failPath: bulk data gets twice the time on that path from now on
	change     ChangeKind    // announce
	port       uint16        // tellPort
}

type actionKind uint8

const (
	// The result of these may be known at once, so each is the last of its step.
	doLookUp actionKind = iota + 1 // gives evResolved
	doAttach                       // gives evAttached or evEnd; if early, only the latter
	doFinish                       // hands the protocol the listener's last state; gives evEnd

	doDial // gives evDrained in the end, whatever else it gives
	doProbe
	doCommit
	doJoin        // as the standby
	doStandBy     // the link carries heartbeats from now on
	doWatch       // for silence
	doForcePing   // on the active link, even if nothing is owed
	doPing        // gives evReport if the peer answers; on a listener's standby it is an alarm
	doFailPath    // after a silent link's test; may give evPathFailed to other sessions
	doConfirm     // answers a commit with "accepted"
	doRefuseStale // answers it with "stale"
	doTellPort    // has the protocol tell the dialer where to resume
	doDetach      // closes the protocol's channel on the link
	doDrop        // fails the link, or stops connecting it
	doSetTimer
	doStopTimer
	doAnnounce
	doEnd     // tells the protocol
	doRelease // frees the session's resources; the very last action
)

// A session has at most one timer of each kind.
type timerKind uint8

const (
	timerPause     timerKind = iota // before the next round of dials; shortened at random
	timerHeadStart                  // before the next dial of a round, or the next repeat
	timerResume                     // the resume window
	timerGrace                      // how long refused dials are tolerated
	timerTest                       // before the next step of a silent link's test
	timerOtherTest                  // how long a silent link waits for another session's test
	timerFailback                   // before the failback to a preferred path
	timerKinds
)
