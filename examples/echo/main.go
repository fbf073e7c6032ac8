// Echo sends bytes through a connection whose link keeps failing, and gets them back intact.
//
//	echo [-addr ADDR]                                      both sides in one process, verified
//	echo server [-addr ADDR]
//	echo client [-addr ADDR] [-break-every DURATION] <in >out
//
// With -rpc, each mode uses RPC calls in place of a stream. A server listens on loopback unless -addr
// says otherwise. So does the first form, except on a host with an RDMA device, since RDMA does not
// serve loopback.
//
// Start reading at stream.go, which is a server and a client on package transport, or at rpc.go, which
// is the same on package rpc. The first form is in demo.go.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(1)
	}
}

// demoAddr returns the demo's default address: loopback, unless there is an RDMA device to try.
func demoAddr() string {
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 {
		return ":0"
	}
	return "localhost:0"
}

func run(args []string) error {
	mode, defaultAddr := "", demoAddr()
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		mode, defaultAddr, args = args[0], "localhost:7000", args[1:]
	}
	flags := flag.NewFlagSet("echo [server|client]", flag.ExitOnError)
	addr := flags.String("addr", defaultAddr, "host:port, rdma://host:port or tcp://host:port")
	breakEvery := flags.Duration("break-every", 0, "as the client, drop the link this often")
	useRPC := flags.Bool("rpc", false, "use RPC calls in place of a stream")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q; give the mode first, and the address with -addr", flags.Arg(0))
	}
	if *breakEvery < 0 {
		return fmt.Errorf("-break-every %v is negative; use a duration such as 10ms", *breakEvery)
	}

	demo, server, client := streamDemo, streamServer, streamClient
	if *useRPC {
		demo, server, client = rpcDemo, rpcServer, rpcClient
	}
	switch mode {
	case "":
		return demo(*addr, os.Stdout)
	case "server":
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return server(ctx, *addr, os.Stdout)
	case "client":
		return client(*addr, *breakEvery, os.Stdin, os.Stdout, os.Stderr)
	}
	return fmt.Errorf("unknown mode %q; use server, client or none", mode)
}

// every calls f at each interval until stop is called. With an interval of 0 it never does.
func every(interval time.Duration, f func()) (stop func()) {
	done := make(chan struct{})
	go func() {
		tick := time.Tick(interval)
		for {
			select {
			case <-tick:
				f()
			case <-done:
				return
			}
		}
	}()
	return func() { close(done) }
}
