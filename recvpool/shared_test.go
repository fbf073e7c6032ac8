package recvpool

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

func newShared(t require.TestingT, buffers int) (*Shared, *queue) {
	q := &queue{room: -1}
	s := NewShared(q, buffers, size, 1, new(testAllocator).take)
	require.NoError(t, s.Add(make([]byte, (buffers+1)*size), 1))
	require.Len(t, q.wrs, buffers)
	return s, q
}

func fit(t require.TestingT, m *Member, borrowed int) int {
	got, err := m.Fit(borrowed)
	require.NoError(t, err)
	return got
}

func TestSharedBorrowsAndGivesBack(t *testing.T) {
	q, allocator := &queue{room: -1}, &testAllocator{left: 20}
	s := NewShared(q, 64, size, 1, allocator.take)
	require.NoError(t, s.Add(make([]byte, 10*size), 1))
	_, spare, _ := s.Counts()
	m := s.Join(spare - 1)
	require.Equal(t, 20, allocator.left)
	require.Equal(t, 15, fit(t, m, 15))
	require.Equal(t, 5, allocator.left, "the pool's own spare buffer is for new members")
	other := s.Join(4)
	require.Equal(t, 2, fit(t, other, 3))
	require.Nil(t, s.Join(1))
	require.Len(t, q.wrs, 30)

	require.Zero(t, fit(t, m, 0))
	require.NoError(t, other.Leave())
	for range 30 {
		require.NoError(t, s.Complete(q.receive("x"), m, discard))
	}
	require.Equal(t, 20, allocator.left)
}

func TestSharedRecoversOnlyWithProof(t *testing.T) {
	s, q := newShared(t, 8)
	dead, slow, busy := s.Join(1), s.Join(1), s.Join(1)
	overtaken := func(want int) {
		t.Helper()
		require.NoError(t, s.Recover())
		_, _, got := s.Counts()
		require.Equal(t, want, got, "a buffer comes back unless a live QP may have it")
	}
	lost, underWay := q.take(), q.take()
	require.NoError(t, dead.Leave())
	require.NoError(t, s.Complete(q.receive("x"), busy, discard))
	overtaken(2) // for all that the pool knows, slow has either

	require.NoError(t, s.Complete(&verbs.WC{ID: underWay.ID}, slow, discard), "a buffer was taken from a live QP")
	overtaken(0)
	require.Len(t, q.wrs, 8)
	require.Equal(t, lost.ID, q.wrs[7].ID)
}

func TestSharedTakesBackANonMembersBuffer(t *testing.T) {
	s, q := newShared(t, 4)
	wc := q.receive("x")
	require.NoError(t, s.Complete(wc, nil, nil))
	require.Len(t, q.wrs, 4)
	require.ErrorIs(t, s.Complete(&verbs.WC{ID: epoch.ID(epoch.SharedRecv, 0, 4)}, nil, nil), errLedger)
	require.ErrorIs(t, s.Complete(&verbs.WC{ID: wc.ID, Len: size + 1}, nil, nil), errLedger)
}

func TestSharedKeepsRefusedBuffers(t *testing.T) {
	q := &queue{room: 2}
	s := NewShared(q, 4, size, 1, new(testAllocator).take)
	require.ErrorIs(t, s.Add(make([]byte, 4*size), 1), errRefused)
	q.room = -1
	require.NoError(t, s.Complete(q.receive("x"), nil, nil))
	require.Len(t, q.wrs, 4)
}

// Members take receives, complete them late, and die holding one, in any order. No buffer is ever
// posted while a live QP has it, the SRQ backs every credit, and in the end all buffers are back.
func TestSharedAgainstAModel(t *testing.T) {
	type qp struct {
		*Member
		share int
		taken []verbs.RecvWR
		spoke bool
	}
	const buffers = 48
	rapid.Check(t, func(t *rapid.T) {
		q, allocator := &queue{room: -1}, &testAllocator{left: buffers / 2}
		s := NewShared(q, buffers, size, 1, allocator.take)
		require.NoError(t, s.Add(make([]byte, buffers/2*size), 1))
		var qps []*qp
		pick := func(t *rapid.T) *qp {
			if len(qps) == 0 {
				t.Skip()
			}
			return qps[rapid.IntRange(0, len(qps)-1).Draw(t, "qp")]
		}
		complete := func(p *qp) {
			require.NoError(t, s.Complete(&verbs.WC{ID: p.taken[0].ID}, p.Member, discard))
			p.taken, p.spoke = p.taken[1:], true
		}
		leave := func(p *qp, keep int) {
			for len(p.taken) > keep {
				complete(p)
			}
			require.NoError(t, p.Leave())
			qps = slices.DeleteFunc(qps, func(o *qp) bool { return o == p })
		}
		t.Repeat(map[string]func(*rapid.T){
			"join": func(*rapid.T) {
				if m := s.Join(3); m != nil {
					qps = append(qps, &qp{Member: m, share: 3})
				}
			},
			"borrow": func(t *rapid.T) { p := pick(t); p.share = 3 + fit(t, p.Member, 2*p.share-3) },
			"repay": func(t *rapid.T) {
				p := pick(t)
				p.share = 3 + fit(t, p.Member, max(0, len(p.taken)-3))
			},
			"take": func(t *rapid.T) {
				if p := pick(t); len(p.taken) < p.share {
					p.taken = append(p.taken, q.take())
				}
			},
			"complete": func(t *rapid.T) {
				if p := pick(t); len(p.taken) > 0 {
					complete(p)
				}
			},
			"die": func(t *rapid.T) {
				if p := pick(t); p.spoke {
					leave(p, 1)
				} else {
					leave(p, 0)
				}
			},
			"recover": func(t *rapid.T) { require.NoError(t, s.Recover()) },
			"": func(t *rapid.T) {
				owned, credits := slices.Clone(q.wrs), 0
				for _, p := range qps {
					owned, credits = append(owned, p.taken...), credits+p.share-len(p.taken)
				}
				ids := map[uint64]bool{}
				for _, wr := range owned {
					require.False(t, ids[wr.ID], "a buffer was posted twice")
					ids[wr.ID] = true
				}
				require.GreaterOrEqual(t, len(q.wrs), credits, "a credit has no receive behind it")
			},
		})
		for len(qps) > 0 {
			leave(qps[0], 0)
		}
		last := &qp{Member: s.Join(0), taken: []verbs.RecvWR{q.take()}}
		require.NotNil(t, last.Member)
		leave(last, 0)
		require.Equal(t, buffers, len(q.wrs)+len(s.free)+allocator.left, "the SRQ lost buffers")
	})
}
