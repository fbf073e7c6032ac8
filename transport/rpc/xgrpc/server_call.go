package xgrpc

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport/rpc"
)

var (
	errHeaderSent = status.Error(codes.Internal, "xgrpc: the header has been sent already")
	errReturned   = status.Error(codes.Internal, "xgrpc: the handler has returned")
	errPanicked   = status.Error(codes.Internal, "xgrpc: the handler panicked")
)

// maxCopiedReply is the largest reply that is marshalled aside and copied, which is cheaper than Reply.Alloc.
const maxCopiedReply = 4 << 10

// A serverCall is a call of any kind at its server. It is the [grpc.ServerTransportStream] in the handler's context.
type serverCall struct {
	*endpoint
	ctx    context.Context
	format *format
	peer   peer.Peer
	began  time.Time   // only for observers
	pipe   *rpc.Stream // nil if the header travels with the reply

	mu              sync.Mutex // held while the header is sent, which no message may pass
	stage           stage
	header, trailer metadata.MD
}

// A stage says what a handler may still set.
type stage uint8

const (
	beforeHeader stage = iota
	afterHeader
	returned
)

// begin reads the call's head, and returns the message that follows it. Unless it fails, end must follow.
func (c *serverCall) begin(ctx context.Context, e *endpoint, req *rpc.Request) (message []byte, _ error) {
	s := e.server
	args, _, err := rpc.Opaque(req.Args)
	if err != nil {
		return nil, errMalformed
	}
	p := parser{rest: args}
	subtype, compression, md := p.string(), p.string(), p.metadata()
	if p.err != nil {
		return nil, p.err
	}
	c.endpoint = e
	if c.format, err = s.formatFor(subtype, compression); err != nil {
		return nil, err
	}

	conn := s.peers.of(req.Peer, s.observers, atServer)
	if conn.tags != nil {
		ctx = taggedContext{ctx, conn.tags}
	}
	c.peer = peer.Peer{Addr: req.Remote, LocalAddr: req.Peer.LocalAddr(), AuthInfo: conn.auth}
	md = incomingMetadata(md, subtype)
	ctx = peer.NewContext(metadata.NewIncomingContext(ctx, md), &c.peer)
	c.ctx = grpc.NewContextWithServerTransportStream(ctx, c)
	if o := s.observers; o != nil {
		c.ctx, c.began = o.tagRPC(c.ctx, &stats.RPCTagInfo{FullMethodName: e.FullMethod}), time.Now()
		o.report(c.ctx, &stats.InHeader{
			FullMethod: e.FullMethod, Header: md.Copy(), Compression: compression, WireLength: len(args) - len(p.rest),
			RemoteAddr: c.peer.Addr, LocalAddr: c.peer.LocalAddr,
		})
		o.report(c.ctx, &stats.Begin{BeginTime: c.began, IsClientStream: e.IsClientStream, IsServerStream: e.IsServerStream})
	}
	return p.rest, nil
}

func (s *Server) formatFor(subtype, compression string) (*format, error) {
	if subtype == "" && compression == "" {
		return &s.format, nil
	}
	f := new(s.format)
	if codec := registeredCodec(subtype); codec != nil && !s.forcedCodec { // for an unknown one grpc-go tries protobuf too
		f.setCodec(codec)
	}
	if !f.setCompressor(compression) {
		return nil, status.Errorf(codes.Unimplemented, "xgrpc: the server has no compressor %.64q; import its package there", compression)
	}
	return f, nil
}

// end reports the outcome, a status error or nil.
func (c *serverCall) end(outcome *error) {
	if o := c.server.observers; o != nil {
		_, trailer := c.seal()
		o.report(c.ctx, &stats.OutTrailer{Trailer: trailer.Copy()})
		o.report(c.ctx, &stats.End{BeginTime: c.began, EndTime: time.Now(), Error: *outcome})
	}
}

// seal is called when the handler has returned. It returns the metadata that has yet to be sent.
func (c *serverCall) seal() (header, trailer metadata.MD) {
	c.mu.Lock()
	header, trailer, was := c.header, c.trailer, c.stage
	c.stage = returned
	c.mu.Unlock()
	if was == beforeHeader && len(header) > 0 {
		c.reportHeader(header)
	}
	return header, trailer
}

// failure returns what carries a status error to the caller.
func (c *serverCall) failure(err error) error {
	header, trailer := c.seal()
	return ending{status.Convert(err), header, trailer}.pack()
}

// serveCall is the [rpc.Handler] of a unary method.
func (e *endpoint) serveCall(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
	defer req.Release()
	c := new(serverCall)
	request, err := c.begin(ctx, e, req)
	if err != nil {
		return c.failure(err)
	}
	outcome := errPanicked
	defer c.end(&outcome)
	response, err := e.unary(e.impl, c.ctx, func(m any) error { return c.decode(request, m) }, e.server.unary)
	if err != nil {
		outcome = handlerError(err)
	} else {
		outcome = c.respond(reply, response)
	}
	if outcome != nil {
		return c.failure(outcome)
	}
	return nil
}

func (c *serverCall) decode(b []byte, m any) error {
	size, err := c.format.decode(b, m)
	if err == nil {
		c.server.observers.received(c.ctx, atServer, m, size)
	}
	return err
}

// respond writes the reply of a unary call.
func (c *serverCall) respond(reply *rpc.Reply, m any) error {
	p, err := c.format.measure(m)
	if err != nil {
		return err
	}
	defer p.free()
	_ = c.SendHeader(nil) // it fails if the handler has sent the header already
	header, trailer := c.seal()
	head := appendMetadata(appendMetadata(make([]byte, 0, 128), header), trailer)

	var b []byte
	if size := len(head) + p.packed; size <= maxCopiedReply {
		b = wire.GetBuffer(size)
		defer wire.PutBuffer(b)
	} else if b, err = reply.Alloc(size); err != nil {
		return withStatus(c.ctx, err)
	}
	if err := p.fill(b, head); err != nil {
		return err
	}
	if err := reply.WriteData(b); err != nil {
		return withStatus(c.ctx, err)
	}
	c.server.observers.sent(c.ctx, atServer, m, p.sizes)
	return nil
}

// Method implements [grpc.ServerTransportStream].
func (c *serverCall) Method() string { return c.FullMethod }

// SetHeader implements [grpc.ServerTransportStream].
func (c *serverCall) SetHeader(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.setHeaderLocked(md)
}

func (c *serverCall) setHeaderLocked(md metadata.MD) error {
	if c.stage != beforeHeader {
		return errHeaderSent
	}
	if len(md) > 0 {
		if err := checkMetadata(md); err != nil {
			return err
		}
		c.header = dropReserved(metadata.Join(c.header, md))
	}
	return nil
}

// SendHeader implements [grpc.ServerTransportStream].
func (c *serverCall) SendHeader(md metadata.MD) error {
	header, err := c.commitHeader(md)
	if err == nil {
		c.reportHeader(header)
	}
	return err
}

// commitHeader completes the header with md, and on a stream sends it.
func (c *serverCall) commitHeader(md metadata.MD) (metadata.MD, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.setHeaderLocked(md); err != nil {
		return nil, err
	}
	header := c.header
	if c.stage = afterHeader; c.pipe == nil {
		return header, nil
	}
	c.header = nil
	return header, c.sendMetadata(kindHeader, header)
}

func (c *serverCall) sendMetadata(kind byte, md metadata.MD) error {
	if err := c.pipe.Send(appendMetadata([]byte{kind}, md)); err != nil {
		return withStatus(c.ctx, err)
	}
	return nil
}

func (c *serverCall) reportHeader(header metadata.MD) {
	if o := c.server.observers; o != nil {
		o.report(c.ctx, &stats.OutHeader{Header: header.Copy(), Compression: c.format.compression()})
	}
}

// SetTrailer implements [grpc.ServerTransportStream].
func (c *serverCall) SetTrailer(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stage == returned {
		return errReturned
	}
	c.trailer = dropReserved(metadata.Join(c.trailer, md))
	return nil
}
