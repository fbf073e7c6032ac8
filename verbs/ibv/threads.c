//go:build linux && cgo

#define _GNU_SOURCE
#include "threads.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

// xprtRunTask is in Go. error is why no thread could be started for the task, or 0.
extern void xprtRunTask(xprt_task task, int error);

struct parent {
	int pipe;
	xprt_task on_change;
};

static void *child(void *task)
{
	xprtRunTask((xprt_task)task, 0);
	return NULL;
}

static void start_child(xprt_task task)
{
	pthread_t thread;
	int error = pthread_create(&thread, NULL, child, (void *)task);

	if (error)
		xprtRunTask(task, error);
	else
		pthread_detach(thread);
}

static void *parent(void *argument)
{
	struct parent *p = argument;
	struct pollfd tasks = {.fd = p->pipe, .events = POLLIN};
	xprt_task task;

	xprtRunTask(p->on_change, 0);
	for (;;) {
		// The C library changes a process's credentials by sending each thread a signal.
		// Unlike read, poll is not restarted after it.
		if (poll(&tasks, 1, -1) < 0)
			xprtRunTask(p->on_change, 0);
		else if (read(p->pipe, &task, sizeof task) == sizeof task && task)
			start_child(task);
		else
			break;
	}
	free(p);
	return NULL;
}

int xprt_start_parent(pthread_t *thread, int pipe, xprt_task on_change)
{
	struct parent *p = malloc(sizeof *p);

	if (!p)
		return ENOMEM;
	*p = (struct parent){pipe, on_change};
	int error = pthread_create(thread, NULL, parent, p);

	if (error)
		free(p);
	return error;
}

void xprt_join_parent(pthread_t thread)
{
	pthread_join(thread, NULL);
}
