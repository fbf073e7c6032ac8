package soft_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// Over TCP the server of each benchmark is a second process: this program, with serveEnv set.
const serveEnv = "XPRT_SOFT_SERVE"

const (
	small  = 64
	large  = 64 << 10
	window = 32 // messages in flight; the bulk server answers each half of it
)

func TestMain(m *testing.M) {
	kind, job, _ := strings.Cut(os.Getenv(serveEnv), " ")
	if kind == "" {
		os.Exit(m.Run())
	}
	if kind == "net" {
		l := must(net.Listen("tcp", loopback))
		fmt.Println(l.Addr())
		go serveNet(l, job)
	} else {
		l := must(benchProviders[kind].Listen(loopback, verbs.ListenOptions{}))
		fmt.Println(l.Addr())
		go serveVerbs(l, job)
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
}

var benchProviders = map[string]verbs.Provider{
	"mem": soft.Mem(), "tcp": soft.TCP(), "portable": soft.NewPortableTCP(soft.Personality{}),
}

// startServer returns the address of a server for the job: "spin" or "park" to echo, and
// "bulk-spin" or "bulk-park" to discard.
func startServer(b *testing.B, kind, job string) string {
	if kind == "mem" {
		l, done := must(soft.Mem().Listen("", verbs.ListenOptions{})), make(chan struct{})
		go func() { serveVerbs(l, job); close(done) }()
		b.Cleanup(func() { _ = l.Close(); <-done })
		return l.Addr().String()
	}
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), serveEnv+"="+kind+" "+job), os.Stderr
	stdin, stdout := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	require.NoError(b, cmd.Start())
	b.Cleanup(func() {
		_ = stdin.Close()
		require.NoError(b, cmd.Wait())
	})
	return strings.TrimSpace(must(bufio.NewReader(stdout).ReadString('\n')))
}

func serveNet(l net.Listener, job string) {
	buf := make([]byte, large)
	for {
		c := must(l.Accept())
		if strings.HasPrefix(job, "bulk") {
			_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{c}, buf)
		}
		for {
			n, err := c.Read(buf)
			if err != nil {
				break
			}
			must(c.Write(buf[:n]))
		}
		_ = c.Close()
	}
}

// A station uses the device as a transport does: it keeps its CQ and memory from link to link,
// reposts receives in batches, signals few sends, and spins for a while before it parks.
type station struct {
	pd    verbs.PD
	cq    verbs.CQ
	mrs   [2]verbs.MR
	ep    verbs.Endpoint
	qp    verbs.QP
	spin  time.Duration
	sends [1]verbs.SendWR
	recvs [window]verbs.RecvWR
	wcs   [window]verbs.WC
	sent  int
	used  int // receives to repost
	ready int // messages not yet taken
}

func (s *station) attach(ep verbs.Endpoint, job string) {
	if s.pd == nil {
		s.pd, s.cq = must(ep.Device().AllocPD()), must(ep.Device().CreateCQ(1024))
		size := small
		if strings.HasPrefix(job, "bulk") {
			size = large
		}
		if strings.HasSuffix(job, "spin") {
			s.spin = 50 * time.Microsecond
		}
		s.mrs[0] = must(s.pd.Register(make([]byte, size), 0))
		s.mrs[1] = must(s.pd.Register(make([]byte, 4*size), verbs.AccessLocalWrite))
		for i := range s.recvs {
			s.recvs[i] = verbs.RecvWR{ID: firstRecv, Buf: s.mrs[1].Bytes()[i%4*size:][:size], LKey: s.mrs[1].LKey()}
		}
	}
	s.ep, s.sent, s.used, s.ready = ep, 0, 0, 0
	s.qp = must(ep.CreateQP(s.pd, verbs.QPConfig{CQ: s.cq, SendDepth: 4 * window, RecvDepth: 2 * window}))
	must(s.qp.PostRecv(s.recvs[:]))
	must(s.qp.PostRecv(s.recvs[:]))
}

func (s *station) detach() {
	_, _ = s.qp.Close(), s.ep.Close()
	for must(s.cq.Poll(s.wcs[:])) > 0 {
		continue
	}
}

func (s *station) close() {
	if s.pd != nil {
		_, _, _, _ = s.cq.Close(), s.mrs[0].Close(), s.mrs[1].Close(), s.pd.Close()
	}
}

// send sends n bytes. An empty message is the dialer's last.
func (s *station) send(n int) {
	s.sends[0] = verbs.SendWR{Buf: s.mrs[0].Bytes()[:n], LKey: s.mrs[0].LKey()}
	if s.sent++; s.sent%(window/2) == 0 {
		s.sends[0].Flags = verbs.SendSignaled
	}
	must(s.qp.PostSend(s.sends[:]))
}

// poll counts the messages that have come, and reports whether the last one was empty.
func (s *station) poll() (last bool) {
	for _, wc := range s.wcs[:must(s.cq.Poll(s.wcs[:]))] {
		if wc.ID == firstRecv && wc.Status == verbs.StatusOK {
			s.ready++
			last = wc.Len == 0
		}
	}
	return last
}

// take waits for a message, and reports whether an empty one has come.
func (s *station) take() (last bool) {
	var start time.Time
	for i := 1; s.ready == 0; i++ {
		if last = s.poll(); s.ready > 0 || s.spin > 0 && i%64 != 0 {
			continue
		}
		if start.IsZero() {
			start = time.Now()
		}
		if time.Since(start) >= s.spin {
			_ = s.cq.Arm()
			if last = s.poll(); s.ready == 0 {
				_ = s.cq.Wait()
			}
			start = time.Time{}
		}
	}
	s.ready--
	if s.used++; s.used == window/2 {
		must(s.qp.PostRecv(s.recvs[:s.used]))
		s.used = 0
	}
	return last
}

func serveVerbs(l verbs.Listener, job string) {
	var s station
	defer s.close()
	for {
		ep, _, err := l.Next()
		if err != nil {
			return
		}
		s.attach(ep, job)
		_ = ep.Accept(verbs.ConnParams{})
		for n := 1; !s.take(); n++ {
			if !strings.HasPrefix(job, "bulk") || n%(window/2) == 0 {
				s.send(small)
			}
		}
		s.send(0)
		s.detach()
	}
}

func (s *station) dial(kind, addr, job string) {
	s.attach(must(benchProviders[kind].Resolve(context.Background(), addr, verbs.PathOptions{})), job)
	must(s.ep.Connect(context.Background(), verbs.ConnParams{}))
}

// hangUp exchanges the empty message.
func (s *station) hangUp() {
	for s.send(0); !s.take(); {
		continue
	}
	s.detach()
}

func BenchmarkRoundTrip(b *testing.B) {
	b.Run("net", func(b *testing.B) {
		c, buf := must(net.Dial("tcp", startServer(b, "net", "park"))), make([]byte, small)
		defer c.Close()
		for b.Loop() {
			must(c.Write(buf))
			must(io.ReadFull(c, buf))
		}
	})
	for _, name := range []string{"tcp/spin", "tcp/park", "portable/park", "mem/spin", "mem/park"} {
		b.Run(name, func(b *testing.B) {
			kind, job, _ := strings.Cut(name, "/")
			var s station
			defer s.close()
			s.dial(kind, startServer(b, kind, job), job)
			b.ReportAllocs()
			for b.Loop() {
				s.send(small)
				s.take()
			}
			s.hangUp()
		})
	}
	// The device's own cost, without a second core.
	b.Run("mem/inline", func(b *testing.B) {
		l := listen(b, soft.Mem(), verbs.ListenOptions{})
		var s, peer station
		defer s.close()
		defer peer.close()
		done := make(chan struct{})
		go func() { s.dial("mem", l.Addr().String(), "spin"); close(done) }()
		ep, _, err := l.Next()
		require.NoError(b, err)
		peer.attach(ep, "spin")
		require.NoError(b, ep.Accept(verbs.ConnParams{}))
		<-done
		b.ReportAllocs()
		for b.Loop() {
			s.send(small)
			peer.take()
			peer.send(small)
			s.take()
		}
		s.detach()
		peer.detach()
	})
}

func BenchmarkBulk(b *testing.B) {
	b.Run("net", func(b *testing.B) {
		c, buf := must(net.Dial("tcp", startServer(b, "net", "bulk-park"))), make([]byte, large)
		defer c.Close()
		b.SetBytes(large)
		for b.Loop() {
			must(c.Write(buf))
		}
	})
	for _, name := range []string{"tcp/spin", "tcp/park", "portable/park", "mem/spin"} {
		b.Run(name, func(b *testing.B) {
			kind, wait, _ := strings.Cut(name, "/")
			var s station
			defer s.close()
			s.dial(kind, startServer(b, kind, "bulk-"+wait), "bulk-"+wait)
			b.SetBytes(large)
			b.ReportAllocs()
			for n := 0; b.Loop(); n++ {
				if n >= window && n%(window/2) == 0 {
					s.take()
				}
				s.send(large)
			}
			s.hangUp()
		})
	}
}

// BenchmarkConnect connects, exchanges one message and closes.
func BenchmarkConnect(b *testing.B) {
	b.Run("net", func(b *testing.B) {
		addr, buf := startServer(b, "net", "park"), make([]byte, small)
		for b.Loop() {
			c := must(net.Dial("tcp", addr))
			must(c.Write(buf))
			must(io.ReadFull(c, buf))
			_ = c.(*net.TCPConn).SetLinger(0) // or the ports run out
			_ = c.Close()
		}
	})
	for _, kind := range []string{"tcp", "portable", "mem"} {
		b.Run(kind, func(b *testing.B) {
			var s station
			defer s.close()
			addr := startServer(b, kind, "park")
			b.ReportAllocs()
			for b.Loop() {
				s.dial(kind, addr, "park")
				s.hangUp()
			}
		})
	}
}

// BenchmarkIdleQueues shows in B/op what the largest CQ and SRQ and a QP cost before they are used.
func BenchmarkIdleQueues(b *testing.B) {
	ep := must(soft.Mem().Resolve(b.Context(), "", verbs.PathOptions{}))
	defer ep.Close()
	dev := ep.Device()
	pd := must(dev.AllocPD())
	defer pd.Close()
	b.ReportAllocs()
	for b.Loop() {
		ep := must(soft.Mem().Resolve(b.Context(), "", verbs.PathOptions{}))
		cq, srq := must(dev.CreateCQ(dev.Attr().MaxCQE)), must(pd.CreateSRQ(dev.Attr().MaxSRQWR))
		qp := must(ep.CreateQP(pd, verbs.QPConfig{CQ: cq, SRQ: srq, SendDepth: dev.Attr().MaxQPWR}))
		_, _, _, _ = qp.Close(), ep.Close(), srq.Close(), cq.Close()
	}
}
