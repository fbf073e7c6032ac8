// The least that a reconnect can cost: connect and disconnect with librdmacm alone, on a new queue
// pair each time, between two processes. No data is sent and no receive posted.
//
// usage: xprt-bare IP AT_ONCE ROUNDS
//
// It prints the nanoseconds of each round, after one that warms up, and then the CPU nanoseconds of one
// connection at both ends.
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "peer.h"

enum { RESOLVE_MS = 10000, BACKLOG = 1024, PAUSE_US = 20000 };

static struct rdma_conn_param params = {.retry_count = 6, .rnr_retry_count = 6};

// All queue pairs share one protection domain and one completion queue.
static void create_qp(struct rdma_cm_id *id) {
	static struct ibv_pd *pd;
	static struct ibv_cq *cq;
	if (!pd) {
		must(!!(pd = ibv_alloc_pd(id->verbs)), "ibv_alloc_pd");
		must(!!(cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0)), "ibv_create_cq");
	}
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
	};
	must(!rdma_create_qp(id, pd, &attr), "rdma_create_qp");
}

// step handles one event for either side, and returns whether it ended a connection.
static int step(struct rdma_event_channel *channel, int dialing) {
	struct rdma_cm_event *event;
	must(!rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
	struct rdma_cm_id *id = event->id;
	enum rdma_cm_event_type type = event->event;
	rdma_ack_cm_event(event);
	switch (type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		must(!rdma_resolve_route(id, RESOLVE_MS), "rdma_resolve_route");
		return 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		create_qp(id);
		must(!rdma_connect(id, &params), "rdma_connect");
		return 0;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		create_qp(id);
		must(!rdma_accept(id, &params), "rdma_accept");
		return 0;
	case RDMA_CM_EVENT_ESTABLISHED:
		must(!dialing || !rdma_disconnect(id), "rdma_disconnect");
		return 0;
	case RDMA_CM_EVENT_DISCONNECTED:
		if (!dialing)
			rdma_disconnect(id);
		rdma_destroy_qp(id);
		must(!rdma_destroy_id(id), "rdma_destroy_id");
		return 1;
	default:
		fprintf(stderr, "unexpected %s\n", rdma_event_str(type));
		exit(1);
	}
}

static struct rdma_cm_id *create_id(struct rdma_event_channel *channel) {
	struct rdma_cm_id *id;
	must(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
	return id;
}

// serve writes the address that it listens on to the pipe, and runs until its parent ends it.
static void serve(struct sockaddr *addr, int pipe) {
	must(!prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
	struct rdma_event_channel *channel = rdma_create_event_channel();
	must(!!channel, "rdma_create_event_channel");
	struct rdma_cm_id *id = create_id(channel);
	must(!rdma_bind_addr(id, addr), "rdma_bind_addr");
	must(!rdma_listen(id, BACKLOG), "rdma_listen");
	must(write(pipe, &id->route.addr.src_storage, sizeof(struct sockaddr_storage)) > 0, "write");
	for (;;)
		step(channel, 0);
}

int main(int argc, char **argv) {
	struct addrinfo *ip, hints = {.ai_flags = AI_NUMERICHOST};
	int at_once, rounds, fds[2];
	if (argc != 4 || getaddrinfo(argv[1], NULL, &hints, &ip) || (at_once = atoi(argv[2])) < 1 ||
	    at_once > BACKLOG || (rounds = atoi(argv[3])) < 1) {
		fprintf(stderr, "usage: xprt-bare IP AT_ONCE ROUNDS (AT_ONCE up to %d)\n", BACKLOG);
		return 2;
	}
	must(!pipe(fds), "pipe");
	pid_t server = fork();
	must(server >= 0, "fork");
	if (server == 0)
		serve(ip->ai_addr, fds[1]);
	close(fds[1]);
	struct sockaddr_storage addr;
	if (read(fds[0], &addr, sizeof addr) != sizeof addr)
		return 1; // the server has said why

	struct rdma_event_channel *channel = rdma_create_event_channel();
	must(!!channel, "rdma_create_event_channel");
	long long before = 0;
	for (int round = 0; round <= rounds; round++) {
		usleep(PAUSE_US);
		if (round == 1)
			before = cpu_with(&server, 1);
		long long began = now();
		for (int i = 0; i < at_once; i++)
			must(!rdma_resolve_addr(create_id(channel), NULL, (struct sockaddr *)&addr, RESOLVE_MS),
			     "rdma_resolve_addr");
		for (int ended = 0; ended < at_once;)
			ended += step(channel, 1);
		if (round > 0)
			printf("%lld\n", now() - began);
	}
	printf("%lld\n", (cpu_with(&server, 1) - before) / rounds / at_once);
	kill(server, SIGKILL);
	waitpid(server, NULL, 0);
	return 0;
}
