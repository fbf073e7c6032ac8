//go:build unported

package rpc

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

type liveWire struct{ rpcwire.CallWire }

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

func (liveWire) Connected() bool { return true }

func (*idleWire) PumpLocked() {}

func (*idleWire) SpareCreditsLocked() int { return 1 }

func (*idleWire) Wait(s *link.Signal, cancel <-chan struct{}) { s.Wait(nil, cancel) }
