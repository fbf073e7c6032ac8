package typed

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"reflect"
	"unsafe"

	xdr "github.com/stellar/go-xdr/xdr3"
)

// maxDepth bounds how many pointers, slices and maps lie one inside another, and so the stack.
const maxDepth = 1500

var (
	errTooDeep = fmt.Errorf("the value is nested more than %d deep; use a slice for a long list", maxDepth)
	errCycle   = errors.New("the value refers to itself")
)

// decodeLimit bounds the memory of a value that is decoded from n bytes. An empty slice is six times
// larger in Go than on the wire; a union with large arms could be any size.
func decodeLimit(n int) int64 { return 8*int64(n) + 16<<20 }

// encode writes the addressable value v.
func encode(w io.Writer, v reflect.Value) error {
	f, err := formOf(v.Type())
	if err != nil {
		return err
	}
	return f.encode(&encoder{Encoder: *xdr.NewEncoder(w)}, v)
}

// decode fills the zero value v. It copies what it keeps, so v does not alias b.
func decode(b []byte, v reflect.Value) error {
	f, err := formOf(v.Type())
	if err != nil {
		return err
	}
	r := bytes.NewReader(b)
	d := xdr.NewDecoderWithOptions(r, xdr.DecodeOptions{MaxMemoryBytes: decodeLimit(len(b))})
	if err := f.decode(&decoder{Decoder: d}, v); err != nil {
		return err
	}
	if r.Len() > 0 {
		return fmt.Errorf("%d bytes are left over", r.Len())
	}
	return nil
}

type encoder struct {
	xdr.Encoder
	trail []reference // those that lead to the value in hand
}

// A reference identifies what a pointer, a slice or a map refers to.
type reference struct {
	typ     reflect.Type
	address unsafe.Pointer
	length  int
}

// enter follows a pointer, a slice or a map, until leave.
func (e *encoder) enter(v reflect.Value) error {
	next := reference{typ: v.Type(), address: v.UnsafePointer()}
	if v.Kind() == reflect.Slice {
		next.length = v.Len()
	}
	// Floyd's method finds a cycle within a few laps, before its copies fill the memory.
	if len(e.trail) > 0 && e.trail[len(e.trail)/2] == next {
		return errCycle
	}
	if len(e.trail) == maxDepth {
		return errTooDeep
	}
	e.trail = append(e.trail, next)
	return nil
}

func (e *encoder) leave() { e.trail = e.trail[:len(e.trail)-1] }

type decoder struct {
	*xdr.Decoder
	depth int
}

// enter follows a pointer, a slice or a map, until leave. It charges for count values of that size.
func (d *decoder) enter(count int, size uintptr) error {
	if d.depth == maxDepth {
		return errTooDeep
	}
	d.depth++
	return d.TrackOutputBytes(int64(count) * int64(size))
}

func (d *decoder) leave() { d.depth-- }

// count reads the length of a slice or a map. A limit of 0 is none.
func (d *decoder) count(limit int) (int, error) {
	n, _, err := d.DecodeUint()
	if err != nil {
		return 0, err
	}
	if left, _ := d.InputLen(); int64(n) > int64(left) {
		return 0, fmt.Errorf("%d elements are announced, but only %d bytes follow", n, left)
	}
	if limit > 0 && int(n) > limit {
		return 0, fmt.Errorf("%d elements are more than the limit of %d", n, limit)
	}
	return int(n), nil
}

// wrote drops the count that each of the Encoder's methods returns.
func wrote(_ int, err error) error { return err }
