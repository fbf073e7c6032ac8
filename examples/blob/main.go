// Blob is a small block cache. Its server keeps blocks of a directory's files in registered memory, and its
// clients read them from there without the server's help.
//
//	blob [-addr ADDR] [DIR]                       both sides in one process, verified through 100 link failures
//	blob serve [-addr ADDR] [-blocks N] DIR
//	blob put [-addr ADDR] [-break N] LOCAL NAME   a file or a tree
//	blob get [-addr ADDR] [-break N] NAME LOCAL
//
// The server lets anybody who can reach it read and write its files, so it listens on loopback. For
// RDMA, give -addr the address of an RDMA interface. To restrict access, see rpc.Mux.Admit and
// rpc.Config.TLS.
//
// Start reading at protocol.go. The client's readBlock shows a read of exported memory, the server's
// fetch a reply without a copy, and upload.go a call whose data is placed straight in the cache.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "blob:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	mode, defaultAddr := "", "localhost:0"
	if len(args) > 0 && slices.Contains([]string{"serve", "put", "get"}, args[0]) {
		mode, defaultAddr, args = args[0], "localhost:7001", args[1:]
	}
	flags := flag.NewFlagSet("blob [serve|put|get]", flag.ExitOnError)
	addr := flags.String("addr", defaultAddr, "host:port, rdma://host:port or tcp://host:port")
	blocks := flags.Int("blocks", 64, "as the server, cache this many blocks of 256 KiB")
	breakEvery := flags.Uint("break", 0, "as the client, drop the link at every Nth block")
	if err := flags.Parse(args); err != nil {
		return err
	}
	switch n := flags.NArg(); {
	case mode == "" && n <= 1:
		return demo(ctx, *addr, flags.Arg(0), out)
	case mode == "serve" && n == 1:
		return serve(ctx, *addr, flags.Arg(0), *blocks, out)
	case (mode == "put" || mode == "get") && n == 2:
		c, err := dial(ctx, *addr, *breakEvery)
		if err != nil {
			return err
		}
		defer c.close()
		move := c.put
		if mode == "get" {
			move = c.get
		}
		if err := move(ctx, flags.Arg(0), flags.Arg(1)); err != nil {
			return err
		}
		c.report(out)
		return nil
	}
	return errors.New("use one of `blob [DIR]`, `blob serve DIR`, `blob put LOCAL NAME` and `blob get NAME LOCAL`, with flags before the names")
}

func serve(ctx context.Context, addr, dir string, blocks int, out io.Writer) error {
	s, err := listen(addr, dir, blocks)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "listening on", s.URL())
	<-ctx.Done()
	return s.close()
}
