// Calls that echo an opaque, with libtirpc at both ends, on loopback and without rpcbind.
//
// usage: xprt-tirpc BYTES CALLERS MILLISECONDS
//
// A libtirpc connection carries one call at a time, so each caller is a thread with its own. A server
// has one thread, so the connections are divided among a server process for each processor.
//
// It warms up for a quarter of the time, and checks the replies' bytes meanwhile. It prints the calls a
// second, the CPU nanoseconds of one at both ends, and the nanoseconds within which 99% were answered.
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rpc/rpc.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "peer.h"

enum { PROGRAM = 0x20000b0b, VERSION = 1, ECHO = 1 };
enum { MAX_CALLERS = 256, HEADERS = 128, MAX_RECORD_BUFFER = 256 << 10, KEPT_TIMES = 1 << 14 };

struct caller {
	int near, far; // the two ends of its connection
	CLIENT *client;
	char *request, *reply;
	pthread_t thread;
	long calls;
	long long times[KEPT_TIMES]; // of its latest calls
};

static struct caller callers[MAX_CALLERS];
static pid_t servers[MAX_CALLERS];
static int size, caller_count, server_count, record_buffer;
static struct sockaddr_in address;
static long long deadline;
static bool checking;

// xdr_payload decodes into memory that is there already.
static bool_t xdr_payload(XDR *x, char *payload) {
	u_int length = size;
	return xdr_bytes(x, &payload, &length, size) && length == (u_int)size;
}

static void echo(struct svc_req *request, SVCXPRT *connection) {
	static char *payload;
	if (!payload)
		must(!!(payload = malloc(size)), "malloc");
	must(svc_getargs(connection, (xdrproc_t)xdr_payload, payload), "svc_getargs");
	must(svc_sendreply(connection, (xdrproc_t)xdr_payload, payload), "svc_sendreply");
}

// serve runs until its parent ends it.
static void serve(int first) {
	must(!prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
	for (int i = first; i < caller_count; i += server_count) {
		SVCXPRT *connection = svc_fd_create(callers[i].far, record_buffer, record_buffer);
		// Without a netconfig, nothing is registered with rpcbind.
		must(connection && svc_reg(connection, PROGRAM, VERSION, echo, NULL), "svc_reg");
	}
	svc_run();
	exit(1);
}

static void connect_all(void) {
	int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	socklen_t length = sizeof address;
	address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	must(!bind(listener, (struct sockaddr *)&address, length) && !listen(listener, 1), "listen");
	must(!getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
	for (struct caller *c = callers; c < callers + caller_count; c++) {
		c->near = socket(AF_INET, SOCK_STREAM, 0);
		must(!connect(c->near, (struct sockaddr *)&address, length), "connect");
		must((c->far = accept(listener, NULL, NULL)) >= 0, "accept");
		must(!setsockopt(c->near, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
		must(!setsockopt(c->far, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
	}
	close(listener);
}

static void prepare(struct caller *c) {
	struct netbuf server = {sizeof address, sizeof address, &address};
	close(c->far);
	must(!!(c->client = clnt_vc_create(c->near, &server, PROGRAM, VERSION, record_buffer, record_buffer)), "clnt_vc_create");
	must((c->request = malloc(size)) && (c->reply = calloc(1, size)), "malloc");
	for (int i = 0; i < size; i++)
		c->request[i] = i % 251;
}

static void *call(void *caller) {
	const struct timeval patience = {60, 0};
	struct caller *c = caller;
	long calls = 0;
	long long last = now();
	do {
		if (clnt_call(c->client, ECHO, (xdrproc_t)xdr_payload, c->request, (xdrproc_t)xdr_payload, c->reply, patience)) {
			clnt_perror(c->client, "call");
			exit(1);
		}
		must(!checking || !memcmp(c->request, c->reply, size), "the reply differs");
		long long answered = now();
		c->times[calls++ % KEPT_TIMES] = answered - last;
		last = answered;
	} while (last < deadline);
	c->calls = calls;
	return NULL;
}

// drive returns the number of calls that were made.
static long drive(long long nanoseconds, bool check) {
	long calls = 0;
	deadline = now() + nanoseconds;
	checking = check;
	for (int i = 0; i < caller_count; i++)
		must(!pthread_create(&callers[i].thread, NULL, call, &callers[i]), "pthread_create");
	for (int i = 0; i < caller_count; i++) {
		pthread_join(callers[i].thread, NULL);
		calls += callers[i].calls;
	}
	return calls;
}

static int least(int a, int b) { return a < b ? a : b; }

static int by_time(const void *a, const void *b) {
	long long x = *(const long long *)a, y = *(const long long *)b;
	return (x > y) - (x < y);
}

static long long p99(void) {
	static long long all[MAX_CALLERS * KEPT_TIMES];
	size_t count = 0;
	for (struct caller *c = callers; c < callers + caller_count; c++)
		for (long i = 0; i < c->calls && i < KEPT_TIMES; i++)
			all[count++] = c->times[i];
	qsort(all, count, sizeof *all, by_time);
	return all[(count * 99 + 99) / 100 - 1];
}

int main(int argc, char **argv) {
	long long length;
	if (argc != 4 || (size = atoi(argv[1])) < 1 || (caller_count = atoi(argv[2])) < 1 ||
	    caller_count > MAX_CALLERS || (length = atoi(argv[3]) * 1000000LL) < 1) {
		fprintf(stderr, "usage: xprt-tirpc BYTES CALLERS MILLISECONDS (CALLERS up to %d)\n", MAX_CALLERS);
		return 2;
	}
	cpu_set_t processors;
	must(!sched_getaffinity(0, sizeof processors, &processors), "sched_getaffinity");
	server_count = least(CPU_COUNT(&processors), caller_count);
	record_buffer = least(size, MAX_RECORD_BUFFER - HEADERS) + HEADERS;
	connect_all();
	for (int i = 0; i < server_count; i++) {
		must((servers[i] = fork()) >= 0, "fork");
		if (servers[i] == 0)
			serve(i);
	}
	for (int i = 0; i < caller_count; i++)
		prepare(&callers[i]);

	drive(length / 4, true);
	long long before = cpu_with(servers, server_count), began = now();
	double calls = drive(length, false);
	long long elapsed = now() - began, spent = cpu_with(servers, server_count) - before;
	printf("%.1f %.1f %lld\n", calls * 1e9 / elapsed, spent / calls, p99());
	for (int i = 0; i < server_count; i++) {
		kill(servers[i], SIGKILL);
		waitpid(servers[i], NULL, 0);
	}
	return 0;
}
