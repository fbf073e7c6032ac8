package xotel

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

// Attributes, as OpenTelemetry's semantic conventions name them.
const (
	keySystem      = attribute.Key("rpc.system.name")
	keyMethod      = attribute.Key("rpc.method")
	keyStatus      = attribute.Key("rpc.status_code")
	keyErrorType   = attribute.Key("error.type")
	keyPeerAddress = attribute.Key("network.peer.address")
	keyPeerPort    = attribute.Key("network.peer.port")

	other = "_OTHER" // stands for any value that would make too many series
)

// The conventions' bounds start at 5 ms, and would put most calls in one bucket.
var (
	durationBounds = []float64{1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10}
	sizeBounds     = []float64{64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20}
)

var errPanic = errors.New("the call ended in a panic")

// A side records the calls of a client, or of a server.
type side struct {
	config
	kind          trace.SpanKind
	tracer        trace.Tracer
	duration      metric.Float64Histogram
	args, results metric.Int64Histogram
}

func newSide(kind trace.SpanKind, opts []Option) *side {
	s := &side{config: newConfig(opts), kind: kind}
	meter, name := s.meters.Meter(scope), kind.String()
	size := func(of, description string) metric.Int64Histogram {
		return checked(meter.Int64Histogram("xprt."+name+".call."+of+".size", metric.WithUnit("By"),
			metric.WithDescription(description), metric.WithExplicitBucketBoundaries(sizeBounds...)))
	}
	s.tracer = s.tracers.Tracer(scope)
	s.duration = checked(meter.Float64Histogram("rpc."+name+".call.duration", metric.WithUnit("s"),
		metric.WithDescription("The time that a call or a stream has taken."), metric.WithExplicitBucketBoundaries(durationBounds...)))
	s.args, s.results = size("args", "A call's arguments, with bulk data."), size("results", "A call's results, with bulk data.")
	return s
}

// A record is one call, from its start.
type record struct {
	span          trace.Span
	began         time.Time
	method        string
	args, results int
	err           error
}

func (s *side) start(ctx context.Context, name string, proc rpc.Proc, args int) (context.Context, record) {
	r := record{began: time.Now(), method: name, args: args, err: errPanic}
	if name == "" {
		r.method = proc.String()
	}
	attrs := s.with(keySystem.String("xprt"), keyMethod.String(r.method))
	ctx, r.span = s.tracer.Start(ctx, r.method, trace.WithSpanKind(s.kind), trace.WithAttributes(attrs...))
	return ctx, r
}

func (s *side) end(ctx context.Context, r *record) {
	var outcome []attribute.KeyValue
	if r.err != nil {
		outcome = append(outcome, keyErrorType.String(errorType(r.err)))
		if own, ok := errors.AsType[*rpc.Error](r.err); ok {
			outcome = append(outcome, keyStatus.String(strconv.FormatUint(uint64(own.Code), 10)))
		}
		r.span.SetAttributes(outcome...)
		r.span.SetStatus(codes.Error, describe(r.err))
	}
	r.span.End()
	attrs := append(s.with(keySystem.String("xprt"), keyMethod.String(r.method)), outcome...)
	set := metric.WithAttributeSet(attribute.NewSet(attrs...))
	s.duration.Record(ctx, time.Since(r.began).Seconds(), set)
	s.args.Record(ctx, int64(r.args), set)
	if r.err == nil {
		s.results.Record(ctx, int64(r.results), set)
	}
}

// ServerMiddleware returns what [rpc.Mux.Use] takes. Each call and stream gets a span, in its caller's trace, and is measured.
func ServerMiddleware(opts ...Option) func(rpc.Handler) rpc.Handler {
	s := newSide(trace.SpanKindServer, opts)
	return func(next rpc.Handler) rpc.Handler {
		return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
			ctx = s.propagator.Extract(ctx, propagation.MapCarrier(req.Metadata))
			ctx, r := s.start(ctx, req.Name, req.Proc, len(req.Args))
			defer s.end(ctx, &r)
			notePeer(r.span, req.Remote)
			r.err = next(ctx, req, reply)
			r.args, r.results = r.args+len(req.Data), reply.Len() // a Placer has set Data by now
			if req.Name == "" && isUnknown(r.err) {               // the numbers are the client's choice
				r.method = other
			}
			return r.err
		}
	}
}

// ClientMiddleware returns what [rpc.Client.Use] and [rpc.Pool.Use] take. Each call and stream gets a span, whose trace
// goes to the server in the metadata, and is measured.
func ClientMiddleware(opts ...Option) rpc.Middleware {
	s := newSide(trace.SpanKindClient, opts)
	return func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		ctx, r := s.start(ctx, call.Name, call.Proc, len(call.Args)+len(call.Data))
		defer s.end(ctx, &r)
		if call.Metadata == nil { // outer middleware may pass a Call of its own
			call.Metadata = map[string]string{}
		}
		s.propagator.Inject(ctx, metadata{call.Metadata})
		if span, onSend := r.span, call.OnSend; span.IsRecording() {
			defer func() { call.OnSend = onSend }() // outer middleware may make the call again
			call.OnSend = func(server *rpc.Peer) error {
				notePeer(span, server.Addr())
				if onSend == nil {
					return nil
				}
				return onSend(server)
			}
		}
		r.err = next(ctx, call)
		r.results = len(call.Results) + len(call.ResultData)
		return r.err
	}
}

// metadata leaves out what would put a call over the limit, and so fail it.
type metadata struct{ propagation.MapCarrier }

func (m metadata) Set(key, value string) {
	size := len(key) + len(value)
	for k, v := range m.MapCarrier {
		if k != key {
			size += len(k) + len(v)
		}
	}
	if size <= codec.MaxMetadata {
		m.MapCarrier[key] = value
	}
}

func notePeer(span trace.Span, addr net.Addr) {
	if addr == nil || !span.IsRecording() {
		return
	}
	if at, err := netip.ParseAddrPort(addr.String()); err == nil {
		span.SetAttributes(keyPeerAddress.String(at.Addr().String()), keyPeerPort.Int(int(at.Port())))
	} else {
		span.SetAttributes(keyPeerAddress.String(addr.String()))
	}
}

// describe leaves out what follows a NUL in a service's error. Package xgrpc puts headers and trailers there, which may be secret.
func describe(err error) string {
	if own, ok := errors.AsType[*rpc.Error](err); ok {
		if text, _, cut := strings.Cut(own.Message, "\x00"); cut {
			err = &rpc.Error{Code: own.Code, Message: text}
		}
	}
	return err.Error()
}

func isUnknown(err error) bool {
	_, version := errors.AsType[*rpc.VersionError](err)
	return version || errors.Is(err, rpc.ErrProgramUnavailable) || errors.Is(err, rpc.ErrProcedureUnavailable)
}

// errorTypes has the values of error.type. The first that matches applies.
var errorTypes = []struct {
	err  error
	name string
}{
	{errPanic, "panic"},
	{rpc.ErrOutcomeUnknown, "outcome_unknown"},
	{rpc.ErrSystem, "system"},
	{context.DeadlineExceeded, "deadline_exceeded"},
	{context.Canceled, "canceled"},
	{rpc.ErrGarbageArgs, "garbage_args"},
	{rpc.ErrTooLarge, "too_large"},
	{rpc.ErrTooManyStreams, "too_many_streams"},
	{transport.ErrRefused, "refused"},
	{transport.ErrConnLost, "connection_lost"},
	{net.ErrClosed, "closed"},
	{rpc.ErrNotSent, "not_sent"},
}

func errorType(err error) string {
	if _, ok := errors.AsType[*rpc.Error](err); ok {
		return "service"
	}
	if _, ok := errors.AsType[rpc.AuthError](err); ok {
		return "denied"
	}
	if isUnknown(err) {
		return "unknown_procedure"
	}
	for _, t := range errorTypes {
		if errors.Is(err, t.err) {
			return t.name
		}
	}
	return other
}
