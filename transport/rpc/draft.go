package rpc

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

// A draft is a result in the making. It is reused by other calls, so a handler reaches it only
// through a [Reply].
type draft struct {
	result  *result
	peer    *peer
	link    *link.Link // whose domain is likely to send the reply
	chunked bool       // the caller offered a Write chunk, and it is unused
	blocks  []*block   // the arguments' and those from Alloc
	err     error
}

func (d *draft) write(p []byte) (int, error) {
	if err := d.grow(len(p), 0); err != nil {
		return 0, err
	}
	d.result.stream = append(d.result.stream, p...)
	return len(p), nil
}

func (d *draft) alloc(n int) ([]byte, error) {
	switch {
	case n < 0:
		return nil, d.refuse(fmt.Errorf("invalid size %d for Reply.Alloc", n))
	case n > d.peer.srv.cfg.MaxPayload:
		return nil, d.refuse(tooLarge("results", int64(n), d.peer.srv.cfg.MaxPayload))
	}
	b, err := d.block(n)
	if err != nil {
		return nil, err
	}
	d.blocks = append(d.blocks, b)
	return b.mem[:n:n], nil
}

func (d *draft) writeData(p []byte) error {
	if !d.chunked {
		if err := d.grow(4+len(p)+codec.Pad(len(p)), 0); err != nil {
			return err
		}
		d.result.stream = codec.AppendOpaque(d.result.stream, p)
		return nil
	}
	if err := d.grow(4, len(p)); err != nil {
		return err
	}
	res := d.result
	d.chunked = false
	res.stream = binary.BigEndian.AppendUint32(res.stream, uint32(len(p)))
	if len(p) == 0 {
		return nil
	}
	if i := slices.IndexFunc(d.blocks, func(b *block) bool { return b.holds(p) }); i >= 0 {
		res.data, res.dataBlock = p, d.blocks[i]
		return nil
	}
	b, err := d.block(len(p))
	if err == nil {
		d.blocks = append(d.blocks, b)
		res.data, res.dataBlock = b.mem[:copy(b.mem, p)], b
	}
	return err
}

// grow makes room for n more bytes in the stream, if they and data more are within the limit.
func (d *draft) grow(n, data int) error {
	if d.err != nil {
		return d.err
	}
	res := d.result
	cfg, need := d.peer.srv.cfg, len(res.stream)+n
	if size := int64(need) - codec.ReplyHeaderSize + int64(len(res.data)+data); size > int64(cfg.MaxPayload)+payloadSlack {
		return d.refuse(tooLarge("results", size, cfg.MaxPayload))
	}
	if need <= cap(res.stream) || need <= cfg.Inline {
		return nil
	}
	b, err := d.block(max(need, min(2*len(res.stream), cfg.MaxPayload+headroom)))
	if err != nil {
		return err
	}
	if res.streamBlock == nil {
		res.heap = res.stream
	}
	res.stream = append(b.mem[:0], res.stream...)
	res.streamBlock.release()
	res.streamBlock = b
	return nil
}

func (d *draft) block(n int) (*block, error) {
	a := holdArena(d.link, serverSide)
	if a != nil {
		defer a.dom.Release()
	}
	b, err := a.get(n, d.peer.session.Serial())
	if err != nil {
		return nil, d.refuse(err)
	}
	return b, nil
}

func (d *draft) refuse(err error) error {
	if d.err == nil {
		d.err = err
	}
	return err
}

// end frees the blocks that the result does not need. Until then the draft owns the data's too.
func (d *draft) end() {
	for _, b := range d.blocks {
		if b != d.result.dataBlock {
			b.release()
		}
	}
	clear(d.blocks)
	*d = draft{blocks: d.blocks[:0]}
}
