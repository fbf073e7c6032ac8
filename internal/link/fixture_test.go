package link

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

const (
	waitLimit = time.Minute
	depth     = 8
	batch     = 2
)

var (
	errTest = errors.New("ended by the test")
	params  = verbs.ConnParams{Retries: 7, RNRRetries: 7}
)

// testConfig has keepalives off, so that nothing hides a lost wake-up.
func testConfig(sharing Sharing) Config {
	shape := Shape{RecvDepth: depth, RecvSize: sharedSize, RecvBatch: batch, SendDepth: depth, SmallSendSize: 64}
	return Config{Shape: shape, LowMemory: shape, Sharing: sharing, Polling: PollEvents, DrainTimeout: 10 * time.Second}
}

// A fixture runs real links on Inject(Audit(valve(device))). The injector's hook stops a call before
// the auditor sees it, and the valve delays a completion before the auditor does.
type fixture struct {
	*testing.T
	device verbs.Provider
	addr   string
	valve  *valve
	audit  *verbstest.Auditor
	faults *verbstest.Faults
	near   *Resources // of the links under test, which dial
	far    *Resources // of their peers
	ln     verbs.Listener

	mu    sync.Mutex
	traps []*trap
	peers []*peer
}

// bubble runs a test in virtual time. There synctest.Wait returns once every goroutine has gone
// as far as it can, which is what makes an interleaving certain.
func bubble(t *testing.T, p soft.Personality, cfg Config, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) { test(newFixture(t, soft.NewMem(p), "bed", cfg)) })
}

func newFixture(t *testing.T, device verbs.Provider, addr string, cfg Config) *fixture {
	b := &fixture{T: t, device: device, addr: addr, valve: &valve{Provider: device}, near: NewResources(cfg)}
	cfg.Sharing = ShareNever
	b.far = NewResources(cfg)
	b.audit = verbstest.Audited(t, b.valve)
	b.faults = verbstest.Inject(b.audit)
	b.faults.SetHook(b.hook)
	var err error
	b.ln, err = b.faults.Listen(addr, verbs.ListenOptions{})
	require.NoError(t, err)
	t.Cleanup(func() {
		b.valve.open()
		b.mu.Lock()
		for _, tr := range b.traps {
			tr.release()
		}
		b.mu.Unlock()
		for _, p := range b.peers {
			p.Fail(errTest)
		}
		for _, p := range b.peers {
			b.await(p.down, "Down")
			b.await(p.Done(), "the drain")
		}
		b.near.Release()
		b.far.Release()
		assert.NoError(t, b.ln.Close())
		assert.NoError(t, b.audit.Err())
	})
	return b
}

func (b *fixture) await(ch <-chan struct{}, what string) {
	b.Helper()
	select {
	case <-ch:
	case <-time.After(waitLimit):
		b.Fatalf("gave up waiting for %s", what)
	}
}

// until is for conditions that nothing announces.
func (b *fixture) until(what string, done func() bool) {
	b.Helper()
	for deadline := time.Now().Add(waitLimit); !done(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			b.Fatalf("gave up waiting for %s", what)
		}
	}
}

// A trap acts on the verbs calls that match, until it is released.
type trap struct {
	match    func(verbstest.Call) bool
	act      func() error
	reached  chan struct{}
	released chan struct{}
	reach    func()
	release  func()
}

func (b *fixture) on(match func(verbstest.Call) bool, act func(*trap) error) *trap {
	tr := &trap{match: match, reached: make(chan struct{}), released: make(chan struct{})}
	tr.act = func() error { return act(tr) }
	tr.reach = sync.OnceFunc(func() { close(tr.reached) })
	tr.release = sync.OnceFunc(func() { close(tr.released) })
	b.mu.Lock()
	defer b.mu.Unlock()
	b.traps = append(b.traps, tr)
	return tr
}

// park stops matching calls just before they reach the device.
func (b *fixture) park(match func(verbstest.Call) bool) *trap {
	return b.on(match, func(tr *trap) error { <-tr.released; return nil })
}

// before runs f just before the next matching call.
func (b *fixture) before(match func(verbstest.Call) bool, f func()) {
	b.on(match, func(tr *trap) error { tr.release(); f(); return nil })
}

func (b *fixture) hook(c verbstest.Call) error {
	b.mu.Lock()
	b.traps = slices.DeleteFunc(b.traps, func(tr *trap) bool { return isClosed(tr.released) })
	i := slices.IndexFunc(b.traps, func(tr *trap) bool { return tr.match(c) })
	if i < 0 {
		b.mu.Unlock()
		return nil
	}
	tr := b.traps[i]
	b.mu.Unlock()
	tr.reach()
	return tr.act()
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

func anyCall(name string) func(verbstest.Call) bool {
	return func(c verbstest.Call) bool { return c.Name == name }
}

// A peer is a link with a handler that records what happens.
type peer struct {
	*Link
	creditor
	b      *fixture
	signal Signal
	down   chan struct{}
	probes atomic.Int32
	polls  atomic.Int32

	inError     atomic.Bool
	whenStopped func()
	afterClose  func() // runs when the QP has just been destroyed

	sending sync.Mutex
	mu      sync.Mutex
	msgs    []string
	filled  map[*byte]bool // that held a message
	took    time.Duration
	result  error
}

func (p *peer) Receive(msg []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.msgs, p.filled[&msg[:1][0]] = append(p.msgs, string(msg)), true
	p.signal.Notify()
}

func (p *peer) Polled() { p.polls.Inc() }
func (p *peer) Down()   { close(p.down) }

func (p *peer) Tick(probe bool) {
	if probe {
		p.probes.Inc()
	}
}

func (p *peer) Stopped() {
	if p.whenStopped != nil {
		p.whenStopped()
	}
}

func (p *peer) Drained(took time.Duration, err error) { p.took, p.result = took, err }

func (p *peer) received() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.msgs)
}

func (p *peer) count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.msgs)
}

// call matches the calls of one name on p's QP.
func (p *peer) call(name string) func(verbstest.Call) bool {
	return func(c verbstest.Call) bool { return c.Name == name && c.QP == p.num }
}

func (p *peer) refill(c verbstest.Call) bool { return p.call("QP.PostRecv")(c) && !c.Recvs[0].Sentinel }

// trySend posts as many of msgs as the ring takes, in one batch.
func (p *peer) trySend(msgs ...string) (n int) {
	p.sending.Lock()
	defer p.sending.Unlock()
	ring := p.beginBatch()
	if ring == nil {
		return 0
	}
	defer p.postBatch()
	for ; n < len(msgs) && ring.Room() > 0; n++ {
		ring.Send(copy(ring.Stage(len(msgs[n])), msgs[n]), nil)
	}
	return n
}

func (p *peer) send(msgs ...string) {
	p.b.Helper()
	assert.Equal(p.b, len(msgs), p.trySend(msgs...), "sends posted; the link's error is %v", p.Err())
}

// tell sends msg once the ring has room, and waits until to has it.
func (p *peer) tell(to *peer, msg string) {
	p.b.Helper()
	n := to.count()
	p.b.until("room to send", func() bool { return p.trySend(msg) == 1 })
	limit, cancel := context.WithTimeout(context.Background(), waitLimit)
	defer cancel()
	for to.signal.Reset(); to.count() == n; to.signal.Reset() {
		if !to.signal.Wait(to.Link, limit) {
			p.b.Fatalf("%q did not arrive; the links' errors are %v and %v", msg, p.Err(), to.Err())
		}
	}
}

// finish fails the link and returns the outcome of its drain.
func (p *peer) finish() (time.Duration, error) {
	p.b.Helper()
	p.Fail(errTest)
	p.b.await(p.Done(), "the drain")
	return p.took, p.result
}

// drained ends the link, whose drain must succeed with every work request completed.
func (p *peer) drained() time.Duration {
	p.b.Helper()
	took, err := p.finish()
	require.NoError(p.b, err)
	require.NoError(p.b, p.b.audit.Err())
	require.Zero(p.b, p.b.audit.Stats().Reclaimed, "the QP was destroyed with work requests outstanding")
	return took
}

// requireSentinels checks that the last completion of each of p's queues was its sentinel.
func (p *peer) requireSentinels() {
	p.b.Helper()
	var lastSend, lastRecv epoch.Kind
	for _, wc := range p.b.valve.shownOf(p.num) {
		if kind, _, _ := epoch.Split(wc.ID); isSend(wc) {
			lastSend = kind
		} else {
			lastRecv = kind
		}
	}
	require.Equal(p.b, epoch.SendSentinel, lastSend, "the send queue did not end with its sentinel")
	if !p.Shared() {
		require.Equal(p.b, epoch.RecvSentinel, lastRecv, "the receive queue did not end with its sentinel")
	}
}

func isSend(wc verbs.WC) bool {
	kind, _, _ := epoch.Split(wc.ID)
	return kind == epoch.Send || kind == epoch.SendSentinel
}

// open makes a link that is not connected yet. A set's links start on one CQ, whatever the number
// of processors, and all have the role that may share an SRQ.
func (b *fixture) open(set *Resources, ep verbs.Endpoint) *peer {
	b.Helper()
	d, err := set.domain(ep.Device())
	require.NoError(b, err)
	defer d.Release()
	if d.epochs.Load() == 0 {
		d.procs = 1
	}
	p := &peer{b: b, down: make(chan struct{}), filled: map[*byte]bool{}}
	p.Link, err = set.Open(b.Context(), watchedEndpoint{ep, p}, Accepted, p)
	require.NoError(b, err)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.peers = append(b.peers, p)
	return p
}

func (b *fixture) resolve(p verbs.Provider, addr string) verbs.Endpoint {
	b.Helper()
	ep, err := p.Resolve(b.Context(), addr, verbs.PathOptions{})
	require.NoError(b, err)
	return ep
}

func (b *fixture) dial() *peer { return b.open(b.near, b.resolve(b.faults, b.ln.Addr().String())) }

// start connects p in the background, and returns a function that waits for that.
func (p *peer) start() (wait func()) {
	done := make(chan error, 1)
	go func() {
		_, err := p.Connect(context.Background(), params)
		done <- err
	}()
	return func() { require.NoError(p.b, <-done) }
}

// accept completes p's connection to a new link of set, and lets that link speak.
func (b *fixture) accept(p *peer, set *Resources) *peer {
	b.Helper()
	connected := p.start()
	ep, _, err := b.ln.Next()
	require.NoError(b, err)
	far := b.open(set, ep)
	require.NoError(b, far.Accept(params))
	connected()
	p.tell(far, "hello")
	return far
}

func (b *fixture) connect() (near, far *peer) {
	b.Helper()
	near = b.dial()
	return near, b.accept(near, b.far)
}

// stalled returns a link with both queues full, and the bare QP of its peer, which has no receives.
func (b *fixture) stalled() (*peer, verbs.QP) {
	b.Helper()
	ln, err := b.device.Listen(b.addr+"-deaf", verbs.ListenOptions{})
	require.NoError(b, err)
	defer ln.Close()
	p := b.open(b.near, b.resolve(b.faults, ln.Addr().String()))
	connected := p.start()
	ep, _, err := ln.Next()
	require.NoError(b, err)
	pd, err := ep.Device().AllocPD()
	require.NoError(b, err)
	cq, err := ep.Device().CreateCQ(256)
	require.NoError(b, err)
	qp, err := ep.CreateQP(pd, verbs.QPConfig{CQ: cq, SendDepth: 255, RecvDepth: 1})
	require.NoError(b, err)
	require.NoError(b, ep.Accept(params))
	b.Cleanup(func() { assert.NoError(b, errors.Join(qp.Close(), ep.Close(), cq.Close(), pd.Close())) })
	connected()
	p.send(make([]string, depth)...)
	return p, qp
}
