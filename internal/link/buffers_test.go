package link

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs/soft"
)

// A link gets its resources before a commit names its session, so it may take those kept for another.
func TestSessionsThatSwapReservationsLoseNoneToNewPeers(t *testing.T) {
	for _, firstShares := range []bool{true, false} {
		t.Run(fmt.Sprint("the first to resume was on the SRQ: ", firstShares), func(t *testing.T) {
			bubble(t, soft.Personality{}, testConfig(ShareAuto), func(b *fixture) {
				ep := b.resolve(b.faults, b.ln.Addr().String())
				defer ep.Close()
				d, err := b.near.domain(ep.Device())
				require.NoError(b, err)
				defer d.Release()
				d.Budget = mem.NewBudget(4 << 20)

				links := map[*Link]bool{}
				admit := func(role Role) (*Link, error) {
					l := &Link{dom: d}
					if err := d.equip(b.Context(), l, role); err != nil {
						d.recycle(l)
						return nil, err
					}
					l.Reserve()
					links[l] = true
					return l, nil
				}
				drain := func(l *Link) {
					d.recycle(l)
					delete(links, l)
				}
				defer func() {
					for l := range links {
						drain(l)
					}
				}()
				latest := map[bool]*Link{} // by whether it shares
				crowd := func() {
					for l, err := admit(Accepted); err == nil; l, err = admit(Accepted) {
						latest[l.Shared()] = l
					}
				}

				crowd()
				require.Len(b, latest, 2, "links of both kinds")
				// Newcomers leave a margin on the SRQ in any case, so let the links' own buffers be what is short.
				d.Budget = nil
				require.NoError(b, errors.Join(d.groups[1].grow(d), d.groups[1].grow(d)))
				d.Budget = mem.NewBudget(0)
				crowd()
				first, second := latest[firstShares], latest[!firstShares]
				for _, l := range []*Link{first, second} { // they have no queue pair for Fail to drain
					l.Unreserve()
					l.cause = errQPFailed
					l.Reserve()
				}
				drain(second)
				next, err := admit(Resumed)
				require.NoError(b, err)
				require.Equal(b, second.Shared(), next.Shared(), "it took the other's place")
				first.Unreserve()
				drain(first)

				crowd()
				_, err = admit(Resumed)
				require.NoError(b, err, "a newcomer took the last place")
			})
		})
	}
}
