//go:build !linux

package mem

// CheckPinnable takes any memory: only software devices run here.
func CheckPinnable([]byte) error { return nil }
