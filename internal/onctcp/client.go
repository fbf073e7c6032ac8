package onctcp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// A Client makes calls on one connection. It implements [wire.Association].
type Client struct {
	conn
	wire.StandardClient
	credits [quota.Levels]chan struct{} // semaphores that count each level's calls in flight
	turn    chan struct{}               // a semaphore that is held while a record is written

	mu      sync.Mutex
	lastXID uint32
	waiting map[uint32]chan answer
}

// An answer is a reply's record, or why that is dropped.
type answer struct {
	record []byte
	err    error
}

// NewClient returns a client, which owns nc. Start must follow.
func NewClient(nc net.Conn, cfg wire.Config) *Client {
	c := &Client{turn: make(chan struct{}, 1), lastXID: rand.Uint32(), waiting: make(map[uint32]chan answer)}
	c.init(nc, nc, cfg, int64(cfg.MaxPayload)+codec.MaxReplyHeader+wire.PayloadSlack)
	for level := range c.credits {
		c.credits[level] = make(chan struct{}, cfg.Credits)
	}
	return c
}

// Start begins to read replies.
func (c *Client) Start() {
	go func() {
		defer c.tasks.Done()
		for {
			if err := c.readReply(); err != nil {
				c.End(err)
				return
			}
		}
	}()
}

// End implements [wire.Association].
func (c *Client) End(cause error) { c.end(cause, nil) }

// InFlight implements [wire.Association].
func (c *Client) InFlight() (n int) {
	for _, credits := range c.credits {
		n += len(credits)
	}
	return n
}

// RoundTrip implements [wire.Association]. A call that is given up frees its credit at once, since the server may never answer.
func (c *Client) RoundTrip(ctx context.Context, call *wire.Call) error {
	if err := call.CheckStandard(c.cfg.MaxPayload); err != nil {
		return err
	}
	credits := c.credits[call.Level]
	if len(credits) == cap(credits) {
		c.cfg.Counters.CreditStalls.Inc()
	}
	if err := c.acquire(ctx, credits); err != nil {
		return err
	}
	defer func() { <-credits }()
	if err := c.acquire(ctx, c.turn); err != nil {
		return err
	}
	xid, answered := c.expect(call.XID)
	call.XID = xid
	defer c.forget(xid)
	call.Sent = true
	go c.write(encodeCall(xid, call)) // a copy, since a record cannot be cut short when its caller leaves

	select {
	case a := <-answered:
		return a.decode(call, c.cfg.MaxPayload)
	case <-ctx.Done():
		return ctx.Err()
	case <-c.ctx.Done():
	}
	select {
	case a := <-answered: // it came just before the end
		return a.decode(call, c.cfg.MaxPayload)
	default:
		return context.Cause(c.ctx)
	}
}

func (c *Client) acquire(ctx context.Context, semaphore chan struct{}) error {
	select {
	case semaphore <- struct{}{}:
		if c.ctx.Err() == nil && ctx.Err() == nil {
			return nil
		}
		<-semaphore
	case <-ctx.Done():
	case <-c.ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return context.Cause(c.ctx)
}

// expect returns the XID for a call. One that is sent again keeps its last, for the server's cache of replies.
func (c *Client) expect(last uint32) (xid uint32, answered chan answer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for xid = last; xid == 0 || c.waiting[xid] != nil; xid = c.lastXID {
		c.lastXID++
	}
	answered = make(chan answer, 1)
	c.waiting[xid] = answered
	return xid, answered
}

// forget unlists the call with xid, and returns the channel on which it waits, or nil.
func (c *Client) forget(xid uint32) chan answer {
	c.mu.Lock()
	defer c.mu.Unlock()
	answered := c.waiting[xid]
	delete(c.waiting, xid)
	return answered
}

func encodeCall(xid uint32, call *wire.Call) []byte {
	b := wire.GetBuffer(codec.MarkSize + codec.MaxCallHeader + len(call.Args) + len(call.Data) + wire.PayloadSlack)
	header := call.Header(xid)
	b = call.AppendArgs(header.Append(b[:codec.MarkSize]))
	codec.AppendMark(b[:0], len(b)-codec.MarkSize)
	return b
}

func (c *Client) write(record []byte) {
	c.cfg.Counters.Sent.Add(uint64(len(record)))
	_, err := c.Write(record)
	wire.PutBuffer(record)
	if err != nil {
		c.End(err)
	}
	<-c.turn
}

// readReply takes one record, and drops it unless a call waits for it.
func (c *Client) readReply() error {
	const startSize = 8 // the XID and the direction
	var record []byte
	err := c.in.begin()
	for len(record) < startSize && !c.in.ended() && (err == nil || errors.Is(err, errOversize)) {
		record, err = c.in.appendUpTo(record, startSize)
	}
	if err != nil && !errors.Is(err, errOversize) {
		return err
	}
	var answered chan answer
	if len(record) == startSize && !codec.IsCall(record) {
		answered = c.forget(binary.BigEndian.Uint32(record))
	}
	if answered == nil {
		return c.in.skip()
	}
	if err == nil {
		record, err = c.in.appendUpTo(record, math.MaxInt)
	}
	c.cfg.Counters.Received.Add(uint64(len(record)))
	switch {
	case errors.Is(err, errOversize):
		answered <- answer{err: fmt.Errorf("%w: %w", wire.ErrTooLarge, err)}
		return c.in.skip()
	case err == nil:
		answered <- answer{record: record}
	}
	return err
}

func (a answer) decode(call *wire.Call, limit int) error {
	if a.err != nil {
		return a.err
	}
	results, err := wire.ParseReply(a.record, limit)
	switch {
	case err != nil:
		return err
	case cap(call.Results) < len(results):
		call.Results = results
	default:
		call.Results = append(call.Results[:0], results...)
	}
	return nil
}
