/* The CUDA runtime, the driver, cuBLAS and cuSOLVER of one H100 that computes nothing.

   Only the calls that must give an answer, or that are counted, are here. build.py makes all others succeed. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ANSWER(statements...) { statements; return 0; }

/* counts.py reads and sets these. */
atomic_long standin_launches, standin_graph_launches, standin_syncs;
long standin_memory_bytes = 80L << 30;
long standin_is_stuck; /* While it is set, no event passes, as when a collective waits for a rank. */

static atomic_long capture_id; /* Of the CUDA graph that is being recorded; 0 if none is. */

int standin_launch(void) ANSWER(if (!capture_id) standin_launches++)
static int synchronize(void) ANSWER(standin_syncs++)
static int succeed(void) ANSWER()
static void *new_handle(void) { return calloc(1, sizeof(long)); }

/* The device */

static const struct cudaDeviceProp properties = {
    .name = "NVIDIA H100 (stand-in)",
    .major = 9,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .unifiedAddressing = 1,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
};

static int attribute(int which) { /* The runtime and the driver number them alike. */
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxRegistersPerBlock: return properties.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return properties.memoryBusWidth;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
    }
}

cudaError_t cudaGetDeviceCount(int *count) ANSWER(*count = 1)
cudaError_t cudaGetDevice(int *device) ANSWER(*device = 0)
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *found, int device)
    ANSWER(*found = properties; found->totalGlobalMem = standin_memory_bytes)
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) ANSWER(*value = attribute(which))
cudaError_t cudaDriverGetVersion(int *version) ANSWER(*version = CUDART_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(*version = CUDART_VERSION)
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}
CUresult cuDeviceGet(CUdevice *device, int number) ANSWER(*device = 0)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(*device = 0)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(*context = (CUcontext)&properties)
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) ANSWER(*flags = 0; *is_active = 1)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) ANSWER(*value = attribute(which))

/* Memory: addresses with nothing behind them, so that 80 GiB cost no RAM. The page before each block holds its size. */

enum { PAGE = 4096 };
static atomic_long allocated_bytes;

cudaError_t cudaMalloc(void **address, size_t size) {
    if (allocated_bytes + size > standin_memory_bytes) return cudaErrorMemoryAllocation;
    char *header = mmap(NULL, PAGE + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (header == MAP_FAILED || mprotect(header, PAGE, PROT_READ | PROT_WRITE)) abort();
    *(size_t *)header = size;
    allocated_bytes += size;
    *address = header + PAGE;
    return 0;
}
cudaError_t cudaFree(void *address) {
    if (!address) return 0;
    char *header = (char *)address - PAGE;
    allocated_bytes -= *(size_t *)header;
    munmap(header, PAGE + *(size_t *)header);
    return synchronize();
}
cudaError_t cudaMemGetInfo(size_t *left, size_t *total)
    ANSWER(*total = standin_memory_bytes; *left = *total - allocated_bytes)
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) ANSWER(*address = aligned_alloc(PAGE, size))
cudaError_t cudaFreeHost(void *address) ANSWER(free(address))
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address)
    ANSWER(memset(found, 0, sizeof *found))
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address)
    ANSWER(if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address)

/* A copy costs the host as much as a kernel does, so it counts as a launch. What is copied to the host is zeros. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream)
    ANSWER(if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size); standin_launch())
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
    ANSWER(cudaMemcpyAsync(to, from, size, kind, NULL); synchronize())
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) ANSWER(standin_launch())

/* Streams and events. Work ends as soon as it is queued. An event holds whether the host has seen it pass: waiting
   for one that it has seen is no synchronisation. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) ANSWER(*lowest = 0; *highest = -5)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
    ANSWER(*stream = new_handle())
cudaError_t cudaStreamSynchronize(cudaStream_t stream) ANSWER(synchronize())
cudaError_t cudaDeviceSynchronize(void) ANSWER(synchronize())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) ANSWER(*event = new_handle())
cudaError_t cudaEventDestroy(cudaEvent_t event) ANSWER(free(event))
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) ANSWER(*(long *)event = 0)
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) ANSWER(*(long *)event = 0)
cudaError_t cudaEventQuery(cudaEvent_t event) ANSWER(if (standin_is_stuck) return cudaErrorNotReady; *(long *)event = 1)
cudaError_t cudaEventSynchronize(cudaEvent_t event) ANSWER(if (!*(long *)event) synchronize(); *(long *)event = 1)
/* Inductor's autotuning divides by it. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) ANSWER(*milliseconds = 10)

/* CUDA graphs. A stream holds the id of the capture that it is in. */

static long capture_of(cudaStream_t stream) { return (size_t)stream > PAGE ? *(long *)stream : 0; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    static long captures;
    *(long *)stream = capture_id = ++captures;
    return 0;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
    ANSWER(*(long *)stream = capture_id = 0; *graph = new_handle())
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    ANSWER(*status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count)
    ANSWER(cudaStreamIsCapturing(stream, status); if (id) *id = capture_of(stream))
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) ANSWER(*count = 1)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags)
    ANSWER(*runnable = new_handle())
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream)
    ANSWER(standin_graph_launches++; standin_launch())

/* Kernels. Their launchers divide by these answers, or refuse a zero. */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
    *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared)
    ANSWER(*blocks = 2)
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) ANSWER(*blocks = 2)
CUresult cuModuleLoad(CUmodule *module, const char *path) ANSWER(*module = new_handle())
CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(*module = new_handle())
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
    ANSWER(*function = (CUfunction)module)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function)
    ANSWER(*value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)

int cublasCreate_v2(void **handle) ANSWER(*handle = new_handle())
int cublasLtCreate(void **handle) ANSWER(*handle = new_handle())
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) ANSWER(*found = 1)

/* The workspaces of a QR decomposition, which PowerSGD makes. */
int cusolverDnXgeqrf_bufferSize(void *handle, void *params, long m, long n, int a_type, void *a, long lda, int tau_type,
                                void *tau, int compute_type, size_t *on_device, size_t *on_host)
    ANSWER(*on_device = *on_host = 0)
int cusolverDnDorgqr_bufferSize(void *handle, int m, int n, int k, void *a, int lda, void *tau, int *size) ANSWER(*size = 0)
