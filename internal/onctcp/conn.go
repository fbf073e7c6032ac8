// Package onctcp is plain ONC RPC on a byte stream, with the record marking of RFC 5531. It has no extensions, and
// calls go one way.
package onctcp

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/wire"
)

// A conn is what both ends of a connection have.
type conn struct {
	net.Conn
	cfg   wire.Config
	in    recordReader    // one goroutine at a time has it
	ctx   context.Context // ends with the connection
	stop  context.CancelCauseFunc
	tasks sync.WaitGroup
	once  sync.Once
}

func (c *conn) init(nc net.Conn, from io.Reader, cfg wire.Config, limit int64) {
	c.Conn, c.cfg, c.in = nc, cfg, newRecordReader(from, limit)
	c.ctx, c.stop = context.WithCancelCause(context.Background())
	c.tasks.Add(1) // the reader counts from now, so that an end before Start waits for it
}

// end ends the connection, and then calls after unless that is nil.
func (c *conn) end(cause error, after func()) {
	c.once.Do(func() {
		if c.cfg.Leaving != nil {
			c.cfg.Leaving(cause)
		}
		c.stop(&wire.Ended{Cause: cause})
		go func() {
			if resumable := rawconn.Of(c.Conn); resumable != nil && cause != nil && !errors.Is(cause, io.EOF) {
				_ = resumable.Abort() // Close would go on delivering
			}
			_ = c.Close()
			c.cfg.Closed(cause, c.tasks.Wait)
			c.tasks.Wait()
			if after != nil {
				after()
			}
		}()
	})
}

// checkSocket returns the error of a TCP connection that has been reset or has timed out, without reading from it.
func checkSocket(c net.Conn) error {
	switch c := c.(type) {
	case *net.TCPConn:
		_, err := c.Write(nil)
		return err
	case interface{ NetConn() net.Conn }:
		return checkSocket(c.NetConn())
	}
	return nil
}
