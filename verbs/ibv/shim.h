// These are the C functions that Go calls. None calls back into Go, or keeps a pointer to Go memory.
#pragma once
#include "abi.h"

// What ibv_query_port fills in: a struct ibv_port_attr, less the members that were added later.
struct _compat_ibv_port_attr;

// x_NAME calls the library's NAME, once xprt_load has succeeded.
#define CALL(version, result, name, parameters, arguments) result x_##name parameters;
#include "calls.h"
#undef CALL

// xprt_load opens both libraries for good. On failure it returns -1 with the reason in why.
int xprt_load(const char *verbs, const char *cm, char *why, size_t size);

// xprt_device_index returns -1 if the library or the kernel does not number devices.
int xprt_device_index(struct ibv_device *device);
// xprt_has_ece reports whether the four functions of enhanced connection establishment may be called.
int xprt_has_ece(void);

struct xprt_port {
	uint32_t max_message;
	uint16_t lid;
};

// xprt_query_port returns zeros for a port that cannot be asked.
struct xprt_port xprt_query_port(struct ibv_context *context, uint8_t port);

// xprt_wc has the layout of verbs.WC, with the library's number in status.
struct xprt_wc {
	uint64_t id;
	uint32_t qp, len, vendor;
	uint8_t status;
};

// An xprt_ref is the address of memory that C allocated. The data path passes these as integers,
// since cgo would check a pointer on every call. Go memory must never be passed so: a stack may move
// before the call begins, and only pointers move with it.
typedef uintptr_t xprt_ref;

struct xprt_polled {
	int count;    // -1 if the queue is broken
	int failures; // not 0 if any of them has failed
};

// out is Go memory, which cgo does not check because it holds no pointers.
struct xprt_polled xprt_poll(xprt_ref cq_ref, struct xprt_wc *out, size_t room);
int xprt_arm(xprt_ref cq_ref);
// xprt_take_notification reads and acknowledges one notification. It returns an errno.
int xprt_take_notification(struct ibv_comp_channel *channel);

// Each of these is a work request with its one buffer. The post functions chain the first n of an
// array.
struct xprt_send_wr {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
};

struct xprt_recv_wr {
	struct ibv_recv_wr wr;
	struct ibv_sge sge;
};

struct xprt_posted {
	int count, error;
};

struct xprt_posted xprt_post_send(xprt_ref qp_ref, xprt_ref chain_ref, int n);
// xprt_post_recv posts to the SRQ if there is one, and else to the QP.
struct xprt_posted xprt_post_recv(xprt_ref context_ref, xprt_ref qp_ref, xprt_ref srq_ref, xprt_ref chain_ref, int n);

// xprt_register takes the address as an integer, because the caller, not cgo, keeps the memory in
// place.
struct ibv_mr *xprt_register(struct ibv_pd *pd, uint64_t address, size_t size, int access);
struct ibv_mw *xprt_alloc_window(struct ibv_context *context, struct ibv_pd *pd);
int xprt_free_window(struct ibv_context *context, struct ibv_mw *mw);

// xprt_connect_or_accept takes the private data separately from param, since Go may not pass a pointer
// to memory that holds another pointer.
int xprt_connect_or_accept(struct rdma_cm_id *id, int accept, struct rdma_conn_param param, const uint8_t *data);
