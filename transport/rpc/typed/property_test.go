package typed

import (
	"bytes"
	"fmt"
	"math/big"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"testing"
	"time"

	xdr "github.com/stellar/go-xdr/xdr3"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs/verbstest"
)

type choice struct {
	Which uint32
	Text  *string
}

func (choice) SwitchFieldName() string { return "Which" }

func (choice) ArmForSwitch(n int32) (string, bool) { return map[int32]string{1: "Text"}[n], true }

func typesOf(values ...any) (types []reflect.Type) {
	for _, v := range values {
		types = append(types, reflect.TypeOf(v))
	}
	return types
}

var (
	keyTypes = typesOf(false, int8(0), int16(0), int32(0), int64(0), 0, uint8(0), uint16(0), uint32(0), uint64(0), uint(0),
		float32(0), 0.0, "", [3]byte{})
	plainTypes     = append(typesOf([]byte{}, time.Time{}, choice{}), keyTypes...)
	marshaledTypes = typesOf(netip.Addr{}, big.Int{})
	refusedTypes   = append(typesOf(make(chan int), func() {}, 1i, uintptr(0)), reflect.TypeFor[error]())
)

// An inventor makes up one type, and values of it.
type inventor struct {
	*rand.Rand
	fields    int
	marshaled bool   // the type holds one of marshaledTypes
	culprit   string // the one field for which the type must be refused, if any
}

func (in *inventor) oneOf(types []reflect.Type) reflect.Type { return types[in.IntN(len(types))] }

func (in *inventor) typ(depth int) reflect.Type {
	if depth == 0 {
		if in.IntN(8) == 0 {
			in.marshaled = true
			return in.oneOf(marshaledTypes)
		}
		return in.oneOf(plainTypes)
	}
	switch in.IntN(6) {
	case 0:
		return reflect.PointerTo(in.typ(depth - 1))
	case 1:
		return reflect.SliceOf(in.typ(depth - 1))
	case 2:
		return reflect.ArrayOf(1+in.IntN(3), in.typ(depth-1))
	case 3:
		return reflect.MapOf(in.oneOf(keyTypes), in.typ(depth-1))
	}
	fields := make([]reflect.StructField, 1+in.IntN(4))
	for i := range fields {
		fields[i] = in.field(in.IntN(depth))
	}
	return reflect.StructOf(fields)
}

func (in *inventor) field(depth int) reflect.StructField {
	in.fields++
	field := reflect.StructField{Name: fmt.Sprint("F", in.fields)}
	if in.culprit == "" && in.IntN(20) == 0 {
		field.Type = in.oneOf(refusedTypes)
		if in.IntN(2) == 0 {
			field.Name, field.PkgPath, field.Type = fmt.Sprint("f", in.fields), "invented", in.oneOf(plainTypes)
		}
		in.culprit = field.Name
		return field
	}
	field.Type = in.typ(depth)
	if in.IntN(4) == 0 {
		field.Tag = `xdropaque:"false"`
	}
	return field
}

func (in *inventor) text() string {
	b := make([]byte, 1+in.IntN(9))
	for i := range b {
		b[i] = byte(in.Uint32())
	}
	return string(b)
}

// fill sets a zero value. It leaves no slice or map empty, since XDR does not tell that from nil.
func (in *inventor) fill(v reflect.Value) {
	switch p := v.Addr().Interface().(type) {
	case *time.Time:
		*p = time.Unix(in.Int64N(1<<37), in.Int64N(1e9)).UTC()
	case *netip.Addr:
		*p = netip.AddrFrom4([4]byte{192, 0, 2, byte(in.Uint32())})
	case *big.Int:
		p.Lsh(big.NewInt(in.Int64()|1), in.UintN(200))
	case *choice:
		if p.Which = in.Uint32N(3); p.Which == 1 {
			p.Text = new(in.text())
		}
	case *int:
		*p = int(int32(in.Uint32()))
	case *uint:
		*p = uint(in.Uint32())
	case *bool:
		*p = in.IntN(2) == 0
	case *string:
		*p = in.text()
	default:
		in.fillByKind(v)
	}
}

func (in *inventor) value(t reflect.Type) reflect.Value {
	v := reflect.New(t).Elem()
	in.fill(v)
	return v
}

func (in *inventor) fillByKind(v reflect.Value) {
	switch t := v.Type(); {
	case v.CanInt():
		v.SetInt(int64(in.Uint64()))
	case v.CanUint():
		v.SetUint(in.Uint64())
	case v.CanFloat():
		v.SetFloat(in.NormFloat64())
	case t.Kind() == reflect.Pointer && in.IntN(4) > 0:
		v.Set(in.value(t.Elem()).Addr())
	case t.Kind() == reflect.Slice:
		for range 1 + in.IntN(4) {
			v.Set(reflect.Append(v, in.value(t.Elem())))
		}
	case t.Kind() == reflect.Array:
		for i := range v.Len() {
			in.fill(v.Index(i))
		}
	case t.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(t))
		for range 1 + in.IntN(3) {
			v.SetMapIndex(in.value(t.Key()), in.value(t.Elem()))
		}
	case t.Kind() == reflect.Struct:
		for i := range v.NumField() {
			in.fill(v.Field(i))
		}
	}
}

func TestInventedValuesArriveWholeOrAreRefused(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	for range 2000 {
		in := inventor{Rand: random}
		// In a field, a pointer at the top means to go-xdr what it means here.
		typ := reflect.StructOf([]reflect.StructField{in.field(in.IntN(5))})
		zero := func() reflect.Value { return reflect.New(typ).Elem() }
		var wire bytes.Buffer
		if in.culprit != "" {
			require.ErrorContains(t, encode(&wire, zero()), in.culprit+": ", "%v", typ)
			require.Zero(t, wire.Len())
			continue
		}

		sent, got := in.value(typ), zero()
		require.NoError(t, encode(&wire, sent), "%v", typ)
		require.NoError(t, decode(wire.Bytes(), got), "%v", typ)
		require.Equal(t, sent.Interface(), got.Interface())

		require.Error(t, decode(wire.Bytes()[:in.IntN(wire.Len())], zero()), "a %v that is cut short", typ)
		damaged := bytes.Clone(wire.Bytes())
		damaged[in.IntN(len(damaged))] = byte(in.Uint32())
		require.NotPanics(t, func() { _ = decode(damaged, zero()) }, "%v", typ)

		if !in.marshaled { // the encoding is go-xdr's; maps have no order, so compare what it reads
			read := zero()
			n, err := xdr.Unmarshal(bytes.NewReader(wire.Bytes()), read.Addr().Interface())
			require.NoError(t, err, "%v", typ)
			require.Equal(t, wire.Len(), n)
			require.Equal(t, sent.Interface(), read.Interface())
		}
	}
}
