// Command xprt-doctor says whether RDMA works on this host, and if not, why and how to fix it.
//
//	xprt-doctor [-json] [-timeout DURATION] [ADDRESS]
//
// It lists the libraries, devices and limits, and tests each usable device against itself. Given the
// address of an xprt listener, it also dials that, says which provider was used, and tries each other
// path to it. It connects to nothing else, and changes nothing. It ends with a report to paste into a
// bug.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/goxprt/xprt/verbs/ibv"
)

// These are the exit statuses. If several apply, the highest wins.
const (
	exitOK       = 0
	exitSetUp    = 1
	exitUsage    = 2
	exitSelfTest = 3
	exitDial     = 4
)

const usage = `usage: xprt-doctor [-json] [-timeout DURATION] [ADDRESS]

Says whether RDMA works on this host, and if not, why and how to fix it. Run it as the
user, and with the limits, of the service. Given the ADDRESS of an xprt listener, it
dials that, says which provider was used and why, and tries each other path to it.

  -json      print the report as JSON
  -timeout   time limit of each check, and of the dial (default 30s)

Exit status: 0 RDMA works, 1 the host is not set up for it, 2 bad usage,
3 a device failed its self-test, 4 the dial failed or fell back to TCP.
`

func main() { os.Exit(run(os.Args[1:], thisHost(), os.Stdout, os.Stderr)) }

func run(args []string, h host, stdout, stderr io.Writer) int {
	flags := flag.NewFlagSet("xprt-doctor", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	asJSON := flags.Bool("json", false, "")
	timeout := flags.Duration("timeout", 30*time.Second, "")
	var addrs []string
	err := flags.Parse(args)
	for err == nil && flags.NArg() > 0 { // flags may follow the address
		addrs = append(addrs, flags.Arg(0))
		err = flags.Parse(flags.Args()[1:])
	}
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(stdout, usage)
		return exitOK
	case err != nil:
	case len(addrs) > 1:
		err = errors.New("give at most one address")
	case *timeout <= 0:
		err = errors.New("-timeout must be positive")
	}
	if err != nil {
		fmt.Fprintf(stderr, "xprt-doctor: %v\n\n%s", err, usage)
		return exitUsage
	}

	r := examine(h, *timeout)
	for _, addr := range addrs {
		ctx, cancel := context.WithTimeout(context.Background(), *timeout)
		err := r.tryDial(ctx, h.rdma, addr)
		cancel()
		if err != nil {
			fmt.Fprintf(stderr, "xprt-doctor: %v\n", err)
			return exitUsage
		}
	}
	if len(r.Devices) > 0 {
		r.BugReport = r.bugReport(read(h.root, "proc/sys/kernel/hostname"))
	}
	if *asJSON {
		enc := json.NewEncoder(stdout)
		enc.SetIndent("", "  ")
		enc.SetEscapeHTML(false)
		err = enc.Encode(r)
	} else {
		_, err = io.WriteString(stdout, r.text())
	}
	if err != nil {
		fmt.Fprintf(stderr, "xprt-doctor: %v\n", err)
		return max(r.Status, exitSetUp)
	}
	return r.Status
}

func thisHost() host {
	return host{
		root: os.DirFS("/"), rdma: ibv.Provider(), interfaces: systemInterfaces, open: openDeviceFile,
		memlock: systemMemlock, test: selfTest,
	}
}
