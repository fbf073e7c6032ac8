package stack

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/rpc"
	"slices"
	"sync"
)

// NetRPC returns the stack of net/rpc at its fastest: raw bytes in place of gob, and reused buffers.
func NetRPC() Stack {
	return Stack{
		Name: "netrpc", RPC: true, Shared: true,
		Listen: func(spec Spec, h Handler) (Server, error) {
			s := rpc.NewServer()
			if err := s.RegisterName("Bench", rawService(h)); err != nil {
				return nil, err
			}
			ln, err := spec.ListenTCP()
			if err != nil {
				return nil, err
			}
			return Accept(ln, func(c net.Conn) { s.ServeCodec(newRawCodec(c)) }), nil
		},
		Dial: func(ctx context.Context, url string, _ Spec, path *Path) (Client, error) {
			return Redial(ctx, NewSocket(url, path), func(c net.Conn) (Call, io.Closer) {
				client := rpc.NewClientWithCodec(newRawCodec(c))
				return func(request, buf []byte) ([]byte, error) {
					reply := RawMessage{body: buf}
					err := client.Call(rawMethod, &RawMessage{body: request}, &reply)
					return reply.body, err
				}, client
			})
		},
	}
}

const rawMethod = "Bench.Call"

// A RawMessage is an argument or a reply. net/rpc needs the type to be exported.
type RawMessage struct {
	body   []byte
	pooled *[]byte // the request's buffer, to be returned once the reply is written
}

var requestBuffers = sync.Pool{New: func() any { return new([]byte) }}

type rawService Handler

func (h rawService) Call(request, reply *RawMessage) error {
	*reply = RawMessage{h(request.body), request.pooled}
	return nil
}

// A rawCodec frames a message as its sequence number, its length and its bytes. net/rpc lets one
// goroutine read and one write at a time.
type rawCodec struct {
	net.Conn
	in *bufio.Reader
	// length is the size of the body that comes next.
	length int
	out    []byte
}

const (
	rawHeader = 12
	rawBuffer = 16 << 10
)

func newRawCodec(c net.Conn) *rawCodec {
	return &rawCodec{Conn: c, in: bufio.NewReaderSize(c, rawBuffer)}
}

func (c *rawCodec) write(seq uint64, body []byte) (err error) {
	c.out = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(c.out[:0], seq), uint32(len(body)))
	if len(body) > rawBuffer {
		_, err = (&net.Buffers{c.out, body}).WriteTo(c.Conn)
		return err
	}
	c.out = append(c.out, body...)
	_, err = c.Write(c.out)
	return err
}

func (c *rawCodec) readHeader(seq *uint64) error {
	header, err := c.in.Peek(rawHeader)
	if err != nil {
		return err
	}
	*seq, c.length = binary.LittleEndian.Uint64(header), int(binary.LittleEndian.Uint32(header[8:]))
	if c.length < 0 || c.length > MaxSize {
		return errors.New("the message is too large")
	}
	_, err = c.in.Discard(rawHeader)
	return err
}

func (c *rawCodec) readBody(into *[]byte) error {
	*into = slices.Grow((*into)[:0], c.length)[:c.length]
	_, err := io.ReadFull(c.in, *into)
	return err
}

func (c *rawCodec) WriteRequest(r *rpc.Request, v any) error {
	return c.write(r.Seq, v.(*RawMessage).body)
}

func (c *rawCodec) ReadRequestHeader(r *rpc.Request) error {
	r.ServiceMethod = rawMethod
	return c.readHeader(&r.Seq)
}

func (c *rawCodec) ReadRequestBody(v any) error {
	m := v.(*RawMessage)
	m.pooled = requestBuffers.Get().(*[]byte)
	err := c.readBody(m.pooled)
	m.body = *m.pooled
	return err
}

func (c *rawCodec) WriteResponse(r *rpc.Response, v any) error {
	m, ok := v.(*RawMessage)
	if !ok { // the request was cut short
		return errors.New(r.Error)
	}
	defer requestBuffers.Put(m.pooled)
	return c.write(r.Seq, m.body)
}

func (c *rawCodec) ReadResponseHeader(r *rpc.Response) error { return c.readHeader(&r.Seq) }

func (c *rawCodec) ReadResponseBody(v any) error {
	if m, ok := v.(*RawMessage); ok {
		return c.readBody(&m.body)
	}
	_, err := c.in.Discard(c.length) // the call has failed already
	return err
}
