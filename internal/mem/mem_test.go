package mem

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

var page = os.Getpagesize()

func TestBudgetChargesWholePages(t *testing.T) {
	b := NewBudget(int64(3 * page))
	require.NoError(t, b.Take(1))
	require.NoError(t, b.Take(page+1))
	require.EqualValues(t, 3*page, b.Used())

	err := b.Take(1)
	require.ErrorIs(t, err, ErrLimit)
	require.ErrorContains(t, err, fmt.Sprintf("%d more bytes", page))
	require.ErrorContains(t, err, fmt.Sprintf("`ulimit -l` to %d ", 4*page/1024))

	b.Release(page + 1)
	b.Release(1)
	require.Zero(t, b.Used())
}

// device is a protection domain, and its one region, that fail on demand.
type device struct {
	verbs.PD
	err error
}

type region struct {
	verbs.MR
	dev *device
	buf []byte
}

func (d *device) Register(buf []byte, _ verbs.Access) (verbs.MR, error) {
	return &region{dev: d, buf: buf}, d.err
}

func (r *region) Bytes() []byte { return r.buf }
func (r *region) Close() error  { return r.dev.err }

func TestSlabLife(t *testing.T) {
	dev, base := &device{}, Registered()
	src := Source{PD: dev, Budget: NewBudget(int64(2 * page))}
	books := func(registered, used int) {
		t.Helper()
		require.Equal(t, [2]int64{int64(registered), int64(used)}, [2]int64{Registered() - base, src.Budget.Used()})
	}
	slab, err := src.New(page+1, 0)
	require.NoError(t, err)
	require.Equal(t, make([]byte, page+1), slab.Bytes())
	books(page+1, 2*page)

	_, err = src.New(1, 0)
	require.ErrorIs(t, err, ErrLimit)

	dev.err = syscall.EBUSY
	require.ErrorIs(t, slab.Close(), syscall.EBUSY)
	slab.Bytes()[page] = 1 // still mapped, since the device may write to it
	books(page+1, 2*page)

	dev.err = nil
	require.NoError(t, slab.Close())
	books(0, 0)
}

func TestFailedRegistrationCostsNothing(t *testing.T) {
	base := Registered()
	for _, tt := range []struct {
		budget *Budget
		err    error
		limit  bool
	}{
		{NewBudget(1 << 20), syscall.ENOMEM, true},
		{NewBudget(1 << 20), syscall.EINVAL, false},
		{NewBudget(Unlimited), syscall.ENOMEM, false},
		{nil, syscall.ENOMEM, false},
	} {
		_, err := Source{PD: &device{err: tt.err}, Budget: tt.budget}.New(page, 0)
		require.ErrorIs(t, err, tt.err)
		require.Equal(t, tt.limit, errors.Is(err, ErrLimit), err)
		require.Equal(t, base, Registered())
		if tt.budget != nil {
			require.Zero(t, tt.budget.Used())
		}
	}
}
