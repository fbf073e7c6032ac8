package xotel_test

import (
	"context"
	"fmt"
	"log"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
	"github.com/goxprt/xprt/transport/rpc/xotel"
)

func Example() {
	// As in any program that uses OpenTelemetry.
	spans := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))
	otel.SetTextMapPropagator(propagation.TraceContext{})

	double := typed.Proc[int32, int32]{Program: 0x20000001, Version: 1, Procedure: 1, Name: "Double"}
	var mux rpc.Mux
	double.Handle(&mux, func(_ context.Context, n int32) (int32, error) { return 2 * n, nil })
	mux.Use(xotel.ServerMiddleware())
	server, err := rpc.Listen("mem://traced", &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	defer xotel.Observe(server)()

	client, err := rpc.Dial(context.Background(), server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	client.Use(xotel.ClientMiddleware())
	defer xotel.Observe(client)()

	fmt.Println(double.Call(context.Background(), client, 21))
	for _, span := range spans.Ended() {
		fmt.Println(span.SpanKind(), span.Name(), "has a parent:", span.Parent().IsValid())
	}
	// Output:
	// 42 <nil>
	// server Double has a parent: true
	// client Double has a parent: false
}
