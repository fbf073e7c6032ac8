//go:build linux && cgo

package standin

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stddef.h>

static const char *census(int kind, long *count)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);

	if (!library)
		return NULL;
	const char *(*ask)(int, long *) = dlsym(library, "standin_census");

	dlclose(library);
	return ask ? ask(kind, count) : NULL;
}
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
