//go:build linux && cgo

#define _GNU_SOURCE
#include "threads.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

// xprtRunErrand is in Go. error is why no thread could be started for the errand, or 0.
extern void xprtRunErrand(xprt_errand errand, int error);

struct parent {
	int pipe;
	xprt_errand on_change;
};

static void *child(void *errand)
{
	xprtRunErrand((xprt_errand)errand, 0);
	return NULL;
}

static void start_child(xprt_errand errand)
{
	pthread_t thread;
	int error = pthread_create(&thread, NULL, child, (void *)errand);

	if (error)
		xprtRunErrand(errand, error);
	else
		pthread_detach(thread);
}

static void *parent(void *argument)
{
	struct parent *p = argument;
	struct pollfd errands = {.fd = p->pipe, .events = POLLIN};
	xprt_errand errand;

	xprtRunErrand(p->on_change, 0);
	for (;;) {
		// The C library changes a process's credentials by sending each thread a signal.
		// Unlike read, poll is not restarted after it.
		if (poll(&errands, 1, -1) < 0)
			xprtRunErrand(p->on_change, 0);
		else if (read(p->pipe, &errand, sizeof errand) == sizeof errand && errand)
			start_child(errand);
		else
			break;
	}
	free(p);
	return NULL;
}

int xprt_start_parent(pthread_t *thread, int pipe, xprt_errand on_change)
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
