/* A libcuda.so.1 that launches nothing, so that Triton's real launcher can be timed without a GPU. */

#include <stdint.h>

long launches; /* read by the benchmark */

static char handle; /* its address serves as every context, module and function */

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
    launches++;
    return 0;
}

int cuPointerGetAttribute(uint64_t *device_address, int attribute, uint64_t address) {
    *device_address = address;
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = &handle;
    return 0;
}

int cuModuleLoadData(void **module, const void *image) {
    *module = &handle;
    return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = &handle;
    return 0;
}

/* Of a device's attributes, Triton compares only the shared memory with what a kernel needs. This is an H100's. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 227 * 1024;
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    const int max_threads_per_block = 0;
    *value = attribute == max_threads_per_block ? 1024 : 0;
    return 0;
}

/* The rest of what Triton's launcher links against. */
#define SUCCEEDS(name) \
    int name() { return 0; }

SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
