package xgrpc_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

func with(opts ...grpc.CallOption) []grpc.CallOption { return opts }

// everyKind makes a call of each kind with one message.
func everyKind(c *caller, m string, opts ...grpc.CallOption) {
	c.invoke(unary, say(m), opts...)
	for _, method := range []string{unary, upload, download, chat} {
		c.exchange(method, opts, m)
	}
}

// forBoth makes a scenario in which every method runs f on its first message, and then echoes that or fails.
func forBoth(s scenario, f func(ctx context.Context, l *log, m string) error) scenario {
	s.unary = func(ctx context.Context, l *log, m *text) (any, error) { return m, f(ctx, l, m.GetValue()) }
	s.stream = func(l *log, ss grpc.ServerStream) error {
		m := new(text)
		if err := ss.RecvMsg(m); err != nil {
			return err
		}
		if err := f(ss.Context(), l, m.GetValue()); err != nil {
			return err
		}
		return ss.SendMsg(m)
	}
	return s
}

var failures = map[string]error{
	"status":   status.Error(codes.NotFound, "own: no such key"),
	"odd text": status.Error(codes.Aborted, "own\x00 \t\r\n 100% ☺\x00"),
	"long":     status.Error(codes.Aborted, "own"+strings.Repeat("x", 5000)),
	"odd code": status.Error(1234, "own"),
	"wrapped":  fmt.Errorf("own: %w", status.Error(codes.DataLoss, "inside")),
	"plain":    errors.New("own: plain"),
	"EOF":      io.EOF,
	"deadline": fmt.Errorf("own: %w", context.DeadlineExceeded),
	"cancel":   context.Canceled,
	"details": func() error {
		s, _ := status.New(codes.FailedPrecondition, "own").WithDetails(say("first"), wrapperspb.Int32(2))
		return s.Err()
	}(),
}

var outcomeScenarios = []scenario{
	{name: "echo", traced: true, play: func(c *caller) {
		for _, size := range []int{0, 1, 4090, 4100, 70_000, 1 << 20} {
			c.invoke(unary, say(strings.Repeat("x", size)))
			c.exchange(chat, nil, "first", strings.Repeat("y", size), "last")
		}
	}},
	forBoth(scenario{name: "failures", play: func(c *caller) {
		for _, name := range []string{"status", "odd text", "long", "odd code", "wrapped", "plain", "EOF", "deadline", "cancel", "details"} {
			everyKind(c, name)
		}
	}}, func(_ context.Context, _ *log, m string) error { return failures[m] }),
	{name: "unknown methods", play: func(c *caller) {
		for _, method := range []string{"/test.Service/Other", "/test.Other/Unary", "nonsense"} {
			c.invoke(method, say(""))
			s, err := c.cc.NewStream(c.ctx, descs[chat], method)
			c.note("caller", err, s.RecvMsg(new(text)))
		}
	}},
	{
		name: "messages that cannot travel",
		unary: func(_ context.Context, _ *log, m *text) (any, error) {
			return map[string]any{"nil": nil, "nil pointer": (*text)(nil), "bad UTF-8": say("\xff"), "bytes": wrapperspb.Bytes([]byte{0xff})}[m.GetValue()], nil
		},
		play: func(c *caller) {
			for _, req := range []any{7, say("\xff"), wrapperspb.Bytes([]byte{0xff}), say("nil"), say("nil pointer"), say("bad UTF-8"), say("bytes")} {
				c.note("caller", c.cc.Invoke(c.ctx, unary, req, new(text)))
			}
		},
	},
	forBoth(scenario{name: "deadlines", play: func(c *caller) {
		parent := c.ctx
		c.ctx = context.WithoutCancel(parent)
		everyKind(c, "none")
		var cancel context.CancelFunc
		c.ctx, cancel = context.WithTimeout(c.ctx, 10*time.Hour)
		everyKind(c, "far")
		cancel()
		c.invoke(unary, say("cancelled"))
		c.ctx, cancel = context.WithTimeout(parent, -1)
		defer cancel()
		c.invoke(unary, say("expired"))
		_, err := c.cc.NewStream(c.ctx, descs[chat], chat)
		c.note("caller", err)
	}}, func(ctx context.Context, l *log, m string) error {
		deadline, ok := ctx.Deadline()
		l.note("handler", m, ok, ok && time.Until(deadline).Round(time.Hour) == 10*time.Hour)
		return nil
	}),
	forBoth(scenario{name: "identity", secure: true, play: func(c *caller) {
		var p peer.Peer
		c.invoke(unary, say(""), grpc.Peer(&p))
		c.note("caller", describePeer(&p, true))
		s := c.open(chat)
		c.note("caller", describePeer(peer.FromContext(s.Context())), s.SendMsg(say("")))
		c.drain(s)
	}}, func(ctx context.Context, l *log, _ string) error {
		method, _ := grpc.Method(ctx)
		l.note("handler", method, describePeer(peer.FromContext(ctx)))
		return nil
	}),
}

func describePeer(p *peer.Peer, _ bool) string {
	info := p.AuthInfo.(credentials.TLSInfo)
	return fmt.Sprint(p.Addr != nil, p.LocalAddr != nil, info.SecurityLevel, info.SPIFFEID, info.State.VerifiedChains[0][0].DNSNames)
}

func noteIncoming(ctx context.Context, l *log, _ string) error {
	md, ok := metadata.FromIncomingContext(ctx)
	l.note("handler", ok, md, md["content-type"], md[":authority"], len(md["user-agent"]))
	return nil
}

var metadataScenarios = []scenario{
	forBoth(scenario{name: "incoming metadata", traced: true, play: func(c *caller) {
		everyKind(c, "none")
		c.ctx = metadata.NewOutgoingContext(c.ctx, metadata.Pairs("a", "1", "B", "", "a", "2", "raw-bin", "\x00\xff", "long", strings.Repeat("x", 7000)))
		c.ctx = metadata.AppendToOutgoingContext(c.ctx, "a", "3")
		everyKind(c, "some")
	}}, noteIncoming),
	forBoth(scenario{name: "reserved and invalid metadata", play: func(c *caller) {
		parent := c.ctx
		for _, pair := range [][]string{
			{":authority", "other"}, {"content-type", "text/plain"}, {"grpc-timeout", "1n"}, {"user-agent", "other"},
			{"", "v"}, {"a b", "v"}, {"é", "v"}, {"k", "\n"}, {"k", "é"},
		} {
			c.ctx = metadata.AppendToOutgoingContext(parent, pair...)
			c.invoke(unary, say(""))
		}
	}}, noteIncoming),
	forBoth(scenario{name: "headers and trailers", traced: true, play: func(c *caller) {
		for _, steps := range []string{"set", "send", "trailer", "set set send trailer trailer", "send send set"} {
			everyKind(c, steps)
			everyKind(c, steps+" fail")
		}
	}}, func(ctx context.Context, l *log, steps string) error {
		for i, step := range strings.Fields(steps) {
			md := metadata.Pairs("k", fmt.Sprint(step, i), "k-bin", "\x00")
			switch step {
			case "set":
				l.note("handler", grpc.SetHeader(ctx, md))
			case "send":
				l.note("handler", grpc.SendHeader(ctx, md))
			case "trailer":
				l.note("handler", grpc.SetTrailer(ctx, md))
			default:
				return failures["details"]
			}
		}
		return nil
	}),
}

var streamScenarios = []scenario{
	{
		name: "a header comes before any message",
		stream: func(l *log, s grpc.ServerStream) error {
			l.note("handler", s.SetHeader(metadata.MD{"Bad Key": {""}}), s.SendHeader(metadata.Pairs("k", "v")))
			return echoStream(s)
		},
		play: func(c *caller) {
			s, read := c.open(chat), make(chan error)
			go func() { read <- s.RecvMsg(new(text)) }()
			header, err := s.Header()
			c.note("caller", header, err, s.SendMsg(say("")), <-read, s.CloseSend())
			c.drain(s)
		},
	},
	{
		name: "metadata without messages", traced: true,
		stream: func(_ *log, s grpc.ServerStream) error {
			m := new(text)
			err := s.RecvMsg(m)
			if strings.Contains(m.GetValue(), "header") {
				err = errors.Join(err, s.SetHeader(metadata.Pairs("h", "1")))
			}
			if strings.Contains(m.GetValue(), "trailer") {
				s.SetTrailer(metadata.Pairs("t", "2"))
			}
			return err
		},
		play: func(c *caller) {
			for _, m := range []string{"nothing", "header", "trailer", "header and trailer"} {
				c.exchange(download, nil, m)
				c.exchange(upload, nil, m)
			}
		},
	},
	{
		name: "an error follows the messages",
		stream: func(_ *log, s grpc.ServerStream) error {
			return errors.Join(s.SendMsg(say("one")), failures["status"])
		},
		play: func(c *caller) {
			for _, method := range []string{upload, chat} {
				c.exchange(method, nil)
			}
		},
	},
	{name: "too few and too many", play: func(c *caller) {
		c.exchange(download, nil)
		c.exchange(upload, nil)
		s, _ := c.cc.NewStream(c.ctx, descs[upload], upload)
		c.note("caller", s.SendMsg(say("one")), s.SendMsg(say("two")), s.CloseSend(), s.RecvMsg(new(text)))
		s, _ = c.cc.NewStream(c.ctx, descs[chat], download)
		c.note("caller", s.SendMsg(say("one")), s.SendMsg(say("two")), s.RecvMsg(new(text)))
	}},
	{name: "send after the end", play: func(c *caller) {
		s := c.open(chat)
		c.note("caller", s.CloseSend(), s.CloseSend(), s.SendMsg(say("late")))
	}},
	{
		name:   "send to a handler that has returned",
		stream: func(*log, grpc.ServerStream) error { return failures["status"] },
		play: func(c *caller) {
			s := c.open(chat)
			var err error
			for err == nil {
				err = s.SendMsg(say("more"))
			}
			c.note("caller", err)
			c.drain(s)
		},
	},
	{
		name: "cancellation",
		stream: func(l *log, s grpc.ServerStream) error {
			err := s.SendMsg(say("ready"))
			<-s.Context().Done()
			l.note("handler", err, s.RecvMsg(new(text)), s.SendMsg(say("late")) != nil)
			return nil
		},
		play: func(c *caller) {
			ctx, cancel := context.WithCancel(c.ctx)
			finished := make(chan error)
			s, err := c.cc.NewStream(ctx, descs[chat], chat, grpc.OnFinish(func(err error) { finished <- err }))
			c.note("caller", err, s.RecvMsg(new(text)))
			cancel()
			c.note("caller", <-finished, s.SendMsg(say("late")), s.RecvMsg(new(text)))
		},
	},
	{
		name: "a failed send or receive is the outcome", maxRecv: 100, maxSend: 50,
		stream: func(l *log, s grpc.ServerStream) error {
			err := echoStream(s)
			<-s.Context().Done()
			l.note("handler", err)
			return nil
		},
		play: func(c *caller) {
			c.exchange(chat, nil, "fits", strings.Repeat("x", 70))
			c.awaitHandlers()
			c.exchange(chat, nil, "fits", strings.Repeat("x", 170))
		},
	},
}

// jsonCodec is of grpc-go's older kind.
type jsonCodec struct{}

func (jsonCodec) Name() string                       { return "json" }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func init() { encoding.RegisterCodec(jsonCodec{}) }

// tokens are credentials that tell the handler what they were asked.
type tokens struct {
	needTLS bool
	err     error
}

func (c tokens) RequireTransportSecurity() bool { return c.needTLS }

func (c tokens) GetRequestMetadata(ctx context.Context, uri ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	if c.needTLS && credentials.CheckSecurityLevel(info.AuthInfo, credentials.PrivacyAndIntegrity) != nil {
		return nil, errors.New("no privacy")
	}
	return map[string]string{"Authorization": fmt.Sprint(uri, info.Method)}, c.err
}

func playCredentials(c *caller) {
	for _, creds := range []tokens{{}, {needTLS: true}, {err: errors.New("none")}, {err: failures["status"]}, {err: status.Error(codes.Unavailable, "own")}} {
		c.invoke(unary, say(""), grpc.PerRPCCredentials(creds))
	}
	for _, authority := range []string{serverName + ":7000", "other.invalid"} {
		c.invoke(unary, say(""), grpc.CallAuthority(authority))
	}
	s, err := c.cc.NewStream(c.ctx, descs[download], download, grpc.PerRPCCredentials(tokens{needTLS: true}))
	if c.note("caller", err); err == nil {
		c.note("caller", s.SendMsg(say("")))
		c.drain(s)
	}
}

// interceptorOption is what libraries pass to their own interceptors.
type interceptorOption struct{ grpc.EmptyCallOption }

var optionScenarios = []scenario{
	{name: "limits", maxRecv: 1000, maxSend: 500, play: func(c *caller) {
		for _, size := range []int{497, 498, 997, 998} {
			c.note("caller", c.cc.Invoke(c.ctx, unary, say(strings.Repeat("x", size)), new(text)))
		}
		for _, limit := range []int{6, 7} {
			for _, opt := range with(grpc.MaxCallSendMsgSize(limit), grpc.MaxCallRecvMsgSize(limit)) {
				c.note("caller", c.cc.Invoke(c.ctx, unary, say("12345"), new(text), opt))
				s, err := c.cc.NewStream(c.ctx, descs[download], download, opt)
				if c.note("caller", err); s.SendMsg(say("12345")) == nil {
					c.note("caller", s.RecvMsg(new(text)))
				}
			}
		}
	}},
	{name: "compression", traced: true, play: func(c *caller) {
		everyKind(c, strings.Repeat("x", 100_000), grpc.UseCompressor(gzip.Name))
	}},
	{name: "what compression hides", play: func(c *caller) {
		for _, opts := range [][]grpc.CallOption{{grpc.UseCompressor(gzip.Name)}, {grpc.UseCompressor("none such")}} {
			c.note("caller", c.cc.Invoke(c.ctx, unary, say(strings.Repeat("x", 4<<20)), new(text), opts...))
		}
		c.note("caller", c.cc.Invoke(c.ctx, unary, say(strings.Repeat("x", 5000)), new(text), grpc.UseCompressor(gzip.Name), grpc.MaxCallRecvMsgSize(1000)))
		c.invoke(unary, say("plain"), grpc.UseCompressor(encoding.Identity))
	}},
	forBoth(scenario{name: "codecs", play: func(c *caller) {
		everyKind(c, "by name", grpc.CallContentSubtype("json"))
		everyKind(c, "forced", grpc.ForceCodec(jsonCodec{}))
		everyKind(c, strings.Repeat("x", 5000), grpc.ForceCodecV2(struct{ encoding.CodecV2 }{encoding.GetCodecV2("proto")}))
		c.note("caller", c.cc.Invoke(c.ctx, unary, say(""), new(text), grpc.CallContentSubtype("none such")))
	}}, noteIncoming),
	forBoth(scenario{name: "credentials without TLS", play: playCredentials}, noteIncoming),
	forBoth(scenario{name: "credentials with TLS", secure: true, play: playCredentials}, noteIncoming),
	{name: "options that ask nothing more", traced: true, play: func(c *caller) {
		everyKind(c, "", interceptorOption{}, &interceptorOption{}, grpc.EmptyCallOption{}, grpc.MaxRetryRPCBufferSize(0), grpc.WaitForReady(true))
	}},
}
