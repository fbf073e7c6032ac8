// The profiles. They were read from source, and none was compared with an adapter.
//
// providers/ is in rdma-core 56.0. hw/ and core/ are in drivers/infiniband of Linux 6.12. A limit
// marked "firmware" is not in the source, so its value here is a choice.
#include <stdio.h>

#include "standin.h"

// The ideal card costs as little as it can, so that a benchmark times its caller.
static const struct profile ideal = {
	.name = "ideal",
	.device = "standin0",
	.vendor = 1,
	.skips_key_checks = true,
	.max_qp_wr = 8192,
	.max_cqe = 1 << 16,
	.max_reads_in = 16,
	.max_reads_out = 16,
	.max_srq_wr = 1 << 15,
	.max_message = 1u << 31,
	.max_inline = 1024,
	.limit_errno = EINVAL,
	.windows = WINDOWS_WORK,
	.late_posts = LATE_FLUSHED,
	.last_wqe = true,
};

// providers/mlx5/verbs.c mlx5_calc_send_wqe, mlx5_calc_sq_size and mlx5_calc_rq_size: a send WQE
// is a multiple of 64 bytes, each ring is a power of two, and the caller gets what that leaves over.
static void mlx5_round_up(struct capacity *c)
{
	uint32_t wqe = (MLX5_WQE_HEADER + c->inline_bytes + 63) / 64 * 64;

	c->inline_bytes = wqe - MLX5_WQE_HEADER;
	c->sends = power_of_two(c->sends * wqe) / wqe;
	c->receives = c->receives ? power_of_two(c->receives) : 0;
}

// NVIDIA ConnectX, on RoCE.
static const struct profile mlx5 = {
	.name = "mlx5",
	.device = "mlx5_0",
	.vendor = 0x15b3, // providers/mlx5/mlx5.c mlx5_hca_table
	// Firmware, by way of hw/mlx5/main.c mlx5_ib_query_device and mlx5_query_port_roce.
	.max_qp_wr = 8192,
	.max_cqe = (1 << 22) - 1,
	.max_reads_in = 16,
	.max_reads_out = 16,
	.max_srq_wr = (1 << 15) - 1,
	.max_message = 1 << 30,
	// providers/mlx5/verbs.c mlx5_calc_send_wqe
	.max_inline = MLX5_LARGEST_WQE - MLX5_WQE_HEADER,
	.limit_errno = EINVAL,
	.round_up = mlx5_round_up,
	.ece = ECE_WORKS,           // see ece.c
	.windows = WINDOWS_WORK,    // providers/mlx5/qp.c set_bind_wr
	.late_posts = LATE_FLUSHED, // providers/mlx5/qp.c _mlx5_post_send hands them to the adapter
	.last_wqe = true,           // hw/mlx5/qp.c mlx5_ib_handle_qp_event
	.sends_need_rts = true,     // providers/mlx5/verbs.c set_qp_operational_state; qp.c _mlx5_post_send
};

// An adapter whose firmware lacks enhanced connection establishment: providers/mlx5/mlx5.c mlx5_set_context.
static struct profile mlx5_without_ece(void)
{
	struct profile p = mlx5;

	p.name = "mlx5-no-ece";
	p.ece = ECE_NOT_IN_FIRMWARE;
	return p;
}

// Broadcom NetXtreme, on RoCE.
static const struct profile bnxt_re = {
	.name = "bnxt_re",
	.device = "bnxt_re0",
	.vendor = 0x14e4, // providers/bnxt_re/main.c cna_table
	// hw/bnxt_re/qplib_sp.c bnxt_qplib_get_dev_attr: with WQEs of variable size, and at its cap on Reads.
	.max_qp_wr = 4351,
	.max_reads_in = 126,
	.max_reads_out = 126,
	.max_cqe = (1 << 20) - 1, // firmware
	.max_srq_wr = 511,        // firmware; so few that a listener asks for all
	.srq_shortfall = 1,       // hw/bnxt_re/ib_verbs.c bnxt_re_create_srq refuses max_srq_wr itself
	.max_message = 1 << 30,   // hw/bnxt_re/ib_verbs.c bnxt_re_query_port
	.max_inline = 96,         // providers/bnxt_re/verbs.c bnxt_re_check_qp_limits
	.limit_errno = 0,         // providers/bnxt_re/verbs.c __bnxt_re_create_qp drops the reason
	// providers/bnxt_re/main.c bnxt_re_cntx_ops
	.windows = WINDOWS_ABSENT,
	// providers/bnxt_re/verbs.c bnxt_re_poll_flush_lists: the library makes the completions up when polled.
	.late_posts = LATE_FLUSHED_SILENTLY,
	// hw/bnxt_re/main.c bnxt_re_handle_qp_async_event raises it only on a notice from the firmware that
	// has no error in it. This is the worst case, in which none comes.
	.last_wqe = false,
};

// Intel E810, which runs either RoCE or iWARP.
static const struct profile irdma = {
	.name = "irdma-roce",
	.device = "irdma0",
	.vendor = 0x8086, // providers/irdma/umain.c hca_table
	// hw/irdma/ctrl.c irdma_sc_dev_init and icrdma_hw.c icrdma_init_hw, by way of verbs.c
	// irdma_query_device and irdma_query_port.
	.max_qp_wr = 4063,
	.max_cqe = 1048574,
	.max_reads_in = 127,
	.max_reads_out = 255,
	.max_srq_wr = 0,
	.max_message = INT32_MAX,
	.max_inline = 101,
	.limit_errno = EINVAL,      // providers/irdma/uverbs.c irdma_ucreate_qp
	.windows = WINDOWS_REFUSED, // providers/irdma/uverbs.c irdma_ualloc_mw; 64.0 allows them
	// providers/irdma/uverbs.c irdma_upost_send and irdma_upost_recv ask for a new flush only if the
	// queue is empty and the caller has itself set the error state. uk.c irdma_uk_cq_poll_cmpl lets a
	// flush that is still being polled take in later posts. A second move to the error state flushes
	// nothing: hw/irdma/verbs.c irdma_modify_qp and irdma_modify_qp_roce, hw.c irdma_flush_wqes.
	.late_posts = LATE_FLUSHED_IF_TOLD,
};

// The traits of its connection manager are cited in connect.c and address.c.
static struct profile irdma_iwarp(void)
{
	struct profile p = irdma;

	p.name = "irdma-iwarp";
	p.iwarp = true;
	return p;
}

// Soft-RoCE, only as far as a post is a system call: providers/rxe/rxe.c post_send_db. The guest has the real one.
static struct profile rxe(void)
{
	struct profile p = ideal;

	p.name = "rxe";
	p.device = "rxe0";
	p.vendor = 0xffffff; // sw/rxe/rxe_param.h
	p.skips_key_checks = false;
	p.posts_by_write = true;
	return p;
}

struct profile profile;
enum dma dma;

static void unknown(const char *variable)
{
	fprintf(stderr, "the RDMA stand-in does not know %s=%s\n", variable, getenv(variable) ?: "");
	exit(2);
}

static struct profile chosen_profile(void)
{
	const struct profile all[] = {ideal, mlx5, mlx5_without_ece(), bnxt_re, irdma, irdma_iwarp(), rxe()};
	const char *name = getenv("XPRT_STANDIN") ?: "";

	for (size_t i = 0; i < sizeof all / sizeof *all; i++)
		if (!strcmp(name, all[i].name))
			return all[i];
	unknown("XPRT_STANDIN");
	return ideal;
}

__attribute__((constructor)) static void read_environment(void)
{
	const char *mode = getenv("XPRT_STANDIN_DMA") ?: "copy";

	profile = chosen_profile();
	if (!strcmp(mode, "free"))
		dma = DMA_FREE;
	else if (!strcmp(mode, "cold"))
		dma = DMA_COLD;
	else if (strcmp(mode, "copy"))
		unknown("XPRT_STANDIN_DMA");
}
