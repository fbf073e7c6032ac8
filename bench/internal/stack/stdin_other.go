//go:build !unix

package stack

import (
	"os"
)

// Stdin returns standard input.
func Stdin() (*os.File, error) { return os.Stdin, nil }
