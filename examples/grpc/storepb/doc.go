// Package storepb is the code that protoc has generated from store.proto. It knows nothing of xprt.
package storepb
