package xotel_test

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xotel"
)

func proc(n uint32) rpc.Proc { return rpc.Proc{Program: 0x20000001, Version: 1, Procedure: n} }

var echo, fail, crash, relay, tail = proc(1), proc(2), proc(3), proc(4), proc(5)

// A rig is a server and a Pool that report to it.
type rig struct {
	*testing.T
	opts    []xotel.Option
	spans   *tracetest.SpanRecorder
	metrics *sdkmetric.ManualReader
	server  *rpc.Server
	pool    *rpc.Pool
}

func newRig(t *testing.T) *rig {
	r := &rig{T: t, spans: tracetest.NewSpanRecorder(), metrics: sdkmetric.NewManualReader()}
	r.opts = []xotel.Option{
		xotel.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans))),
		xotel.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.metrics))),
		xotel.WithPropagator(propagation.TraceContext{}), xotel.WithAttributes(attribute.String("team", "blue")),
	}
	var mux rpc.Mux
	mux.Use(xotel.ServerMiddleware(r.opts...))
	mux.Name(echo, "Echo")
	mux.Handle(echo, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		req.Release()
		return reply.WriteData(req.Args)
	})
	mux.Handle(fail, func(context.Context, *rpc.Request, *rpc.Reply) error {
		return &rpc.Error{Code: 7, Message: "full\x00cookie"} // as xgrpc packs a trailer
	})
	mux.Handle(crash, func(context.Context, *rpc.Request, *rpc.Reply) error { panic("oops") })
	mux.Handle(relay, func(ctx context.Context, _ *rpc.Request, _ *rpc.Reply) error {
		return r.pool.Do(ctx, &rpc.Call{Proc: echo})
	})
	mux.HandleStream(tail, func(_ context.Context, _ *rpc.Request, s *rpc.Stream) error {
		_, err := s.Recv(nil)
		return err
	})
	var err error
	r.server, err = rpc.Listen("tcp://127.0.0.1:0", &mux, &rpc.Config{Credits: 1})
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.server.Close() })
	r.pool, err = rpc.NewPool([]string{r.server.URL()}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.pool.Close() })
	r.pool.Use(xotel.ClientMiddleware(r.opts...))
	return r
}

func (r *rig) collect() map[string]metricdata.Aggregation {
	var all metricdata.ResourceMetrics
	require.NoError(r, r.metrics.Collect(r.Context(), &all))
	byName := make(map[string]metricdata.Aggregation)
	for _, scope := range all.ScopeMetrics {
		for _, m := range scope.Metrics {
			byName[m.Name] = m.Data
		}
	}
	return byName
}

func (r *rig) sum(name string) float64 {
	data := r.collect()[name]
	require.NotNil(r, data, name)
	return data.(metricdata.Sum[float64]).DataPoints[0].Value
}

func text(attrs []attribute.KeyValue, key attribute.Key) string {
	set := attribute.NewSet(attrs...)
	if v, ok := set.Value(key); ok {
		return v.String()
	}
	return ""
}

func TestOneTraceFollowsNestedCalls(t *testing.T) {
	r := newRig(t)
	told := false
	call := rpc.Call{Proc: relay, Name: "Relay", OnSend: func(*rpc.Peer) error {
		told = true
		return nil
	}}
	require.NoError(t, r.pool.Do(t.Context(), &call))
	require.True(t, told)

	spans := r.spans.Ended() // the innermost first
	require.Len(t, spans, 4)
	for i, name := range []string{"Echo", echo.String(), relay.String(), "Relay"} {
		require.Equal(t, name, spans[i].Name())
		require.Equal(t, []trace.SpanKind{trace.SpanKindServer, trace.SpanKindClient}[i%2], spans[i].SpanKind())
		require.Equal(t, "blue", text(spans[i].Attributes(), "team"))
		require.Equal(t, "127.0.0.1", text(spans[i].Attributes(), "network.peer.address"))
		if i > 0 {
			require.Equal(t, spans[i].SpanContext().SpanID(), spans[i-1].Parent().SpanID())
		}
	}
	require.Equal(t, r.server.Addr().String(), "127.0.0.1:"+text(spans[3].Attributes(), "network.peer.port"))
}

func TestFailuresHaveATypeOnBothSides(t *testing.T) {
	for p, want := range map[rpc.Proc][3]string{
		fail: {"service", "service", "7"}, crash: {"panic", "system"}, proc(99): {"unknown_procedure", "unknown_procedure"},
	} {
		r := newRig(t)
		require.Error(t, r.pool.Do(t.Context(), &rpc.Call{Proc: p}))
		spans := r.spans.Ended()
		require.Len(t, spans, 2)
		for i, span := range spans {
			require.Equal(t, codes.Error, span.Status().Code)
			require.Equal(t, want[i], text(span.Attributes(), "error.type"))
			require.Equal(t, want[2], text(span.Attributes(), "rpc.status_code"))
		}
	}
}

func TestSpansHaveNoMetadataOfAFailure(t *testing.T) {
	r := newRig(t)
	require.ErrorContains(t, r.pool.Do(t.Context(), &rpc.Call{Proc: fail}), "cookie")
	spans := r.spans.Ended()
	require.Len(t, spans, 2)
	for _, span := range spans {
		require.Equal(t, `error 7: "full"`, span.Status().Description)
	}
}

func TestCallsAreMeasured(t *testing.T) {
	r := newRig(t)
	for range 3 {
		require.NoError(t, r.pool.Do(t.Context(), &rpc.Call{Proc: echo, Name: "Echo", Args: make([]byte, 100), Into: make([]byte, 100)}))
	}
	all := r.collect()
	for _, side := range []string{"client", "server"} {
		times := all["rpc."+side+".call.duration"].(metricdata.Histogram[float64]).DataPoints
		require.Len(t, times, 1)
		require.EqualValues(t, 3, times[0].Count)
		require.Equal(t, "Echo", text(times[0].Attributes.ToSlice(), "rpc.method"))
		require.EqualValues(t, 300, all["xprt."+side+".call.args.size"].(metricdata.Histogram[int64]).DataPoints[0].Sum)
		require.EqualValues(t, 312, all["xprt."+side+".call.results.size"].(metricdata.Histogram[int64]).DataPoints[0].Sum)
	}
}

func TestUnknownProceduresShareOneSeries(t *testing.T) {
	r := newRig(t)
	for n := range uint32(5) {
		require.Error(t, r.pool.Do(t.Context(), &rpc.Call{Proc: proc(100 + n)}))
		require.Error(t, r.pool.Do(t.Context(), &rpc.Call{Proc: rpc.Proc{Program: n}}))
	}
	require.Len(t, r.collect()["rpc.server.call.duration"].(metricdata.Histogram[float64]).DataPoints, 1)
}

func TestSpanCoversAStream(t *testing.T) {
	r := newRig(t)
	s, err := r.pool.Open(t.Context(), &rpc.Call{Proc: tail})
	require.NoError(t, err)
	require.Empty(t, r.spans.Ended())
	require.NoError(t, s.Send(nil))
	_, err = s.Recv(nil)
	require.ErrorIs(t, err, io.EOF)
	spans := r.spans.Ended()
	require.Len(t, spans, 2)
	require.Equal(t, spans[1].SpanContext().SpanID(), spans[0].Parent().SpanID())
	require.Equal(t, codes.Unset, spans[1].Status().Code)
}

func TestTraceFailsNoCallWhoseMetadataIsFull(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.pool.Do(t.Context(), &rpc.Call{Proc: echo, Metadata: map[string]string{"k": strings.Repeat("v", 8<<10-1)}}))
}

func TestObserveReportsRPCCounters(t *testing.T) {
	r := newRig(t)
	client, err := rpc.Dial(t.Context(), r.server.URL(), nil)
	require.NoError(t, err)
	defer client.Close()
	stops := []func(){xotel.Observe(r.server, r.opts...), xotel.Observe(r.pool, r.opts...), xotel.Observe(client, r.opts...)}
	require.NoError(t, r.pool.Do(t.Context(), &rpc.Call{Proc: echo}))
	require.Error(t, client.Do(t.Context(), &rpc.Call{Proc: fail}))
	r.pool.Reconnect()
	require.Eventually(t, func() bool { return r.pool.Stats().Reconnects == 1 && r.pool.Stats().Ready == 1 }, time.Minute, time.Millisecond)
	for name, want := range map[string]float64{
		"xprt.server.calls": 2, "xprt.server.clients": 2, "xprt.client.calls": 2, "xprt.client.failures": 1,
		"xprt.client.ready": 2, "xprt.client.reconnects": 1,
	} {
		require.Equal(t, want, r.sum(name), name)
	}
	require.Len(t, r.collect()["xprt.memory.registered"].(metricdata.Gauge[float64]).DataPoints, 1)

	for _, stop := range append(stops, stops...) {
		stop()
	}
	require.NotContains(t, r.collect(), "xprt.server.calls")
}

func TestObserveReportsConnCounters(t *testing.T) {
	r := newRig(t)
	ln, err := transport.Listen("mem://"+t.Name(), nil)
	require.NoError(t, err)
	defer ln.Close()
	conn, err := transport.Dial(t.Context(), ln.URL(), nil)
	require.NoError(t, err)
	defer conn.Close()
	defer xotel.Observe(ln, r.opts...)()
	defer xotel.Observe(conn, r.opts...)()
	far, err := ln.Accept()
	require.NoError(t, err)
	defer far.Close()
	_, err = io.WriteString(conn, "hello")
	require.NoError(t, err)
	_, err = io.ReadFull(far, make([]byte, 5))
	require.NoError(t, err)
	require.EqualValues(t, 5, r.sum("xprt.conn.sent"))
	require.EqualValues(t, 5, r.sum("xprt.listener.received"))
	require.EqualValues(t, 1, r.sum("xprt.listener.conns"))
}
