package rpc

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcrdma"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func linksOf(d *dispatcher) (links []*link.Link) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.lanes {
		links = append(links, l.wire.(*rpcrdma.ClientChannel).Link())
	}
	return links
}

func awaitLinks(t *testing.T, d *dispatcher, n int) {
	t.Helper()
	eventually(t, "all links are up", func() bool { return len(linksOf(d)) == n })
}

// failOne fails one of the links that d has now, if it has any.
func failOne(d *dispatcher, random *rand.Rand) {
	if links := linksOf(d); len(links) > 0 {
		links[random.IntN(len(links))].Fail(verbstest.ErrInjected)
	}
}

// linkStorm makes calls and callbacks of all sizes, some of them cut short, until harm has been done so many times.
func linkStorm(t *testing.T, r *rig, c *Client, peer *Peer, times int, harm func(progress func())) {
	var next atomic.Uint32
	var stop atomic.Bool
	var callers sync.WaitGroup
	for _, to := range []doer{c, c, c, c, c, c, peer, peer} {
		callers.Go(func() {
			for !stop.Load() {
				id, limit := next.Inc(), patience
				if id%7 == 0 {
					limit = time.Duration(id%100) * 20 * time.Microsecond
				}
				ctx, cancel := context.WithTimeout(context.Background(), limit)
				err := count(ctx, to, id, []int{0, 100, 5000, 20000, 40000}[id%5])
				cancel()
				if limit == patience || !errors.Is(err, context.DeadlineExceeded) {
					assert.NoError(t, err)
					assert.Equal(t, 1, r.ran(id))
				}
			}
		})
	}
	func() {
		defer callers.Wait()
		defer stop.Store(true)
		for range times {
			harm(func() {
				goal := next.Load() + 16
				eventually(t, "calls go on", func() bool { return next.Load() >= goal })
			})
		}
	}()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	for id := range next.Load() {
		require.LessOrEqual(t, r.ran(id+1), 1)
	}
}

func TestLinksFailOneByOne(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	all := devices()
	if !onRDMA() {
		all = append(all, srqDevice())
	}
	each(t, all, func(t *testing.T, r *rig) {
		c, peer := r.startWithCallbacks(Config{Links: 3, Credits: 8})
		linkStorm(t, r, c, peer, scaled(12, 2), func(progress func()) {
			awaitLinks(t, &c.calls, 3)
			progress()
			for range 1 + random.IntN(3) {
				failOne([]*dispatcher{&c.calls, peer.calls}[random.IntN(2)], random)
			}
			progress()
		})
	})
}

// The server hears nothing of a silent link's end, and gets what was on it after the resends.
func TestLinksFallSilent(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	each(t, cableDevices(), func(t *testing.T, r *rig) {
		c := r.startCabled(Config{Links: 2, Credits: 8})
		linkStorm(t, r, c.Client, c.peer, 2, func(progress func()) {
			eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
			progress()
			i := random.IntN(2)
			c.cables[i].Silence()
			defer c.cables[i].Mend()
			eventually(t, "the link is left", func() bool { return c.path(i).Active == 0 })
			progress()
		})
	})
}

func TestACallMovesToAnotherLinkWhileItRuns(t *testing.T) {
	r := newRig(t, tcpDevice)
	g := r.gate(echo)
	c := r.startCabled(Config{Links: 2})
	eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
	ctx, cancel := context.WithCancel(r.ctx())
	var calls []<-chan error
	var handlers []context.Context
	for range 4 {
		calls = append(calls, start(ctx, c.Client, &Call{Proc: procTest}))
		handlers = append(handlers, await(t, g.entered))
	}
	c.cables[0].Silence()
	eventually(t, "the link is left", func() bool {
		require.NoError(t, c.Do(ctx, &Call{Proc: procEcho})) // in case a false alarm has left nothing owed on it
		return c.path(0).Active == 0
	})
	cancel()
	for i, done := range calls {
		require.ErrorIs(t, await(t, done), context.Canceled)
		await(t, handlers[i].Done())
	}
	g.open()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	require.Empty(t, g.entered, "none ran again")
}

func TestACallThatBreaksEachOfSeveralLinks(t *testing.T) {
	softwareOnly(t)
	r := newRig(t, memDevice)
	r.listen(Config{})
	c := r.dial(Config{Links: 2})
	awaitLinks(t, &c.calls, 2)
	poisonLinks(r, false)
	require.ErrorIs(t, c.Do(r.ctx(), &Call{Proc: procEcho, Args: poison}), ErrBreaksLink)
	require.NoError(t, count(r.ctx(), c, 1, 0))
}

func TestLinksNeedAnXprtServerOnLinks(t *testing.T) {
	softwareOnly(t)
	each(t, streamWires(), func(t *testing.T, r *rig) {
		r.listen(Config{})
		require.NoError(t, count(r.ctx(), r.dial(Config{Links: 2}), 1, 0))
	})
	_, err := Dial(t.Context(), "mem://none", &Config{Links: 17})
	require.ErrorContains(t, err, "invalid Config.Links 17: use 1 to 16")
}

type liveWire struct{ rpcwire.CallWire }

func (liveWire) Connected() bool { return true }

func TestLanesAreLoadedByTheirPace(t *testing.T) {
	slow := &lane{wire: liveWire{}, pace: pace{busy: 4, moved: 1}}
	fast := &lane{wire: liveWire{}, pace: pace{busy: 1, moved: 1}}
	lanes := []*lane{slow, fast}
	require.Same(t, fast, bestLane(lanes, 0), "a lone caller gets the fastest")
	fast.pace.answeredAt = time.Second
	require.Same(t, slow, bestLane(lanes, time.Second), "and now and then another")
	for range 50 {
		bestLane(lanes, 0).pace.backlog++
	}
	require.Equal(t, []int{10, 40}, []int{slow.pace.backlog, fast.pace.backlog})
}

// An idleWire sends nothing by itself, and notes the links that it is to have retired.
type idleWire struct {
	liveWire
	retiring []rpcwire.LinkID
}

func (*idleWire) PumpLocked()             {}
func (*idleWire) SpareCreditsLocked() int { return 1 }

func (*idleWire) Wait(s *link.Signal, cancel <-chan struct{}) { s.Wait(nil, cancel) }

func (*idleWire) PrepareLocked(context.Context, *rpcwire.Call) (rpcwire.Loan, bool, error) {
	return rpcwire.NoLoan{}, true, nil
}

func (w *idleWire) NotifyLocked(n codec.Notice) {
	if n.Kind == codec.NoticeRetire {
		w.retiring = append(w.retiring, rpcwire.LinkID(n.XID))
	}
}

func TestAResendWaitsUntilItsLastLinkIsRetired(t *testing.T) {
	cfg, err := new(Config).resolve()
	require.NoError(t, err)
	var d dispatcher
	d.init(new(sync.Mutex), cfg, nil)
	lost, other, wire := d.newLane(1), d.newLane(2), new(idleWire)
	require.NoError(t, d.joinLocked(new(resume.Session), false, cfg.state()))
	d.attachLocked(lost, new(idleWire), false)
	done := async(func() error { return d.call(t.Context(), &Call{Proc: procEcho}, nil) })
	whenAsleep := func(f func()) {
		eventually(t, "the caller waits", func() bool {
			d.mu.Lock()
			defer d.mu.Unlock()
			return slices.ContainsFunc(d.slots, func(s callSlot) bool { return s.call != nil && s.call.caller == callerAsleep })
		})
		d.mu.Lock()
		defer d.mu.Unlock()
		f()
	}

	var xid uint32
	whenAsleep(func() {
		xid = lost.NextLocked().XID
		d.attachLocked(other, wire, true)
		lost.DetachedLocked(rpcwire.Dropped)
	})
	whenAsleep(func() {
		assert.Equal(t, []rpcwire.LinkID{lost.id}, wire.retiring)
		other.RetiredLocked(lost.id + 7)
	})
	whenAsleep(func() {
		assert.Nil(t, other.WaitingLocked(), "it was resent while the server could still read it on the lost link")
		other.RetiredLocked(lost.id)
	})
	whenAsleep(func() {
		call := other.NextLocked()
		require.NotNil(t, call)
		reply := codec.ReplyHeader{XID: xid}
		call.Answer = rpcwire.Answer{XID: call.XID, Message: reply.Append(nil)}
		other.AnsweredLocked(call, true)
	})
	require.NoError(t, await(t, done))
}

func TestARetirementMayOvertakeItsLink(t *testing.T) {
	p, retired := new(peer), false
	p.newInlet(1).NoticeLocked(codec.Notice{Kind: codec.NoticeRetire, XID: 3})
	p.newInlet(1).NoticeLocked(codec.Notice{Kind: codec.NoticeRetire, XID: 2})
	for _, id := range []rpcwire.LinkID{4, 3} {
		in := p.newInlet(id)
		in.retire = func() { retired = true }
		in.retireIfLeftLocked()
		require.Equal(t, id == 3, retired)
	}
}
