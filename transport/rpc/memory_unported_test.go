//go:build unported

package rpc

func TestBudgetServesClientsInTurn(t *testing.T) {
	b := memoryBudget{limit: 100}
	var hog, first, second memoryAccount
	ask := func(a *memoryAccount, size int64) *reservation {
		r := &reservation{account: a, size: size, granted: func() {}}
		b.reserve(r)
		return r
	}
	states := func(rs ...*reservation) (granted []bool) {
		for _, r := range rs {
			granted = append(granted, r.state == reservationGranted)
		}
		return granted
	}
	held, more := ask(&hog, 70), ask(&hog, 10)
	beside := ask(&first, 30)
	require.Equal(t, []bool{true, false, true}, states(held, more, beside), "one client leaves a quarter")

	large, next, small := ask(&first, 40), ask(&first, 20), ask(&second, 20)
	b.release(beside)
	require.Equal(t, []bool{false, false, false}, states(large, next, small), "the large call keeps its turn")
	b.charge(20)
	b.release(held)
	require.Equal(t, []bool{true, true, true, false}, states(more, large, small, next), "results count, and each client had one turn")

	huge := ask(&second, 500)
	b.charge(200)
	for _, r := range []*reservation{next, more, large, small} {
		b.release(r)
	}
	require.Equal(t, reservationWaits, huge.state, "results have overshot")
	b.charge(-220)
	require.Equal(t, reservationGranted, huge.state, "a call over the whole limit runs alone")
	b.release(huge)
	used, waiting := b.usage()
	require.Zero(t, used+int64(waiting+b.turns.Len()))
}

func TestRoomThatAClientHasFreedServesOthers(t *testing.T) {
	r := newRig(t, memDevice)
	s := r.listen(Config{ReplyCache: 1 << 20})
	fill := func(c *Client, n int) {
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procFill, Args: words(uint32(n)), Into: make([]byte, n)}))
	}
	first := r.dial(Config{})
	fill(first, 400<<10)
	fill(first, 0)
	for _, n := range []int{250 << 10, 250 << 10, 310 << 10} {
		fill(r.dial(Config{}), n)
	}
	require.Zero(t, s.Stats().Evictions)
}
