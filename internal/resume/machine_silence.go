package resume

import "time"

// A link that owes an answer and is silent is a suspect. It is left only once another link, the witness,
// has answered twice while the suspect has not: a peer that is paused or overloaded is silent on both.
// A sibling's answer on another path counts as the first of those, with no wait after it.

const (
	// A link is pinged after a silence of half its patience, and is a suspect if the answer takes all of it.
	// A standby makes a false alarm cheap.
	patienceWithSpares = 4 * time.Millisecond
	patienceAlone      = 50 * time.Millisecond
	patientTrips       = 4
	// Once a witness has shown that the peer is awake, the suspect's answer has only the way back to make.
	lastTrips = 2
	// bulkBytes can take longer to cross a slow path than any patience. So patience doubles, up to
	// maxHasty times, while young links are left with that much on them.
	bulkBytes = 64 << 10
	maxHasty  = 10
	// witnessLimit is how long a witness may take before it counts as silent itself.
	witnessLimit = time.Second
	// A suspect waits this many times its patience for the verdict on an earlier one; see [suspicion].
	verdictPatience = 8
)

// A trial is the test of one suspect.
type trial struct {
	suspect, witness attempt
	askedAt          time.Time     // zero unless the witness owes an answer
	prompt           time.Duration // the most that its next answer may take; 0 before the first
}

func (m *machine) patience() time.Duration { return m.patienceFor(patientTrips) }

// patienceFor returns a wait that spans a number of round trips at least.
func (m *machine) patienceFor(trips time.Duration) time.Duration {
	d := m.dialing
	if d == nil {
		return patienceWithSpares
	}
	least := patienceAlone
	if m.keepsStandby() || d.hand.hasSiblings() {
		least = patienceWithSpares
	}
	return max(least, trips*d.home.roundTrip) << d.hasty
}

// watchLink has the active link watched for silence, if that could lead anywhere.
func (m *machine) watchLink() {
	watch := m.standby() != nil
	if d := m.dialing; d != nil {
		watch = !d.home.foreign && (d.standby || d.hand.hasSiblings() || len(d.usablePaths()) > 1)
	}
	var patience time.Duration
	if watch {
		patience = m.patience()
	}
	if l := m.active(); l.patience != patience {
		l.patience = patience
		m.do(action{kind: doWatch, attempt: l.id, after: patience})
	}
}

// onNews takes evSilent, evHeard, evConvicted, evUntried and evAlarm.
func (m *machine) onNews(l *linkRecord) {
	d, ev := m.dialing, m.event
	switch {
	case m.state != up, d == nil && l.state == linkStandby:
	case d == nil:
		l.silent = ev.kind == evSilent
		m.review()
	case ev.kind == evAlarm:
		m.do(action{kind: doDoubt, attempt: m.active().id})
	case ev.kind == evSilent:
		if ev.company && m.suspect() == nil {
			m.setTimer(timerVerdict, verdictPatience*m.patience())
		}
		l.silent, l.bulk = true, ev.bytes >= bulkBytes
		d.spareSteps, d.vouched = 0, path{}
		m.askSiblings(l.path)
		m.review()
	case ev.kind == evConvicted:
		if l.state == linkActive && l.silent {
			m.leave(l)
		}
	case ev.kind == evUntried:
		m.stopTimer(timerVerdict)
		m.review()
	case l.id == d.trial.witness && !d.trial.askedAt.IsZero():
		m.onWitnessHeard()
	case l.id == d.returned && l == m.preferredStandby():
		m.commit(l)
	default:
		l.silent = false
		m.review()
	}
}

func (m *machine) askSiblings(doubtful path) {
	if d := m.dialing; d.hand.hasSiblings() && !d.home.foreign {
		m.do(action{kind: doAskSiblings, path: doubtful})
	}
}

// onVouched turns at once to a path that works, if the session's own is silent or has yet to take a new link.
func (m *machine) onVouched(p path) {
	d, suspect := m.dialing, m.suspect()
	switch {
	case suspect != nil && suspect.path != p:
		d.vouched, d.trial = p, trial{}
		m.review()
	case m.state != absent:
		return
	}
	answered := m.findLink(func(l *linkRecord) bool { return l.inHandshake() && l.state != linkConnecting }) != nil
	if !answered && d.round.advance(p) {
		m.dialNext()
	}
}

func (m *machine) suspect() *linkRecord {
	return m.findLink(func(l *linkRecord) bool { return l.state == linkActive && l.silent })
}

// triable returns a suspect, unless the session waits for the verdict on another's.
func (m *machine) triable() *linkRecord {
	if m.timers[timerVerdict] != 0 {
		return nil
	}
	return m.suspect()
}

func (m *machine) witness() *linkRecord {
	return m.findLink(func(l *linkRecord) bool { return l.placed() && !l.silent })
}

// tendTrial ends a trial that has lost its suspect or its witness, and starts one that is due.
func (m *machine) tendTrial() {
	t := &m.dialing.trial
	suspect, witness := m.link(t.suspect), m.link(t.witness)
	if suspect != nil && suspect.placed() && suspect.silent && witness != nil && witness.placed() && !witness.silent {
		return
	}
	*t = trial{}
	m.stopTimer(timerTrial)
	if m.suspect() == nil {
		m.stopTimer(timerVerdict)
	}
	suspect, witness = m.triable(), m.witness()
	if suspect != nil && witness != nil {
		t.suspect, t.witness = suspect.id, witness.id
		if m.dialing.vouched != (path{}) {
			t.prompt = m.patienceFor(lastTrips)
		}
		m.askWitness()
	}
}

func (m *machine) askWitness() {
	t := &m.dialing.trial
	t.askedAt = m.event.now
	m.do(action{kind: doPing, attempt: t.witness})
	m.setTimer(timerTrial, witnessLimit+t.prompt)
}

func (m *machine) onTrialTimer() {
	t := &m.dialing.trial
	if t.askedAt.IsZero() {
		m.askWitness()
		return
	}
	m.link(t.witness).silent = true
	m.review()
}

// onWitnessHeard convicts the suspect if this answer was prompt, and not the first. A slow answer shows a
// slow peer, which is given as long again to answer on the suspect, before the witness is asked once more.
func (m *machine) onWitnessHeard() {
	t := &m.dialing.trial
	took := m.event.now.Sub(t.askedAt)
	t.askedAt = time.Time{}
	if t.prompt == 0 || took > t.prompt {
		least := m.patienceFor(lastTrips)
		t.prompt = max(least, min(2*took, witnessLimit))
		m.setTimer(timerTrial, max(least, min(took, witnessLimit)))
		return
	}
	suspect := m.link(t.suspect)
	if suspect.path != m.link(t.witness).path { // else only the link is at fault
		m.do(action{kind: doConvict, attempt: suspect.id})
	}
	m.leave(suspect)
}

// leave gives up a link that has been convicted.
func (m *machine) leave(suspect *linkRecord) {
	d := m.dialing
	if suspect.bulk && m.event.now.Sub(suspect.since) < 16*m.patience() {
		d.hasty = min(d.hasty+1, maxHasty)
	} else {
		d.hasty = 0
	}
	m.lose(suspect, errPathSilent)
}
