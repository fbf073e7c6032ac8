package typed

import (
	"fmt"
	"reflect"
	"time"
)

var timeType = reflect.TypeFor[time.Time]()

// timeForm is a string in RFC 3339, with nanoseconds. It serves types defined as time.Time too.
var timeForm = form{
	encode: func(e *encoder, v reflect.Value) error {
		t := timeIn(v)
		if _, offset := t.Zone(); offset%60 != 0 { // formatting would drop the seconds, and so move the instant
			return fmt.Errorf("RFC 3339 cannot express a zone that is %d s from UTC; send the time's UTC()", offset)
		}
		text, err := t.MarshalText()
		if err != nil {
			return err
		}
		return wrote(e.EncodeOpaque(text))
	},
	decode: func(d *decoder, v reflect.Value) error {
		text, _, err := d.DecodeString(0)
		if err != nil {
			return err
		}
		*timeIn(v), err = time.Parse(time.RFC3339, text)
		return err
	},
}

func timeIn(v reflect.Value) *time.Time {
	return v.Addr().Convert(reflect.TypeFor[*time.Time]()).Interface().(*time.Time)
}
