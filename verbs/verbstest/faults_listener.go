package verbstest

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// muteTime is how long a lost listener's address stays silent, after the loss or its owner's last
// attempt to listen there.
const muteTime = 2 * time.Second

type faultListener struct {
	verbs.Listener
	injector
	ctx    context.Context // ends with the listener
	lost   atomic.Error    // the injected error that ended it
	shut   func() error    // closes the inner listener, once
	detach func() bool
}

func newFaultListener(s injector, inner verbs.Listener, opt verbs.ListenOptions) *faultListener {
	ctx, cancel := context.WithCancel(context.Background())
	l := &faultListener{Listener: inner, injector: s, ctx: ctx}
	addr := inner.Addr().String()
	l.shut = sync.OnceValue(func() error {
		cancel()
		err := inner.Close()
		if l.lost.Load() != nil {
			s.f.muteAddress(addr, opt)
		}
		return err
	})
	l.detach = context.AfterFunc(s.gen.ctx, func() { l.lose(errRemoved) })
	return l
}

func (l *faultListener) lose(err error) {
	l.lost.CompareAndSwap(nil, err)
	_ = l.shut() // Close reports it
}

func (l *faultListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	if err := l.call(Call{Name: "Listener.Next"}); err != nil && l.ctx.Err() == nil {
		l.lose(fmt.Errorf("%w: %w", err, verbs.ErrDeviceGone))
	}
	inner, p, err := l.Listener.Next()
	if err == nil {
		if l.f.connects.wait(l.ctx) == nil {
			return newFaultEndpoint(l.injector, inner, l.f.direct, toDialer), p, nil
		}
		_ = inner.Close() // the listener is closed, which rejects waiting requests
		err = verbs.ErrClosed
	}
	if lost := l.lost.Load(); lost != nil {
		err = lost
	}
	return nil, verbs.ConnParams{}, err
}

func (l *faultListener) Close() error {
	return l.closing("Listener.Close", func() error {
		l.detach()
		return l.shut()
	})
}

// A muteListener holds the address of a lost listener and answers nothing. A removed device is silent,
// and a refusal would tell dialers that the process is gone.
type muteListener struct {
	addr  string
	opt   verbs.ListenOptions
	close func()
	timer *time.Timer
}

func (f *Faults) muteAddress(addr string, opt verbs.ListenOptions) {
	opt.Plain = nil
	inner, err := f.inner.Listen(addr, opt)
	if err != nil {
		return // someone else has the address, and answers for it
	}
	m := &muteListener{addr: addr, opt: opt, close: sync.OnceFunc(func() { _ = inner.Close() })}
	m.timer = time.AfterFunc(muteTime, m.close)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.mute[portOf(addr)] = m
}

// beforeListen frees a muted address if the Listen will go ahead, and otherwise keeps it silent for
// another muteTime.
func (f *Faults) beforeListen(addr string, goesAhead bool) {
	f.mu.Lock()
	m := f.mute[portOf(addr)]
	if goesAhead {
		delete(f.mute, portOf(addr))
	}
	f.mu.Unlock()
	switch {
	case m == nil:
	case goesAhead:
		m.timer.Stop()
		m.close()
	case m.timer.Stop():
		m.timer.Reset(muteTime)
	default: // the timer has fired already, because the owner was slow
		m.close()
		f.muteAddress(m.addr, m.opt)
	}
}

// portOf returns the port of an address, or a whole name. Addresses are matched by port because a host
// has several spellings.
func portOf(addr string) string { return addr[strings.LastIndex(addr, ":")+1:] }
