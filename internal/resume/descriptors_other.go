//go:build !linux

package resume

func hasFreeDescriptors(int) bool { return true }
