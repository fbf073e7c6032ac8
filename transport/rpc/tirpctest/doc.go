// Package tirpctest tests RPC on TCP against libtirpc, in both directions. It is for development only:
// scripts/tirpc-interop builds the C programs in testdata and runs the tests.
package tirpctest
