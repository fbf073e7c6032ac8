package transport

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/link"
)

// A creditEnd is one end of a link with nothing but the credit rule.
type creditEnd struct {
	credits
	peer     *creditEnd
	inbox    []creditMessage
	receives int // posted, or filled by the inbox
	share    int // what receives moves towards
	wishes   []creditMessage
}

type creditMessage struct {
	grant  int
	recall bool
}

func (e *creditEnd) post(m creditMessage) (backed bool) {
	e.peer.inbox = append(e.peer.inbox, m)
	return len(e.peer.inbox) <= e.peer.receives
}

// sendOne sends a message if one is due and allowed.
func (e *creditEnd) sendOne() (sent, backed bool) {
	var m creditMessage
	switch {
	case (len(e.wishes) > 0 || e.grantDue()) && e.canSend():
		if len(e.wishes) > 0 {
			m, e.wishes = e.wishes[0], e.wishes[1:]
		}
		m.grant = e.send()
	case !e.discard():
		return false, true
	}
	return true, e.post(m)
}

// poll takes n messages, and then fits the receives to the share, as far as no credit relies on them.
func (e *creditEnd) poll(n int) error {
	for _, m := range e.inbox[:n] {
		if err := e.receive(m.grant); err != nil {
			return err
		}
		if m.recall {
			e.recall()
		}
	}
	e.inbox = e.inbox[n:]
	e.receives = max(e.share, e.granted)
	e.setPosted(e.receives)
	return nil
}

// Whatever the order of sends, polls, recalls and changes of share, every message finds a receive and no credit is
// lost. Then all that is waiting gets through, and the link falls silent.
func TestTheCreditRuleInEveryOrder(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		check := func(ok bool, what string) {
			if !ok {
				require.FailNow(t, what, "seed %d", seed)
			}
		}
		share := func() int { return link.MinCredits + random.IntN(1<<random.IntN(6)) }
		a, b := &creditEnd{share: share()}, &creditEnd{share: share()}
		ends := [2]*creditEnd{a, b}
		for i, e := range ends {
			e.peer, e.receives = ends[1-i], e.share
			e.credits = credits{held: e.peer.share, granted: e.share}
		}
		for range random.IntN(400) {
			switch e, n := ends[random.IntN(2)], random.IntN(20); {
			case n == 0:
				e.share = share()
			case n < 6:
				e.wishes = append(e.wishes, creditMessage{recall: n == 1})
			case n < 10:
				check(e.poll(random.IntN(len(e.inbox)+1)) == nil, "an honest peer was refused")
			default:
				_, backed := e.sendOne()
				check(backed, "a message found no receive")
			}
			for _, e := range ends {
				accounted := e.peer.held + len(e.inbox)
				for _, m := range e.peer.inbox {
					accounted += m.grant
				}
				check(accounted == e.granted, "the two ends count differently")
				check(!e.exhausted(), "both ends ran dry")
			}
		}
		for round, busy := 0, true; busy; round++ {
			check(round < 10_000, "grants answer each other for ever")
			busy = false
			for _, e := range ends {
				busy = busy || len(e.inbox) > 0
				check(e.poll(len(e.inbox)) == nil, "an honest peer was refused")
				sent, backed := e.sendOne()
				check(backed, "a message found no receive")
				busy = busy || sent
			}
		}
		check(len(a.wishes)+len(b.wishes) == 0 && a.canSend() && b.canSend(), "an end cannot send")
	}
}
