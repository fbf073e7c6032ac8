//go:build !unix

package main

import "github.com/goxprt/xprt/bench/internal/stack"

func spinningStacks() []stack.Stack { return nil }
