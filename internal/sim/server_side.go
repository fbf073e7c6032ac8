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

// A serverSide holds everything that peers connect to: the listener for Conns, and the RPC servers.
type serverSide struct {
	*run
	jobs      []*job // indexed by job id
	listener  *transport.Listener
	arrivals  [maxPeers]chan *transport.Conn // indexed by peer id
	servers   []*server
	callbacks *rpc.Mux
	tls       *tls.Config
}

// A server is an RPC server. The servers form a ring, in which each is a client of the next.
type server struct {
	*rpc.Server
	next *rpc.Client
	// held counts the bytes of the arguments of its running handlers.
	held atomic.Int64
}

func (r *run) newServerSide() *serverSide {
	ss := &serverSide{run: r, callbacks: new(rpc.Mux), tls: r.tlsConfig()}
	ss.callbacks.Handle(procWork, ss.handler(nil))
	if slices.ContainsFunc(r.plan.Groups, func(g Group) bool { return !g.RPC }) {
		ss.listen()
	}
	if slices.ContainsFunc(r.plan.Groups, func(g Group) bool { return g.RPC }) {
		ss.serve()
	}
	return ss
}

func (ss *serverSide) config() *transport.Config {
	cfg := ss.plan.Settings.config(&host{Provider: ss.audit})
	cfg.Sharing = ss.plan.Sharing
	cfg.OnChange = func(c transport.Change) { ss.log("%v: %s, to %v: %v", c.Local, c.Kind, c.Remote, c.Cause) }
	return cfg
}

func (ss *serverSide) listen() {
	var err error
	ss.listener, err = transport.Listen("mem://"+listenerName, ss.config())
	ss.must(err, "listen")
	for i := range ss.arrivals {
		ss.arrivals[i] = make(chan *transport.Conn)
	}
	go func() {
		for {
			conn, err := ss.listener.Accept()
			if err != nil {
				return
			}
			go ss.greet(conn.(*transport.Conn))
		}
	}()
}

// greet passes a Conn to the peer that its hello names.
func (ss *serverSide) greet(conn *transport.Conn) {
	hello, err := messagePipe{conn}.receive(nil, 4)
	if err != nil { // the peer sends bytes, and the failed ReceiveMessage has consumed none
		hello, err = bytePipe{conn}.receive(nil, 4)
	}
	ss.must(err, "read a hello")
	ss.arrivals[wordAt(hello, 0)] <- conn
}

func (ss *serverSide) serve() {
	config := func() *rpc.Config {
		return &rpc.Config{
			Transport: ss.config(), TLS: ss.tls, TrustedPeers: ss.plan.Trusted,
			Credits: ss.plan.Settings.Credits, MaxMemory: int64(ss.plan.MaxMemory),
		}
	}
	for i := range 1 + ss.plan.MoreServers {
		s := new(server)
		var mux rpc.Mux
		mux.Handle(procWork, ss.handler(s))
		mux.Handle(procHello, func(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
			ss.peers[wordAt(req.Args, 0)].served.Store(req.Peer)
			return nil
		})
		mux.HandleStream(procStream, func(_ context.Context, req *rpc.Request, stream *rpc.Stream) error {
			ss.jobs[wordAt(req.Args, 0)].serveStream(round(wordAt(req.Args, 1)), stream)
			return nil
		})
		var err error
		s.Server, err = rpc.Listen("mem://"+serverName(i), &mux, config())
		ss.must(err, "listen")
		ss.servers = append(ss.servers, s)
	}
	if ss.plan.total(ss.plan.ringTime) == 0 {
		return
	}
	for i, s := range ss.servers {
		name := fmt.Sprint("ring", i)
		ss.faults.Path(name, serverName((i+1)%len(ss.servers))).Shape(ringPath.Rate, time.Duration(ringPath.Delay))
		var err error
		s.next, err = rpc.Dial(context.Background(), "mem://"+name, config())
		ss.must(err, "dial the next server")
	}
}

// handler serves the jobs' calls at s, or at a client if s is nil.
func (ss *serverSide) handler(s *server) rpc.Handler {
	return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		if s != nil {
			size := int64(len(req.Args))
			defer s.held.Sub(size)
			ss.checkMemory(s.held.Add(size))
			defer func() { ss.checkMemory(s.Stats().MemoryBytes) }()
		}
		return ss.jobs[wordAt(req.Args, 0)].handle(ctx, s, req, reply)
	}
}

func (ss *serverSide) checkMemory(held int64) {
	if limit := ss.plan.memoryLimit(); held > int64(limit) {
		ss.fail(OverLimit, "a server holds %d bytes; the limit is %d", held, limit)
	}
}

func (ss *serverSide) close() {
	if ss.listener != nil {
		ss.must(ss.listener.Close(), "close the listener")
	}
	for _, s := range ss.servers {
		if s.next != nil {
			ss.must(s.next.Close(), "close a server's client")
		}
	}
	for _, s := range ss.servers {
		ss.must(s.Shutdown(context.Background()), "shut a server down")
		time.Sleep(reclaimTime)
		if stats := s.Stats(); stats.MemoryBytes != 0 || stats.Running != 0 || stats.Waiting != 0 || stats.Exports != 0 {
			ss.fail(Leaked, "a server that has shut down has %+v", stats)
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
