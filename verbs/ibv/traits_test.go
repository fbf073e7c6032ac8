//go:build linux && cgo

package ibv

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

func TestLastWQEIsPresumedOnlyWhereDriversRaiseIt(t *testing.T) {
	const qlogic, unknown = 0x1077, 0x1234
	for vendor, want := range map[uint32]bool{vendorMellanox: true, vendorBroadcom: false, vendorIntel: false, qlogic: false, unknown: false} {
		assert.Equal(t, want, traitsOf(vendor, false).lastWQE, "vendor %#x", vendor)
	}
}

func TestOnlySoftIWARPOvertakesReads(t *testing.T) {
	const chelsio = 0x1425
	for vendor, want := range map[uint32]bool{vendorSoftIWARP: true, vendorIntel: false, vendorAlibaba: false, chelsio: false} {
		assert.Equal(t, want, traitsOf(vendor, true).overtakesReads, "vendor %#x", vendor)
	}
}

func TestDepthsAreCorrected(t *testing.T) {
	depths := func(initiator, responder uint8) verbs.ConnParams {
		return verbs.ConnParams{InitiatorDepth: initiator, ResponderDepth: responder}
	}
	// The dialer asks to make 8 Reads and to serve 2; the listener will serve 4.
	asked := depths(8, 2)
	for _, c := range []struct {
		name           string
		traits         traits
		reported, want verbs.ConnParams
	}{
		{"irdma on RoCE", traitsOf(vendorIntel, false), depths(4, 2), depths(4, 2)},
		{"irdma on iWARP", traitsOf(vendorIntel, true), depths(2, 4), depths(4, 2)},
		{"siw", traitsOf(vendorSoftIWARP, true), depths(2, 4), depths(4, 2)},
		{"erdma", traitsOf(vendorAlibaba, true), depths(0, 0), asked},
	} {
		assert.Equal(t, c.want, c.traits.depths.answer(c.reported, asked), c.name)
	}
	assert.Equal(t, depths(16, 64), traitsOf(vendorIntel, true).depths.request(depths(64, 0)))
	assert.Equal(t, depths(16, 64), traitsOf(vendorAlibaba, true).depths.request(depths(64, 64)))
	assert.Equal(t, depths(64, 0), traitsOf(vendorIntel, false).depths.request(depths(64, 0)))
}

func TestAmbiguousEIOIsNoRemoval(t *testing.T) {
	for vendor, want := range map[uint32]bool{vendorMellanox: true, vendorAlibaba: false} {
		d := &device{traits: traitsOf(vendor, true), gone: make(chan struct{}), goneErr: verbs.ErrDeviceGone}
		assert.Equal(t, want, errors.Is(d.failure("create", syscall.EIO), verbs.ErrDeviceGone))
		close(d.gone)
		assert.ErrorIs(t, d.failure("create", syscall.EIO), verbs.ErrDeviceGone)
	}
}

func TestInlineStepsFindKnownLimits(t *testing.T) {
	for limit, want := range map[int64]int64{316: 316, 216: 128, 101: 101, 96: 96, 80: 80, 48: 48, 32: 0} {
		inline := int64(512)
		for inline > limit {
			inline = lessInline(inline)
		}
		assert.Equal(t, want, inline, "limit %d", limit)
	}
}

func TestProbeOutlastsAShortage(t *testing.T) {
	now := time.Now()
	gives := func(err error) func() error { return func() error { return err } }
	var short, lacking probeResult
	require.False(t, short.get(now, gives(lockLimitError(1))))
	require.False(t, short.get(now, gives(nil)), "it is not repeated at once")
	require.True(t, short.get(now.Add(probeRetry), gives(nil)))
	require.True(t, short.get(now.Add(time.Hour), gives(syscall.ENOMEM)))
	require.False(t, lacking.get(now, gives(syscall.EOPNOTSUPP)))
	require.False(t, lacking.get(now.Add(time.Hour), gives(nil)))
}

func TestAdaptersWithoutAConnectionManager(t *testing.T) {
	efa, roce := adapter{name: "efa_0"}, adapter{name: "mlx5_0", managed: true}
	_, err := chooseManaged([]adapter{efa}, "")
	assert.ErrorIs(t, err, verbs.ErrNoDevice)
	assert.ErrorContains(t, err, "does not serve efa_0")
	_, err = chooseManaged([]adapter{efa, roce}, "efa_0")
	assert.ErrorContains(t, err, "does not serve efa_0")
	got, err := chooseManaged([]adapter{efa, roce}, "")
	require.NoError(t, err)
	assert.Equal(t, []adapter{roce}, got)
}
