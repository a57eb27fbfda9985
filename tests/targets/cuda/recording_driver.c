/* Stands in for the NVIDIA driver, and prints what it is asked. NVIDIA's own header checks its declarations. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>

#define HANDLE(type, number) ((type)(uintptr_t)(0x700000000000 + (number)))
#define NUMBER(handle) ((long long)(uintptr_t)(handle) - 0x700000000000)
#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), CUDA_SUCCESS)

int refuses_graphs, contexts_pushed;
static int functions, nodes;

static CUresult say_launch(const char *what, const CUDA_KERNEL_NODE_PARAMS *p) {
    if (p->gridDimY * p->gridDimZ * p->blockDimY * p->blockDimZ != 1 || p->extra || p->kern || p->ctx || !contexts_pushed)
        return CUDA_ERROR_INVALID_VALUE;
    return SAY("%s %lld: %u programs of %u threads and %u bytes, from %llu", what, NUMBER(p->func), p->gridDimX,
               p->blockDimX, p->sharedMemBytes, *(unsigned long long *)p->kernelParams[0]);
}

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = 101376;
    return attribute != CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = HANDLE(CUcontext, 1), 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return ++contexts_pushed, NUMBER(context) != 1; }
CUresult cuCtxPopCurrent(CUcontext *context) { return --contexts_pushed, context != NULL; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return *module = HANDLE(CUmodule, 2), !contexts_pushed || *(const char *)image != 0x7f;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = HANDLE(CUfunction, functions++), NUMBER(module) != 2;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **parameters, void **extra) {
    CUDA_KERNEL_NODE_PARAMS p = {function, x, y, z, threads, block_y, block_z, shared, parameters, extra};
    return NUMBER(stream) != 3 || say_launch("launch", &p);
}
CUresult cuStreamSynchronize(CUstream stream) { return NUMBER(stream) != 3 || SAY("wait"); }

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { return *graph = HANDLE(CUgraph, 4), refuses_graphs; }
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *p) {
    return *node = HANDLE(CUgraphNode, nodes++), NUMBER(graph) != 4 || after || count || say_launch("node", p);
}
#undef cuGraphAddDependencies
CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count) {
    return NUMBER(graph) != 4 || count != 1 || SAY("%lld before %lld", NUMBER(*from), NUMBER(*to));
}
CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
    if (edge->from_port != CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC || edge->to_port ||
        edge->type != CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        return CUDA_ERROR_INVALID_VALUE;
    return NUMBER(graph) != 4 || count != 1 || SAY("%lld overlaps %lld", NUMBER(*from), NUMBER(*to));
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    return *executable = HANDLE(CUgraphExec, 5), NUMBER(graph) != 4 || flags;
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *p) {
    return refuses_graphs || NUMBER(executable) != 5 || NUMBER(node) != NUMBER(p->func) || say_launch("update", p);
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return NUMBER(executable) != 5 || NUMBER(stream) != 3 || SAY("replay");
}
CUresult cuGraphExecDestroy(CUgraphExec executable) { return NUMBER(executable) != 5 || SAY("free the executable"); }
CUresult cuGraphDestroy(CUgraph graph) { return NUMBER(graph) != 4 || SAY("free the graph"); }
