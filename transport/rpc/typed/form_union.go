package typed

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	xdr "github.com/stellar/go-xdr/xdr3"
)

var (
	errDiscriminant = errors.New("a union's discriminant must be an exported integer of up to 32 bits")
	errNotAnArm     = errors.New("beside its discriminant, a union may have only arms, which are exported pointers")
	errArmMissing   = errors.New("the union's discriminant selects this arm, but it is nil")
	errArmUnused    = errors.New("this arm is set, but the union's discriminant does not select it")
)

// asUnion reports whether the struct t is a union. One that only embeds a union is not, though it has
// the methods.
func asUnion(t reflect.Type) (xdr.Union, bool) {
	union, ok := zeroAs[xdr.Union](t)
	if !ok {
		return nil, false
	}
	for field := range t.Fields() {
		if field.Anonymous && field.Type.Implements(reflect.TypeFor[xdr.Union]()) {
			return nil, false
		}
	}
	return union, true
}

type union struct {
	xdr.Union
	discriminant member
	arms         []member // with the forms of what they point to
}

func (c *compiler) unionForm(t reflect.Type, methods xdr.Union) (form, error) {
	name := methods.SwitchFieldName()
	fields, err := members(t, func(field reflect.StructField) (*form, error) {
		if field.Name == name {
			return c.discriminantForm(field)
		}
		return c.armForm(field)
	})
	if err != nil {
		return form{}, err
	}
	i := named(fields, name)
	if i < 0 {
		return form{}, inField(name, errDiscriminant)
	}
	u := &union{Union: methods, discriminant: fields[i]}
	u.arms = slices.Delete(fields, i, i+1)
	return form{u.encode, u.decode}, nil
}

func (c *compiler) discriminantForm(field reflect.StructField) (*form, error) {
	switch field.Type.Kind() {
	case reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int, reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint:
		return c.fieldForm(field)
	default:
		return nil, errDiscriminant
	}
}

func (c *compiler) armForm(field reflect.StructField) (*form, error) {
	if !field.IsExported() || field.Type.Kind() != reflect.Pointer {
		return nil, errNotAnArm
	}
	u, err := useOf(field)
	if err != nil {
		return nil, err
	}
	return c.compile(use{typ: field.Type.Elem(), limit: u.limit})
}

func named(fields []member, name string) int {
	return slices.IndexFunc(fields, func(m member) bool { return m.name == name })
}

// selected returns the place in arms of the one that v's discriminant selects, or -1 for void.
func (u *union) selected(v reflect.Value) (int, error) {
	var n int32
	if d := v.Field(u.discriminant.index); d.CanInt() {
		n = int32(d.Int())
	} else {
		n = int32(d.Uint())
	}
	name, ok := u.ArmForSwitch(n)
	i := named(u.arms, name)
	if !ok || name != "" && i < 0 {
		return 0, inField(u.discriminant.name, fmt.Errorf("the union has no arm for %d", n))
	}
	return i, nil
}

func (u *union) encode(e *encoder, v reflect.Value) error {
	if err := u.discriminant.encode(e, v.Field(u.discriminant.index)); err != nil {
		return inField(u.discriminant.name, err)
	}
	selected, err := u.selected(v)
	if err != nil {
		return err
	}
	for i, arm := range u.arms {
		switch pointer := v.Field(arm.index); {
		case i == selected && pointer.IsNil():
			err = errArmMissing
		case i == selected:
			err = arm.encodeBehind(e, pointer)
		case !pointer.IsNil():
			err = errArmUnused
		}
		if err != nil {
			return inField(arm.name, err)
		}
	}
	return nil
}

func (u *union) decode(d *decoder, v reflect.Value) error {
	if err := u.discriminant.decode(d, v.Field(u.discriminant.index)); err != nil {
		return inField(u.discriminant.name, err)
	}
	selected, err := u.selected(v)
	if err != nil || selected < 0 {
		return err
	}
	arm := u.arms[selected]
	if err := arm.decodeBehind(d, v.Field(arm.index)); err != nil {
		return inField(arm.name, err)
	}
	return nil
}
