package main

import (
	"container/list"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goxprt/xprt/transport/rpc"
)

// evictionNotice is how long an eviction waits for a client to hear of it.
const evictionNotice = time.Second

// A cache is blocks in one piece of registered memory. When it needs one, it takes the longest idle.
type cache struct {
	buffer *rpc.Buffer

	mu    sync.Mutex
	freed sync.Cond
	idle  list.List // of *block, the longest idle first
	bySum map[sum]*block
}

// A block is unchanging while it is in bySum. The cache's mu guards its other fields.
type block struct {
	data    []byte // its capacity is blockSize
	sum     sum
	users   int
	place   *list.Element // in idle, if it has no users
	exports map[*rpc.Peer]*rpc.Export
}

func newCache(blocks int) (*cache, error) {
	const most = 1 << 16
	if blocks < 1 || blocks > most {
		return nil, fmt.Errorf("a cache of %d blocks is out of range; use 1 to %d", blocks, most)
	}
	memory := make([]byte, blocks*blockSize)
	buffer, err := rpc.Register(memory)
	if err != nil {
		return nil, err
	}
	c := &cache{buffer: buffer, bySum: make(map[sum]*block)}
	c.freed.L = &c.mu
	for i := range blocks {
		b := &block{data: memory[i*blockSize:][:0:blockSize], exports: make(map[*rpc.Peer]*rpc.Export)}
		b.place = c.idle.PushBack(b)
	}
	return c, nil
}

// find returns the block with this content, for use until release; or nil.
func (c *cache) find(s sum) *block {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.bySum[s]
	if b != nil {
		c.useLocked(b)
	}
	return b
}

// take returns a block to fill, for use until release. No client can reach it.
func (c *cache) take(ctx context.Context) (*block, error) {
	b, err := c.awaitIdle(ctx)
	if err != nil {
		return nil, err
	}
	for peer, export := range b.exports {
		// The callback only spares the client a failed read. Close is what makes it safe to reuse the memory.
		notice, cancel := context.WithTimeout(ctx, evictionNotice)
		_ = peer.Do(notice, &rpc.Call{Proc: procEvicted, Args: b.sum[:], NoWait: true})
		cancel()
		err = errors.Join(err, export.Close())
	}
	clear(b.exports)
	if err != nil {
		return nil, err // the block is never used again
	}
	return b, nil
}

func (c *cache) awaitIdle(ctx context.Context) (*block, error) {
	defer context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.freed.Broadcast()
	})()
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.idle.Len() == 0 {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		c.freed.Wait()
	}
	b := c.idle.Front().Value.(*block)
	c.useLocked(b)
	if c.bySum[b.sum] == b {
		delete(c.bySum, b.sum)
	}
	return b, nil
}

// keep lists a block from take, whose first n bytes have been filled.
func (c *cache) keep(b *block, n int) {
	b.data = b.data[:n]
	b.sum = sha256.Sum256(b.data)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.bySum[b.sum] = b
}

// export returns the handle by which peer reads a block that is in use, until that is evicted.
func (c *cache) export(b *block, peer *rpc.Peer) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for other := range b.exports {
		if other.Context().Err() != nil { // it has gone
			_ = b.exports[other].Close() // a failure shows at the next Export
			delete(b.exports, other)
		}
	}
	if b.exports[peer] == nil {
		export, err := peer.Export(b.data, rpc.ReadOnly)
		if err != nil {
			return nil, err
		}
		b.exports[peer] = export
	}
	return b.exports[peer].Handle(), nil
}

func (c *cache) useLocked(b *block) {
	if b.users == 0 {
		c.idle.Remove(b.place)
	}
	b.users++
}

func (c *cache) release(b *block) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b.users--
	if b.users == 0 {
		b.place = c.idle.PushBack(b)
		c.freed.Broadcast()
	}
}
