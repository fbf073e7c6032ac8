// Package xotel reports RPC calls and the transport's counters to OpenTelemetry. A server takes two lines:
//
//	mux.Use(xotel.ServerMiddleware()) // before rpc.Listen
//	defer xotel.Observe(server)()
//
// So does a Client or a Pool:
//
//	client.Use(xotel.ClientMiddleware())
//	defer xotel.Observe(client)()
//
// It uses the global providers and propagator, unless options give others, and passes its own errors to [otel.Handle].
// docs/operating.md lists the spans and the metrics.
//
// It is a package of its own so that other programs link no OpenTelemetry.
package xotel

import (
	"slices"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

const scope = "github.com/goxprt/xprt/transport/rpc/xotel"

// An Option changes where reports go, or what they carry.
type Option func(*config)

type config struct {
	tracers    trace.TracerProvider
	meters     metric.MeterProvider
	propagator propagation.TextMapPropagator
	attrs      []attribute.KeyValue
}

// WithTracerProvider replaces the global provider.
func WithTracerProvider(p trace.TracerProvider) Option { return func(c *config) { c.tracers = p } }

// WithMeterProvider replaces the global provider.
func WithMeterProvider(p metric.MeterProvider) Option { return func(c *config) { c.meters = p } }

// WithPropagator replaces the global propagator, which carries a trace in a call's metadata.
func WithPropagator(p propagation.TextMapPropagator) Option {
	return func(c *config) { c.propagator = p }
}

// WithAttributes adds to all spans and metrics. Use it to tell apart several servers or clients of one process.
func WithAttributes(attrs ...attribute.KeyValue) Option {
	return func(c *config) { c.attrs = append(c.attrs, attrs...) }
}

func newConfig(opts []Option) config {
	var c config
	for _, opt := range opts {
		opt(&c)
	}
	if c.tracers == nil {
		c.tracers = otel.GetTracerProvider()
	}
	if c.meters == nil {
		c.meters = otel.GetMeterProvider()
	}
	if c.propagator == nil {
		c.propagator = otel.GetTextMapPropagator()
	}
	return c
}

// with returns a new slice of the user's attributes and more.
func (c config) with(more ...attribute.KeyValue) []attribute.KeyValue {
	return slices.Concat(c.attrs, more)
}

// checked reports an instrument's error. The instrument is usable all the same.
func checked[T any](instrument T, err error) T {
	if err != nil {
		otel.Handle(err)
	}
	return instrument
}
