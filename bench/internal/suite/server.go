package suite

import (
	"flag"
	"net"
	"os"

	"github.com/goxprt/xprt/bench/internal/stack"
)

func defineServer(p *Program, fs *flag.FlagSet) func() error {
	var addr string
	declare(fs, &addr, "listen", "", "TCP `host:port` for the client's -server flag, or - for standard input and output;\n"+
		"whoever reaches it can start servers here, so keep it to a trusted network", tcpAddress)
	return func() error {
		switch addr {
		case "":
			return usagef("-listen is needed, such as -listen 192.0.2.1:7400")
		case "-":
			in, err := stack.Stdin()
			if err != nil {
				return err
			}
			stack.Serve(stack.Duplex{Reader: in, WriteCloser: os.Stdout}, p.Stacks)
			return nil
		}
		ln, err := net.Listen("tcp", addr)
		if err != nil {
			return err
		}
		defer ln.Close()
		p.Progress("waiting for clients: bench COMMAND -server %v", ln.Addr())
		for { // one at a time, since the figures are the whole process's
			c, err := ln.Accept()
			if err != nil {
				return err
			}
			p.Progress("serving %v", c.RemoteAddr())
			stack.Serve(c, p.Stacks)
		}
	}
}
