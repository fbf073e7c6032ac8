package calls

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"sync"

	"github.com/goxprt/xprt/internal/wire"
)

const (
	tlsRecord = 16 << 10
	// maxEncrypted is more than a batch takes when it is encrypted. Only the peer's requests for new keys add to that.
	maxEncrypted = batchSize + batchSize/16
)

// A cipher lies between TLS and its connection. Once it is detached TLS never waits: it reads what has just arrived,
// and writes to memory. So a completion handler can decrypt, and the records of a batch leave in one write.
type cipher struct {
	net.Conn
	tls      *tls.Conn
	detached bool
	input    []byte // the receiver's own

	mu     sync.Mutex // TLS also writes when it reads
	sealed []byte
}

// Secure returns conn under TLS, as wrap applies that: tls.Client or tls.Server.
func Secure(conn net.Conn, cfg *tls.Config, wrap func(net.Conn, *tls.Config) *tls.Conn) *tls.Conn {
	c := &cipher{Conn: conn}
	c.tls = wrap(c, cfg)
	return c.tls
}

func cipherOf(conn net.Conn) (c *cipher) {
	if secure, ok := conn.(*tls.Conn); ok {
		c, _ = secure.NetConn().(*cipher)
	}
	return c
}

func (c *cipher) detach() { c.detached = true }

// plaintextFor returns how many bytes are sure to fit in room when they are encrypted.
func plaintextFor(room int) int { return room - room/16 - 128 }

// Read is for TLS, which takes a passed deadline as no harm to its state.
func (c *cipher) Read(p []byte) (int, error) {
	if !c.detached {
		return c.Conn.Read(p)
	}
	if len(c.input) == 0 {
		return 0, os.ErrDeadlineExceeded
	}
	n := copy(p, c.input)
	c.input = c.input[n:]
	return n, nil
}

// Write is for TLS.
func (c *cipher) Write(p []byte) (int, error) {
	if !c.detached {
		return c.Conn.Write(p)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sealed == nil {
		c.sealed = wire.GetBuffer(maxEncrypted)[:0]
	}
	if len(c.sealed)+len(p) > maxEncrypted {
		return 0, wire.Violation("it asks for new TLS keys, and does not read")
	}
	c.sealed = append(c.sealed, p...)
	return len(p), nil
}

// decrypt passes all the whole records that p completes to take.
func (c *cipher) decrypt(p []byte, take func([]byte)) error {
	plain := wire.GetBuffer(tlsRecord)
	defer wire.PutBuffer(plain)
	for c.input = p; ; {
		n, err := c.tls.Read(plain)
		take(plain[:n])
		if err != nil {
			c.input = nil
			if errors.Is(err, os.ErrDeadlineExceeded) {
				return nil
			}
			return err
		}
	}
}

// encrypt writes p to the connection.
func (c *cipher) encrypt(p []byte) error {
	if _, err := c.tls.Write(p); err != nil {
		return err
	}
	c.mu.Lock()
	sealed := c.sealed
	c.sealed = nil
	c.mu.Unlock()
	defer wire.PutBuffer(sealed)
	_, err := c.Conn.Write(sealed)
	return err
}

// NetConn returns the connection underneath, as a tls.Conn's method does.
func (c *cipher) NetConn() net.Conn { return c.Conn }
