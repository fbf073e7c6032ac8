package resume

import (
	"log/slog"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs/soft"
)

// These are the defaults that the documentation states.
func TestDefaults(t *testing.T) {
	cfg, err := Resolve[Change](nil)
	require.NoError(t, err)
	assert.Equal(t, &Config{Options: Options[Change]{
		Retries: 7, RNRRetries: 6, Window: 1 << 20, MaxMessage: 64 << 20,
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

func TestTombstonesAreBounded(t *testing.T) {
	id := func(n int) [16]byte { return [16]byte{byte(n), byte(n >> 8), byte(n >> 16)} }
	var ts tombstones
	for n := range maxTombstones + 1 {
		ts.add(id(n), tombstone{verdict: codec.Finished}, time.Hour)
	}
	assert.Len(t, ts.byID, maxTombstones)
	_, found := ts.find(id(0))
	assert.False(t, found, "the oldest goes first")
	got, _ := ts.find(id(1))
	assert.Equal(t, codec.Finished, got.verdict)

	for n := range 10 {
		ts.byID[id(1+n)] = tombstone{until: time.Now().Add(-time.Second)}
	}
	ts.add(id(0), tombstone{}, time.Hour)
	assert.Len(t, ts.byID, maxTombstones-9, "those that have expired go too")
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
