// Threads that share their creator's credentials. See threads.go.
#pragma once
#include <pthread.h>
#include <stdint.h>

// An xprt_task is a handle to a Go function.
typedef uintptr_t xprt_task;

// xprt_start_parent starts a thread that reads tasks from the pipe until it gets 0, and runs each
// on a new thread. It runs on_change itself: at first, and whenever its credentials may have been
// replaced. The result is an errno.
int xprt_start_parent(pthread_t *thread, int pipe, xprt_task on_change);
void xprt_join_parent(pthread_t thread);
