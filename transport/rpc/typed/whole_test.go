package typed_test

import (
	"context"
	"errors"
	"math"
	"math/big"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
)

// send calls a handler that takes an R and returns it.
func send[A, R any](t *testing.T, codec typed.Codec, v A) (back R, err error) {
	t.Run("call", func(t *testing.T) { // for an address of its own
		var mux rpc.Mux
		server, client := proc[R, R](1), proc[A, R](1)
		server.Codec, client.Codec = codec, codec
		server.Handle(&mux, same)
		back, err = client.Call(t.Context(), connect(t, &mux), v)
	})
	return back, err
}

func echoed[T any](t *testing.T, v T) T {
	t.Helper()
	back, err := send[T, T](t, nil, v)
	require.NoError(t, err)
	return back
}

func arrives[T any](t *testing.T, v T) {
	t.Helper()
	require.Equal(t, v, echoed(t, v))
}

func refused[T any](t *testing.T, v T, why string) {
	t.Helper()
	_, err := send[T, T](t, nil, v)
	require.ErrorIs(t, err, rpc.ErrNotSent)
	require.ErrorContains(t, err, why)
}

// A word has private state and a text marshaler.
type word struct{ text string }

func (w word) MarshalText() ([]byte, error) {
	if w.text == "" {
		return nil, errors.New("the word is empty")
	}
	return []byte(w.text), nil
}

func (w *word) UnmarshalText(b []byte) error {
	if w.text = string(b); strings.Contains(w.text, " ") {
		return errors.New("that is two words")
	}
	return nil
}

func TestPrivateStateTravelsByItsMarshaler(t *testing.T) {
	type payment struct {
		From    netip.Addr
		Amount  *big.Int
		Change  big.Int
		Routes  map[netip.Prefix][]netip.AddrPort
		Receipt url.URL
		Memo    word
	}
	arrives(t, payment{
		From:    netip.MustParseAddr("fe80::7%eth0"),
		Amount:  new(big.Int).Lsh(big.NewInt(-3), 200),
		Change:  *big.NewInt(5),
		Routes:  map[netip.Prefix][]netip.AddrPort{netip.MustParsePrefix("192.0.2.0/24"): {netip.MustParseAddrPort("192.0.2.7:1"), {}}},
		Receipt: url.URL{Scheme: "https", User: url.UserPassword("a", "b"), Host: "example.com"},
		Memo:    word{"rent"},
	})
	arrives(t, big.NewRat(1, 3))

	third := new(big.Float).SetPrec(200).Quo(big.NewFloat(1), big.NewFloat(3))
	back := echoed(t, third)
	require.Zero(t, third.Cmp(back))
	require.EqualValues(t, 200, back.Prec())

	refused(t, payment{}, "field Memo: the word is empty")
	_, err := send[string, word](t, nil, "two words")
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)
}

func TestEmbeddedFieldsTravel(t *testing.T) {
	type header struct{ ID int64 }
	type event struct {
		header
		time.Time
		*Pair
		Note string
	}
	arrives(t, event{header{1}, time.Unix(2, 3).UTC(), &Pair{4, 5}, "the promoted MarshalBinary would drop this"})
	type host struct {
		netip.Addr
		Name string
	}
	arrives(t, host{netip.IPv6Loopback(), "so would this one"})

	type labelled struct {
		netip.Addr
		label string
	}
	refused(t, labelled{label: "a"}, "field label: it is unexported")
	refused(t, struct{ *header }{}, "field header: it is unexported")
	refused(t, struct{ word }{}, "field word.text: it is unexported")
}

func TestFieldsThatAreLeftOut(t *testing.T) {
	type entry struct {
		_     [0]func()
		_     int
		cache []byte   `xdr:"-"`
		Done  chan int `xdr:"-"`
		N     int32
	}
	n, err := send[entry, int32](t, nil, entry{cache: []byte{1}, Done: make(chan int), N: 7})
	require.NoError(t, err)
	require.EqualValues(t, 7, n)
}

// A sealed travels by its marshaler, and a seal, which it refers to, cannot travel at all.
type (
	sealed struct{ Seal *seal }
	seal   struct {
		Ring   *ring
		Broken chan int
	}
	ring struct{ Seal *seal }
)

func (sealed) MarshalBinary() ([]byte, error) { return nil, nil }
func (*sealed) UnmarshalBinary([]byte) error  { return nil }

func TestTypesThatAreRefused(t *testing.T) {
	type item struct {
		Name  string
		price int
	}
	type order struct{ Lines map[string][]*[2]item }
	refused(t, order{}, "field Lines[][][].price: it is unexported")
	refused(t, map[item]bool{{price: 1}: true}, "field [key].price: it is unexported")
	refused(t, &struct{ Lock sync.Mutex }{}, "field Lock.mu: it is unexported")
	refused(t, struct{ Cause error }{}, "field Cause: the receiver cannot tell")
	refused(t, map[string]any{"a": 1}, "field []: the receiver cannot tell")
	refused(t, struct{ Done chan int }{}, "field Done: XDR has nothing like a chan int")
	refused(t, struct{ Run *func() }{}, "field Run: XDR has nothing like a func()")
	refused(t, []complex128{}, "nothing like a complex128")
	refused(t, uintptr(1), "nothing like a uintptr")
	refused(t, make([]struct{}, 3), "nothing but its length")
	refused(t, struct {
		Sealed sealed
		Ring   ring
	}{}, "field Ring.Seal.Broken")
}

func TestNoCallRunsWhoseResultsCannotComeBack(t *testing.T) {
	var mux rpc.Mux
	get := proc[int, struct{ secret int }](1)
	get.Handle(&mux, func(context.Context, int) (r struct{ secret int }, _ error) {
		t.Error("the handler ran")
		return r, nil
	})
	c := connect(t, &mux)
	_, err := get.Call(t.Context(), c, 1)
	require.ErrorIs(t, err, rpc.ErrNotSent)
	require.ErrorContains(t, err, "the results")
	_, err = proc[int, struct{}](1).Call(t.Context(), c, 1)
	require.ErrorIs(t, err, rpc.ErrSystem)
	require.ErrorContains(t, err, "field secret")
}

func TestResultsAreNotCutShort(t *testing.T) {
	type results struct {
		Count int64
		Last  word
	}
	var mux rpc.Mux
	get := proc[struct{}, results](1)
	get.Handle(&mux, func(context.Context, struct{}) (results, error) { return results{Count: 1}, nil })
	_, err := get.Call(t.Context(), connect(t, &mux), struct{}{})
	require.ErrorIs(t, err, rpc.ErrSystem)
	require.ErrorContains(t, err, "field Last")
}

func TestTimeKeepsItsInstantAndOffset(t *testing.T) {
	in := func(offset int) time.Time { return time.Date(1880, 2, 3, 4, 5, 6, 7, time.FixedZone("", offset)) }
	for _, sent := range []time.Time{{}, time.Now(), in(-9000), in(14 * 3600)} {
		back := echoed(t, sent)
		require.True(t, sent.Equal(back), "%v came back as %v", sent, back)
		require.Equal(t, sent.Format(time.RFC3339Nano), back.Format(time.RFC3339Nano))
	}
	type stamp time.Time
	arrives(t, stamp(time.Unix(1, 1).UTC()))

	refused(t, struct{ Born time.Time }{in(561)}, "field Born: RFC 3339 cannot express")
	refused(t, in(25*3600), "timezone hour")
	refused(t, time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC), "year")
}

func TestIntegersAreNotCutShort(t *testing.T) {
	arrives(t, []int{math.MinInt32, math.MaxInt32})
	arrives(t, uint(math.MaxUint32))
	if math.MaxInt > math.MaxInt32 {
		refused(t, struct{ Sizes []int }{[]int{0, math.MinInt}}, "field Sizes[1]: the int")
		refused(t, map[uint]bool{math.MaxUint: true}, "field [key]: the uint")
	}
	_, err := send[int32, int8](t, nil, 128)
	require.ErrorContains(t, err, "128 does not fit in int8")
	_, err = send[uint32, uint16](t, nil, 1<<16)
	require.ErrorContains(t, err, "65536 does not fit in uint16")
}

func TestNoEntryOfAMapIsLost(t *testing.T) {
	require.Len(t, echoed(t, map[float64]bool{math.NaN(): true, math.NaN(): false}), 2)
	type key struct {
		Shard int `xdr:"-"`
		ID    int
	}
	_, err := send[map[key]bool, map[key]bool](t, nil, map[key]bool{{1, 7}: true, {2, 7}: true})
	require.ErrorContains(t, err, "an entry would be lost")
}

func TestRecursiveTypes(t *testing.T) {
	type link struct{ Next *link }
	list := func(n int) (head *link) {
		for range n {
			head = &link{head}
		}
		return head
	}
	arrives(t, list(0))
	arrives(t, list(1500))
	refused(t, list(1501), "nested more than 1500 deep")
	var deep [1502]bool // a list of 1501 links, as a peer could send it
	for i := range 1501 {
		deep[i] = true
	}
	_, err := send[[1502]bool, *link](t, nil, deep)
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)
	require.ErrorContains(t, err, "nested more than 1500 deep")

	type tree []tree
	prefix := make(tree, 2)
	prefix[1] = prefix[:1]
	arrives(t, prefix)
	arrives(t, tree{prefix, prefix})
	prefix[0] = prefix
	refused(t, prefix, "refers to itself")
	type graph map[string]graph
	loop := graph{}
	loop["a"] = graph{"b": graph{"c": loop}}
	refused(t, loop, "refers to itself")
}

type status int32

func (status) ValidEnum(n int32) bool { return n >= 0 && n <= 3 }

// An Outcome is a union. Its status 3 is in the enum, but has no arm.
type Outcome struct {
	Status status
	Size   *uint64
	Reason *string `xdrmaxsize:"4"`
}

func (Outcome) SwitchFieldName() string { return "Status" }

func (Outcome) ArmForSwitch(n int32) (string, bool) {
	arm, ok := map[int32]string{0: "", 1: "Size", 2: "Reason"}[n]
	return arm, ok
}

func TestUnions(t *testing.T) {
	arrives(t, []Outcome{{}, {Status: 1, Size: new(uint64(7))}, {Status: 2, Reason: new("full")}})
	type traced struct {
		Outcome
		Trace string
	}
	arrives(t, traced{Trace: "beside an embedded union"})

	refused(t, Outcome{Size: new(uint64(7))}, "field Size: this arm is set")
	refused(t, Outcome{Status: 2}, "field Reason: the union's discriminant selects")
	refused(t, Outcome{Status: 3}, "field Status: the union has no arm for 3")
	refused(t, Outcome{Status: 4}, "field Status: 4 is not a value of the enum")
	_, err := send[int32, Outcome](t, nil, 3)
	require.ErrorContains(t, err, "no arm for 3")
	_, err = send[int32, status](t, nil, 4)
	require.ErrorContains(t, err, "not a value of the enum")
}

type couple []int32

func (couple) XDRMaxSize() int { return 2 }

func TestTheReceiverKeepsToItsLimits(t *testing.T) {
	arrives(t, couple{1, 2})
	_, err := send[[]int32, couple](t, nil, []int32{1, 2, 3})
	require.ErrorContains(t, err, "more than the limit of 2")
	_, err = send[Outcome, Outcome](t, nil, Outcome{Status: 2, Reason: new("too long")})
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)
	require.ErrorContains(t, err, "field Reason")
	_, err = send[[]int32, [][1 << 20]byte](t, nil, make([]int32, 100))
	require.ErrorContains(t, err, "memory limit")
}

// nilIsEmpty is a Codec that, like protobuf's, makes no difference between the two.
type nilIsEmpty struct{ JSON }

func (c nilIsEmpty) Marshal(v any) ([]byte, error) {
	if v == (*Pair)(nil) {
		v = Pair{}
	}
	return c.JSON.Marshal(v)
}

func TestNilPointers(t *testing.T) {
	arrives(t, (*big.Int)(nil))
	arrives(t, new((*Pair)(nil)))

	_, err := send[*Pair, *Pair](t, JSON{}, nil)
	require.ErrorIs(t, err, rpc.ErrNotSent)
	require.ErrorContains(t, err, "a nil *typed_test.Pair would arrive as an empty value")
	back, err := send[*Pair, *Pair](t, nilIsEmpty{}, nil)
	require.NoError(t, err)
	require.Equal(t, &Pair{}, back)
}
