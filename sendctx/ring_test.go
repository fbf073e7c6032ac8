package sendctx

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

const (
	smallSize = 16
	inline    = 8
	bulkSize  = 64
	bulkKey   = 2
)

var errRefused = errors.New("refused")

// queue is a send queue that the test works by hand.
type queue struct {
	verbs.QP
	wrs   []verbs.SendWR
	posts int
	room  int // before it refuses; negative for no limit
}

func (*queue) MaxInline() int { return inline }

func (q *queue) PostSend(wrs []verbs.SendWR) (int, error) {
	q.posts++
	for i, wr := range wrs {
		if q.room == 0 {
			return i, errRefused
		}
		q.room--
		q.wrs = append(q.wrs, wr)
	}
	return len(wrs), nil
}

func signaled(wr verbs.SendWR) bool { return wr.Flags&verbs.SendSignaled != 0 }

// complete returns the next completion, if one is due.
func (q *queue) complete(status verbs.Status) (wc verbs.WC, ok bool) {
	i := slices.IndexFunc(q.wrs, func(wr verbs.SendWR) bool { return status != verbs.StatusOK || signaled(wr) })
	if i < 0 {
		return wc, false
	}
	wc = verbs.WC{ID: q.wrs[i].ID, Status: status}
	q.wrs = slices.Delete(q.wrs, 0, i+1)
	return wc, true
}

func (q *queue) completeAll(t require.TestingT, r *Ring, status verbs.Status) {
	for wc, ok := q.complete(status); ok; wc, ok = q.complete(status) {
		require.NoError(t, r.Complete(&wc))
	}
}

type results []error

func (r *results) Completed(err error) { *r = append(*r, err) }

func newBulk(n int, starved func()) *Buffers {
	b := NewBuffers(bulkSize, starved)
	b.Add(make([]byte, n*bulkSize), bulkKey)
	return b
}

func openRing(depth int, large *Buffers) (*Ring, *queue) {
	r, q := New(make([]byte, depth*smallSize), 1, depth, large), &queue{room: -1}
	r.Open(q, 1)
	return r, q
}

// batch sends messages of the given sizes.
func batch(t *testing.T, r *Ring, done Completer, sizes ...int) error {
	require.True(t, r.Begin(r.epoch))
	for _, n := range sizes {
		r.Send(min(n, len(r.Stage(n))), done)
	}
	return r.End()
}

func requirePending(t *testing.T, r *Ring, contexts int, sentinel bool) {
	t.Helper()
	gotContexts, gotSentinel := r.Pending()
	require.Equal(t, contexts, gotContexts)
	require.Equal(t, sentinel, gotSentinel)
}

func TestSelectiveSignalling(t *testing.T) {
	r, q := openRing(8, nil)
	require.NoError(t, batch(t, r, nil))
	require.NoError(t, batch(t, r, nil, inline, inline+1, 0, 0, 0, 0, 0, 0))
	require.Equal(t, 1, q.posts)
	for i, wr := range q.wrs {
		require.Equal(t, i%4 == 3, signaled(wr), i)
		require.Equal(t, i != 1, wr.Flags&verbs.SendInline != 0, i)
	}
	require.True(t, r.Begin(1))
	require.Nil(t, r.Stage(1))
	require.Panics(t, func() { r.Add(verbs.SendWR{}, nil) })
	wc, _ := q.complete(verbs.StatusOK)
	require.NoError(t, r.Complete(&wc))
	require.Equal(t, 4, r.Room())
	require.ErrorIs(t, r.Complete(&wc), errLedger, "a second completion of one request")
	wc.Status = verbs.StatusFlushed
	require.NoError(t, r.Complete(&wc), "a second flush must not hide why the link failed")
	require.Equal(t, 4, r.Room())
	require.NoError(t, r.End())
}

func TestDrainAccountsForEverything(t *testing.T) {
	r, q := openRing(8, nil)
	var done results
	require.NoError(t, errors.Join(batch(t, r, &done, 1), batch(t, r, nil, 1)))
	require.NoError(t, r.Drain(t.Context()))
	require.False(t, r.Begin(1))
	require.Equal(t, verbs.SendSignaled|verbs.SendSentinel, q.wrs[2].Flags)
	requirePending(t, r, 1, true)
	q.completeAll(t, r, verbs.StatusOK)
	requirePending(t, r, 0, false)
	require.Equal(t, 8, r.Room(), "the sentinel retires the unsignalled tail")
	r.Reclaim()
	require.Equal(t, results{nil}, done)

	r.Open(q, 2)
	require.False(t, r.Begin(1), "a producer of the last epoch got in")
	require.NoError(t, batch(t, r, nil, 1))
}

func TestDrainWaitsForABatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, q := openRing(4, nil)
		require.True(t, r.Begin(1))
		drained := make(chan error)
		go func() { drained <- r.Drain(t.Context()) }()
		synctest.Wait()
		r.Send(len(r.Stage(1)), nil)
		require.NoError(t, errors.Join(r.End(), <-drained))
		require.NotZero(t, q.wrs[1].Flags&verbs.SendSentinel)
	})
}

func TestPartialPost(t *testing.T) {
	for room := range 3 {
		large := newBulk(4, nil)
		r, q := openRing(8, large)
		q.room = room
		var done results
		require.ErrorIs(t, batch(t, r, &done, bulkSize, bulkSize, bulkSize), errRefused)
		require.False(t, r.Begin(1), "a send could follow the gap")
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		require.NoError(t, r.Drain(ended), "the gate was not left")
		requirePending(t, r, room, false)
		q.completeAll(t, r, verbs.StatusFlushed)
		require.Len(t, done, room)
		r.Reclaim()
		require.Equal(t, results{ErrFlushed, ErrFlushed, ErrFlushed}, done)
		require.True(t, large.Remove(bulkKey), "a buffer is still lent")
	}
}

func TestBuffersAreShared(t *testing.T) {
	starved := 0
	large := newBulk(10, func() { starved++ })
	hog := func() *Ring {
		r, _ := openRing(32, large)
		require.True(t, r.Begin(1))
		for len(r.Stage(bulkSize)) == bulkSize {
			r.Send(bulkSize, nil)
		}
		require.NoError(t, r.End())
		return r
	}
	rings := []*Ring{hog(), hog()}
	require.Positive(t, rings[1].held.Load(), "the first ring left nothing")
	require.Positive(t, starved)
	starved = 0

	r, q := openRing(4, large)
	require.NoError(t, batch(t, r, nil, bulkSize))
	require.Len(t, q.wrs[0].Buf, smallSize, "a ring that gets none uses its own")
	require.Equal(t, 1, starved)

	large.Add(make([]byte, bulkSize), 3)
	require.False(t, large.Remove(bulkKey))
	require.True(t, large.Remove(3))
	for _, r := range rings {
		r.Reclaim()
	}
	require.True(t, large.Remove(bulkKey))
	require.False(t, large.Remove(bulkKey))
}

// In any order of batches, completions and resizes, across the wrap of the ids: no buffer is staged while
// the device has it, the queue never overflows or sticks, and an idle ring holds no shared buffer.
func TestRingAgainstAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		depth := rapid.IntRange(1, 9).Draw(t, "depth")
		large := newBulk(3, func() {})
		r, q := openRing(depth, large)
		r.head = epoch.IndexMask - 5
		r.at = int(r.head % uint64(depth))
		r.posted.Store(r.head)
		r.tail.Store(r.head)
		var done results
		asked := 0
		t.Repeat(map[string]func(*rapid.T){
			"batch": func(t *rapid.T) {
				require.True(t, r.Begin(1))
				blocked := false
				for _, n := range rapid.SliceOfN(rapid.IntRange(1, 2*smallSize), 0, 5).Draw(t, "sizes") {
					buf := r.Stage(n)
					if blocked = buf == nil; blocked {
						break
					}
					for _, wr := range slices.Concat(q.wrs, r.wrs) {
						for i := range wr.Buf {
							require.NotSame(t, &buf[0], &wr.Buf[i])
						}
					}
					if n = min(n, len(buf)); n%5 == 0 {
						asked++
						r.Send(n, &done)
					} else {
						r.Send(n, nil)
					}
				}
				require.NoError(t, r.End())
				contexts, used := r.Depth()
				require.Len(t, q.wrs, used)
				require.LessOrEqual(t, used, contexts)
				if blocked || 2*r.Room() < depth && contexts == depth {
					require.True(t, slices.ContainsFunc(q.wrs, signaled), "no completion is on its way")
				}
			},
			"resize": func(t *rapid.T) {
				r.Resize(max(len(q.wrs), depth*rapid.IntRange(1, 3).Draw(t, "times")))
			},
			"complete": func(t *rapid.T) {
				if wc, ok := q.complete(verbs.StatusOK); ok {
					require.NoError(t, r.Complete(&wc))
				}
			},
		})
		q.completeAll(t, r, verbs.StatusOK)
		require.Len(t, done, asked)
		require.NoError(t, errors.Join(done...))
		require.True(t, large.Remove(bulkKey))
	})
}

func TestSendDoesNotAllocate(t *testing.T) {
	r, q := openRing(8, newBulk(4, nil))
	var wc verbs.WC
	require.Zero(t, testing.AllocsPerRun(100, func() {
		r.Begin(1)
		r.Send(len(r.Stage(1)), nil)
		r.Send(len(r.Stage(bulkSize)), nil)
		_ = r.End()
		wc, _ = q.complete(verbs.StatusOK)
		_ = r.Complete(&wc)
	}))
}

func TestOnlyItsOwnCompletionEndsARead(t *testing.T) {
	for _, status := range []verbs.Status{verbs.StatusOK, verbs.StatusFlushed} {
		r, q := openRing(16, nil)
		var read, send results
		require.True(t, r.Begin(1))
		r.Add(verbs.SendWR{Op: verbs.OpRead}, nil)
		r.Add(verbs.SendWR{Op: verbs.OpRead}, &read)
		r.Send(len(r.Stage(1)), &send)
		require.NoError(t, r.End())
		require.True(t, signaled(q.wrs[0]))

		for _, overtaker := range []int{2, 1} {
			require.Empty(t, read, "data was announced before it had arrived")
			wc := verbs.WC{ID: q.wrs[overtaker].ID}
			if overtaker == 1 {
				wc.Status = status
			}
			require.NoError(t, r.Complete(&wc))
		}
		require.Empty(t, read, "data was announced before it had arrived")
		requirePending(t, r, 3, false)

		require.NoError(t, r.Complete(&verbs.WC{ID: q.wrs[0].ID}))
		require.Len(t, read, 1)
		require.Equal(t, status == verbs.StatusOK, read[0] == nil)
		require.Equal(t, results{nil}, send)
		requirePending(t, r, 0, false)
	}
}

func TestLargeRequestsAreSignalled(t *testing.T) {
	r, q := openRing(32, nil)
	require.True(t, r.Begin(1))
	for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite} {
		r.Add(verbs.SendWR{Op: op, Buf: make([]byte, 4095)}, nil)
		r.Add(verbs.SendWR{Op: op, Buf: make([]byte, 4096)}, nil)
	}
	require.NoError(t, r.End())
	for _, wr := range q.wrs {
		require.Equal(t, len(wr.Buf) == 4096, signaled(wr), "a page may be reused while it is on its way")
	}
}

func TestShardsLendEachBufferOnce(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	large := newBulk(12, func() {})
	var all sync.WaitGroup
	for id := range byte(8) {
		r, _ := openRing(4, large)
		all.Go(func() {
			for range 2000 {
				if b := r.Take(2); b != nil {
					b.Bytes()[0] = id
					runtime.Gosched()
					assert.Equal(t, id, b.Bytes()[0])
					b.Return()
				}
			}
		})
	}
	all.Wait()
	require.True(t, large.Remove(bulkKey), "a buffer was lost between the shards")
}
