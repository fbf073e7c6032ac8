package xotel

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

// An Observable has counters.
type Observable interface {
	*rpc.Server | *rpc.Client | *rpc.Pool | *transport.Listener | *transport.Conn
}

// Observe reports the counters of x whenever metrics are collected, until stop is called. It costs the calls nothing.
func Observe[T Observable](x T, opts ...Option) (stop func()) {
	cfg := newConfig(opts)
	switch x := any(x).(type) {
	case *rpc.Server:
		return observe(cfg, "server", func() []reading { return serverReadings(x.Stats()) })
	case *rpc.Client:
		return observe(cfg, "client", func() []reading { return clientReadings(x.Stats()) })
	case *rpc.Pool:
		return observe(cfg, "client", func() []reading { return poolReadings(x.Stats()) })
	case *transport.Listener:
		return observe(cfg, "listener", func() []reading { return listenerReadings(x.Stats()) })
	default:
		return observe(cfg, "conn", func() []reading { return connReadings(x.(*transport.Conn).Stats()) })
	}
}

// A kind says how the values of several observed things add up.
type kind int

const (
	total   kind = iota // only grows
	level               // adds up, and may fall
	process             // is the same for all
)

// A reading is one metric, with its value now.
type reading struct {
	kind
	name, unit, description string
	value                   float64
}

func (r reading) instrument(meter metric.Meter, prefix string) metric.Float64Observable {
	unit, description := metric.WithUnit(r.unit), metric.WithDescription(r.description)
	switch r.kind {
	case total:
		return checked(meter.Float64ObservableCounter(prefix+r.name, unit, description))
	case level:
		return checked(meter.Float64ObservableUpDownCounter(prefix+r.name, unit, description))
	}
	return checked(meter.Float64ObservableGauge("xprt."+r.name, unit, description))
}

// observe takes a read that returns the same metrics each time.
func observe(cfg config, role string, read func() []reading) (stop func()) {
	meter, attrs := cfg.meters.Meter(scope), metric.WithAttributes(cfg.attrs...)
	var instruments []metric.Observable
	for _, r := range read() {
		instruments = append(instruments, r.instrument(meter, "xprt."+role+"."))
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for i, r := range read() {
			if instrument := instruments[i].(metric.Float64Observable); r.kind == process {
				o.ObserveFloat64(instrument, r.value)
			} else {
				o.ObserveFloat64(instrument, r.value, attrs)
			}
		}
		return nil
	}, instruments...)
	if err != nil {
		otel.Handle(err)
	}
	return sync.OnceFunc(func() {
		if registration == nil {
			return
		}
		if err := registration.Unregister(); err != nil {
			otel.Handle(err)
		}
	})
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// traffic is what all kinds of stats have.
type traffic struct {
	fallback                              string
	sent, received, reconnects, drainLate uint64
	drainTime                             time.Duration
	registered                            int64
}

func (t traffic) and(more ...reading) []reading {
	return append(more,
		reading{level, "fallback", "1", "1 if a plain address is on TCP, and not on RDMA.", oneIf(t.fallback != "")},
		reading{total, "sent", "By", "Bytes sent.", float64(t.sent)},
		reading{total, "received", "By", "Bytes received.", float64(t.received)},
		reading{total, "reconnects", "{link}", "Links after the first.", float64(t.reconnects)},
		reading{total, "drain.time", "s", "Time spent on draining failed links.", t.drainTime.Seconds()},
		reading{total, "drain.timeouts", "{drain}", "Drains that hit their time limit.", float64(t.drainLate)},
		reading{process, "memory.registered", "By", "Memory that xprt has registered in the process.", float64(t.registered)},
	)
}

func bulkMemory(n int64) reading {
	return reading{process, "memory.bulk", "By", "Memory mapped for RPC's bulk data in the process.", float64(n)}
}

func serverReadings(s rpc.ServerStats) []reading {
	return traffic{s.Fallback, s.BytesSent, s.BytesReceived, s.Reconnects, s.DrainTimeouts, s.DrainTime, s.RegisteredBytes}.and(
		reading{level, "clients", "{client}", "Clients known now.", float64(s.Clients)},
		reading{level, "absent", "{client}", "Clients without a link.", float64(s.Absent)},
		reading{level, "handshakes", "{handshake}", "Pending handshakes.", float64(s.Handshakes)},
		reading{level, "running", "{call}", "Calls whose handler has not returned.", float64(s.Running)},
		reading{level, "waiting", "{call}", "Calls that wait for MaxMemory.", float64(s.Waiting)},
		reading{level, "exports", "{export}", "Open exports.", float64(s.Exports)},
		reading{level, "memory", "By", "Memory counted against MaxMemory.", float64(s.MemoryBytes)},
		reading{total, "refused", "{request}", "Connection requests turned away.", float64(s.Refused)},
		reading{total, "calls", "{call}", "Calls begun, streams included.", float64(s.Calls)},
		reading{total, "callbacks", "{call}", "Callbacks begun.", float64(s.Callbacks)},
		reading{total, "panics", "{panic}", "Panics in handlers.", float64(s.Panics)},
		reading{total, "resends", "{call}", "Calls that went on over a new link.", float64(s.Resends)},
		bulkMemory(s.BulkBytes),
	)
}

func clientReadings(s rpc.ClientStats) []reading {
	return callerReadings(s, 1, oneIf(s.Connected))
}

func poolReadings(s rpc.PoolStats) []reading {
	return callerReadings(s.ClientStats, float64(len(s.Servers)), float64(s.Ready))
}

func callerReadings(s rpc.ClientStats, servers, ready float64) []reading {
	return traffic{s.Fallback, s.BytesSent, s.BytesReceived, s.Reconnects, s.DrainTimeouts, s.DrainTime, s.RegisteredBytes}.and(
		reading{level, "servers", "{server}", "Servers known now.", servers},
		reading{level, "ready", "{server}", "Servers that have a link.", ready},
		reading{level, "in_flight", "{call}", "Calls that hold a credit.", float64(s.InFlight)},
		reading{total, "calls", "{call}", "Calls begun, streams included.", float64(s.Calls)},
		reading{total, "failures", "{call}", "Calls that returned an error.", float64(s.Failures)},
		reading{total, "accesses", "{access}", "Reads and writes of exports.", float64(s.Accesses)},
		reading{total, "dials", "{dial}", "Connects begun.", float64(s.DialAttempts)},
		reading{total, "resends", "{call}", "Calls that went on over a new link, or were sent again.", float64(s.Resends)},
		reading{total, "credit_stalls", "{call}", "Calls that waited for a credit.", float64(s.CreditStalls)},
		bulkMemory(s.BulkBytes),
	)
}

func listenerReadings(s transport.ListenerStats) []reading {
	s.Total.Fallback = s.Fallback
	return append(streamReadings(s.Total),
		reading{level, "conns", "{conn}", "Conns that are open, or wait for Accept.", float64(s.Conns)},
		reading{level, "absent", "{conn}", "Conns without a link.", float64(s.Absent)},
		reading{level, "waiting", "{conn}", "Conns that wait for Accept.", float64(s.Waiting)},
		reading{level, "handshakes", "{handshake}", "Pending handshakes.", float64(s.Handshakes)},
		reading{level, "held", "By", "Memory counted against MaxAbsentBytes.", float64(s.HeldBytes)},
		reading{total, "refused", "{request}", "Connection requests turned away.", float64(s.Refused)},
		reading{total, "plain", "{conn}", "Plain TCP clients taken.", float64(s.Plain)},
	)
}

func connReadings(s transport.Stats) []reading {
	return append(streamReadings(s),
		reading{level, "connected", "{conn}", "1 while there is a link.", oneIf(s.Connected)},
		reading{total, "dials", "{dial}", "Connects begun.", float64(s.DialAttempts)},
	)
}

func streamReadings(s transport.Stats) []reading {
	return traffic{s.Fallback, s.BytesSent, s.BytesReceived, s.Reconnects, s.DrainTimeouts, s.DrainTime, s.RegisteredBytes}.and(
		reading{total, "messages.sent", "{message}", "Messages sent.", float64(s.MessagesSent)},
		reading{total, "messages.received", "{message}", "Messages received.", float64(s.MessagesReceived)},
		reading{total, "replayed", "By", "Bytes sent again after a link failed.", float64(s.ReplayedBytes)},
		reading{total, "credit_stalls", "{stall}", "Times that data waited for the peer to post receives.", float64(s.CreditStalls)},
	)
}
