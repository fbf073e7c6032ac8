package typed

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// maxSteps keeps the path into a long list readable.
const maxSteps = 12

// A pathError says where in a value or a type something is wrong.
type pathError struct {
	steps []string // from the inside out, such as "[2]" and ".Items"
	cause error
}

func (e *pathError) Error() string {
	steps := slices.Clone(e.steps)
	slices.Reverse(steps)
	if len(steps) > maxSteps {
		steps = slices.Replace(steps, maxSteps/2, len(steps)-maxSteps/2, "…")
	}
	return fmt.Sprintf("field %s: %v", strings.TrimPrefix(strings.Join(steps, ""), "."), e.cause)
}

func (e *pathError) Unwrap() error { return e.cause }

func inField(name string, err error) error { return within("."+name, err) }

func atIndex(i int, err error) error { return within(fmt.Sprintf("[%d]", i), err) }

func within(step string, err error) error {
	path, ok := errors.AsType[*pathError](err)
	if !ok {
		path = &pathError{cause: err}
	}
	path.steps = append(path.steps, step)
	return path
}
