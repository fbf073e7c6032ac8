package typed

import (
	"errors"
	"reflect"
)

var errUnexported = errors.New("it is unexported; export it, tag it `xdr:\"-\"` to leave it out, " +
	"or give its struct MarshalBinary and UnmarshalBinary")

// A member is a field that travels.
type member struct {
	*form
	name  string
	index int
}

// leftOut reports whether a field is not meant to travel, or can hold nothing.
func leftOut(field reflect.StructField) bool {
	return field.Tag.Get("xdr") == "-" || field.Name == "_" || field.Type.Size() == 0
}

// members returns the fields of t that travel, each in the form that formOf gives it.
func members(t reflect.Type, formOf func(reflect.StructField) (*form, error)) ([]member, error) {
	var all []member
	for field := range t.Fields() {
		if leftOut(field) {
			continue
		}
		f, err := formOf(field)
		if err != nil {
			return nil, inField(field.Name, err)
		}
		all = append(all, member{f, field.Name, field.Index[0]})
	}
	return all, nil
}

func (c *compiler) structForm(t reflect.Type) (form, error) {
	fields, err := members(t, c.fieldForm)
	if err != nil {
		return form{}, err
	}
	return form{
		encode: func(e *encoder, v reflect.Value) error {
			for _, field := range fields {
				if err := field.encode(e, v.Field(field.index)); err != nil {
					return inField(field.name, err)
				}
			}
			return nil
		},
		decode: func(d *decoder, v reflect.Value) error {
			for _, field := range fields {
				if err := field.decode(d, v.Field(field.index)); err != nil {
					return inField(field.name, err)
				}
			}
			return nil
		},
	}, nil
}

func (c *compiler) fieldForm(field reflect.StructField) (*form, error) {
	if field.IsExported() {
		u, err := useOf(field)
		if err != nil {
			return nil, err
		}
		return c.compile(u)
	}
	if !field.Anonymous || field.Type.Kind() != reflect.Struct {
		return nil, errUnexported
	}
	// Of an embedded struct with an unexported name, reflection reaches the fields but not the methods.
	if union, ok := asUnion(field.Type); ok {
		f, err := c.unionForm(field.Type, union)
		return &f, err
	}
	f, err := c.structForm(field.Type)
	return &f, err
}
