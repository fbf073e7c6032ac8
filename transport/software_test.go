package transport_test

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/rpc"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
)

// A caller sends text to a server and returns its answer, which is the text in upper case.
type caller func(text string) (string, error)

// callThroughFailures makes many calls on one Conn, which setUp gets from dial, and breaks the link
// while calls are under way.
func callThroughFailures(t *testing.T, workers int, setUp func(t *testing.T, ln net.Listener, dial func() (net.Conn, error)) caller) {
	each(t, withDevice(onTCP), func(t *testing.T, r *rig) {
		calls, failures := sized(10_000, 100), sized[uint64](1000, 10)
		if testing.Short() {
			calls, failures = min(calls, 1000), min(failures, 100)
		}
		ln := r.listen()
		var conn atomic.Pointer[transport.Conn]
		call := setUp(t, ln, func() (net.Conn, error) {
			c, err := transport.Dial(limited(t), r.url, &r.client.cfg)
			if err != nil {
				return nil, err
			}
			t.Cleanup(func() { c.Close() })
			assert.Nil(t, conn.Swap(c), "the client noticed a failure, and dialed again")
			return c, nil
		})
		_, err := call("first")
		require.NoError(t, err)

		client := conn.Load()
		var next atomic.Int64
		var tasks []task
		for range workers {
			tasks = append(tasks, start(func() error {
				for n := int(next.Inc()); !t.Failed() && (n <= calls || client.Stats().Reconnects < failures); n = int(next.Inc()) {
					if n%9 == 0 {
						go []func(){client.Reconnect, func() { r.server.KillLinks() }}[n%2]()
					}
					text := fmt.Sprint("call ", n, strings.Repeat("z", n*n%3000))
					if answer, err := call(text); err != nil || answer != strings.ToUpper(text) {
						return fmt.Errorf("call %d got %.20q: %w", n, answer, err)
					}
				}
				return nil
			}))
		}
		for _, k := range tasks {
			require.NoError(t, <-k)
		}
		t.Logf("%d calls through %d link failures", int(next.Load())-workers, client.Stats().Reconnects)
		assert.Equal(t, 1, ln.Stats().Conns)
	})
}

func shout(w http.ResponseWriter, req *http.Request) {
	if text, err := io.ReadAll(req.Body); err == nil {
		_, _ = io.WriteString(w, strings.ToUpper(string(text)))
	}
}

// shoutLines answers each line that it reads.
func shoutLines(c net.Conn, in *bufio.Reader) {
	defer c.Close()
	for line, err := in.ReadString('\n'); err == nil; line, err = in.ReadString('\n') {
		_, _ = io.WriteString(c, strings.ToUpper(line)) // a failure shows in the next read
	}
}

func lineCaller(c io.ReadWriter) caller {
	in := bufio.NewReader(c)
	return func(text string) (string, error) {
		if _, err := io.WriteString(c, text+"\n"); err != nil {
			return "", err
		}
		line, err := in.ReadString('\n')
		return strings.TrimSuffix(line, "\n"), err
	}
}

func serveHTTP(t *testing.T, ln net.Listener, dial func() (net.Conn, error), major int, handler http.HandlerFunc) *http.Client {
	var protocols http.Protocols
	protocols.SetHTTP1(major == 1)
	protocols.SetUnencryptedHTTP2(major == 2)
	server := &http.Server{Handler: handler, Protocols: &protocols}
	serving := start(func() error { return server.Serve(ln) })
	client := &http.Client{Transport: &http.Transport{
		Protocols:   &protocols,
		DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() },
		// Else a call may dial while the last one's connection is on its way back to the pool.
		MaxConnsPerHost: 1,
	}}
	t.Cleanup(func() {
		client.CloseIdleConnections()
		assert.NoError(t, server.Shutdown(limited(t)))
		assert.ErrorIs(t, serving.wait(t), http.ErrServerClosed)
	})
	return client
}

// keepConn makes every dial return the same connection. net/http drops a sound HTTP/1 connection if its writer's
// goroutine runs 50 ms later than the answer comes, as it may on a busy machine.
func keepConn(dial func() (net.Conn, error)) func() (net.Conn, error) {
	return sync.OnceValues(func() (net.Conn, error) {
		c, err := dial()
		return keptConn{c}, err
	})
}

// A keptConn ignores Close, but closes at its first error, so that a retry cannot hide that.
type keptConn struct{ net.Conn }

func (keptConn) Close() error                  { return nil }
func (c keptConn) Read(p []byte) (int, error)  { return c.check(c.Conn.Read(p)) }
func (c keptConn) Write(p []byte) (int, error) { return c.check(c.Conn.Write(p)) }

func (c keptConn) check(n int, err error) (int, error) {
	if err != nil {
		c.Conn.Close()
	}
	return n, err
}

func TestHTTP(t *testing.T) {
	for major, workers := range map[int]int{1: 1, 2: 4} {
		t.Run(fmt.Sprint("version ", major), func(t *testing.T) {
			callThroughFailures(t, workers, func(t *testing.T, ln net.Listener, dial func() (net.Conn, error)) caller {
				if major == 1 {
					dial = keepConn(dial)
				}
				client := serveHTTP(t, ln, dial, major, shout)
				return func(text string) (string, error) {
					resp, err := client.Post("http://xprt.invalid/", "text/plain", strings.NewReader(text))
					if err != nil {
						return "", err
					}
					defer resp.Body.Close()
					assert.Equal(t, major, resp.ProtoMajor)
					answer, err := io.ReadAll(resp.Body)
					return string(answer), err
				}
			})
		})
	}
}

func TestHTTPHijack(t *testing.T) {
	callThroughFailures(t, 1, func(t *testing.T, ln net.Listener, dial func() (net.Conn, error)) caller {
		client := serveHTTP(t, ln, dial, 1, func(w http.ResponseWriter, _ *http.Request) {
			if c, buffered, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
				_, _ = io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\n")
				shoutLines(c, buffered.Reader)
			}
		})
		req, err := http.NewRequest(http.MethodGet, "http://xprt.invalid/", nil)
		require.NoError(t, err)
		req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"shout"}}
		resp, err := client.Do(req)
		require.NoError(t, err)
		t.Cleanup(func() { resp.Body.Close() })
		require.Equal(t, http.StatusSwitchingProtocols, resp.StatusCode)
		return lineCaller(resp.Body.(io.ReadWriter))
	})
}

// selfSigned returns the settings of a TLS server, and of a client that trusts it.
func selfSigned() (server, client *tls.Config) {
	public, private, err := ed25519.GenerateKey(nil)
	check(err)
	template := &x509.Certificate{DNSNames: []string{"example.test"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	check(err)
	cert, err := x509.ParseCertificate(der)
	check(err)
	client = &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "example.test"}
	client.RootCAs.AddCert(cert)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}, client
}

func TestTLS(t *testing.T) {
	callThroughFailures(t, 1, func(t *testing.T, ln net.Listener, dial func() (net.Conn, error)) caller {
		serverConfig, clientConfig := selfSigned()
		c, err := dial()
		require.NoError(t, err)
		accepted, err := tls.NewListener(ln, serverConfig).Accept()
		require.NoError(t, err)
		go shoutLines(accepted, bufio.NewReader(accepted))
		go c.(*transport.Conn).Reconnect() // during the handshake
		return lineCaller(tls.Client(c, clientConfig))
	})
}

// Shouter is a service for net/rpc.
type Shouter struct{}

func (Shouter) Shout(text string, answer *string) error {
	*answer = strings.ToUpper(text)
	return nil
}

func TestNetRPC(t *testing.T) {
	callThroughFailures(t, 4, func(t *testing.T, ln net.Listener, dial func() (net.Conn, error)) caller {
		server := rpc.NewServer()
		require.NoError(t, server.Register(Shouter{}))
		c, err := dial()
		require.NoError(t, err)
		accepted, err := ln.Accept()
		require.NoError(t, err)
		go server.ServeConn(accepted)
		client := rpc.NewClient(c)
		return func(text string) (answer string, err error) {
			err = client.Call("Shouter.Shout", text, &answer)
			return answer, err
		}
	})
}
