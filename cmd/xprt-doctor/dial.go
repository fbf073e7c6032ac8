package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// tryDial dials addr as a program would, sends nothing, and records the outcome. It returns an error
// only if addr is malformed.
func (r *report) tryDial(ctx context.Context, rdma verbs.Provider, addr string) error {
	d := &dialResult{Address: addr}
	bare, _, _ := strings.Cut(strings.TrimSpace(addr), "?")
	scheme, hostPort, named := strings.Cut(bare, "://")
	if scheme = strings.ToLower(scheme); !named {
		scheme, hostPort = "", bare
	}
	if _, port, err := net.SplitHostPort(strings.TrimSuffix(hostPort, "/")); err == nil && scheme != "mem" {
		if _, err := net.DefaultResolver.LookupPort(ctx, "tcp", port); err != nil {
			return &net.AddrError{Addr: addr, Err: "invalid port; use 1 to 65535, or the name of a service"}
		}
	}
	// This comes first, because the dial may use up all of ctx's time.
	first, why := firstProvider(ctx, rdma, scheme, hostPort)
	conn, err := transport.Dial(ctx, addr, nil)
	if malformed := new(net.AddrError); errors.As(err, &malformed) {
		return malformed
	}
	r.Dial = d
	if err != nil {
		d.Provider, d.Reason = first, why
		r.add(exitDial, problem{
			Code: "dial", Cause: err.Error(), Fix: "ss -ltn; rdma resource show cm_id",
			Note: "run this on the server, to see where it listens; the doctor dials as a Conn, which an RPC server refuses",
		})
		return nil //nolint:nilerr // a failed dial is a finding
	}
	stats, paths := conn.Stats(), conn.Paths()
	from := conn.LocalAddr().String()
	_ = conn.Close() // the dial has shown what it can
	r.Paths = make([]pathResult, len(paths))
	var tries sync.WaitGroup
	for i, p := range paths {
		if p.Active > 0 {
			r.Paths[i] = pathResult{Path: p.Path, Works: true, From: from}
		} else {
			tries.Go(func() { r.Paths[i] = tryPath(ctx, p.Path) })
		}
	}
	tries.Wait()
	d.Connected, d.Provider, d.Reason = true, stats.Provider, why
	if stats.Fallback != "" {
		d.Reason = stats.Fallback
		p := problem{Code: "fallback", Cause: "the dial fell back to TCP: " + stats.Fallback, Fix: "xprt-doctor"}
		p.Note = "run this on the server too, and check that it listens on a plain or rdma:// address; iWARP needs rdma://"
		if first != "rdma" {
			p.Note = "this host has no RDMA path there: fix the problems above, or dial the address of the server's RDMA interface"
		}
		r.add(exitDial, p)
	}
	return nil
}

// pathTimeout limits the dial on each further path, which may never answer.
const pathTimeout = 3 * time.Second

func tryPath(ctx context.Context, path string) pathResult {
	ctx, cancel := context.WithTimeout(ctx, pathTimeout)
	defer cancel()
	conn, err := transport.Dial(ctx, path, nil)
	if err != nil {
		return pathResult{Path: path, Error: err.Error()}
	}
	defer conn.Close()
	return pathResult{Path: path, Works: true, From: conn.LocalAddr().String()}
}

// firstProvider says which provider a dial would try first, and why, without contacting the peer.
func firstProvider(ctx context.Context, rdma verbs.Provider, scheme, hostPort string) (provider, why string) {
	if scheme != "" && scheme != "rdma" {
		return scheme, "the address asks for it"
	}
	host, _, err := net.SplitHostPort(strings.TrimSuffix(hostPort, "/"))
	if err != nil {
		return "", err.Error()
	}
	if ip := net.ParseIP(host); host == "" || ip.IsUnspecified() {
		if _, err = findDevice(ctx, rdma, loopback, verbs.PathOptions{}); !errors.Is(err, verbs.ErrUnsupported) {
			return "rdma", "an empty host means this one, whose RDMA interfaces are tried first"
		}
	} else {
		ips, lookupErr := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if lookupErr != nil {
			return "", lookupErr.Error()
		}
		for _, ip := range ips {
			var device string
			if device, err = findDevice(ctx, rdma, ip.Unmap(), verbs.PathOptions{}); err == nil {
				return "rdma", fmt.Sprintf("%s reaches %s", device, ip.Unmap())
			}
		}
	}
	if scheme == "rdma" {
		return "", fmt.Sprintf("rdma:// never falls back, and %v", err)
	}
	return "tcp", fmt.Sprint(err)
}
