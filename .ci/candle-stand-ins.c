// What candle calls to open a CUDA device and copy tensors, beyond what the emulator has.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

int cuStreamSynchronize(void *stream);
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes);

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MEMORY_POOLS_SUPPORTED = 115 };
    int (*emulators)(int *, int, int) = dlsym(RTLD_NEXT, "cuDeviceGetAttribute");
    *value = 0;
    return attribute == MEMORY_POOLS_SUPPORTED ? 0 : emulators(value, attribute, device);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    return cuStreamSynchronize(stream) || cuMemcpyHtoD_v2(to, from, bytes) || cuStreamSynchronize(NULL);
}

// It waits for this stream alone, so work that went to another one is missed.
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    return cuStreamSynchronize(stream) || cuMemcpyDtoH_v2(to, from, bytes);
}

int cublasCreate_v2(void **handle) { *handle = handle; return 0; }
int cublasSetStream_v2() { return 0; }
int cublasDestroy_v2() { return 0; }
int curandCreateGenerator(void **handle) { *handle = handle; return 0; }
int curandSetStream() { return 0; }
int curandSetPseudoRandomGeneratorSeed() { return 0; }
int curandDestroyGenerator() { return 0; }
