//go:build linux && cgo

#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#define CALL(version, result, name, parameters, arguments) \
	static result(*p_##name) parameters;               \
	result x_##name parameters { return p_##name arguments; }
#include "calls.h"
#undef CALL

// Many verbs also exist in an older version with other struct layouts, so name the version.
static void *find(void *library, const char *name, const char *version)
{
#ifdef __GLIBC__
	return dlvsym(library, name, version);
#else
	return dlsym(library, name);
#endif
}

// The provider does without these. rdma-core 28, the oldest that it runs on, has only the first.
static int is_optional(const char *name)
{
	static const char *const names[] = {"ibv_query_port", "ibv_get_device_index", "ibv_query_ece",
					    "ibv_set_ece",    "rdma_set_local_ece",   "rdma_get_remote_ece"};

	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		if (!strcmp(name, names[i]))
			return 1;
	return 0;
}

int xprt_load(const char *verbs, const char *cm, char *why, size_t size)
{
	void *verbs_library, *cm_library;

	if (!(verbs_library = dlopen(verbs, RTLD_NOW)) || !(cm_library = dlopen(cm, RTLD_NOW))) {
		snprintf(why, size, "%s", dlerror());
		return -1;
	}
#define CALL(version, result, name, parameters, arguments)                                     \
	p_##name = find(#name[0] == 'i' ? verbs_library : cm_library, #name, version);          \
	if (!p_##name && !is_optional(#name)) {                                                 \
		snprintf(why, size, "%s is too old: it lacks %s@%s",                            \
			 #name[0] == 'i' ? verbs : cm, #name, version);                         \
		return -1;                                                                      \
	}
#include "calls.h"
#undef CALL
	return 0;
}

int xprt_device_index(struct ibv_device *device)
{
	return p_ibv_get_device_index ? p_ibv_get_device_index(device) : -1;
}

int xprt_has_ece(void)
{
	return p_ibv_query_ece && p_ibv_set_ece && p_rdma_set_local_ece && p_rdma_get_remote_ece;
}

struct xprt_port xprt_query_port(struct ibv_context *context, uint8_t port)
{
	// The real struct is longer than the declared one, and has grown over time.
	union {
		char room[256];
		struct ibv_port_attr attr;
	} out = {{0}};

	if (!p_ibv_query_port || p_ibv_query_port(context, port, (struct _compat_ibv_port_attr *)&out))
		return (struct xprt_port){0, 0};
	return (struct xprt_port){out.attr.max_msg_sz, out.attr.lid};
}

struct xprt_polled xprt_poll(xprt_ref cq_ref, struct xprt_wc *out, size_t room)
{
	enum { batch = 64 };
	struct ibv_cq *cq = (void *)cq_ref;
	struct ibv_wc wcs[batch];
	struct xprt_polled polled = {0, 0};

	for (int got = batch; got == batch && room > 0; room -= got) {
		got = cq->context->ops__poll_cq(cq, room < batch ? room : batch, wcs);
		// A short count would say that the queue is empty, and a driver need not repeat its error.
		if (got < 0)
			return (struct xprt_polled){-1, 0};
		for (struct ibv_wc *wc = wcs; wc < wcs + got; wc++) {
			*out++ = (struct xprt_wc){wc->wr_id, wc->qp_num, wc->byte_len, wc->vendor_err, wc->status};
			polled.failures |= wc->status;
		}
		polled.count += got;
	}
	return polled;
}

int xprt_arm(xprt_ref cq_ref)
{
	struct ibv_cq *cq = (void *)cq_ref;

	return cq->context->ops__req_notify_cq(cq, 0);
}

int xprt_take_notification(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *unused;

	errno = 0;
	if (x_ibv_get_cq_event(channel, &cq, &unused))
		return errno ? errno : EIO;
	x_ibv_ack_cq_events(cq, 1);
	return 0;
}

// posted interprets the result of a post. Drivers disagree on the sign of an error, and some fail
// without naming the request at fault. Then all count as posted: it is safe to wait for a buffer that
// the device does not have, and unsafe to reuse one that it has. siw names the request that found the
// queue full, but returns success because it rang the doorbell for those before it.
static struct xprt_posted posted(int error, void *chain, void *bad, size_t entry_size, int n)
{
	if (bad) {
		n = ((char *)bad - (char *)chain) / entry_size;
		if (!error)
			error = ENOMEM;
	}
	return (struct xprt_posted){n, error < 0 ? -error : error};
}

// Some drivers read the buffer list even when it is empty, so it always points somewhere.
#define CHAIN(chain, n)                                                \
	for (int i = 0; i < n; i++) {                                  \
		chain[i].wr.sg_list = &chain[i].sge;                   \
		chain[i].wr.next = i + 1 < n ? &chain[i + 1].wr : NULL; \
	}

struct xprt_posted xprt_post_send(xprt_ref qp_ref, xprt_ref chain_ref, int n)
{
	struct ibv_qp *qp = (void *)qp_ref;
	struct xprt_send_wr *chain = (void *)chain_ref;
	struct ibv_send_wr *bad = NULL;

	CHAIN(chain, n);
	int error = qp->context->ops__post_send(qp, &chain->wr, &bad);
	return posted(error, chain, bad, sizeof *chain, n);
}

struct xprt_posted xprt_post_recv(xprt_ref context_ref, xprt_ref qp_ref, xprt_ref srq_ref, xprt_ref chain_ref, int n)
{
	struct ibv_context *context = (void *)context_ref;
	struct ibv_qp *qp = (void *)qp_ref;
	struct ibv_srq *srq = (void *)srq_ref;
	struct xprt_recv_wr *chain = (void *)chain_ref;
	struct ibv_recv_wr *bad = NULL;

	CHAIN(chain, n);
	int error = srq ? context->ops__post_srq_recv(srq, &chain->wr, &bad)
			: context->ops__post_recv(qp, &chain->wr, &bad);
	return posted(error, chain, bad, sizeof *chain, n);
}

struct ibv_mr *xprt_register(struct ibv_pd *pd, uint64_t address, size_t size, int access)
{
	// Unlike ibv_reg_mr, in every release this leaves out the optional flags that the kernel does not know.
	return x_ibv_reg_mr_iova2(pd, (void *)(uintptr_t)address, size, address, access);
}

struct ibv_mw *xprt_alloc_window(struct ibv_context *context, struct ibv_pd *pd)
{
	if (!context->ops__alloc_mw) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return context->ops__alloc_mw(pd, IBV_MW_TYPE_2);
}

int xprt_free_window(struct ibv_context *context, struct ibv_mw *mw)
{
	return context->ops__dealloc_mw(mw);
}

int xprt_connect_or_accept(struct rdma_cm_id *id, int accept, struct rdma_conn_param param, const uint8_t *data)
{
	param.private_data = data;
	if (accept)
		return x_rdma_accept(id, &param);

	// siw makes its TCP connection within the call, and drops it for a signal, such as Go's own for
	// preemption. The restarted call then fails, and a siw listener that had not yet accepted the
	// connection stops listening.
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	int result = x_rdma_connect(id, &param);
	int cause = errno;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	errno = cause;
	return result;
}
