// Enhanced connection establishment: vendor options that travel in the handshake. The paths are in
// rdma-core 56.0.
#include "manager.h"

// providers/mlx5/verbs.c mlx5_query_ece answers whether or not the firmware has the feature.
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (profile.ece == ECE_ABSENT)
		return EOPNOTSUPP;
	*ece = (struct ibv_ece){.vendor_id = profile.vendor, .options = profile.ece == ECE_WORKS};
	return 0;
}

// providers/mlx5/verbs.c mlx5_set_ece
int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (profile.ece != ECE_ABSENT && ece->vendor_id != profile.vendor)
		return EINVAL;
	return profile.ece == ECE_WORKS ? 0 : EOPNOTSUPP;
}

// librdmacm/cma.c rdma_set_local_ece
int rdma_set_local_ece(struct rdma_cm_id *abi, struct ibv_ece *ece)
{
	pthread_mutex_lock(&manager);
	if (!ece->vendor_id)
		return leave_manager(EINVAL);
	((struct id *)abi)->ece = *ece;
	return leave_manager(0);
}

int rdma_get_remote_ece(struct rdma_cm_id *abi, struct ibv_ece *ece)
{
	struct id *id = (struct id *)abi;

	pthread_mutex_lock(&manager);
	*ece = id->peer ? id->peer->ece : (struct ibv_ece){0};
	return leave_manager(0);
}
