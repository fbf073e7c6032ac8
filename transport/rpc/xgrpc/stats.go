package xgrpc

import (
	"context"
	"time"

	"google.golang.org/grpc/stats"
)

// observers are stats handlers. Check for nil before making an event, which allocates.
type observers []stats.Handler

func (o observers) tagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	for _, h := range o {
		ctx = h.TagRPC(ctx, info)
	}
	return ctx
}

func (o observers) report(ctx context.Context, event stats.RPCStats) {
	for _, h := range o {
		h.HandleRPC(ctx, event)
	}
}

// The side that an event is from.
const (
	atClient = true
	atServer = false
)

func (o observers) sent(ctx context.Context, client bool, m any, size sizes) {
	if o != nil {
		o.report(ctx, &stats.OutPayload{
			Client: client, Payload: m, SentTime: time.Now(),
			Length: size.plain, CompressedLength: size.packed, WireLength: size.packed,
		})
	}
}

func (o observers) received(ctx context.Context, client bool, m any, size sizes) {
	if o != nil {
		o.report(ctx, &stats.InPayload{
			Client: client, Payload: m, RecvTime: time.Now(),
			Length: size.plain, CompressedLength: size.packed, WireLength: size.packed,
		})
	}
}
