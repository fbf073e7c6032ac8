package typed

import (
	"encoding"
	"reflect"
)

// These are encoding/gob's interfaces, which are not worth linking that package for.
type (
	gobEncoder interface{ GobEncode() ([]byte, error) }
	gobDecoder interface{ GobDecode([]byte) error }
)

// marshalerForm is opaque data that the type's own methods write and read. Text comes last because it
// may say less: a big.Float's lacks the precision.
func marshalerForm(u use) (form, bool) {
	if f, ok := byMethods(u, encoding.BinaryMarshaler.MarshalBinary, encoding.BinaryUnmarshaler.UnmarshalBinary); ok {
		return f, true
	}
	if f, ok := byMethods(u, gobEncoder.GobEncode, gobDecoder.GobDecode); ok {
		return f, true
	}
	return byMethods(u, encoding.TextMarshaler.MarshalText, encoding.TextUnmarshaler.UnmarshalText)
}

func byMethods[M, U any](u use, marshal func(M) ([]byte, error), unmarshal func(U, []byte) error) (form, bool) {
	if !declares(u.typ, reflect.TypeFor[M]()) || !declares(u.typ, reflect.TypeFor[U]()) {
		return form{}, false
	}
	return form{
		encode: func(e *encoder, v reflect.Value) error {
			b, err := marshal(v.Addr().Interface().(M))
			if err != nil {
				return err
			}
			return wrote(e.EncodeOpaque(b))
		},
		decode: func(d *decoder, v reflect.Value) error {
			b, _, err := d.DecodeOpaque(u.limit)
			if err != nil {
				return err
			}
			return unmarshal(v.Addr().Interface().(U), b)
		},
	}, true
}

// declares reports whether t has the method, and cannot have it from an embedded field. Such a method
// would carry that field alone.
func declares(t, method reflect.Type) bool {
	has := func(t reflect.Type) bool { return t.Implements(method) || reflect.PointerTo(t).Implements(method) }
	if t.Kind() == reflect.Struct {
		for field := range t.Fields() {
			if field.Anonymous && has(field.Type) {
				return false
			}
		}
	}
	return reflect.PointerTo(t).Implements(method)
}
