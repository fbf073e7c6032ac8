package typed

import (
	"fmt"
	"reflect"
	"strconv"
	"sync"

	xdr "github.com/stellar/go-xdr/xdr3"
)

// A form is how the values of one Go type travel in XDR. Both functions take an addressable value,
// and decode takes a zero one.
type form struct {
	encode func(*encoder, reflect.Value) error
	decode func(*decoder, reflect.Value) error
}

// forms holds a func() (*form, error) for each type of arguments or results.
var forms sync.Map

// formOf returns t's form, or the reason why its values would not arrive whole.
func formOf(t reflect.Type) (*form, error) {
	get, ok := forms.Load(t)
	if !ok {
		get, _ = forms.LoadOrStore(t, sync.OnceValues(func() (*form, error) {
			c := compiler{known: make(map[use]*form)}
			f, err := c.compile(use{typ: t})
			if err != nil {
				return nil, fmt.Errorf("XDR cannot carry a %v: %w", t, err)
			}
			return f, nil
		}))
	}
	return get.(func() (*form, error))()
}

// A use is a type, with what the tags of its field say.
type use struct {
	typ       reflect.Type
	limit     int  // the longest string or slice that is accepted, or 0 for any
	notOpaque bool // bytes take a word each
}

func useOf(field reflect.StructField) (use, error) {
	u := use{typ: field.Type, notOpaque: field.Tag.Get("xdropaque") == "false"}
	if tag := field.Tag.Get("xdrmaxsize"); tag != "" {
		limit, err := strconv.ParseUint(tag, 10, 31)
		if err != nil {
			return u, fmt.Errorf("the tag xdrmaxsize needs a length: %w", err)
		}
		u.limit = int(limit)
	}
	return u, nil
}

// maxLength is the type's own limit if it has one, and otherwise its field's.
func (u use) maxLength() int {
	if sized, ok := zeroAs[xdr.Sized](u.typ); ok {
		return sized.XDRMaxSize()
	}
	return u.limit
}

func (u use) opaque() bool { return u.typ.Elem().Kind() == reflect.Uint8 && !u.notOpaque }

// zeroAs returns t's zero value as an I, if it is one.
func zeroAs[I any](t reflect.Type) (I, bool) { return reflect.TypeAssert[I](reflect.Zero(t)) }

// A compiler makes the forms of one type and all that it contains.
type compiler struct {
	known map[use]*form // with those still being made, to which a recursive type refers
	order []use         // known's keys, oldest first
}

// compile prefers a type's structure to its marshaler, since that is what an XDR definition describes.
func (c *compiler) compile(u use) (*form, error) {
	if f := c.known[u]; f != nil {
		return f, nil
	}
	f, start := new(form), len(c.order)
	c.known[u], c.order = f, append(c.order, u)

	var err error
	if *f, err = c.byStructure(u); err == nil {
		return f, nil
	}
	if marshaled, ok := marshalerForm(u); ok {
		*f = marshaled
		return f, nil
	}
	// The forms made since may refer to f, which stays empty.
	for _, since := range c.order[start:] {
		delete(c.known, since)
	}
	c.order = c.order[:start]
	return nil, err
}

func (c *compiler) byStructure(u use) (form, error) {
	switch t := u.typ; t.Kind() {
	case reflect.Bool:
		return boolForm, nil
	case reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int:
		return intForm(t), nil
	case reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint:
		return uintForm, nil
	case reflect.Int64:
		return hyperForm, nil
	case reflect.Uint64:
		return unsignedHyperForm, nil
	case reflect.Float32:
		return floatForm, nil
	case reflect.Float64:
		return doubleForm, nil
	case reflect.String:
		return stringForm(u.maxLength()), nil
	case reflect.Pointer:
		return c.pointerForm(t)
	case reflect.Array:
		return c.arrayForm(u)
	case reflect.Slice:
		return c.sliceForm(u)
	case reflect.Map:
		return c.mapForm(t)
	case reflect.Struct:
		if t.ConvertibleTo(timeType) {
			return timeForm, nil
		}
		if union, ok := asUnion(t); ok {
			return c.unionForm(t, union)
		}
		return c.structForm(t)
	case reflect.Interface:
		return form{}, fmt.Errorf("the receiver cannot tell what type is in a %v; use a concrete type, or a Codec", t)
	default:
		return form{}, fmt.Errorf("XDR has nothing like a %v; use another type, or tag the field `xdr:\"-\"` to leave it out", t)
	}
}
