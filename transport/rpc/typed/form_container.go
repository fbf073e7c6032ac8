package typed

import (
	"errors"
	"fmt"
	"reflect"
)

// pointerForm is XDR's optional data.
func (c *compiler) pointerForm(t reflect.Type) (form, error) {
	elem, err := c.compile(use{typ: t.Elem()})
	if err != nil {
		return form{}, err
	}
	return form{
		encode: func(e *encoder, v reflect.Value) error {
			if _, err := e.EncodeBool(!v.IsNil()); err != nil || v.IsNil() {
				return err
			}
			return elem.encodeBehind(e, v)
		},
		decode: func(d *decoder, v reflect.Value) error {
			if present, _, err := d.DecodeBool(); err != nil || !present {
				return err
			}
			return elem.decodeBehind(d, v)
		},
	}, nil
}

func (f *form) encodeBehind(e *encoder, pointer reflect.Value) error {
	if err := e.enter(pointer); err != nil {
		return err
	}
	defer e.leave()
	return f.encode(e, pointer.Elem())
}

func (f *form) decodeBehind(d *decoder, pointer reflect.Value) error {
	t := pointer.Type().Elem()
	if err := d.enter(1, t.Size()); err != nil {
		return err
	}
	defer d.leave()
	pointer.Set(reflect.New(t))
	return f.decode(d, pointer.Elem())
}

func (c *compiler) arrayForm(u use) (form, error) {
	if u.opaque() {
		return fixedOpaqueForm, nil
	}
	return c.elementsForm(u.typ)
}

// elementsForm is the elements of an array or a slice, with no length.
func (c *compiler) elementsForm(t reflect.Type) (form, error) {
	elem, err := c.compile(use{typ: t.Elem()})
	if err != nil {
		return form{}, within("[]", err)
	}
	return form{
		encode: func(e *encoder, v reflect.Value) error {
			for i := range v.Len() {
				if err := elem.encode(e, v.Index(i)); err != nil {
					return atIndex(i, err)
				}
			}
			return nil
		},
		decode: func(d *decoder, v reflect.Value) error {
			for i := range v.Len() {
				if err := elem.decode(d, v.Index(i)); err != nil {
					return atIndex(i, err)
				}
			}
			return nil
		},
	}, nil
}

func (c *compiler) sliceForm(u use) (form, error) {
	limit, size := u.maxLength(), u.typ.Elem().Size()
	if u.opaque() {
		return opaqueForm(limit), nil
	}
	if size == 0 { // the receiver believes a length only if bytes follow it
		return form{}, fmt.Errorf("a %v holds nothing but its length; send that", u.typ)
	}
	elements, err := c.elementsForm(u.typ)
	if err != nil {
		return form{}, err
	}
	return form{
		encode: func(e *encoder, v reflect.Value) error {
			if _, err := e.EncodeUint(uint32(v.Len())); err != nil || v.Len() == 0 {
				return err
			}
			if err := e.enter(v); err != nil {
				return err
			}
			defer e.leave()
			return elements.encode(e, v)
		},
		decode: func(d *decoder, v reflect.Value) error {
			n, err := d.count(limit)
			if err != nil || n == 0 {
				return err
			}
			if err := d.enter(n, size); err != nil {
				return err
			}
			defer d.leave()
			v.Grow(n)
			v.SetLen(n)
			return elements.decode(d, v)
		},
	}, nil
}

var errSameKey = errors.New("two keys of the map are the same in XDR, so an entry would be lost")

// mapForm is an array of pairs, in no order.
func (c *compiler) mapForm(t reflect.Type) (form, error) {
	key, err := c.compile(use{typ: t.Key()})
	if err != nil {
		return form{}, within("[key]", err)
	}
	elem, err := c.compile(use{typ: t.Elem()})
	if err != nil {
		return form{}, within("[]", err)
	}
	return form{
		encode: func(e *encoder, m reflect.Value) error {
			if _, err := e.EncodeUint(uint32(m.Len())); err != nil || m.Len() == 0 {
				return err
			}
			if err := e.enter(m); err != nil {
				return err
			}
			defer e.leave()
			k, v := reflect.New(t.Key()).Elem(), reflect.New(t.Elem()).Elem()
			for entry := m.MapRange(); entry.Next(); {
				k.SetIterKey(entry)
				v.SetIterValue(entry)
				if err := key.encode(e, k); err != nil {
					return within("[key]", err)
				}
				if err := elem.encode(e, v); err != nil {
					return within("[]", err)
				}
			}
			return nil
		},
		decode: func(d *decoder, m reflect.Value) error {
			m.Set(reflect.MakeMap(t))
			n, err := d.count(0)
			if err != nil || n == 0 {
				return err
			}
			if err := d.enter(n, t.Key().Size()+t.Elem().Size()); err != nil {
				return err
			}
			defer d.leave()
			k, v := reflect.New(t.Key()).Elem(), reflect.New(t.Elem()).Elem()
			for range n {
				k.SetZero()
				v.SetZero()
				if err := key.decode(d, k); err != nil {
					return within("[key]", err)
				}
				if err := elem.decode(d, v); err != nil {
					return within("[]", err)
				}
				m.SetMapIndex(k, v)
			}
			if m.Len() < n {
				return errSameKey
			}
			return nil
		},
	}, nil
}
