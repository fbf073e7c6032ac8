package link

// GrowStack is for the start of a goroutine that sets a link up or takes it down. Its stack would otherwise
// be doubled twice or more, deep in calls, where each move costs as much as a system call.
//
//go:noinline
func GrowStack() {
	var frame [5 << 10]byte
	use(frame[:])
}

//go:noinline
func use([]byte) {}
