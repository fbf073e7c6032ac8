package typed

import (
	"io"
	"reflect"
	"slices"
)

// A Codec turns values into bytes and back, for any number of goroutines. The bytes may have any
// length if both sides are xprt.
type Codec interface {
	// Marshal encodes the arguments or the results.
	Marshal(v any) ([]byte, error)
	// Unmarshal decodes data, which it may keep, into what v points to. For a type *T, v is a new *T,
	// and for any other type T it is a *T too.
	Unmarshal(data []byte, v any) error
}

func marshal[T any](c Codec, w io.Writer, v T) error {
	if c == nil {
		return encode(w, v)
	}
	b, err := c.Marshal(v)
	if err == nil {
		_, err = w.Write(b)
	}
	return err
}

func unmarshal[T any](c Codec, b []byte) (T, error) {
	if c == nil {
		return decode[T](b)
	}
	v := new(T)
	var target any = v
	if t := reflect.TypeFor[T](); t.Kind() == reflect.Pointer {
		*v = reflect.New(t.Elem()).Convert(t).Interface().(T)
		target = *v
	}
	err := c.Unmarshal(slices.Clone(b), target)
	return *v, err
}
