/* Serves mirror.x with rpcgen's dispatcher, on the listening socket that is descriptor 3. */
#include <stdlib.h>

#include "mirror.h"

void mirror_1(struct svc_req *, SVCXPRT *);

quad_t *add_1_svc(pair *p, struct svc_req *req)
{
	static quad_t sum;

	sum = p->a + p->b;
	return &sum;
}

blob *reverse_1_svc(blob *in, struct svc_req *req)
{
	static blob out;

	out.blob_len = in->blob_len;
	out.blob_val = realloc(out.blob_val, in->blob_len + 1);
	for (u_int i = 0; i < in->blob_len; i++)
		out.blob_val[i] = in->blob_val[in->blob_len - 1 - i];
	return &out;
}

u_int *uid_1_svc(void *none, struct svc_req *req)
{
	static u_int uid;

	if (req->rq_cred.oa_flavor != AUTH_SYS) {
		svcerr_weakauth(req->rq_xprt);
		return NULL;
	}
	uid = ((struct authunix_parms *)req->rq_clntcred)->aup_uid;
	return &uid;
}

int main(void)
{
	SVCXPRT *listener = svc_vc_create(3, 0, 0);

	/* Without a netconfig, nothing is registered with rpcbind. */
	if (listener == NULL || !svc_reg(listener, MIRROR, MIRROR_V1, mirror_1, NULL))
		return 1;
	svc_run();
	return 1;
}
