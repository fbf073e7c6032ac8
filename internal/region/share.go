package region

// A Share is not used.
type Share struct{}
