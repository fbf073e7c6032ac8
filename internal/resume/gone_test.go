package resume

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// A fate is what dials on a path meet. It returns nil for silence.
type fate func(p path) error

func always(err error) fate { return func(path) error { return err } }

func byProvider(rdma, tcp error) fate {
	return func(p path) error {
		if p.onTCP() {
			return tcp
		}
		return rdma
	}
}

// endure loses the link, lets redials meet their fate in virtual time, and returns when and how the session ends.
func (s *script) endure(meets fate) (time.Duration, error) {
	s.lose(0)
	began := s.now
	due := map[timerKind]time.Time{}
	for todo := s.actions; ; {
		if len(todo) == 0 {
			next := timerResume
			for kind, at := range due {
				if at.Before(due[next]) {
					next = kind
				}
			}
			s.now = due[next]
			delete(due, next)
			s.fire(next)
			todo = s.actions
			continue
		}
		a := todo[0]
		todo, s.actions = todo[1:], nil
		switch a.kind {
		case doSetTimer:
			due[a.timer] = s.now.Add(a.after)
		case doStopTimer:
			delete(due, a.timer)
		case doLookUp:
			s.tell(event{kind: evResolved, attempt: a.attempt, paths: s.paths})
		case doDial:
			switch err := meets(a.path); {
			case err == nil:
			case errors.Is(err, errOtherListener):
				s.tell(event{kind: evConnected, attempt: a.attempt, peer: peerTraits{instance: 99}})
			default:
				s.tell(event{kind: evFailed, attempt: a.attempt, err: err})
			}
		case doEnd:
			return s.now.Sub(began), a.err
		}
		todo = append(todo, s.actions...)
	}
}

func TestDeadOrOnlyAway(t *testing.T) {
	const window = time.Minute
	var (
		refused  = syscall.ECONNREFUSED
		hangUp   = errors.Join(soft.ErrPlainPeer, syscall.ECONNRESET)
		both     = peerTraits{direct: true, onTCP: true}
		rdmaOnly = peerTraits{direct: true}
		proxied  = peerTraits{onTCP: true}
		plain    = []path{rdmaPath, tcpPath}
		proxy    = path{provider: tcpPath.provider, addr: "192.0.2.9:7", fallback: true}
	)
	elsewhere := func(err error) fate {
		return func(p path) error {
			if p == proxy {
				return err
			}
			return syscall.ETIMEDOUT
		}
	}
	for name, c := range map[string]struct {
		peer     peerTraits
		paths    []path
		grace    time.Duration
		meets    fate
		from, to time.Duration // when the session ends
	}{
		"refused on TCP":                     {both, []path{tcpPath}, 0, always(refused), tcpGrace, tcpGrace},
		"refused on both":                    {both, plain, 0, always(refused), tcpGrace, tcpGrace},
		"refused on TCP beside silent RDMA":  {both, plain, 0, byProvider(nil, refused), headStart + tcpGrace, headStart + tcpGrace},
		"refused on RDMA alone":              {both, []path{rdmaPath}, 0, always(refused), longGrace, longGrace},
		"refused on RDMA beside silent TCP":  {both, plain, 0, byProvider(refused, nil), window, window},
		"refused on TCP, which never served": {rdmaOnly, plain, 0, byProvider(syscall.ETIMEDOUT, refused), window, window},
		"refused on TCP, busy on RDMA":       {both, plain, 0, byProvider(ErrRefused, refused), window, window},
		"refused by a proxy":                 {proxied, []path{tcpPath}, 0, always(refused), window, window},
		"refused elsewhere":                  {both, []path{rdmaPath, proxy}, 0, elsewhere(refused), window, window},
		"refused, with a longer grace":       {both, plain, 5 * time.Second, always(refused), 5 * time.Second, 5 * time.Second},
		"refused, with a grace for a proxy":  {proxied, plain, time.Second, always(refused), time.Second, time.Second},
		"refused, with no grace":             {both, plain, -1, always(refused), window, window},
		"a proxy hangs up":                   {proxied, []path{tcpPath}, 0, always(hangUp), longGrace, longGrace},
		"a proxy hangs up, with a grace":     {proxied, plain, 5 * time.Second, always(hangUp), 5 * time.Second, 5 * time.Second},
		"a proxy hangs up, with no grace":    {proxied, plain, -1, always(hangUp), window, window},
		"a proxy hangs up elsewhere":         {proxied, []path{rdmaPath, proxy}, 0, elsewhere(hangUp), window, window},
		"the listener hangs up":              {both, []path{tcpPath}, 0, always(hangUp), window, window},
		"busy":                               {both, plain, 0, always(ErrRefused), window, window},
		"silence":                            {both, plain, 0, always(nil), window, window},
		"no device":                          {both, []path{rdmaPath}, 0, always(verbs.ErrNoDevice), window, window},
		"a successor":                        {both, plain, 0, always(errOtherListener), 0, 0},
		"a successor that is not xprt":       {both, []path{tcpPath}, 0, always(verbs.ErrForeignPeer), longGrace, longGrace + time.Second/10},
		"others behind a balancer":           {proxied, []path{tcpPath}, 0, always(errOtherListener), longGrace, longGrace + time.Second/10},
		"others behind a hidden balancer":    {both, []path{tcpPath}, -1, always(errOtherListener), longGrace, longGrace + time.Second/10},
		"a proxy's error page":               {proxied, []path{tcpPath}, 0, always(verbs.ErrForeignPeer), window, window},
		"another listener elsewhere":         {both, []path{rdmaPath, proxy}, 0, elsewhere(errOtherListener), window, window},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, c.peer, c.paths...)
			s.machine.dialing.refusalGrace = c.grace
			took, err := s.endure(c.meets)
			assert.GreaterOrEqual(t, took, c.from)
			assert.LessOrEqual(t, took, c.to)
			if c.from == window {
				assert.ErrorIs(t, err, ErrExpired)
			} else {
				assert.ErrorIs(t, err, ErrLost)
			}
		})
	}
}

func TestRefusalsMustLast(t *testing.T) {
	s := newScript(t, peerTraits{direct: true, onTCP: true}, tcpPath)
	dials := 0
	_, err := s.endure(func(path) error {
		dials++
		if dials < 5 {
			return syscall.ECONNREFUSED
		}
		return syscall.EHOSTUNREACH
	})
	assert.ErrorIs(t, err, ErrExpired)
}

func TestHangUpsMustBePromptAndUnbroken(t *testing.T) {
	hangUp := errors.Join(soft.ErrPlainPeer, syscall.ECONNRESET)
	s := newScript(t, peerTraits{onTCP: true}, tcpPath)
	s.lose(0)
	fail := func(after time.Duration, err error) (counts bool) {
		dial := s.dial()
		s.now = s.now.Add(after)
		s.tell(event{kind: evFailed, attempt: dial.attempt, err: err})
		return s.machine.timers[timerGrace] != 0
	}
	require.True(t, fail(0, hangUp))
	require.False(t, fail(0, syscall.ECONNREFUSED), "the proxy is restarting")
	require.True(t, fail(0, hangUp))
	require.False(t, fail(time.Second, hangUp), "the proxy cannot reach its server")
}

func TestOnlyADirectDialerTakesThePrivatePort(t *testing.T) {
	for direct, want := range map[bool]string{true: "192.0.2.1:9", false: rdmaPath.addr} {
		s := newScript(t, peerTraits{direct: direct}, rdmaPath, otherPath)
		s.tell(event{kind: evListenerMoved, port: 9})
		s.lose(0)
		first := s.dial()
		require.Equal(t, want, first.path.addr)
		s.tell(event{kind: evFailed, attempt: first.attempt, err: errBroken})
		assert.Equal(t, !direct, s.wants(doDial), "the port is for the one host that named it")
	}
}
