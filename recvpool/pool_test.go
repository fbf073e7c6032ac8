package recvpool

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

const size = 16

var errRefused = errors.New("refused")

// queue is a receive queue, of a QP or an SRQ, that the test works by hand.
type queue struct {
	verbs.QP
	wrs    []verbs.RecvWR
	posts  int
	room   int // before it refuses; negative for no limit
	onPost func()
}

func (q *queue) PostRecv(wrs []verbs.RecvWR) (int, error) {
	if q.posts++; q.onPost != nil {
		q.onPost()
	}
	for i, wr := range wrs {
		if q.room == 0 {
			return i, errRefused
		}
		q.room--
		q.wrs = append(q.wrs, wr)
	}
	return len(wrs), nil
}

func (q *queue) take() verbs.RecvWR {
	wr := q.wrs[0]
	q.wrs = q.wrs[:copy(q.wrs, q.wrs[1:])]
	return wr
}

func (q *queue) receive(msg string) *verbs.WC {
	wr := q.take()
	return &verbs.WC{ID: wr.ID, Len: uint32(copy(wr.Buf, msg))}
}

func (q *queue) flush() *verbs.WC {
	return &verbs.WC{ID: q.take().ID, Status: verbs.StatusFlushed, Len: 1 << 30}
}

func discard([]byte) {}

func openPool(t *testing.T, depth, batch int) (*Pool, *queue) {
	p, q := New(make([]byte, Size(depth, size)), 1, depth, size, batch), &queue{room: -1}
	require.NoError(t, p.Open(q, 1))
	return p, q
}

func requirePending(t *testing.T, p *Pool, receives int, sentinel bool) {
	t.Helper()
	gotReceives, gotSentinel := p.Pending()
	require.Equal(t, receives, gotReceives)
	require.Equal(t, sentinel, gotSentinel)
}

func TestPoolIsExtendedUntilReclaim(t *testing.T) {
	const depth, extra, small = 3, 6, size / 2
	p, q := openPool(t, depth, 1)
	require.NoError(t, p.Complete(q.receive("before"), discard))
	require.NoError(t, p.Extend(make([]byte, extra*small), 2, small))
	for range 3 * (depth + extra) {
		require.Equal(t, depth+extra, p.Posted())
		require.Equal(t, len(q.wrs[0].Buf) == small, q.wrs[0].LKey == 2)
		var got string
		require.NoError(t, p.Complete(q.receive("after"), func(msg []byte) { got = string(msg) }))
		require.Equal(t, "after", got)
	}
	require.NoError(t, p.Stop(t.Context()))
	p.Reclaim()
	require.NoError(t, p.Open(&queue{room: -1}, 2))
	require.Equal(t, depth, p.Posted())
}

// A testAllocator lends up to so many buffers.
type testAllocator struct{ left int }

type testBuffer struct {
	allocator *testAllocator
	mem       []byte
}

func (s *testAllocator) take() Borrowed {
	if s.left == 0 {
		return nil
	}
	s.left--
	return &testBuffer{s, make([]byte, size)}
}

func (b *testBuffer) Bytes() []byte { return b.mem }
func (b *testBuffer) LKey() uint32  { return 7 }
func (b *testBuffer) Return()       { b.allocator.left++; b.allocator = nil }

func TestPoolBorrowsAndGivesBack(t *testing.T) {
	const own, lendable = 4, 40
	rapid.Check(t, func(t *rapid.T) {
		p, q := New(make([]byte, Size(own, size)), 1, own, size, 1), &queue{room: -1}
		require.NoError(t, p.Open(q, 1))
		allocator := &testAllocator{left: lendable}
		p.Allocator = allocator.take
		var kept []uint32
		t.Repeat(map[string]func(*rapid.T){
			"fit": func(t *rapid.T) {
				want := rapid.IntRange(0, 2*lendable).Draw(t, "want")
				got, err := p.Fit(want)
				require.NoError(t, err)
				require.GreaterOrEqual(t, got, min(want, lendable))
				require.Equal(t, lendable-allocator.left, got)
			},
			"receive": func(t *rapid.T) {
				keep := len(q.wrs) > 1 && rapid.Bool().Draw(t, "keep")
				require.NoError(t, p.Complete(q.receive("x"), func(msg []byte) {
					require.Equal(t, "x", string(msg))
					if msg[0] = 0; keep {
						kept = append(kept, p.Keep())
					}
				}))
			},
			"return": func(t *rapid.T) { require.NoError(t, p.Return(kept)); kept = nil },
			"": func(t *rapid.T) {
				require.Equal(t, own+lendable, allocator.left+len(q.wrs)+len(kept))
				require.Equal(t, len(q.wrs), p.Posted())
			},
		})
		_, err := p.Fit(0)
		require.NoError(t, errors.Join(err, p.Return(kept)))
		if rapid.Bool().Draw(t, "the link ends") {
			p.Reclaim()
		} else {
			for range len(q.wrs) {
				require.NoError(t, p.Complete(q.receive("x"), discard))
			}
		}
		require.Equal(t, lendable, allocator.left)
	})
}

func TestPoolRefillsInBatches(t *testing.T) {
	const depth, batch = 7, 3
	p, q := openPool(t, depth, batch)
	for i := 1; i <= 30; i++ {
		want, got := string(rune('a'+i)), ""
		require.NoError(t, p.Complete(q.receive(want), func(msg []byte) {
			got = string(msg)
			for _, wr := range q.wrs {
				require.NotSame(t, &msg[0], &wr.Buf[0], "the buffer is posted during its delivery")
			}
		}))
		require.Equal(t, want, got)
		require.Equal(t, 1+i/batch, q.posts)
		require.Len(t, q.wrs, depth-i%batch)
		require.Equal(t, len(q.wrs), p.Posted())
	}
}

// Ids hold only the low bits of the counters.
func TestPoolSlotNumbersWrap(t *testing.T) {
	p, q := openPool(t, 3, 1)
	q.wrs = nil
	p.posted.Store(epoch.IndexMask - 4)
	p.completed.Store(epoch.IndexMask - 4)
	p.freed = epoch.IndexMask - 4
	require.NoError(t, p.Return([]uint32{0, 1, 2}))
	for range 10 {
		require.NoError(t, p.Complete(q.receive("x"), func(msg []byte) { require.Equal(t, "x", string(msg)) }))
	}
}

func TestPoolDrainAndReopen(t *testing.T) {
	p, q := openPool(t, 3, 1)
	require.NoError(t, p.Drain(t.Context()))
	requirePending(t, p, 3, true)
	require.True(t, q.wrs[3].Sentinel)
	require.NotEmpty(t, q.wrs[3].Buf)

	delivered := 0
	count := func([]byte) { delivered++ }
	require.NoError(t, p.Complete(q.receive("late"), count))
	require.NoError(t, p.Complete(q.flush(), count))
	require.NoError(t, p.Complete(q.flush(), count))
	requirePending(t, p, 0, true)
	require.NoError(t, p.Complete(q.receive("beyond credits"), count))
	requirePending(t, p, 0, false)
	require.Equal(t, 1, delivered)
	require.Empty(t, q.wrs)

	require.NoError(t, p.Open(q, 2))
	requirePending(t, p, 3, false)
	_, life, _ := epoch.Split(q.wrs[0].ID)
	require.EqualValues(t, 2, life)
}

func TestPoolDrainWaitsForARefill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, q := openPool(t, 2, 1)
		resume, refilled := make(chan struct{}), make(chan error)
		q.onPost = func() { <-resume }
		go func() { refilled <- p.Complete(q.receive("x"), discard) }()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, p.Drain(ctx), context.DeadlineExceeded)
		close(resume)
		require.NoError(t, errors.Join(<-refilled, p.Drain(t.Context())))
		require.Len(t, q.wrs, 3)
		require.True(t, q.wrs[2].Sentinel)
	})
}

// A failed post must leave the gate, and the ledger must hold what the device took.
func TestPoolPartialPost(t *testing.T) {
	for room := range 4 {
		p, q := New(make([]byte, Size(4, size)), 1, 4, size, 1), &queue{room: room}
		require.ErrorIs(t, p.Open(q, 1), errRefused)
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		require.NoError(t, p.Drain(ended))
		requirePending(t, p, room, false)
	}
}

func TestPoolRejectsImpossibleCompletions(t *testing.T) {
	for name, wc := range map[string]verbs.WC{
		"out of order":   {ID: epoch.ID(epoch.Recv, 1, 1)},
		"too long":       {ID: epoch.ID(epoch.Recv, 1, 0), Len: size + 1},
		"early sentinel": {ID: epoch.ID(epoch.RecvSentinel, 1, 0)},
	} {
		p, _ := openPool(t, 2, 1)
		require.ErrorIs(t, p.Complete(&wc, func([]byte) { t.Error("delivered") }), errLedger, name)
	}
}

func TestCompleteDoesNotAllocate(t *testing.T) {
	p, q := openPool(t, 8, 2)
	s, srq := newShared(t, 32)
	m := s.Join(1)
	var wc verbs.WC
	require.Zero(t, testing.AllocsPerRun(10, func() {
		for range 100 {
			wc.ID = q.take().ID
			_ = p.Complete(&wc, discard)
			wc.ID = srq.take().ID
			_ = s.Complete(&wc, m, discard)
		}
	}))
}
