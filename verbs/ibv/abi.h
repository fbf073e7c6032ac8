// The part of the ABI of libibverbs and librdmacm that this package uses, for 64-bit Linux.
//
// scripts/check-abi compares every line with the real headers, and fails on a line that it does
// not understand. Its conventions:
//   - a__b stands for the nested member a.b, so that Go sees no unions;
//   - padN_ covers members that are not used;
//   - a struct that ends in more_ is longer than declared, and is never allocated here.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

struct ibv_context;
struct ibv_pd;
struct ibv_srq;

enum ibv_transport_type {
	IBV_TRANSPORT_IB = 0,
	IBV_TRANSPORT_IWARP = 1,
};

enum ibv_event_type {
	IBV_EVENT_CQ_ERR = 0,
	IBV_EVENT_QP_FATAL = 1,
	IBV_EVENT_QP_REQ_ERR = 2,
	IBV_EVENT_QP_ACCESS_ERR = 3,
	IBV_EVENT_COMM_EST = 4,
	IBV_EVENT_DEVICE_FATAL = 8,
	IBV_EVENT_SRQ_ERR = 14,
	IBV_EVENT_QP_LAST_WQE_REACHED = 16,
};

enum ibv_wc_status {
	IBV_WC_SUCCESS = 0,
	IBV_WC_LOC_LEN_ERR = 1,
	IBV_WC_LOC_PROT_ERR = 4,
	IBV_WC_WR_FLUSH_ERR = 5,
	IBV_WC_MW_BIND_ERR = 6,
	IBV_WC_LOC_ACCESS_ERR = 8,
	IBV_WC_REM_INV_REQ_ERR = 9,
	IBV_WC_REM_ACCESS_ERR = 10,
	IBV_WC_REM_OP_ERR = 11,
	IBV_WC_RETRY_EXC_ERR = 12,
	IBV_WC_RNR_RETRY_EXC_ERR = 13,
};

enum ibv_wr_opcode {
	IBV_WR_RDMA_WRITE = 0,
	IBV_WR_SEND = 2,
	IBV_WR_RDMA_READ = 4,
	IBV_WR_LOCAL_INV = 7,
	IBV_WR_BIND_MW = 8,
};

enum ibv_send_flags {
	IBV_SEND_FENCE = 1,
	IBV_SEND_SIGNALED = 2,
	IBV_SEND_INLINE = 8,
};

enum ibv_access_flags {
	IBV_ACCESS_LOCAL_WRITE = 1,
	IBV_ACCESS_REMOTE_WRITE = 2,
	IBV_ACCESS_REMOTE_READ = 4,
	IBV_ACCESS_MW_BIND = 16,
	IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
};

enum ibv_mw_type {
	IBV_MW_TYPE_2 = 2,
};

enum ibv_mtu {
	IBV_MTU_256 = 1,
};

enum ibv_qp_type {
	IBV_QPT_RC = 2,
};

enum ibv_qp_state {
	IBV_QPS_INIT = 1,
	IBV_QPS_RTR = 2,
	IBV_QPS_RTS = 3,
	IBV_QPS_ERR = 6,
};

enum ibv_qp_attr_mask {
	IBV_QP_STATE = 1 << 0,
	IBV_QP_ACCESS_FLAGS = 1 << 3,
	IBV_QP_PKEY_INDEX = 1 << 4,
	IBV_QP_PORT = 1 << 5,
	IBV_QP_AV = 1 << 7,
	IBV_QP_PATH_MTU = 1 << 8,
	IBV_QP_TIMEOUT = 1 << 9,
	IBV_QP_RETRY_CNT = 1 << 10,
	IBV_QP_RNR_RETRY = 1 << 11,
	IBV_QP_RQ_PSN = 1 << 12,
	IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
	IBV_QP_MIN_RNR_TIMER = 1 << 15,
	IBV_QP_SQ_PSN = 1 << 16,
	IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
	IBV_QP_DEST_QPN = 1 << 20,
};

struct ibv_device {
	void *pad1_[2];
	int pad2_;
	enum ibv_transport_type transport_type;
	char name[64];
	char more_;
};

struct ibv_device_attr {
	uint64_t pad1_[12];
	uint32_t vendor_id;
	uint32_t pad2_[3];
	int max_qp_wr;
	int pad3_[4];
	int max_cqe;
	int pad4_[2];
	int max_qp_rd_atom;
	int pad5_[2];
	int max_qp_init_rd_atom;
	int pad6_[13];
	int max_srq;
	int max_srq_wr;
	int pad7_[2];
};

struct ibv_port_attr {
	uint32_t pad1_[5];
	uint32_t max_msg_sz;
	uint16_t pad2_[5];
	uint16_t lid;
	char more_;
};

struct ibv_ece {
	uint32_t vendor_id;
	uint32_t options;
	uint32_t pad1_;
};

union ibv_gid {
	uint8_t raw[16];
	uint64_t pad1_;
};

struct ibv_comp_channel {
	void *pad1_;
	int fd;
	char more_;
};

struct ibv_cq {
	struct ibv_context *context;
	char more_;
};

struct ibv_qp {
	struct ibv_context *context;
	void *pad1_[5];
	uint32_t pad2_;
	uint32_t qp_num;
	char more_;
};

struct ibv_mr {
	void *pad1_[4];
	uint32_t pad2_;
	uint32_t lkey;
	uint32_t rkey;
};

struct ibv_mw {
	void *pad1_[2];
	uint32_t rkey;
	char more_;
};

struct ibv_async_event {
	struct ibv_qp *element__qp;
	enum ibv_event_type event_type;
};

struct ibv_wc {
	uint64_t wr_id;
	enum ibv_wc_status status;
	uint32_t pad1_;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t pad2_;
	uint32_t qp_num;
	uint32_t pad3_[4];
};

struct ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct ibv_send_wr {
	uint64_t wr_id;
	struct ibv_send_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
	enum ibv_wr_opcode opcode;
	unsigned int send_flags;
	uint32_t invalidate_rkey;
	uint64_t wr__rdma__remote_addr;
	uint32_t wr__rdma__rkey;
	uint64_t pad1_[3];
	struct ibv_mw *bind_mw__mw;
	uint32_t bind_mw__rkey;
	struct ibv_mr *bind_mw__bind_info__mr;
	uint64_t bind_mw__bind_info__addr;
	uint64_t bind_mw__bind_info__length;
	unsigned int bind_mw__bind_info__mw_access_flags;
};

struct ibv_recv_wr {
	uint64_t wr_id;
	struct ibv_recv_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
};

struct ibv_srq_init_attr {
	void *pad1_;
	uint32_t attr__max_wr;
	uint32_t attr__max_sge;
	uint32_t pad2_;
};

struct ibv_qp_init_attr {
	void *pad1_;
	struct ibv_cq *send_cq;
	struct ibv_cq *recv_cq;
	struct ibv_srq *srq;
	uint32_t cap__max_send_wr;
	uint32_t cap__max_recv_wr;
	uint32_t cap__max_send_sge;
	uint32_t cap__max_recv_sge;
	uint32_t cap__max_inline_data;
	enum ibv_qp_type qp_type;
	int pad2_;
};

struct ibv_qp_attr {
	enum ibv_qp_state qp_state;
	uint32_t pad1_;
	enum ibv_mtu path_mtu;
	uint32_t pad2_[4];
	uint32_t dest_qp_num;
	unsigned int qp_access_flags;
	uint32_t pad3_[5];
	union ibv_gid ah_attr__grh__dgid;
	uint32_t pad4_;
	uint8_t ah_attr__grh__sgid_index;
	uint8_t ah_attr__grh__hop_limit;
	uint16_t pad5_;
	uint16_t ah_attr__dlid;
	uint8_t pad6_[3];
	uint8_t ah_attr__is_global;
	uint8_t ah_attr__port_num;
	uint64_t pad7_[4];
	uint8_t pad8_[6];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint32_t pad9_[2];
};

struct ibv_context {
	struct ibv_device *device;
	void *pad1_[7];
	struct ibv_mw *(*ops__alloc_mw)(struct ibv_pd *, enum ibv_mw_type);
	void *pad2_;
	int (*ops__dealloc_mw)(struct ibv_mw *);
	void *pad3_;
	int (*ops__poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
	int (*ops__req_notify_cq)(struct ibv_cq *, int);
	void *pad4_[7];
	int (*ops__post_srq_recv)(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **);
	void *pad5_[4];
	int (*ops__post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
	int (*ops__post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
	void *pad6_[5];
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
	char more_;
};

enum rdma_cm_event_type {
	RDMA_CM_EVENT_ADDR_RESOLVED = 0,
	RDMA_CM_EVENT_ADDR_ERROR = 1,
	RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
	RDMA_CM_EVENT_ROUTE_ERROR = 3,
	RDMA_CM_EVENT_CONNECT_REQUEST = 4,
	RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
	RDMA_CM_EVENT_CONNECT_ERROR = 6,
	RDMA_CM_EVENT_UNREACHABLE = 7,
	RDMA_CM_EVENT_REJECTED = 8,
	RDMA_CM_EVENT_ESTABLISHED = 9,
	RDMA_CM_EVENT_DISCONNECTED = 10,
	RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
	RDMA_CM_EVENT_ADDR_CHANGE = 14,
};

enum rdma_port_space {
	RDMA_PS_TCP = 0x106,
};

enum {
	RDMA_OPTION_ID = 0,
	RDMA_OPTION_ID_TOS = 0,
	RDMA_OPTION_ID_AFONLY = 2,
};

struct rdma_event_channel {
	int fd;
};

struct rdma_cm_id {
	struct ibv_context *verbs;
	void *pad1_[3];
	struct sockaddr_storage route__addr__src_storage;
	struct sockaddr_storage route__addr__dst_storage;
	union ibv_gid route__addr__addr__ibaddr__sgid;
	uint64_t pad2_[5];
	int pad3_;
	uint8_t port_num;
	char more_;
};

struct rdma_conn_param {
	const void *private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t pad1_;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t srq;
	uint32_t qp_num;
};

struct rdma_cm_event {
	struct rdma_cm_id *id;
	struct rdma_cm_id *listen_id;
	enum rdma_cm_event_type event;
	int status;
	struct rdma_conn_param param__conn;
	char more_;
};
