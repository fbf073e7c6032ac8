//go:build !linux

package mem

// Only Linux has a provider that pins memory.
func lockLimit() int64 { return Unlimited }

func adviseHuge([]byte) {}
