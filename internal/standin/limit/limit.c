// This program does what perftest would on the stand-in, which is the limit for any library.
//
// usage: limit CASE MILLISECONDS [OPERATIONS]
//
// It runs batches for that long, and until it has done OPERATIONS. It prints the nanoseconds of one
// operation in the median batch, the CPU nanoseconds of one, and the number of operations.
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "abi.h"

struct _compat_ibv_port_attr;

#define CALL(version, result, name, parameters, arguments) result name parameters;
#include "calls.h"

enum { DEPTH = 16, MESSAGE = 64, BLOCK = 64 << 10, BATCH = 20, MAX_BATCHES = 1 << 20 };
enum { SEND_ID = DEPTH }; // a receive's id is the number of its buffer

struct end {
	_Alignas(64) struct ibv_qp *qp;
	struct ibv_cq *cq;
	unsigned sent;
	_Alignas(64) char buffers[DEPTH + 1][MESSAGE];
};

static struct end client, server;
static atomic_bool stopping;

static void require(bool ok, const char *what)
{
	if (ok)
		return;
	fprintf(stderr, "limit: %s failed\n", what);
	exit(1);
}

static double read_clock(clockid_t clock)
{
	struct timespec t;

	clock_gettime(clock, &t);
	return t.tv_sec * 1e9 + t.tv_nsec;
}

static void refill(struct end *e, uint64_t id)
{
	struct ibv_sge buffer = {(uintptr_t)e->buffers[id], MESSAGE};
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &buffer, .num_sge = 1}, *bad;

	require(!e->qp->context->ops__post_recv(e->qp, &wr, &bad), "posting a receive");
}

static void put(struct end *e)
{
	struct ibv_sge buffer = {(uintptr_t)e->buffers[SEND_ID], MESSAGE};
	struct ibv_send_wr wr = {.wr_id = SEND_ID, .sg_list = &buffer, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;

	e->sent++;
	if (e->sent % DEPTH == 0)
		wr.send_flags = IBV_SEND_SIGNALED;
	require(!e->qp->context->ops__post_send(e->qp, &wr, &bad), "posting a send");
}

// get waits for a message and copies it out. It returns the id to refill, or SEND_ID when stopping.
static uint64_t get(struct end *e)
{
	struct ibv_wc wc;

	while (!stopping) {
		if (e->cq->context->ops__poll_cq(e->cq, 1, &wc) < 1)
			continue;
		require(wc.status == IBV_WC_SUCCESS, "a work request");
		if (wc.wr_id != SEND_ID) {
			memcpy(e->buffers[SEND_ID], e->buffers[wc.wr_id], MESSAGE);
			return wc.wr_id;
		}
	}
	return SEND_ID;
}

static bool answer(void)
{
	uint64_t id = get(&server);

	if (id == SEND_ID)
		return false;
	put(&server);
	refill(&server, id);
	return true;
}

static void *serve(void *unused)
{
	while (answer())
		;
	return NULL;
}

static void lockstep(void)
{
	put(&client);
	answer();
	refill(&client, get(&client));
}

// round_trip refills while its message is on the way.
static void round_trip(void)
{
	static uint64_t used = SEND_ID;

	put(&client);
	if (used != SEND_ID)
		refill(&client, used);
	used = get(&client);
}

static _Alignas(4096) char from[BLOCK], to[BLOCK];

static void copy_block(void)
{
	memcpy(to, from, BLOCK);
	__asm__ volatile("" : : "r"(to) : "memory"); // or the compiler leaves the copy out
}

static void open_end(struct end *e, struct ibv_context *context, struct ibv_pd *pd)
{
	e->cq = ibv_create_cq(context, 8 * DEPTH, NULL, ibv_create_comp_channel(context), 0);
	require(e->cq, "making a CQ");
	e->qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = e->cq, .recv_cq = e->cq, .cap__max_send_wr = 4 * DEPTH, .cap__max_recv_wr = DEPTH});
	require(e->qp, "making a QP");
}

static void connect_end(struct end *e, const struct end *peer)
{
	const int every_attribute = ~0;

	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = {.qp_state = state, .dest_qp_num = peer->qp->qp_num};

		require(!ibv_modify_qp(e->qp, &attr, every_attribute), "connecting");
	}
	for (int id = 0; id < DEPTH; id++)
		refill(e, id);
}

static int ascending(const void *x, const void *y)
{
	double a = *(const double *)x, b = *(const double *)y;

	return (a > b) - (a < b);
}

// measure times short batches, so that most of them escape preemption.
static void measure(void (*operation)(void), double length, int least)
{
	static double times[MAX_BATCHES];
	double cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID), last = read_clock(CLOCK_MONOTONIC), end = last + length;
	int n = 0;

	while (n < MAX_BATCHES && (n < least || last < end)) {
		for (int i = 0; i < BATCH; i++)
			operation();
		double now = read_clock(CLOCK_MONOTONIC);

		times[n++] = (now - last) / BATCH;
		last = now;
	}
	cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID) - cpu;
	qsort(times, n, sizeof *times, ascending);
	printf("%.1f %.1f %d\n", times[n / 2], cpu / n / BATCH, n * BATCH);
}

int main(int argc, char **argv)
{
	if (argc < 3) {
		fprintf(stderr, "usage: limit lockstep|roundtrip|memcpy MILLISECONDS [OPERATIONS]\n");
		return 2;
	}
	double length = atof(argv[2]) * 1e6;
	int least = argc > 3 && atoi(argv[3]) > BATCH ? atoi(argv[3]) / BATCH : 1;
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	pthread_t thread;

	open_end(&client, context, pd);
	open_end(&server, context, pd);
	connect_end(&client, &server);
	connect_end(&server, &client);
	if (!strcmp(argv[1], "lockstep")) {
		measure(lockstep, length, least);
	} else if (!strcmp(argv[1], "roundtrip")) {
		require(!pthread_create(&thread, NULL, serve, NULL), "starting a thread");
		measure(round_trip, length, least);
		stopping = true;
		pthread_join(thread, NULL);
	} else if (!strcmp(argv[1], "memcpy")) {
		memset(from, 1, BLOCK);
		measure(copy_block, length, least);
	} else {
		fprintf(stderr, "limit: no case \"%s\"; use lockstep, roundtrip or memcpy\n", argv[1]);
		return 2;
	}
	return 0;
}
