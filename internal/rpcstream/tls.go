package rpcstream

import (
	"crypto/tls"
	"net"
	"sync"
)

const tlsRecord = 16 << 10

// A gatherer lies under TLS, which writes each record of 16 KiB by itself. It keeps those of one large write
// together, which spares the connection most of its system calls or posts.
type gatherer struct {
	net.Conn

	mu       sync.Mutex // TLS also writes when it reads, and when it closes
	expected int        // bytes to keep before writing
	kept     *batch     // nil if none are expected
}

// Secure returns conn under TLS, as wrap applies that: tls.Client or tls.Server.
func Secure(conn net.Conn, cfg *tls.Config, wrap func(net.Conn, *tls.Config) *tls.Conn) *tls.Conn {
	return wrap(&gatherer{Conn: conn}, cfg)
}

// Bare returns the connection that is under conn's TLS, or conn if it has none.
func Bare(conn net.Conn) net.Conn {
	if g := gathererOf(conn); g != nil {
		return g.Conn
	}
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return conn
}

func gathererOf(conn net.Conn) (g *gatherer) {
	if secure, ok := conn.(*tls.Conn); ok {
		g, _ = secure.NetConn().(*gatherer)
	}
	return g
}

// expect precedes a write of n bytes to TLS. Their records are longer, so none is left behind. g may be nil.
func (g *gatherer) expect(n int) {
	if g != nil && n > tlsRecord {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.expected, g.kept = n, batches.Get().(*batch)
	}
}

func (g *gatherer) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	b := g.kept
	if b == nil {
		return g.Conn.Write(p)
	}
	if b.bytes = append(b.bytes, p...); len(b.bytes) < g.expected {
		return len(p), nil
	}
	g.kept = nil
	defer b.recycle()
	if _, err := g.Conn.Write(b.bytes); err != nil {
		return 0, err
	}
	return len(p), nil
}
