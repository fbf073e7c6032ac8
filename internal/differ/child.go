//go:build unix

package differ

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"time"

	"github.com/goxprt/xprt/transport"
)

// configVariable is the environment variable that holds a childConfig, as JSON.
const configVariable = "XPRT_DIFFER_PART"

type network string

const (
	plainTCP network = "tcp"
	xprt     network = "xprt"
)

type role string

const (
	firstServer role = "server"
	successor   role = "successor"
	caller      role = "client"
)

// A childConfig tells a child its role and its settings.
type childConfig struct {
	Role      role
	Network   network
	Addr      string
	Limits    limits
	Stream    *stream // nil for the software's calls
	ReplySize int
}

func (cfg childConfig) listen(conns *connections) (net.Listener, error) {
	if cfg.Network == plainTCP {
		return net.Listen("tcp", cfg.Addr)
	}
	return transport.Listen("tcp://"+cfg.Addr, cfg.Limits.config(conns))
}

func (cfg childConfig) dialer(conns *connections) Dial {
	if cfg.Network == plainTCP {
		return new(net.Dialer).DialContext
	}
	dialer := &transport.Dialer{Config: cfg.Limits.config(conns)}
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		return dialer.DialContext(ctx, network, "tcp://"+addr)
	}
}

// limits are xprt's time-outs at one end. Zero stands for an hour.
type limits struct {
	PeerTimeout  time.Duration
	ResumeWindow time.Duration
}

func (l limits) config(conns *connections) *transport.Config {
	return &transport.Config{
		PeerTimeout:      cmp.Or(l.PeerTimeout, time.Hour),
		ResumeWindow:     cmp.Or(l.ResumeWindow, time.Hour),
		KeepAlive:        cmp.Or(l.PeerTimeout, time.Hour) / 2,
		HandshakeTimeout: time.Hour,
		OnChange:         conns.noteChange,
	}
}

// A command is a line to a child. Each but stop is answered with a line that holds an Outcome.
type command string

// These commands are for either end.
const (
	// stop makes the child stop gracefully and exit.
	stop          command = "stop"
	dropLinks     command = "drop-links"
	awaitLinkLoss command = "await-link-loss"
	// awaitClosed waits for every connection to close.
	awaitClosed command = "await-closed"
)

// These commands are for a server.
const (
	listen          command = "listen"
	holdNext        command = "hold-next" // keep the next call in its handler
	awaitHeld       command = "await-held"
	release         command = "release"
	awaitHandler    command = "await-handler"
	awaitUnlistened command = "await-unlistened"
)

// These commands are for a client.
const (
	connect         command = "connect"
	beginCall       command = "begin-call"
	beginRepeatable command = "begin-repeatable"
	cancelCall      command = "cancel-call"
	awaitCall       command = "await-call"
)

// These commands are for an end of a stream, which also takes listen or connect.
const (
	accept    command = "accept"
	beginRead command = "begin-read"
	awaitRead command = "await-read"
)

// An end is a child's server or client.
type end interface {
	execute(command) Outcome
	stop() error
}

// Child plays a server or a client and exits, if [Run] or [RunStreams] started this process. Otherwise it returns.
func Child(software Software) {
	text, ok := os.LookupEnv(configVariable)
	if !ok {
		return
	}
	var cfg childConfig
	must(json.Unmarshal([]byte(text), &cfg))
	conns := newConnections()
	var e end
	switch {
	case cfg.Stream != nil:
		e = newStreamEnd(cfg, conns)
	case cfg.Role == caller:
		e = newClientEnd(software, cfg, conns)
	default:
		e = newServerEnd(software, cfg, conns)
	}
	for c := range readCommands() {
		switch c {
		case stop:
			go func() {
				must(e.stop())
				os.Exit(0) // at once, as main would: what is left to the background is lost
			}()
		case dropLinks:
			fmt.Println(conns.dropLinks())
		case awaitLinkLoss:
			fmt.Println(conns.awaitLinkLoss())
		case awaitClosed:
			fmt.Println(conns.awaitClosed())
		default:
			fmt.Println(e.execute(c))
		}
	}
}

// readCommands ends the process with its input, even if a command is waiting then.
func readCommands() <-chan command {
	commands := make(chan command, 1)
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			commands <- command(lines.Text())
		}
		log.Fatal("the test has gone")
	}()
	return commands
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
