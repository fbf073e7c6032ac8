package sim

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

const listenerName = "listener"

func serverName(i int) string { return fmt.Sprint("server", i) }

var (
	procHello  = rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	procWork   = rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 2}
	procStream = rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 3}
)

// A hub holds everything that peers connect to: the listener for Conns, and the RPC servers.
type hub struct {
	*run
	jobs      []*job // by id
	listener  *transport.Listener
	arrivals  [maxPeers]chan *transport.Conn // by peer
	servers   []*server
	callbacks *rpc.Mux
	tls       *tls.Config
}

// A server is an RPC server. The servers form a ring, in which each is a client of the next.
type server struct {
	*rpc.Server
	next *rpc.Client
	held atomic.Int64 // bytes of the arguments of its running handlers
}

func (r *run) newHub() *hub {
	h := &hub{run: r, callbacks: new(rpc.Mux), tls: r.tlsConfig()}
	h.callbacks.Handle(procWork, h.handler(nil))
	if slices.ContainsFunc(r.plan.Groups, func(g Group) bool { return !g.RPC }) {
		h.listen()
	}
	if slices.ContainsFunc(r.plan.Groups, func(g Group) bool { return g.RPC }) {
		h.serve()
	}
	return h
}

func (h *hub) config() *transport.Config {
	cfg := h.plan.Settings.config(&host{Provider: h.audit})
	cfg.Sharing = h.plan.Sharing
	cfg.OnChange = func(c transport.Change) { h.log("%v: %s, to %v: %v", c.Local, c.Kind, c.Remote, c.Cause) }
	return cfg
}

func (h *hub) listen() {
	var err error
	h.listener, err = transport.Listen("mem://"+listenerName, h.config())
	h.must(err, "listen")
	for i := range h.arrivals {
		h.arrivals[i] = make(chan *transport.Conn)
	}
	go func() {
		for {
			conn, err := h.listener.Accept()
			if err != nil {
				return
			}
			go h.greet(conn.(*transport.Conn))
		}
	}()
}

// greet passes a Conn to the peer that its hello names.
func (h *hub) greet(conn *transport.Conn) {
	hello, err := messagePipe{conn}.receive(nil, 4)
	if err != nil { // the peer sends bytes, and the failed ReceiveMessage has consumed none
		hello, err = bytePipe{conn}.receive(nil, 4)
	}
	h.must(err, "read a hello")
	h.arrivals[wordAt(hello, 0)] <- conn
}

func (h *hub) serve() {
	config := func() *rpc.Config {
		return &rpc.Config{
			Transport: h.config(), TLS: h.tls, TrustedPeers: h.plan.Trusted,
			Credits: h.plan.Settings.Credits, MaxMemory: int64(h.plan.MaxMemory),
		}
	}
	for i := range 1 + h.plan.MoreServers {
		s := new(server)
		var mux rpc.Mux
		mux.Handle(procWork, h.handler(s))
		mux.Handle(procHello, func(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
			h.peers[wordAt(req.Args, 0)].served.Store(req.Peer)
			return nil
		})
		mux.HandleStream(procStream, func(_ context.Context, req *rpc.Request, stream *rpc.Stream) error {
			h.jobs[wordAt(req.Args, 0)].serveStream(round(wordAt(req.Args, 1)), stream)
			return nil
		})
		var err error
		s.Server, err = rpc.Listen("mem://"+serverName(i), &mux, config())
		h.must(err, "listen")
		h.servers = append(h.servers, s)
	}
	if h.plan.total(h.plan.ringTime) == 0 {
		return
	}
	for i, s := range h.servers {
		name := fmt.Sprint("ring", i)
		h.faults.Path(name, serverName((i+1)%len(h.servers))).Shape(ringPath.Rate, time.Duration(ringPath.Delay))
		var err error
		s.next, err = rpc.Dial(context.Background(), "mem://"+name, config())
		h.must(err, "dial the next server")
	}
}

// handler serves the jobs' calls at s, or at a client if s is nil.
func (h *hub) handler(s *server) rpc.Handler {
	return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		if s != nil {
			size := int64(len(req.Args))
			defer s.held.Sub(size)
			h.checkMemory(s.held.Add(size))
			defer func() { h.checkMemory(s.Stats().MemoryBytes) }()
		}
		return h.jobs[wordAt(req.Args, 0)].handle(ctx, s, req, reply)
	}
}

func (h *hub) checkMemory(held int64) {
	if limit := h.plan.memoryLimit(); held > int64(limit) {
		h.fail(OverLimit, "a server holds %d bytes; the limit is %d", held, limit)
	}
}

func (h *hub) close() {
	if h.listener != nil {
		h.must(h.listener.Close(), "close the listener")
	}
	for _, s := range h.servers {
		if s.next != nil {
			h.must(s.next.Close(), "close a server's client")
		}
	}
	for _, s := range h.servers {
		h.must(s.Shutdown(context.Background()), "shut a server down")
		time.Sleep(reclaimTime)
		if stats := s.Stats(); stats.MemoryBytes != 0 || stats.Running != 0 || stats.Waiting != 0 || stats.Exports != 0 {
			h.fail(Leaked, "a server that has shut down has %+v", stats)
		}
	}
}

func word(b []byte, n int) []byte { return binary.BigEndian.AppendUint32(b, uint32(n)) }

func wordAt(b []byte, i int) int { return int(binary.BigEndian.Uint32(b[4*i:])) }

// tlsConfig returns a configuration for both sides, or nil if the plan has no TLS.
func (r *run) tlsConfig() *tls.Config {
	if !r.plan.TLS {
		return nil
	}
	public, private, err := ed25519.GenerateKey(nil)
	r.must(err, "make a key")
	template := &x509.Certificate{DNSNames: []string{"sim"}, NotAfter: time.Now().AddDate(1, 0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	r.must(err, "make a certificate")
	certificate, err := x509.ParseCertificate(der)
	r.must(err, "parse a certificate")
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      roots, ServerName: "sim", CurvePreferences: []tls.CurveID{tls.X25519},
	}
}
