package fifo

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestListsBehaveAsSlices(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			nodes [6]Node[int]
			lists [2]List[int]
			want  [2][]int
		)
		item, list := rapid.IntRange(0, len(nodes)-1), rapid.IntRange(0, len(lists)-1)
		forget := func(n int) {
			for i := range want {
				want[i] = slices.DeleteFunc(want[i], func(other int) bool { return other == n })
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				n, i := item.Draw(t, "item"), list.Draw(t, "list")
				lists[i].Push(&nodes[n], n)
				forget(n)
				want[i] = append(want[i], n)
			},
			"pop": func(t *rapid.T) {
				if i := list.Draw(t, "list"); len(want[i]) > 0 {
					require.Equal(t, want[i][0], lists[i].Peek())
					require.Equal(t, want[i][0], lists[i].Pop())
					want[i] = want[i][1:]
				}
			},
			"remove": func(t *rapid.T) {
				n := item.Draw(t, "item")
				nodes[n].Remove()
				forget(n)
			},
			"": func(t *rapid.T) {
				for i := range lists {
					require.Equal(t, len(want[i]), lists[i].Len())
					require.True(t, slices.Equal(want[i], slices.Collect(lists[i].All)))
				}
				for n := range nodes {
					require.Equal(t, slices.Contains(slices.Concat(want[:]...), n), nodes[n].Listed())
				}
			},
		})
	})
}

func TestItemMayLeaveAListWhileItIsYielded(t *testing.T) {
	var nodes [5]Node[int]
	var list List[int]
	for n := range nodes {
		list.Push(&nodes[n], n)
	}
	var seen []int
	for n := range list.All {
		if seen = append(seen, n); n == 3 {
			break
		} else if n != 1 {
			nodes[n].Remove()
		}
	}
	require.Equal(t, []int{0, 1, 2, 3}, seen)
	require.Equal(t, []int{1, 3, 4}, slices.Collect(list.All))
}
