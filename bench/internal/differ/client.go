//go:build unix

package differ

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/goxprt/xprt/transport"
)

type clientEnd struct {
	describe func(error) Outcome
	conns    *connections
	client   Client

	calls  int
	cancel context.CancelFunc // of the last call
	result chan Outcome
}

func newClientEnd(software Software, p part, conns *connections) *clientEnd {
	dial, scheme := new(net.Dialer).DialContext, ""
	if p.Network == xprt {
		dialer := &transport.Dialer{Config: p.Limits.config(conns)}
		dial, scheme = dialer.DialContext, "tcp://"
	}
	client, err := software.NewClient(p.Addr, func(ctx context.Context, network, addr string) (net.Conn, error) {
		return conns.watch(dial(ctx, network, scheme+addr))
	})
	must(err)
	return &clientEnd{describe: software.Describe, conns: conns, client: client, result: make(chan Outcome, 1)}
}

func (c *clientEnd) obey(cmd command) Outcome {
	switch cmd {
	case connect:
		must(c.client.Connect(context.Background()))
	case beginCall:
		c.begin(c.client.Call)
	case beginRepeatable:
		c.begin(c.client.CallRepeatable)
	case cancelCall:
		c.cancel()
	case awaitCall:
		return <-c.result
	default:
		return "no command for a client"
	}
	return done
}

func (c *clientEnd) begin(call Handler) {
	c.calls++
	request := fmt.Appendf(nil, "call-%d", c.calls)
	dials := c.conns.count()
	ctx, cancel := context.WithCancel(context.Background())
	c.cancel = cancel
	go func() {
		reply, err := call(ctx, request)
		switch {
		case err != nil:
			c.result <- Outcome(strings.ReplaceAll(string(c.describe(err)), "\n", "; "))
		case bytes.Equal(reply, replyOf(successor, request)):
			c.result <- answeredBySuccessor
		case !bytes.Equal(reply, replyOf(firstServer, request)):
			c.result <- Outcome(fmt.Sprintf("a wrong reply of %d bytes", len(reply)))
		case c.conns.count() > dials:
			c.result <- answeredAfterDial
		default:
			c.result <- answered
		}
	}()
}

func (c *clientEnd) stop() error { return c.client.Close() }
