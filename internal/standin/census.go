//go:build linux && cgo

package standin

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stddef.h>

static void *find(const char *name)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);

	if (!library)
		return NULL;
	void *symbol = dlsym(library, name);

	dlclose(library);
	return symbol;
}

static const char *census(int kind, long *count)
{
	const char *(*ask)(int, long *) = find("standin_census");

	return ask ? ask(kind, count) : NULL;
}

static int cqs_on(int vector)
{
	int (*ask)(int) = find("standin_cqs_on");

	return ask ? ask(vector) : -1;
}

static int figure(const char *name)
{
	int (*ask)(void) = find(name);

	return ask ? ask() : 0;
}

static int relaxed_regions(void) { return figure("standin_relaxed_regions"); }
static int fences(void) { return figure("standin_fences"); }
static int pinned_kib(void) { return figure("standin_pinned_kib"); }
*/
import "C"

// Live counts the stand-in's objects by kind, such as "QP" or "region", leaving out kinds that have
// none. It returns nil if this process has not loaded the stand-in.
func Live() map[string]int {
	var live map[string]int
	for kind := C.int(0); ; kind++ {
		var count C.long
		name := C.census(kind, &count)
		if name == nil {
			return live
		}
		if live == nil {
			live = map[string]int{}
		}
		if count != 0 {
			live[C.GoString(name)] = int(count)
		}
	}
}

// CQsByVector counts the open CQs on each completion vector.
func CQsByVector() []int {
	var counts []int
	for {
		n := C.cqs_on(C.int(len(counts)))
		if n < 0 {
			return counts
		}
		counts = append(counts, int(n))
	}
}

// RelaxedRegions counts the regions that have been registered with relaxed ordering.
func RelaxedRegions() int { return int(C.relaxed_regions()) }

// Fences counts the work requests that have been posted with a fence.
func Fences() int { return int(C.fences()) }

// Pinned returns the bytes that the open regions and queues would pin on [Mlx5].
func Pinned() int64 { return int64(C.pinned_kib()) << 10 }
