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

// evictionTimeout is how long an eviction waits for a client to answer the callback.
var evictionTimeout = time.Second

// A cache keeps blocks in one piece of registered memory. To make room it evicts the least recently
// used.
type cache struct {
	buffer *rpc.Buffer

	mu    sync.Mutex
	freed sync.Cond // signalled when a block becomes idle
	idle  list.List // of *block: those that nobody is using, the least recently used first
	bySum map[sum]*block
}

// A block's data and sum do not change while it is in bySum. The cache's mu guards its other fields.
type block struct {
	data    []byte // its capacity is blockSize
	sum     sum
	users   int
	element *list.Element // its element of idle, while users is 0
	exports map[*rpc.Peer]*rpc.Export
}

func newCache(blocks int) (*cache, error) {
	const maxBlocks = 1 << 16
	if blocks < 1 || blocks > maxBlocks {
		return nil, fmt.Errorf("a cache of %d blocks is out of range; use 1 to %d", blocks, maxBlocks)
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
		b.element = c.idle.PushBack(b)
	}
	return c, nil
}

// lookup returns the block with this sum, or nil. The caller must release it.
func (c *cache) lookup(s sum) *block {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.bySum[s]
	if b != nil {
		c.useLocked(b)
	}
	return b
}

// evict returns a block to fill, which no client can reach any more. The caller must release it.
func (c *cache) evict(ctx context.Context) (*block, error) {
	b, err := c.awaitIdle(ctx)
	if err != nil {
		return nil, err
	}
	for peer, export := range b.exports {
		// The callback only spares the client a failed read. It is Close that makes the memory safe to
		// reuse.
		callCtx, cancel := context.WithTimeout(ctx, evictionTimeout)
		_ = peer.Do(callCtx, &rpc.Call{Proc: procEvicted, Args: b.sum[:], NoWait: true})
		cancel()
		err = errors.Join(err, export.Close())
	}
	clear(b.exports)
	if err != nil {
		return nil, err // a client may still reach the block, so it is never released
	}
	return b, nil
}

// awaitIdle waits until a block is idle, and takes the least recently used one out of the cache.
func (c *cache) awaitIdle(ctx context.Context) (*block, error) {
	stop := context.AfterFunc(ctx, func() { // ends the Wait below
		c.mu.Lock()
		defer c.mu.Unlock()
		c.freed.Broadcast()
	})
	defer stop()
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

// insert adds a block from evict to the cache, once its first n bytes have been filled.
func (c *cache) insert(b *block, n int) {
	b.data = b.data[:n]
	b.sum = sha256.Sum256(b.data)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.bySum[b.sum] = b
}

// export returns a handle by which peer can read b until it is evicted. The caller is using b.
func (c *cache) export(b *block, peer *rpc.Peer) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for other := range b.exports {
		if other.Context().Err() != nil { // that client has left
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
		c.idle.Remove(b.element)
	}
	b.users++
}

func (c *cache) release(b *block) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b.users--
	if b.users == 0 {
		b.element = c.idle.PushBack(b)
		c.freed.Broadcast()
	}
}
