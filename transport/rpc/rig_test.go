package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/leak"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// waitLimit is how long a test waits for what must happen.
const waitLimit = time.Minute

const testProgram = 0x20000099

var (
	procEcho  = Proc{testProgram, 1, 1} // returns its arguments
	procBulk  = Proc{testProgram, 1, 2} // word, opaque: returns the opaque as bulk data between two copies of the word
	procFill  = Proc{testProgram, 1, 3} // n: returns pattern(n) as bulk data
	procCount = Proc{testProgram, 1, 4} // id, opaque: counts the run, and returns the id, the runs in all, and the opaque
	procTest  = Proc{testProgram, 1, 9} // the test's own
)

// A device is where a test runs.
type device struct {
	name string
	make func() verbs.Provider
	addr string
}

// Devices with these names carry calls in a way of their own.
const (
	overTLS  = "tls"    // by Config.TLS, on the device
	overSRQ  = "srq"    // the server shares its receives from the first link
	overTCP  = "stream" // by NewClient and NewServer, on loopback
	overConn = "conn"   // by NewClient and NewServer, on a transport.Conn on the device
)

var (
	streamDevice = device{overTCP, memDevice.make, "127.0.0.1:0"}
	memDevice    = device{"mem", func() verbs.Provider { return soft.NewMem(soft.Personality{}) }, "mem://rpc"}
	tcpDevice    = device{"tcp", func() verbs.Provider { return soft.NewTCP(soft.Personality{}) }, "tcp://127.0.0.1:0"}
)

func memWith(p soft.Personality) device {
	return device{"mem-" + p.Name, func() verbs.Provider { return soft.NewMem(p) }, memDevice.addr}
}

func tcpWith(p soft.Personality) device {
	return device{"tcp-" + p.Name, func() verbs.Provider { return soft.NewTCP(p) }, tcpDevice.addr}
}

// devices returns the real device if there is one to test, and else the software ones.
func devices() []device {
	if ip := os.Getenv("XPRT_TEST_RDMA"); ip != "" {
		return []device{{"rdma", ibv.Provider, "rdma://" + net.JoinHostPort(ip, "0")}}
	}
	return []device{memDevice, tcpDevice, memWith(soft.Personality{Name: "windowless", NoWindows: true, Pinned: true})}
}

// allDevices adds every personality.
func allDevices() []device {
	all := devices()
	if onRDMA() {
		return all
	}
	for _, p := range soft.Personalities()[1:] {
		all = append(all, memWith(p), tcpWith(p))
	}
	return all
}

// wires returns one device for each way in which calls can travel. A real one is slow, and the
// storms take it through the other ways.
func wires() []device {
	if onRDMA() {
		return devices()
	}
	return []device{memDevice, srqDevice(), tlsDevice(), connDevice(), streamDevice}
}

func streamWires() []device { return append(connWires(), streamDevice) }

// connWires returns the ways in which calls travel as frames on a transport.Conn.
func connWires() []device { return []device{tlsDevice(), connDevice()} }

func connDevice() device {
	d := devices()[0]
	d.name = overConn
	return d
}

func srqDevice() device {
	d := devices()[0]
	d.name = overSRQ
	return d
}

func tlsDevice() device {
	d := devices()[0]
	d.name = overTLS
	return d
}

func onRDMA() bool { return os.Getenv("XPRT_TEST_RDMA") != "" }

// scaled picks a size for the software devices or for the much slower Soft-RoCE.
func scaled(software, rdma int) int {
	if onRDMA() {
		return rdma
	}
	return software
}

func each(t *testing.T, all []device, test func(*testing.T, *rig)) {
	for _, d := range all {
		t.Run(d.name, func(t *testing.T) { test(t, newRig(t, d)) })
	}
}

// eachInVirtualTime is each for a test that mostly waits, or has short time limits.
func eachInVirtualTime(t *testing.T, all []device, test func(*testing.T, *rig)) {
	for _, d := range all {
		t.Run(d.name, func(t *testing.T) { inVirtualTime(t, d, test) })
	}
}

// inVirtualTime runs test on d. Only a device in memory allows virtual time, so any other runs in real time.
func inVirtualTime(t *testing.T, d device, test func(*testing.T, *rig)) {
	if d.addr != memDevice.addr {
		test(t, newRig(t, d))
		return
	}
	softwareOnly(t)
	testAuthority() // its certificate must be dated by the real clock
	inBubble(t, func(t *testing.T) {
		r := newRig(t, d)
		r.links.Polling = transport.PollEvents // a goroutine that spins would stop the clock
		test(t, r)
	})
}

// inBubble runs test in virtual time.
func inBubble(t *testing.T, test func(*testing.T)) {
	emptyPools()
	defer emptyPools()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for the last timers
		test(t)
	})
}

// A rig is an audited device with faults to inject, and a service. Whatever it starts is closed at
// the end of the test, which then fails if anything has leaked.
type rig struct {
	t       testing.TB
	name    string // of the device
	addr    string
	faults  *verbstest.Faults
	auditor *verbstest.Auditor
	links   transport.Config
	mux     Mux
	server  *Server // the latest
	servers []*Server

	total atomic.Uint32
	mu    sync.Mutex
	runs  map[uint32]int
}

func newRig(t testing.TB, d device) *rig {
	if d.name == overTCP || strings.HasPrefix(d.name, "mem") || strings.HasPrefix(d.name, "tcp") {
		softwareOnly(t)
	}
	return newRigWith(t, d, func(p verbs.Provider) *verbstest.Auditor { return verbstest.Audited(t, p) })
}

func newRigWith(t testing.TB, d device, audit func(verbs.Provider) *verbstest.Auditor) *rig {
	t.Cleanup(func() { requireNoLeak(t) })
	r := &rig{t: t, name: d.name, addr: d.addr, faults: verbstest.Inject(d.make()), runs: make(map[uint32]int)}
	t.Cleanup(r.requireBudgetsEmpty)
	r.auditor = audit(r.faults)
	r.links.Provider = r.auditor
	if d.name == overSRQ {
		r.links.Sharing = transport.ShareAlways
	}
	r.mux.Handle(procEcho, echo)
	r.mux.Handle(procBulk, func(_ context.Context, req *Request, reply *Reply) error {
		req.Release()
		data, _, err := Opaque(req.Args[4:])
		if err != nil {
			return err
		}
		_, _ = reply.Write(req.Args[:4])
		_ = reply.WriteData(data)
		_, err = reply.Write(req.Args[:4])
		return err
	})
	r.mux.Handle(procFill, func(_ context.Context, req *Request, reply *Reply) error {
		buf, err := reply.Alloc(int(word(req.Args, 0)))
		if err != nil {
			return err
		}
		req.Release()
		return reply.WriteData(append(buf[:0], pattern(len(buf))...))
	})
	r.mux.Handle(procCount, func(_ context.Context, req *Request, reply *Reply) error {
		req.Release()
		r.mu.Lock()
		r.runs[word(req.Args, 0)]++
		r.mu.Unlock()
		_, _ = reply.Write(words(word(req.Args, 0), r.total.Inc()))
		data, _, _ := Opaque(req.Args[4:])
		return reply.WriteData(data)
	})
	return r
}

// echo releases its memory, as the rig's other handlers do, so that memory which is reused too early shows.
func echo(_ context.Context, req *Request, reply *Reply) error {
	req.Release()
	_, err := reply.Write(req.Args)
	return err
}

func (r *rig) config(cfg Config) *Config {
	links := r.links
	cfg.Transport = &links
	if r.name == overTLS && cfg.TLS == nil {
		cfg.TLS = testAuthority().config("localhost")
	}
	return &cfg
}

// listen starts a server. A later one takes the same address.
func (r *rig) listen(cfg Config) *Server {
	r.t.Helper()
	s, err := r.tryListen(cfg)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = s.Close() })
	r.servers = append(r.servers, s)
	r.server, r.addr = s, s.URL()
	return s
}

func (r *rig) tryListen(cfg Config) (*Server, error) {
	if r.name == overConn {
		ln, err := transport.Listen(r.addr, &r.links)
		require.NoError(r.t, err)
		return NewServer(ln, &r.mux, r.config(cfg))
	}
	if r.name != overTCP {
		return Listen(r.addr, &r.mux, r.config(cfg))
	}
	ln, err := net.Listen("tcp", r.addr)
	require.NoError(r.t, err)
	return NewServer(ln, &r.mux, r.config(cfg))
}

func (r *rig) dial(cfg Config) *Client {
	r.t.Helper()
	c, err := r.tryDial(cfg)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (r *rig) tryDial(cfg Config) (*Client, error) {
	if r.name == overConn {
		conn, err := transport.Dial(r.ctx(), r.addr, &r.links)
		if err != nil {
			return nil, err
		}
		return NewClient(conn, r.config(cfg))
	}
	if r.name != overTCP {
		return Dial(r.ctx(), r.addr, r.config(cfg))
	}
	return NewClient(r.dialTCP(), r.config(cfg))
}

func (r *rig) dialTCP() net.Conn {
	conn, err := net.Dial("tcp", r.addr)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (r *rig) start() *Client {
	r.t.Helper()
	r.listen(Config{})
	return r.dial(Config{})
}

func (r *rig) ctx() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *rig) buffer(size int) []byte {
	b, err := NewBuffer(size)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, b.Close()) })
	return b.Bytes()
}

func (r *rig) ran(id uint32) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.runs[id]
}

// A doer is a Client, a Pool or a Peer.
type doer interface {
	Do(ctx context.Context, call *Call) error
}

// count makes a call to procCount with size bytes each way, and checks that the reply is its own.
func count(ctx context.Context, c doer, id uint32, size int) error {
	call := Call{Proc: procCount, Args: words(id), Data: seeded(id, size)}
	if _, callback := c.(*Peer); size > 0 && id%2 == 0 && !callback {
		call.Into = make([]byte, size)
	}
	if err := c.Do(ctx, &call); err != nil {
		return err
	}
	data := call.ResultData
	if call.Into == nil {
		data, _, _ = Opaque(call.Results[8:])
	}
	if word(call.Results, 0) != id || !bytes.Equal(data, call.Data) {
		return fmt.Errorf("call %d got the reply of call %d, or other data", id, word(call.Results, 0))
	}
	return nil
}

// A gate is procTest's handler: it reports each call and holds it until the gate opens.
type gate struct {
	entered chan context.Context
	open    func()
}

// gate registers a handler that ignores its context, and then does what next does.
func (r *rig) gate(next Handler) *gate {
	opened := make(chan struct{})
	g := &gate{entered: make(chan context.Context, 4096), open: sync.OnceFunc(func() { close(opened) })}
	r.t.Cleanup(g.open)
	r.mux.Handle(procTest, func(ctx context.Context, req *Request, reply *Reply) error {
		g.entered <- ctx
		<-opened
		return next(ctx, req, reply)
	})
	return g
}

// async runs f, and returns where its error will be.
func async(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func start(ctx context.Context, c *Client, call *Call) <-chan error {
	return async(func() error { return c.Do(ctx, call) })
}

func await[T any](t testing.TB, ch <-chan T) T {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(waitLimit):
		require.FailNow(t, "timed out", "%s", stacks())
		panic("unreachable")
	}
}

func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for end := time.Now().Add(waitLimit); !cond(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			require.FailNow(t, "never happened: "+what, "%s", stacks())
		}
	}
}

func stacks() string {
	for size := 16 << 10; ; size *= 8 {
		buf := make([]byte, size)
		if n := runtime.Stack(buf, true); n < size || size >= 1<<20 {
			return string(buf[:n])
		}
	}
}

func (r *rig) requireBudgetsEmpty() {
	for _, s := range r.servers {
		eventually(r.t, "all of MaxMemory is free", func() bool {
			stats := s.Stats()
			return stats.MemoryBytes == 0 && stats.Waiting == 0 || r.t.Failed()
		})
	}
}

func requireNoLeak(t testing.TB) {
	if t.Failed() {
		return
	}
	eventually(t, "all memory is deregistered", func() bool {
		return mem.Registered() == 0 && region.Snapshot() == region.Usage{}
	})
	eventually(t, "all blocks are unmapped", func() bool { return region.Mapped() == 0 })
	eventually(t, "all goroutines end", func() bool { return leak.Goroutines() == nil })
}

func words(ws ...uint32) (b []byte) {
	for _, w := range ws {
		b = binary.BigEndian.AppendUint32(b, w)
	}
	return b
}

func word(b []byte, i int) uint32 { return binary.BigEndian.Uint32(b[4*i:]) }

func opaque(b []byte) []byte { return codec.AppendOpaque(nil, b) }

func pattern(n int) []byte { return seeded(uint32(n), n) }

func seeded(seed uint32, n int) []byte {
	b := make([]byte, n)
	if n > 0 {
		_, _ = rand.NewChaCha8([32]byte(append(words(seed), make([]byte, 28)...))).Read(b)
	}
	return b
}

// requireSame is require.Equal without a dump of megabytes.
func requireSame(t testing.TB, want, got []byte, what ...any) {
	t.Helper()
	require.Equal(t, len(want), len(got), what...)
	require.True(t, bytes.Equal(want, got), what...)
}
