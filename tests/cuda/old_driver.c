/* A libcuda that reports CUDA 12.2, for the real cuda-bindings to load. Its memory is the host's, and it has no queue. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { VERSION = 12020, INVALID_VALUE = 1, NOT_READY = 600 };
static float now;

static int nothing(void) { return 0; }
static int version(int *out) { *out = VERSION; return 0; }
static int one(int *out) { *out = 1; return 0; }
static int first(int *out) { *out = 0; return 0; }
static int eight(int *out) { *out = 8; return 0; }
static int text(char *out, int size) { strncpy(out, "Old Card", size); return 0; }
static int handle(void **out) { *out = calloc(1, sizeof now); return 0; }
static int end_capture(void *stream, void **out) { return handle(out); }
static int allocate(void **out, size_t size) { return posix_memalign(out, 256, size); }
static int copy(void *to, void *from, size_t size) { memcpy(to, from, size); now += 1.25; return 0; }
static int record(float *event) { *event = now; return 0; }
static int elapsed(float *out, float *start, float *stop) { *out = *stop - *start; return *stop ? 0 : NOT_READY; }

int cuGetProcAddress_v2(const char *name, void **out, int wanted, uint64_t flags, int *status) {
    const struct { const char *name; void *function; } own[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuDriverGetVersion", version}, {"cuDeviceGetCount", one},
        {"cuDeviceGet", first}, {"cuDeviceGetAttribute", eight}, {"cuDeviceGetName", text},
        {"cuDeviceGetPCIBusId", text}, {"cuDevicePrimaryCtxRetain", handle}, {"cuStreamCreate", handle},
        {"cuEventCreate", handle}, {"cuGraphInstantiateWithFlags", handle}, {"cuStreamEndCapture", end_capture},
        {"cuMemAlloc", allocate}, {"cuMemHostAlloc", allocate}, {"cuMemcpyHtoDAsync", copy},
        {"cuMemcpyDtoHAsync", copy}, {"cuMemcpyDtoDAsync", copy}, {"cuEventRecord", record},
        {"cuEventElapsedTime", elapsed},
    };
    if (status) *status = 0;
    *out = NULL;
    if (wanted > VERSION) return INVALID_VALUE;
    *out = nothing;
    for (size_t index = 0; index < sizeof own / sizeof *own; index++)
        if (!strcmp(name, own[index].name)) *out = own[index].function;
    return 0;
}
