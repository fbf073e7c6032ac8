package xgrpc

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/transport/rpc"
)

// readyPause is the time between the attempts of a call with WaitForReady, once package rpc has stopped waiting.
const readyPause = 250 * time.Millisecond

var errInsecure = status.Error(codes.Unauthenticated, "xgrpc: the call's credentials need TLS; set rpc.Config.TLS")

// A clientCall is a call of any kind at its caller.
type clientCall struct {
	callOptions
	client   *client
	ctx      context.Context
	name     string
	opts     []grpc.CallOption
	began    time.Time // zero unless observers have been told
	outgoing metadata.MD

	mu        sync.Mutex
	peer      *peer.Peer // nil until a server is chosen, or if nobody wants it
	hasHeader bool
	header    metadata.MD
	trailer   metadata.MD
}

// begin appends the call's head to b. finish must follow, after an error too.
func (c *clientCall) begin(b []byte, desc *grpc.StreamDesc) ([]byte, error) {
	c.format = c.client.format
	if err := c.apply(c.opts); err != nil {
		return nil, err
	}
	if o := c.client.observers; o != nil {
		failFast := c.waitPolicy != untilReady
		c.ctx, c.began = o.tagRPC(c.ctx, &stats.RPCTagInfo{FullMethodName: c.name, FailFast: failFast}), time.Now()
		o.report(c.ctx, &stats.Begin{
			Client: true, BeginTime: c.began, FailFast: failFast, IsClientStream: desc.ClientStreams, IsServerStream: desc.ServerStreams,
		})
	}
	md, err := c.metadata()
	if err != nil {
		return nil, err
	}
	c.outgoing = md
	return appendMetadata(appendString(appendString(b, c.subtype), c.format.compression()), md), nil
}

// metadata returns all that the call sends, or nil.
func (c *clientCall) metadata() (metadata.MD, error) {
	md, _ := metadata.FromOutgoingContext(c.ctx)
	authority := cmp.Or(c.authority, c.client.authority)
	if c.creds != nil {
		tokens, err := c.tokens(cmp.Or(authority, defaultAuthority))
		if err != nil {
			return nil, err
		}
		md = metadata.Join(metadata.New(tokens), md)
	}
	if err := checkMetadata(md); err != nil {
		return nil, err
	}
	if md = dropReserved(md); authority != "" {
		md = metadata.Join(md, metadata.MD{authorityKey: {authority}})
	}
	return md, nil
}

// tokens asks the call's credentials. Those that need TLS are promised it, and onSend keeps that promise.
func (c *clientCall) tokens(authority string) (map[string]string, error) {
	info := credentials.RequestInfo{Method: c.name}
	if c.creds.RequireTransportSecurity() {
		info.AuthInfo = credentials.TLSInfo{CommonAuthInfo: private}
	}
	service := c.name[:max(0, strings.LastIndexByte(c.name, '/'))]
	audience := "https://" + strings.TrimSuffix(authority, ":443") + service
	tokens, err := c.creds.GetRequestMetadata(credentials.NewContextWithRequestInfo(c.ctx, info), audience)
	if _, ok := status.FromError(err); ok {
		switch status.Code(err) {
		case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted, codes.OutOfRange, codes.DataLoss:
			// These would pass for the service's own answer.
		default:
			return tokens, err
		}
	}
	return nil, status.Errorf(codes.Internal, "xgrpc: the call's credentials failed: %v", err)
}

// watchesServer reports whether the call needs onSend.
func (c *clientCall) watchesServer() bool {
	return c.wantsPeer || c.creds != nil || c.authority != "" || c.client.observers != nil
}

// onSend is the call's [rpc.Call].OnSend.
func (c *clientCall) onSend(server *rpc.Peer) error {
	secure := server.TLS()
	if secure == nil && c.creds != nil && c.creds.RequireTransportSecurity() {
		return errInsecure
	}
	if secure != nil && c.authority != "" {
		host, _, err := net.SplitHostPort(c.authority)
		if err != nil {
			host = c.authority
		}
		if len(secure.PeerCertificates) == 0 || secure.PeerCertificates[0].VerifyHostname(host) != nil {
			return status.Errorf(codes.Unavailable, "xgrpc: the server's certificate is not valid for the call's authority %q", c.authority)
		}
	}
	o := c.client.observers
	if o != nil { // only observers need the connection, which keeps the client alive until its end
		c.client.peers.of(server, o, atClient)
	}
	p := &peer.Peer{Addr: server.Addr(), LocalAddr: server.LocalAddr(), AuthInfo: authInfo(secure)}
	c.mu.Lock()
	c.peer = p
	c.mu.Unlock()
	if o != nil {
		o.report(c.ctx, &stats.OutHeader{
			Client: true, FullMethod: c.name, Header: c.outgoing.Copy(), Compression: c.format.compression(),
			Authority: cmp.Or(c.authority, c.client.authority, defaultAuthority), RemoteAddr: p.Addr, LocalAddr: p.LocalAddr,
		})
	}
	return nil
}

// again reports whether to make another attempt after err, once it is time for that.
func (c *clientCall) again(err error) bool {
	if c.waitPolicy != untilReady || c.ctx.Err() != nil || !errors.Is(err, rpc.ErrNotSent) {
		return false
	}
	if _, refused := status.FromError(err); refused || codeOf(err) != codes.Unavailable {
		return false
	}
	select {
	case <-time.After(readyPause):
	case <-c.ctx.Done(): // the next attempt fails with the context's error
	}
	return true
}

// explain returns the status error for an error of package rpc, and takes any metadata that has come with it.
func (c *clientCall) explain(err error) error {
	if failure, ok := errors.AsType[*rpc.Error](err); ok {
		e := unpack(failure)
		if e.header != nil {
			c.takeHeader(e.header)
		}
		c.takeTrailer(e.trailer)
		return e.status.Err()
	}
	if ended := c.ctx.Err(); ended != nil && c.waitPolicy == untilReady && errors.Is(err, rpc.ErrNotSent) {
		return &transportError{status.Newf(status.FromContextError(ended).Code(), "%v while waiting for a server: %v", ended, err), err}
	}
	explained := withStatus(c.ctx, err)
	if status.Code(explained) == codes.Unimplemented && !errors.Is(err, errors.ErrUnsupported) {
		return &transportError{status.Newf(codes.Unimplemented,
			"xgrpc: unknown method %s; the server must register its service before rpc.Listen", c.name), err}
	}
	return explained
}

func (c *clientCall) takeHeader(md metadata.MD) {
	c.mu.Lock()
	c.hasHeader, c.header = true, md
	c.mu.Unlock()
	if o := c.client.observers; o != nil {
		o.report(c.ctx, &stats.InHeader{Client: true, Header: c.headerCopy(), Compression: c.format.compression()})
	}
}

func (c *clientCall) takeTrailer(md metadata.MD) {
	c.mu.Lock()
	c.trailer = md
	c.mu.Unlock()
	if o := c.client.observers; o != nil {
		o.report(c.ctx, &stats.InTrailer{Client: true, Trailer: md.Copy()})
	}
}

// headerCopy returns nil if no header has come.
func (c *clientCall) headerCopy() metadata.MD {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.hasHeader {
		return nil
	}
	md := c.header.Copy()
	md[contentTypeKey] = []string{contentType(c.subtype)}
	return md
}

// Trailer implements [grpc.ClientStream].
func (c *clientCall) Trailer() metadata.MD {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.trailer.Copy()
}

// server returns nil if none was chosen.
func (c *clientCall) server() *peer.Peer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peer
}

// finish gives the outcome, a status error or nil, to the observers and the options.
func (c *clientCall) finish(outcome error) {
	if !c.began.IsZero() {
		c.client.observers.report(c.ctx, &stats.End{
			Client: true, BeginTime: c.began, EndTime: time.Now(), Error: outcome, Trailer: c.Trailer(),
		})
	}
	for _, opt := range c.opts {
		switch opt := opt.(type) {
		case grpc.HeaderCallOption:
			*opt.HeaderAddr = c.headerCopy()
		case grpc.TrailerCallOption:
			*opt.TrailerAddr = c.Trailer()
		case grpc.PeerCallOption:
			if p := c.server(); p != nil {
				*opt.PeerAddr = *p
			}
		}
	}
	for _, opt := range c.opts { // last, since it may read what the others have set
		if opt, ok := opt.(grpc.OnFinishCallOption); ok {
			opt.OnFinish(outcome)
		}
	}
}
