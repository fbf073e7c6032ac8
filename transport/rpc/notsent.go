package rpc

import (
	"errors"
)

// ErrNotSent matches the error of a call that never left this process, beside the error's cause. Such a
// call has not run and never will, so it is safe to make again. No other call's error matches.
var ErrNotSent = errors.New("the call was not sent")

// markSent returns err such that it matches ErrNotSent exactly if the call was not sent.
func markSent(err error, sent bool) error {
	switch claimed := errors.Is(err, ErrNotSent); {
	case sent && claimed:
		return sentError{err}
	case !sent && !claimed:
		return notSentError{err}
	}
	return err
}

type notSentError struct{ error }

func (e notSentError) Unwrap() error      { return e.error }
func (notSentError) Is(target error) bool { return target == ErrNotSent }

// A sentError matches all that its cause does but ErrNotSent. So it cannot have an Unwrap.
type sentError struct{ error }

func (e sentError) Is(target error) bool { return target != ErrNotSent && errors.Is(e.error, target) }
func (e sentError) As(target any) bool   { return errors.As(e.error, target) }
