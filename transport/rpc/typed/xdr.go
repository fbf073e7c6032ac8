package typed

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"reflect"

	xdr "github.com/stellar/go-xdr/xdr3"
)

// decodeLimit bounds the memory of a value that is decoded from n bytes. An empty slice is six times
// larger in Go than on the wire; a union with large arms could be any size.
func decodeLimit(n int) int64 { return 8*int64(n) + 16<<20 }

// A field makes a pointer mean the same at the top of a value as inside it.
type field[T any] struct{ V T }

func encode[T any](w io.Writer, v T) error {
	f := &field[T]{v}
	err := check(reflect.ValueOf(f), xdr.DecodeDefaultMaxDepth)
	if err == nil {
		_, err = xdr.Marshal(w, f)
	}
	return err
}

// decode copies what it keeps, so the value does not alias b.
func decode[T any](b []byte) (T, error) {
	var f field[T]
	r := bytes.NewReader(b)
	_, err := xdr.UnmarshalWithOptions(r, &f, xdr.DecodeOptions{MaxMemoryBytes: decodeLimit(len(b))})
	if err == nil && r.Len() > 0 {
		err = fmt.Errorf("%d bytes are left over", r.Len())
	}
	return f.V, err
}

// check refuses the values that the encoder would cut short in silence, or follow for ever.
func check(v reflect.Value, depth int) (err error) {
	if depth--; depth < 0 {
		return errors.New("a value is nested too deeply, or refers to itself")
	}
	switch v.Kind() {
	case reflect.Int:
		if n := v.Int(); n < math.MinInt32 || n > math.MaxInt32 {
			return fmt.Errorf("the int %d needs more than 32 bits; use int64", n)
		}
	case reflect.Uint:
		if n := v.Uint(); n > math.MaxUint32 {
			return fmt.Errorf("the uint %d needs more than 32 bits; use uint64", n)
		}
	case reflect.Pointer, reflect.Interface:
		return check(v.Elem(), depth)
	case reflect.Struct:
		for i := 0; i < v.NumField() && err == nil; i++ {
			if f := v.Field(i); f.CanInterface() {
				err = check(f, depth)
			}
		}
	case reflect.Slice, reflect.Array:
		for i := 0; v.Type().Elem().Kind() != reflect.Uint8 && i < v.Len() && err == nil; i++ {
			err = check(v.Index(i), depth)
		}
	case reflect.Map:
		for entry := v.MapRange(); err == nil && entry.Next(); {
			err = errors.Join(check(entry.Key(), depth), check(entry.Value(), depth))
		}
	}
	return err
}
