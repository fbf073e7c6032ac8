// What the stand-in's files share. Each of its objects begins with the struct that abi.h declares.
//
// Locks are taken in this order: the connection manager's, one QP's send lock, one QP's receive
// lock, the key table's, an SRQ's, a CQ's, the events'.
#pragma once
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"
#include "profile.h"

struct _compat_ibv_port_attr;

#define CALL(version, result, name, parameters, arguments) result name parameters;
#include "calls.h"
#undef CALL

// OWN_LINE keeps what two threads write on separate cache lines.
#define OWN_LINE _Alignas(64)

// refuse is the result of a call that could not make its object.
static inline void *refuse(int error)
{
	errno = error;
	return NULL;
}

// The data path spins, as drivers do.
typedef atomic_bool spinlock;

static inline void lock(spinlock *l)
{
	for (unsigned tries = 0; atomic_exchange_explicit(l, true, memory_order_acquire);)
		while (atomic_load_explicit(l, memory_order_relaxed))
			if (++tries % 1024 == 0)
				sched_yield(); // the holder has lost its core
}

static inline void unlock(spinlock *l)
{
	atomic_store_explicit(l, false, memory_order_release);
}

// census.c

enum kind { CONTEXT, PD, REGION, WINDOW, COMP_CHANNEL, CQ, SRQ, QP, EVENT, CM_CHANNEL, CM_ID, DEVICE_LIST, KINDS };

void *zeroed(size_t size);
void *new_object(enum kind kind, size_t size);
void free_object(enum kind kind, void *object);
void count_objects(enum kind kind, int change);

// credentials.c

struct credentials {
	char name[16];
};

struct credentials current_credentials(void);
bool may_write(const struct credentials *opener);

// pinned.c

void count_pinned(size_t bytes, int change);
size_t cq_ring(uint32_t size);
size_t srq_ring(uint32_t depth);
size_t qp_rings(struct capacity granted);

// staging.c

extern atomic_bool guid_is_unset;

bool cgroup_refuses(void);
bool request_is_lost(void);

// events.c

// A source is the object that an event names. It must outlive the event's acknowledgement.
struct source {
	int unacknowledged;
};

struct event {
	union {
		struct ibv_async_event async;
		struct rdma_cm_event cm;
	};
	struct event *next;
	struct source *source;
	uint8_t data[256];
};

struct event_queue {
	int fd; // readable while there is an event
	struct event *first, **end;
};

bool events_open(struct event_queue *queue);
void events_close(struct event_queue *queue);
void events_put(struct event_queue *queue, struct source *source, struct event *event);
struct event *events_take(struct event_queue *queue);
void events_acknowledge(struct source *source);
struct event *events_withdraw(struct event_queue *queue, struct source *source);

// device.c

enum { COMPLETION_VECTORS = 4 };

struct context {
	struct ibv_context abi;
	struct event_queue events;
	struct credentials opener;
};

// An async_source begins every object that can have an asynchronous event.
struct async_source {
	union {
		struct ibv_cq cq;
		struct ibv_qp qp;
	} abi;
	struct context *context;
	struct source source;
};

struct ibv_context *manager_context(void);
void async_raise(struct async_source *object, enum ibv_event_type type);
void async_end(struct async_source *object);

// memory.c

struct qp;

struct ibv_pd {
	struct context *context;
	atomic_int users;
};

struct ibv_mw *alloc_window(struct ibv_pd *pd, enum ibv_mw_type type);
int free_window(struct ibv_mw *mw);
enum ibv_wc_status bind_window(struct qp *qp, const struct ibv_send_wr *wr);
enum ibv_wc_status invalidate_window(struct qp *qp, uint32_t key);
// Between keys_hold and keys_release no key is revoked.
void keys_hold(void);
void keys_release(void);
bool key_allows(const struct qp *qp, struct ibv_sge range, unsigned access);

// cq.c

// A wq_counts counts one queue's work requests. A request keeps its entry in the queue until its
// completion, or a later one, has been polled.
struct wq_counts {
	uint64_t posted;
	_Atomic uint64_t retired;
	uint64_t last_failed; // the serial number of the latest request that completed with an error
	bool stranded;        // holds a request that will never complete
};

struct completion {
	uint64_t id, serial;
	struct wq_counts *counts; // null for an SRQ's receive
	uint32_t qp_num, length;
	enum ibv_wc_status status;
};

enum notice { NOTIFY, SILENT };

struct cq;

void cq_use(struct cq *cq, int change);
void cq_add(struct cq *cq, struct completion completion, enum notice notice);
void cq_purge(struct cq *cq, uint32_t qp_num);
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out);
int arm_cq(struct ibv_cq *cq, int solicited_only);

// recv.c

struct receive {
	uint64_t id, serial;
	struct ibv_sge buffer;
};

struct receives {
	struct receive *ring;
	uint64_t mask, head, tail;
};

struct ibv_srq {
	struct ibv_pd *pd;
	atomic_int users;
	uint32_t depth;
	spinlock lock;
	struct receives receives;
};

void receives_open(struct receives *receives, uint32_t depth);
bool take_receive(struct qp *qp, struct receive *out);
void complete_receive(struct qp *qp, const struct receive *receive, enum ibv_wc_status status, uint32_t length, enum notice notice);
void flush_receives(struct qp *qp);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

// qp.c

enum { QP_RESET = 0 }; // the state of a new or destroyed QP

struct id;
struct waiting_send;

struct qp {
	struct async_source head;
	uint32_t num;
	bool in_use;
	struct ibv_pd *pd;
	struct cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct capacity capacity;
	struct id *id; // on iWARP; guarded by the connection manager's lock

	// Written under both locks, but for a move to the error state, which needs only recv_lock.
	_Atomic int state;
	struct qp *peer;
	unsigned access;
	int reads_out, reads_in;
	bool reached_rts;
	bool told_of_error; // by ibv_modify_qp, as against failing by itself
	bool waits_for_receives;

	OWN_LINE spinlock send_lock;
	struct wq_counts sends;
	struct waiting_send *waiting, **waiting_end;
	atomic_bool stalled;

	OWN_LINE spinlock recv_lock;
	struct wq_counts recvs;
	struct receives receives;
};

struct qp *find_qp(uint32_t num);
void each_qp(void (*visit)(struct qp *));
int required_attributes(enum ibv_qp_state state);
void qp_set_patience(struct qp *qp, bool waits_for_receives);
bool qp_start_iwarp(struct qp *qp, struct qp *peer);
void qp_fail_locked(struct qp *qp);
void qp_fail(struct qp *qp);
bool flushes_late_post(const struct qp *qp, struct wq_counts *counts, enum notice *notice);

// transfer.c

// An outcome is what came of trying a send-queue request.
struct outcome {
	bool finished;
	enum ibv_wc_status status;
};

struct outcome transfer(struct qp *qp, const struct ibv_send_wr *wr);

// send.c

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
void mark_stalled(struct qp *qp, bool stalled);
void retry_stalled(void);
void flush_sends(struct qp *qp);
void discard_sends(struct qp *qp);

// connect.c

void end_iwarp_connection(struct qp *qp);
