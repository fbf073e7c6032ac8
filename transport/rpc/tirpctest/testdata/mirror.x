typedef opaque blob<>;

struct pair {
	hyper a;
	hyper b;
};

program MIRROR {
	version MIRROR_V1 {
		hyper ADD(pair) = 1;
		blob REVERSE(blob) = 2;
		unsigned int UID(void) = 3;
	} = 1;
} = 0x20000077;
