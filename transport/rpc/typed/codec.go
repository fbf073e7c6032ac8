package typed

import (
	"bytes"
	"fmt"
	"io"
	"reflect"
	"slices"
)

// A Codec turns values into bytes and back, for any number of goroutines. The bytes may have any
// length if both sides are xprt. Which parts of a value it carries is its own affair.
//
// Unmarshal cannot yield a nil pointer. So nil arguments or results are refused, unless the Codec
// encodes them as it does an empty value, as protobuf does.
type Codec interface {
	// Marshal encodes the arguments or the results.
	Marshal(v any) ([]byte, error)
	// Unmarshal decodes data, which it may keep, into what v points to. For a type *T, v is a new *T,
	// and for any other type T it is a *T too.
	Unmarshal(data []byte, v any) error
}

func marshal[T any](c Codec, w io.Writer, v T) error {
	if c == nil {
		return encode(w, reflect.ValueOf(&v).Elem())
	}
	b, err := c.Marshal(v)
	if err != nil {
		return err
	}
	if t := reflect.TypeFor[T](); t.Kind() == reflect.Pointer && reflect.ValueOf(v).IsNil() {
		if empty, err := c.Marshal(newPointer[T]()); err != nil || !bytes.Equal(b, empty) {
			return fmt.Errorf("with a Codec, a nil %v would arrive as an empty value; put the pointer in a struct", t)
		}
	}
	_, err = w.Write(b)
	return err
}

// newPointer returns a P, which is a pointer type, to a new zero value.
func newPointer[P any]() P {
	t := reflect.TypeFor[P]()
	return reflect.New(t.Elem()).Convert(t).Interface().(P)
}

func unmarshal[T any](c Codec, b []byte) (T, error) {
	v := new(T)
	if c == nil {
		err := decode(b, reflect.ValueOf(v).Elem())
		return *v, err
	}
	var target any = v
	if reflect.TypeFor[T]().Kind() == reflect.Pointer {
		*v = newPointer[T]()
		target = *v
	}
	err := c.Unmarshal(slices.Clone(b), target)
	return *v, err
}
