package transport_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"expvar"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/rpc"

	"github.com/goxprt/xprt/transport"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// echoOnce echoes on the next connection.
func echoOnce(ln net.Listener) {
	if conn, err := ln.Accept(); err == nil {
		defer conn.Close()
		_, _ = io.Copy(conn, conn)
	}
}

func Example() {
	ln, err := transport.Listen("localhost:0", nil) // RDMA and TCP, where the address has both
	check(err)
	defer ln.Close()
	go echoOnce(ln)

	conn, err := transport.Dial(context.Background(), ln.URL(), nil)
	check(err)
	defer conn.Close()
	fmt.Fprint(conn, "hello, ")
	conn.Reconnect() // the link fails, and neither side's code notices
	fmt.Fprint(conn, "world")
	check(conn.CloseWrite())

	echo, err := io.ReadAll(conn)
	check(err)
	fmt.Printf("%s\n", echo)
	// Output: hello, world
}

func ExampleConn_SendMessage() {
	ctx := context.Background()
	ln, err := transport.Listen("mem://messages", nil)
	check(err)
	defer ln.Close()
	sender, err := transport.Dial(ctx, ln.URL(), nil)
	check(err)
	for _, text := range []string{"one", "", "three"} {
		check(sender.SendMessage(ctx, []byte(text)))
	}
	check(sender.Close())

	accepted, err := ln.Accept()
	check(err)
	defer accepted.Close()
	for msg := []byte(nil); ; {
		// Passing the last message back reuses its memory.
		if msg, err = accepted.(*transport.Conn).ReceiveMessage(ctx, msg); err != nil {
			break
		}
		fmt.Printf("%q\n", msg)
	}
	fmt.Println(err)
	// Output:
	// "one"
	// ""
	// "three"
	// EOF
}

func ExampleChange() {
	ln, err := transport.Listen("mem://changes", nil)
	check(err)
	defer ln.Close()
	go echoOnce(ln)

	changes := make(chan transport.Change, 8)
	conn, err := transport.Dial(context.Background(), ln.URL(), &transport.Config{
		OnChange: func(c transport.Change) { changes <- c },
	})
	check(err)
	defer conn.Close()
	conn.Reconnect()
	for range 3 {
		c := <-changes
		fmt.Printf("%s on %s: %v\n", c.Kind, c.Provider, c.Cause)
	}
	// Output:
	// connected on mem: <nil>
	// link lost on mem: the link was dropped on request
	// resumed on mem: <nil>
}

var vars = expvar.NewMap("xprt")

// The counters appear at /debug/vars, on any server of http.DefaultServeMux.
func ExampleListener_Stats_expvar() {
	ln, err := transport.Listen("mem://counted", nil)
	check(err)
	defer ln.Close()
	// With: var vars = expvar.NewMap("xprt")
	vars.Set("listener", expvar.Func(func() any { return ln.Stats() }))

	conn, err := transport.Dial(context.Background(), ln.URL(), nil)
	check(err)
	defer conn.Close()
	var published struct{ Conns, Refused int }
	check(json.Unmarshal([]byte(vars.Get("listener").String()), &published))
	fmt.Printf("%+v\n", published)
	// Output: {Conns:1 Refused:0}
}

// Package net/http needs only the Listener and a dial function. For HTTP/1.1, leave Protocols out.
func Example_http() {
	ln, err := transport.Listen("localhost:0", nil)
	check(err)
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	server := &http.Server{Protocols: &protocols, Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		fmt.Fprint(w, "hello over ", req.Proto)
	})}
	defer server.Close()
	go func() { _ = server.Serve(ln) }()

	client := &http.Client{Transport: &http.Transport{Protocols: &protocols, DialContext: new(transport.Dialer).DialContext}}
	resp, err := client.Get("http://" + ln.Addr().String())
	check(err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	check(err)
	fmt.Printf("%s\n", body)
	// Output: hello over HTTP/2.0
}

// An HTTP/1.1 handler can take the Conn over.
func Example_httpHijack() {
	ln, err := transport.Listen("localhost:0", nil)
	check(err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		check(err)
		defer conn.Close()
		fmt.Fprintf(conn, "this is a %T", conn)
	})}
	defer server.Close()
	go func() { _ = server.Serve(ln) }()

	conn, err := transport.Dial(context.Background(), ln.URL(), nil)
	check(err)
	defer conn.Close()
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
	text, err := io.ReadAll(conn)
	check(err)
	fmt.Printf("%s\n", text)
	// Output: this is a *transport.Conn
}

// TLS runs above the Conn, so one handshake serves all its links.
func Example_tls() {
	serverConfig, clientConfig := selfSigned() // your own *tls.Config for each side
	ln, err := transport.Listen("localhost:0", nil)
	check(err)
	defer ln.Close()
	go echoOnce(tls.NewListener(ln, serverConfig))

	conn, err := transport.Dial(context.Background(), ln.URL(), nil)
	check(err)
	secure := tls.Client(conn, clientConfig)
	defer secure.Close()
	fmt.Fprint(secure, "secret")
	conn.Reconnect()
	check(secure.CloseWrite())
	echo, err := io.ReadAll(secure)
	check(err)
	fmt.Printf("%s\n", echo)
	// Output: secret
}

func Example_netRPC() {
	ln, err := transport.Listen("localhost:0", nil)
	check(err)
	defer ln.Close()
	server := rpc.NewServer()
	check(server.Register(Shouter{}))
	go func() {
		if conn, err := ln.Accept(); err == nil {
			server.ServeConn(conn)
		}
	}()

	conn, err := transport.Dial(context.Background(), ln.URL(), nil)
	check(err)
	client := rpc.NewClient(conn)
	defer client.Close()
	var answer string
	call := client.Go("Shouter.Shout", "hello", &answer, nil)
	conn.Reconnect()
	check((<-call.Done).Error)
	fmt.Println(answer)
	// Output: HELLO
}
