package xgrpc

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"math"
	"reflect"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport/rpc"
)

const (
	// unlimited leaves a message's size to rpc.Config.MaxPayload. It is no value that a user would set.
	unlimited = math.MaxInt - 1
	// maxInflated then limits what a compressed one grows to, which MaxMemory does not count. It is grpc-go's default.
	maxInflated = 4 << 20
)

// A format turns the messages of a call into bytes, and back.
type format struct {
	codec      encoding.CodecV2
	direct     bool                // codec is grpc-go's own, so package proto can do its work in place
	compressor encoding.Compressor // or nil

	maxSend, maxRecv int
}

func defaultFormat() format {
	f := format{maxSend: unlimited, maxRecv: unlimited}
	f.setCodec(registeredCodec(protocodec.Name))
	return f
}

func (f *format) setCodec(codec encoding.CodecV2) {
	t := reflect.TypeOf(codec)
	f.codec, f.direct = codec, t != nil && t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto"
}

// setCompressor reports whether the name is registered, or asks for none.
func (f *format) setCompressor(name string) bool {
	if name == "" || name == encoding.Identity {
		return true
	}
	f.compressor = encoding.GetCompressor(name)
	return f.compressor != nil
}

func (f *format) compression() string {
	if f.compressor == nil {
		return ""
	}
	return f.compressor.Name()
}

// registeredCodec returns nil if there is none.
func registeredCodec(name string) encoding.CodecV2 {
	if codec := encoding.GetCodec(name); codec != nil {
		return sliceCodec{codec, name}
	}
	return encoding.GetCodecV2(name)
}

// A sliceCodec adapts grpc-go's older codecs, which may keep what they unmarshal.
type sliceCodec struct {
	codec interface {
		Marshal(v any) ([]byte, error)
		Unmarshal(data []byte, v any) error
	}
	name string
}

func (c sliceCodec) Name() string { return c.name }

func (c sliceCodec) Marshal(v any) (mem.BufferSlice, error) {
	data, err := c.codec.Marshal(v)
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (c sliceCodec) Unmarshal(data mem.BufferSlice, v any) error {
	return c.codec.Unmarshal(data.Materialize(), v)
}

// sizes are a message's, before and after compression.
type sizes struct{ plain, packed int }

// A payload is a message whose size is known, so that it can be written where it is sent from.
type payload struct {
	sizes
	message proto.Message // if it has yet to be marshalled
	data    mem.BufferSlice
}

// measure is the first half of encoding m. The payload's free must follow.
func (f *format) measure(m any) (p payload, err error) {
	if message, ok := m.(proto.Message); ok && f.direct && f.compressor == nil {
		p.message, p.plain = message, proto.Size(message)
	} else if m != nil { // grpc-go sends nil as an empty message
		if p.data, err = f.codec.Marshal(m); err != nil {
			return payload{}, marshalError(err)
		}
		p.plain = p.data.Len()
	}
	if p.packed = p.plain; f.compressor != nil {
		plain := p.data
		defer plain.Free()
		if p.data, err = compress(f.compressor, plain); err != nil {
			return payload{}, status.Errorf(codes.Internal, "xgrpc: cannot compress the message: %v", err)
		}
		p.packed = p.data.Len()
	}
	if p.packed > f.maxSend {
		p.free()
		return payload{}, status.Errorf(codes.ResourceExhausted,
			"xgrpc: a message of %d bytes is over the limit of %d; raise MaxSendMsgSize or MaxCallSendMsgSize", p.packed, f.maxSend)
	}
	return p, nil
}

func (p *payload) free() { p.data.Free() }

// fill writes head and the message to b, which has their size.
func (p *payload) fill(b, head []byte) error {
	b = b[copy(b, head):]
	if p.message == nil {
		p.data.CopyTo(b)
		return nil
	}
	out, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(b[:0:len(b)], p.message)
	if err == nil && len(out) != len(b) { // the rest of b is another call's data
		err = errors.New("it was changed meanwhile")
	}
	if err != nil {
		return marshalError(err)
	}
	return nil
}

func marshalError(err error) error {
	return status.Errorf(codes.Internal, "xgrpc: cannot marshal the message: %v", err)
}

// encode returns head and m, in a buffer for [wire.PutBuffer].
func (f *format) encode(head []byte, m any) ([]byte, sizes, error) {
	p, err := f.measure(m)
	if err != nil {
		return nil, sizes{}, err
	}
	defer p.free()
	b := wire.GetBuffer(len(head) + p.packed)
	return b, p.sizes, p.fill(b, head)
}

// sendMessage sends what encode has returned, and gives that memory back.
func sendMessage(pipe *rpc.Stream, b []byte) error {
	err := pipe.Send(b)
	if !errors.Is(err, rpc.ErrBufferExposed) {
		wire.PutBuffer(b)
	}
	return err
}

// decode keeps nothing of b.
func (f *format) decode(b []byte, m any) (size sizes, err error) {
	size.packed = len(b)
	if len(b) > f.maxRecv {
		return size, tooLargeToReceive(f.maxRecv)
	}
	if f.compressor != nil {
		if b, err = f.inflate(b); err != nil {
			return size, err
		}
	}
	size.plain = len(b)
	if message, ok := m.(proto.Message); ok && f.direct {
		err = proto.Unmarshal(b, message)
	} else {
		data := mem.BufferSlice{mem.Copy(b, mem.DefaultBufferPool())} // a codec may keep a reference
		defer data.Free()
		err = f.codec.Unmarshal(data, m)
	}
	if err != nil {
		return size, status.Errorf(codes.Internal, "xgrpc: cannot unmarshal the message: %v", err)
	}
	return size, nil
}

func tooLargeToReceive(limit int) error {
	return status.Errorf(codes.ResourceExhausted,
		"xgrpc: a message is over the receiver's limit of %d bytes; raise MaxRecvMsgSize or MaxCallRecvMsgSize", limit)
}

func compress(c encoding.Compressor, plain mem.BufferSlice) (mem.BufferSlice, error) {
	var packed bytes.Buffer
	w, err := c.Compress(&packed)
	if err != nil {
		return nil, err
	}
	for _, part := range plain {
		if _, err := w.Write(part.ReadOnlyData()); err != nil {
			return nil, err
		}
	}
	err = w.Close()
	return mem.BufferSlice{mem.SliceBuffer(packed.Bytes())}, err
}

func (f *format) inflate(packed []byte) ([]byte, error) {
	limit := f.maxRecv
	if limit == unlimited {
		limit = maxInflated
	}
	var plain []byte
	r, err := f.compressor.Decompress(bytes.NewReader(packed))
	if err == nil {
		plain, err = io.ReadAll(io.LimitReader(r, int64(min(limit, unlimited))+1))
		if closer, ok := r.(io.Closer); ok {
			err = cmp.Or(err, closer.Close())
		}
	}
	switch {
	case err != nil:
		return nil, status.Errorf(codes.Internal, "xgrpc: cannot decompress the message: %v", err)
	case len(plain) > limit:
		return nil, tooLargeToReceive(limit)
	}
	return plain, nil
}
