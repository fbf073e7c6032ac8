//go:build unix

package differ

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"strings"
)

type clientEnd struct {
	describe  func(error) Outcome
	conns     *connections
	client    Client
	replySize int

	calls int
	// cancel cancels the last call.
	cancel context.CancelFunc
	result chan Outcome
}

func newClientEnd(software Software, cfg childConfig, conns *connections) *clientEnd {
	dial := cfg.dialer(conns)
	client, err := software.NewClient(cfg.Addr, func(ctx context.Context, network, addr string) (net.Conn, error) {
		return conns.watch(dial(ctx, network, addr))
	})
	must(err)
	return &clientEnd{describe: software.Describe, conns: conns, client: client, replySize: cfg.ReplySize, result: make(chan Outcome, 1)}
}

func (c *clientEnd) execute(cmd command) Outcome {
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
		case bytes.Equal(reply, replyOf(successor, request, c.replySize)):
			c.result <- answeredBySuccessor
		case !bytes.Equal(reply, replyOf(firstServer, request, c.replySize)):
			c.result <- Outcome(fmt.Sprintf("a wrong reply of %d bytes", len(reply)))
		case c.conns.count() > dials:
			c.result <- answeredAfterDial
		default:
			c.result <- answered
		}
	}()
}

func (c *clientEnd) stop() error { return c.client.Close() }
