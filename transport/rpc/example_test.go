package rpc_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"expvar"
	"fmt"
	"log"
	"net"
	"sync/atomic"
	"time"

	"github.com/goxprt/xprt/transport/rpc"
)

// Bulk data goes from a Buffer to the handler, and from the handler into a Buffer.
func Example() {
	shout := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	var mux rpc.Mux
	mux.Handle(shout, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		in, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		out, err := reply.Alloc(len(in))
		if err != nil {
			return err
		}
		req.Release() // it keeps neither in nor out, so their memory can serve later calls
		for i, c := range in {
			out[i] = c &^ ' '
		}
		return reply.WriteData(out)
	})
	server, err := rpc.Listen("127.0.0.1:0", &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	buffer, err := rpc.NewBuffer(1 << 20)
	if err != nil {
		log.Panic(err)
	}
	defer buffer.Close()

	call := rpc.Call{Proc: shout, Data: buffer.Bytes()[:1<<19], Into: buffer.Bytes()[1<<19:]}
	copy(call.Data, bytes.Repeat([]byte("rdma"), 1<<17))
	if err := client.Do(ctx, &call); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%d bytes: %s...\n", len(call.ResultData), call.ResultData[:8])
	// Output: 524288 bytes: RDMARDMA...
}

func ExampleMux_Use() {
	ping := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	var mux rpc.Mux
	mux.Handle(ping, func(context.Context, *rpc.Request, *rpc.Reply) error { return nil })
	mux.Use(func(next rpc.Handler) rpc.Handler {
		return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
			if req.Auth == nil {
				return rpc.AuthTooWeak
			}
			return next(ctx, req, reply)
		}
	})
	server, err := rpc.Listen("mem://middleware", &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	fmt.Println(errors.Is(client.Do(ctx, &rpc.Call{Proc: ping}), rpc.AuthTooWeak))
	fmt.Println(client.Do(ctx, &rpc.Call{Proc: ping, Auth: &rpc.AuthSys{UID: 1000, GID: 1000}}))
	// Output:
	// true
	// <nil>
}

// connect serves mux in memory, and returns a client of it.
func connect(name string, mux *rpc.Mux, cfg *rpc.Config) (client *rpc.Client, stop func()) {
	server, err := rpc.Listen("mem://"+name, mux, cfg)
	if err != nil {
		log.Panic(err)
	}
	client, err = rpc.Dial(context.Background(), server.URL(), cfg)
	if err != nil {
		log.Panic(err)
	}
	return client, func() {
		client.Close()
		if err := server.Shutdown(context.Background()); err != nil {
			log.Panic(err)
		}
	}
}

var get = rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}

func ExampleError() {
	errNotFound := &rpc.Error{Code: 2, Message: "no such key"}
	var mux rpc.Mux
	mux.Handle(get, func(context.Context, *rpc.Request, *rpc.Reply) error { return errNotFound })
	client, stop := connect("errors", &mux, nil)

	call := rpc.Call{Proc: get, Name: "Get", Args: []byte("key"), NoWait: true}
	err := client.Do(context.Background(), &call)
	fmt.Println(err, errors.Is(err, errNotFound), errors.Is(err, rpc.ErrNotSent))

	stop()
	fmt.Println("safe to try elsewhere:", errors.Is(client.Do(context.Background(), &call), rpc.ErrNotSent))
	// Output:
	// rpc: call Get: error 2: "no such key" true false
	// safe to try elsewhere: true
}

// Tracing and metrics are middleware: the client's adds a trace id, and the server's reads it and counts.
func ExampleClient_Use() {
	var calls expvar.Map
	var mux rpc.Mux
	mux.Handle(get, func(context.Context, *rpc.Request, *rpc.Reply) error { return nil })
	mux.Name(get, "Get")
	mux.Use(func(next rpc.Handler) rpc.Handler {
		return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
			fmt.Println(req.Name, "in trace", req.Metadata["trace"])
			calls.Add(req.Name, 1)
			return next(ctx, req, reply)
		}
	})
	client, stop := connect("tracing", &mux, nil)
	defer stop()

	type traceKey struct{}
	client.Use(func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		call.Metadata["trace"], _ = ctx.Value(traceKey{}).(string)
		return next(ctx, call)
	})
	if _, err := client.Call(context.WithValue(context.Background(), traceKey{}, "4bf92f35"), get, nil); err != nil {
		log.Panic(err)
	}
	fmt.Println(calls.String())
	// Output:
	// Get in trace 4bf92f35
	// {"Get": 1}
}

func ExamplePeer() {
	var mux rpc.Mux
	mux.Admit(func(p *rpc.Peer) error {
		p.SetValue(new(atomic.Int64)) // an error would refuse the client
		return nil
	})
	mux.Handle(get, func(_ context.Context, req *rpc.Request, _ *rpc.Reply) error {
		req.Peer.Value().(*atomic.Int64).Add(1)
		return nil
	})
	mux.OnLeave(func(p *rpc.Peer) { fmt.Println("left after", p.Value().(*atomic.Int64).Load(), "calls") })
	client, stop := connect("peers", &mux, nil)
	defer stop()

	for range 3 {
		client.Reconnect() // it stays the same Peer
		if _, err := client.Call(context.Background(), get, nil); err != nil {
			log.Panic(err)
		}
	}
	// Output: left after 3 calls
}

// Any ONC RPC client on TCP can call this server, and this client any such server.
func ExampleNewServer() {
	var mux rpc.Mux
	mux.Handle(get, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		_, err := reply.Write(req.Args)
		return err
	})
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	server, err := rpc.NewServer(ln, &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	conn, err := net.Dial("tcp", ln.Addr().String())
	if err != nil {
		log.Panic(err)
	}
	client, err := rpc.NewClient(conn, nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	results, err := client.Call(context.Background(), get, []byte("ping"))
	fmt.Println(string(results), err)
	// Output: ping <nil>
}

func ExampleConfig_mutualTLS() {
	// One self-signed certificate stands in for those of an authority, a server and a client.
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{DNSNames: []string{"store"}, NotAfter: time.Now().Add(time.Hour)}
	der, _ := x509.CreateCertificate(rand.Reader, template, template, public, private)
	cert, _ := x509.ParseCertificate(der)
	roots := x509.NewCertPool()
	roots.AddCert(cert)

	var mux rpc.Mux
	mux.Admit(func(p *rpc.Peer) error {
		fmt.Println("admitted", p.TLS().PeerCertificates[0].DNSNames)
		return nil
	})
	_, stop := connect("store", &mux, &rpc.Config{TLS: &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      roots,
		ClientCAs:    roots,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}})
	stop()
	// Output: admitted [store]
}

func ExampleConfig_maxMemory() {
	var mux rpc.Mux
	mux.Handle(get, func(context.Context, *rpc.Request, *rpc.Reply) error { return nil })
	client, stop := connect("memory", &mux, &rpc.Config{MaxMemory: 4 << 20})
	defer stop()

	// The server fetches only as many of these as it has room for. The others wait their turn.
	data, done := make([]byte, 1<<20), make(chan error)
	for range 8 {
		go func() { done <- client.Do(context.Background(), &rpc.Call{Proc: get, Data: data}) }()
	}
	var err error
	for range 8 {
		err = errors.Join(err, <-done)
	}
	fmt.Println(err)
	// Output: <nil>
}

// A server opens part of its own memory to a client, which reads it with no handler.
func ExamplePeer_Export() {
	memory := []byte("a cache that the server owns")
	cache, err := rpc.Register(memory)
	if err != nil {
		log.Panic(err)
	}
	defer cache.Close()

	open := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	var mux rpc.Mux
	mux.Handle(open, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		export, err := req.Peer.Export(memory[2:], rpc.ReadOnly) // until it is closed, or the client leaves
		if err == nil {
			_, err = reply.Write(export.Handle())
		}
		return err
	})
	server, err := rpc.Listen("mem://exports", &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	handle, err := client.Call(ctx, open, nil)
	if err != nil {
		log.Panic(err)
	}
	client.Reconnect() // the handle outlives the link
	p := make([]byte, 5)
	if err := client.ReadAt(ctx, handle, p, 0); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s\n", p)
	fmt.Println(client.WriteAt(ctx, handle, p, 0))
	// Output:
	// cache
	// rpc: write export: 5 bytes at 0: the export is read-only; the server must make it ReadWrite
}
