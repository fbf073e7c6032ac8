// Command bench measures xprt: latency, throughput, RPC, exports, dials, its own cost on an ideal
// card, reconnect storms, the cost of idle Conns, and a soak of reconnects. Run it without arguments
// for the commands, and see bench/README.md for the manual.
package main

import (
	"os"

	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/bench/internal/suite"
)

func main() {
	p := suite.Program{Stacks: stack.Builtin(), Out: os.Stdout, Err: os.Stderr}
	os.Exit(p.Main(os.Args[1:]))
}
