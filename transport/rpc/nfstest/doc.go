// Package nfstest has only tests: package rpc against the Linux kernel's NFS server and client, over
// Soft-RoCE. scripts/nfs-interop runs them.
package nfstest
