/* Calls mirror.x with rpcgen's stubs, on the loopback port that is its argument. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>

#include "mirror.h"

static CLIENT *client;

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			clnt_perror(client, #condition); \
			exit(1); \
		} \
	} while (0)

static void check_reverse(u_int size)
{
	blob in = { size, malloc(size + 1) }, *out;

	for (u_int i = 0; i < size; i++)
		in.blob_val[i] = i % 251;
	out = reverse_1(&in, client);
	CHECK(out != NULL && out->blob_len == size);
	for (u_int i = 0; i < size; i++)
		CHECK(out->blob_val[i] == in.blob_val[size - 1 - i]);
	xdr_free((xdrproc_t)xdr_blob, out);
	free(in.blob_val);
}

static enum clnt_stat call_void(rpcproc_t procedure)
{
	struct timeval patience = { 60, 0 };
	xdrproc_t none = (xdrproc_t)(void (*)(void))xdr_void;

	return clnt_call(client, procedure, none, NULL, none, NULL, patience);
}

int main(int argc, char **argv)
{
	static const u_int sizes[] = { 0, 1, 4097, 16384, 70001, 5 << 20 };
	struct sockaddr_in server = { AF_INET, htons(atoi(argv[1])), { htonl(INADDR_LOOPBACK) } };
	int sock = RPC_ANYSOCK;
	pair p = { 1LL << 40, 2 };
	quad_t *sum;
	u_int *uid;

	client = clnttcp_create(&server, MIRROR, MIRROR_V1, &sock, 0, 0);
	if (client == NULL) {
		clnt_pcreateerror("connect");
		return 1;
	}
	CHECK(call_void(0) == RPC_SUCCESS);
	CHECK(call_void(99) == RPC_PROCUNAVAIL);
	CHECK(call_void(ADD) == RPC_CANTDECODEARGS);
	sum = add_1(&p, client);
	CHECK(sum != NULL && *sum == p.a + p.b);
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
		check_reverse(sizes[i]);
	CHECK(call_void(UID) == RPC_AUTHERROR);
	client->cl_auth = authunix_create("alpha", 1234, 5, 0, NULL);
	uid = uid_1(NULL, client);
	CHECK(uid != NULL && *uid == 1234);
	return 0;
}
