package rpc

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A draft is a result in the making. It is reused by other calls, so a handler reaches it only
// through a [Reply].
type draft struct {
	result    *result
	server    *shared
	wire      rpcwire.ServeWire // is likely to send the reply
	takesData bool              // the caller has offered memory for bulk data, and it is unused
	blocks    []*region.Block   // the arguments' and those from Alloc; some may be nil
	charged   int64             // to the budget, for the blocks that the handler has asked for
	err       error
}

func (d *draft) write(p []byte) (int, error) {
	if err := d.grow(len(p), 0); err != nil {
		return 0, err
	}
	d.result.Stream = append(d.result.Stream, p...)
	return len(p), nil
}

func (d *draft) alloc(n int) ([]byte, error) {
	switch {
	case n < 0:
		return nil, d.refuse(fmt.Errorf("invalid size %d for Reply.Alloc", n))
	case n > d.server.cfg.MaxPayload:
		return nil, d.refuse(tooLarge("results", int64(n), d.server.cfg.MaxPayload))
	}
	b, err := d.block(n)
	if err != nil {
		return nil, err
	}
	d.blocks = append(d.blocks, b)
	return b.Bytes()[:n:n], nil
}

func (d *draft) writeData(p []byte) error {
	if !d.takesData {
		if err := d.grow(4+len(p)+codec.Pad(len(p)), 0); err != nil {
			return err
		}
		d.result.Stream = codec.AppendOpaque(d.result.Stream, p)
		return nil
	}
	if err := d.beginData(len(p)); err != nil || len(p) == 0 {
		return err
	}
	res := d.result
	if i := slices.IndexFunc(d.blocks, func(b *region.Block) bool { return b.Holds(p) }); i >= 0 {
		res.Data, res.DataBlock = p, d.blocks[i]
		return nil
	}
	b, err := d.block(len(p))
	if err == nil {
		d.blocks = append(d.blocks, b)
		res.Data, res.DataBlock = b.Bytes()[:copy(b.Bytes(), p)], b
	}
	return err
}

func (d *draft) lend(p []byte, own lending) error {
	if d.takesData {
		own.buffer = region.UseBuffer(p)
	}
	if own.buffer == nil {
		defer own.end()
		return d.writeData(p)
	}
	if err := d.beginData(len(p)); err != nil {
		own.end()
		return err
	}
	d.result.Data, d.result.DataBlock, d.result.lent = p, &own.buffer.Block, own
	return nil
}

// beginData writes the length word of a bulk result of n bytes.
func (d *draft) beginData(n int) error {
	if err := d.grow(4, n); err != nil {
		return err
	}
	d.takesData = false
	d.result.Stream = binary.BigEndian.AppendUint32(d.result.Stream, uint32(n))
	return nil
}

// grow makes room for n more bytes in the stream, if they and data more are within the limit.
func (d *draft) grow(n, data int) error {
	if d.err != nil {
		return d.err
	}
	res := d.result
	cfg, need := d.server.cfg, len(res.Stream)+n
	if size := int64(need) - codec.ReplyHeaderSize + int64(len(res.Data)+data); size > int64(cfg.MaxPayload)+rpcwire.PayloadSlack {
		return d.refuse(tooLarge("results", size, cfg.MaxPayload))
	}
	if need <= cap(res.Stream) || need <= cfg.Inline {
		return nil
	}
	b, err := d.block(max(need, min(2*len(res.Stream), cfg.MaxPayload+region.Headroom)))
	if err != nil {
		return err
	}
	if res.StreamBlock == nil {
		res.heap = res.Stream
	}
	res.Stream = append(b.Bytes()[:0], res.Stream...)
	res.StreamBlock.Release()
	d.charge(-res.StreamBlock.Size())
	res.StreamBlock = b
	return nil
}

func (d *draft) block(n int) (*region.Block, error) {
	b, err := d.wire.Block(n)
	if err != nil {
		return nil, d.refuse(err)
	}
	d.charge(b.Size())
	return b, nil
}

func (d *draft) charge(n int64) {
	d.charged += n
	d.server.memory.charge(n)
}

func (d *draft) refuse(err error) error {
	if d.err == nil {
		d.err = err
	}
	return err
}

// end frees all blocks but keep, which passes to the result.
func (d *draft) end(keep *region.Block) {
	for _, b := range d.blocks {
		if b != keep {
			b.Release()
		}
	}
	clear(d.blocks)
	*d = draft{blocks: d.blocks[:0]}
}
