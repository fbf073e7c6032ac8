package typed

import (
	"fmt"
	"math"
	"reflect"

	xdr "github.com/stellar/go-xdr/xdr3"
)

var boolForm = form{
	encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeBool(v.Bool())) },
	decode: func(d *decoder, v reflect.Value) error {
		b, _, err := d.DecodeBool()
		v.SetBool(b)
		return err
	},
}

func intForm(t reflect.Type) form {
	enum, isEnum := zeroAs[xdr.Enum](t)
	valid := func(n int32) error {
		if isEnum && !enum.ValidEnum(n) {
			return fmt.Errorf("%d is not a value of the enum %v", n, t)
		}
		return nil
	}
	return form{
		encode: func(e *encoder, v reflect.Value) error {
			n := v.Int()
			if n < math.MinInt32 || n > math.MaxInt32 {
				return fmt.Errorf("the int %d needs more than 32 bits; use int64", n)
			}
			if err := valid(int32(n)); err != nil {
				return err
			}
			return wrote(e.EncodeInt(int32(n)))
		},
		decode: func(d *decoder, v reflect.Value) error {
			n, _, err := d.DecodeInt()
			if err != nil {
				return err
			}
			if v.OverflowInt(int64(n)) {
				return fmt.Errorf("%d does not fit in %v", n, t)
			}
			v.SetInt(int64(n))
			return valid(n)
		},
	}
}

var uintForm = form{
	encode: func(e *encoder, v reflect.Value) error {
		n := v.Uint()
		if n > math.MaxUint32 {
			return fmt.Errorf("the uint %d needs more than 32 bits; use uint64", n)
		}
		return wrote(e.EncodeUint(uint32(n)))
	},
	decode: func(d *decoder, v reflect.Value) error {
		n, _, err := d.DecodeUint()
		if v.OverflowUint(uint64(n)) {
			return fmt.Errorf("%d does not fit in %v", n, v.Type())
		}
		v.SetUint(uint64(n))
		return err
	},
}

var hyperForm = form{
	encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeHyper(v.Int())) },
	decode: func(d *decoder, v reflect.Value) error {
		n, _, err := d.DecodeHyper()
		v.SetInt(n)
		return err
	},
}

var unsignedHyperForm = form{
	encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeUhyper(v.Uint())) },
	decode: func(d *decoder, v reflect.Value) error {
		n, _, err := d.DecodeUhyper()
		v.SetUint(n)
		return err
	},
}

var floatForm = form{
	encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeFloat(float32(v.Float()))) },
	decode: func(d *decoder, v reflect.Value) error {
		x, _, err := d.DecodeFloat()
		v.SetFloat(float64(x))
		return err
	},
}

var doubleForm = form{
	encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeDouble(v.Float())) },
	decode: func(d *decoder, v reflect.Value) error {
		x, _, err := d.DecodeDouble()
		v.SetFloat(x)
		return err
	},
}

func stringForm(limit int) form {
	return form{
		encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeString(v.String())) },
		decode: func(d *decoder, v reflect.Value) error {
			s, _, err := d.DecodeString(limit)
			v.SetString(s)
			return err
		},
	}
}

func opaqueForm(limit int) form {
	return form{
		encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeOpaque(v.Bytes())) },
		decode: func(d *decoder, v reflect.Value) error {
			b, _, err := d.DecodeOpaque(limit)
			v.SetBytes(b)
			return err
		},
	}
}

var fixedOpaqueForm = form{
	encode: func(e *encoder, v reflect.Value) error { return wrote(e.EncodeFixedOpaque(v.Bytes())) },
	decode: func(d *decoder, v reflect.Value) error {
		_, err := d.DecodeFixedOpaqueInplace(v.Bytes())
		return err
	},
}
