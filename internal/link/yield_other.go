//go:build !linux

package link

func yieldCore() {}
