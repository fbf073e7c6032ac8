// A profile is the limits and traits of one driver.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	MLX5_WQE_HEADER = 192 + 4, // providers/mlx5/verbs.c _sq_overhead: room for a bind; then a length word
	MLX5_LARGEST_WQE = 512,    // firmware
};

struct capacity {
	uint32_t sends, receives, inline_bytes;
};

enum windows {
	WINDOWS_ABSENT,  // the library has no entry for them
	WINDOWS_REFUSED, // it has one, which refuses type 2
	WINDOWS_WORK,
};

enum ece {
	ECE_ABSENT,
	ECE_NOT_IN_FIRMWARE, // options can be queried, but not set
	ECE_WORKS,
};

// What becomes of a request that is posted in the error state.
enum late_posts {
	LATE_FLUSHED,
	LATE_FLUSHED_SILENTLY, // an armed CQ is not notified
	LATE_FLUSHED_IF_TOLD,  // stranded if the QP failed by itself and that flush has been polled
};

struct profile {
	const char *name, *device;
	uint32_t vendor;
	bool iwarp;
	bool skips_key_checks;

	int max_qp_wr, max_cqe, max_reads_in, max_reads_out;
	int max_srq_wr;    // as reported; 0 for no SRQs
	int srq_shortfall; // how many fewer it really grants
	uint32_t max_message, max_inline;
	int limit_errno;                     // for a QP over a limit; 0 leaves errno as it was
	void (*round_up)(struct capacity *); // null to grant exactly what was asked

	enum ece ece;
	enum windows windows;
	enum late_posts late_posts;
	bool last_wqe;
	bool sends_need_rts; // a QP that was never ready to send answers ENOMEM, even in the error state
	bool posts_by_write; // to the device's file, which is subject to credentials.c
};

// How much of a transfer is carried out.
enum dma {
	DMA_COPY,
	DMA_FREE, // only the start, where the headers are
	DMA_COLD, // likewise, and the rest is evicted from the caches at the poster's cost (x86 only)
};

// Both are set from the environment when the library is loaded.
extern struct profile profile;
extern enum dma dma;

static inline uint32_t power_of_two(uint32_t least)
{
	uint32_t n = 1;

	while (n < least)
		n *= 2;
	return n;
}
