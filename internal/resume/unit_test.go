package resume

import (
	"log/slog"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs/soft"
)

// These are the defaults that the documentation states.
func TestDefaults(t *testing.T) {
	cfg, err := Resolve[Change](nil)
	require.NoError(t, err)
	assert.Equal(t, &Config{Options: Options[Change]{
		Retries: 7, RNRRetries: 6, MaxMessage: 64 << 20,
		KeepAlive: 10 * time.Second, PeerTimeout: 20 * time.Second, ResumeWindow: 30 * time.Second,
		HandshakeTimeout: 10 * time.Second, DrainTimeout: 10 * time.Second,
		MaxConns: 65536, MaxHandshakes: 4096, MaxAbsentBytes: 1 << 30,
	}}, cfg)

	cfg, err = Resolve(&Options[Change]{PeerTimeout: 3 * time.Second})
	require.NoError(t, err)
	assert.Equal(t, 1500*time.Millisecond, cfg.KeepAlive)
}

func TestBackoffIsJitteredAndBounded(t *testing.T) {
	distinct := make(map[time.Duration]bool)
	for failures := 1; failures < 200; failures++ {
		most, got := min(minBackoff<<min(failures-1, 20), maxBackoff), Jitter(backoff(failures))
		assert.GreaterOrEqual(t, got, most/2)
		assert.LessOrEqual(t, got, most)
		distinct[got] = true
	}
	assert.Greater(t, len(distinct), 100)
}

func TestRecentIsBounded(t *testing.T) {
	r, now := Recent[int, bool]{span: time.Hour}, time.Now()
	for n := range maxRecent + 1 {
		r.Put(n, true, now)
	}
	assert.Len(t, r.byKey, maxRecent)
	assert.False(t, r.Get(0, now), "the oldest goes first")

	now = now.Add(time.Hour)
	assert.True(t, r.Get(2, now), "an entry lasts for the span")
	r.Put(1, true, now)
	now = now.Add(time.Second)
	assert.False(t, r.Get(2, now))
	r.Put(0, true, now)
	assert.Len(t, r.byKey, 2, "those that have expired go too, even behind one that was renewed")
	assert.True(t, r.Get(1, now))
}

func TestResolveKeepsEveryField(t *testing.T) {
	o := Options[Change]{
		Provider: soft.Mem(), Alternates: []string{"a"}, Source: netip.IPv6Loopback(), Device: "d",
		Logger: slog.Default(), OnChange: func(Change) {},
		BufferSize: 2000, Window: 5000, Polling: link.PollBusy, Sharing: link.ShareNever, KeepAlive: time.Second,
	}
	given := reflect.ValueOf(&o).Elem()
	for field, value := range given.Fields() {
		switch {
		case !value.IsZero():
		case field.Type == reflect.TypeFor[time.Duration]():
			value.SetInt(int64(5 * time.Second))
		case value.CanInt():
			value.SetInt(5)
		default:
			value.SetBool(true)
		}
	}
	cfg, err := Resolve(&o)
	require.NoError(t, err)
	require.NotNil(t, cfg.OnChange)
	cfg.OnChange, o.OnChange = nil, nil
	assert.Equal(t, Config{Options: o}, *cfg)
}
