/* The part of CANN's runtime that torch-npu needs for a device, with host memory as the device's memory.
 * Every call is synchronous. build.py adds the functions that only have to return success.
 */
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001, ALIGNMENT = 512 };

static __thread intptr_t context; /* the device's number plus one; 0 until a device is set */
static _Atomic intptr_t handles;
static _Atomic size_t used;

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

static size_t capacity(void) { return (size_t)atol(setting("SIMULATED_MIB", "4096")) << 20; }

/* trace.py listens to the launches, and to the calls that make the host wait. */
static void (*observer)(const char *name);
void observe(void (*given)(const char *)) { observer = given; }
long report(const char *name) { if (observer) observer(name); return OK; }

/* torch-npu chooses among a kernel's versions by CANN's. */
int aclsysGetVersionStr(const char *package, char *version) { strcpy(version, "9.1.0"); return OK; }
int aclsysGetCANNVersion(int package, char *version) { return aclsysGetVersionStr("", version); }

const char *aclGetRecentErrMsg(void) { return ""; }
const char *aclrtGetSocName(void) { return setting("SIMULATED_CHIP", "Ascend910B3"); }
int aclrtGetDeviceCount(uint32_t *count) { *count = atoi(setting("SIMULATED_DEVICES", "1")); return OK; }
int aclrtSetDevice(int32_t device) { context = device + 1; return OK; }
int aclrtGetDevice(int32_t *device) { return context ? (*device = context - 1, OK) : NO_CONTEXT; }
int aclrtSetCurrentContext(intptr_t given) { context = given; return OK; }
int aclrtGetCurrentContext(intptr_t *current) { return context ? (*current = context, OK) : NO_CONTEXT; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return OK; }
int aclrtQueryEventStatus(void *event, int *complete) { *complete = 1; return OK; }

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total) {
    *total = capacity();
    *free_bytes = used < *total ? *total - used : 0;
    return OK;
}

int aclrtMallocHost(void **pointer, size_t size) {
    return posix_memalign(pointer, ALIGNMENT, size) ? OUT_OF_MEMORY : OK;
}

int aclrtMalloc(void **pointer, size_t size) {
    if (used + size > capacity() || aclrtMallocHost(pointer, size)) return OUT_OF_MEMORY;
    used += malloc_usable_size(*pointer);
    memset(*pointer, 0xFF, size); /* NaN in every float format, so that reading what was never written shows */
    return OK;
}

int aclrtFreeHost(void *pointer) { free(pointer); return OK; }
int aclrtFree(void *pointer) { used -= malloc_usable_size(pointer); return aclrtFreeHost(pointer); }
int aclrtCreateStream(intptr_t *handle) { *handle = ++handles; return OK; }
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size) { memmove(to, from, size); return OK; }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t size) {
    report(__func__);
    return aclrtMemcpyAsync(to, room, from, size);
}

/* These differ only in further arguments, which mean nothing here. */
#define SAME(name, as) __typeof__(as) name __attribute__((alias(#as)));
SAME(aclrtMallocAlign32, aclrtMalloc)
SAME(aclrtMallocHostWithCfg, aclrtMallocHost)
SAME(aclrtMemcpyAsyncWithCondition, aclrtMemcpyAsync)
SAME(aclrtCreateStreamWithConfig, aclrtCreateStream)
SAME(aclrtCreateEventWithFlag, aclrtCreateStream)
SAME(aclrtCreateEventExWithFlag, aclrtCreateStream)
