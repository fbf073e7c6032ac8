// The memory that mlx5 would pin, which is counted on every profile. providers/ is in rdma-core 64.0.
#include <unistd.h>

#include "standin.h"

static atomic_long pinned;

void count_pinned(size_t bytes, int change)
{
	size_t page = getpagesize();

	pinned += change * (long)((bytes + page - 1) / page * page);
}

int standin_pinned_kib(void)
{
	return pinned / 1024;
}

size_t cq_ring(uint32_t size)
{
	return 64 * (size_t)power_of_two(size + 1);
}

// providers/mlx5/srq.c mlx5_alloc_srq_buf: as many WQEs again are kept as a wait queue.
size_t srq_ring(uint32_t depth)
{
	return 32 * (size_t)power_of_two(2 * depth + 1);
}

size_t qp_rings(struct capacity granted)
{
	return power_of_two(granted.sends * (MLX5_WQE_HEADER + granted.inline_bytes)) + 16 * granted.receives;
}
