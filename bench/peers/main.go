// Command peers is bench with more peers, among them grpc-go and drpc, and with the command that fills
// in the table of docs/performance.md. It is a module of its own, so that xprt's users depend on neither.
package main

import (
	"os"
	"slices"

	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/bench/internal/suite"
	"github.com/goxprt/xprt/bench/peers/internal/table"
)

func stacks() []stack.Stack {
	return slices.Concat(stack.Builtin(), spinningStacks(), []stack.Stack{grpcStack(), drpcStack()}, stubStacks())
}

func main() {
	p := suite.Program{Stacks: stacks(), Extra: []suite.Command{table.Command()}, Out: os.Stdout, Err: os.Stderr}
	os.Exit(p.Main(os.Args[1:]))
}
