// What the peers in C share. Times are in nanoseconds.
#include <stdio.h>
#include <stdlib.h>
#include <sys/types.h>
#include <time.h>

static void must(int ok, const char *what) {
	if (!ok) {
		perror(what);
		exit(1);
	}
}

static long long read_clock(clockid_t clock) {
	struct timespec t;
	must(!clock_gettime(clock, &t), "clock_gettime");
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static long long now(void) { return read_clock(CLOCK_MONOTONIC); }

// cpu_with returns the CPU time so far of this process and of its servers.
static long long cpu_with(const pid_t *servers, int count) {
	long long sum = read_clock(CLOCK_PROCESS_CPUTIME_ID);
	for (int i = 0; i < count; i++) {
		clockid_t clock;
		must(!clock_getcpuclockid(servers[i], &clock), "clock_getcpuclockid");
		sum += read_clock(clock);
	}
	return sum;
}
