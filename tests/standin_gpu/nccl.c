/* An NCCL that moves no data and waits for no rank. It writes each call to a journal, which counts.py reads. */
#define _GNU_SOURCE
/* Keeps nccl.h from including the headers of these types, which need more of CUDA than its wheels have. */
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

extern atomic_long standin_launches;

/* The size of the next communicator that is split off. The real NCCL learns it from the other ranks. */
long standin_split_ranks;

struct ncclComm { int ranks; };

static char *text;
static size_t length;
static FILE *journal;

__attribute__((constructor)) static void open_journal(void) { journal = open_memstream(&text, &length); }

const char *standin_journal(void) {
    fflush(journal);
    return text;
}

static ncclResult_t record(const char *kind, size_t count, ncclDataType_t type, ncclComm_t comm) {
    static const struct { const char *name; int bytes; } types[] = {
        [ncclInt8] = {"int8", 1},       [ncclUint8] = {"uint8", 1},     [ncclInt32] = {"int32", 4},
        [ncclUint32] = {"uint32", 4},   [ncclInt64] = {"int64", 8},     [ncclUint64] = {"uint64", 8},
        [ncclFloat16] = {"fp16", 2},    [ncclFloat32] = {"fp32", 4},    [ncclFloat64] = {"fp64", 8},
        [ncclBfloat16] = {"bf16", 2},   [ncclFloat8e4m3] = {"e4m3", 1}, [ncclFloat8e5m2] = {"e5m2", 1},
    };
    fprintf(journal, "%s %s %zu %d %ld\n", kind, types[type].name, count * types[type].bytes, comm->ranks,
            (long)standin_launches);
    return ncclSuccess;
}

static ncclResult_t create(ncclComm_t *comm, int ranks) {
    *comm = malloc(sizeof **comm);
    (*comm)->ranks = ranks;
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t comm, int *ranks) { return *ranks = comm->ranks, ncclSuccess; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return create(comm, ranks);
}
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *config) {
    return create(comm, ranks);
}
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *comm, ncclConfig_t *config) {
    *comm = NULL;
    return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : create(comm, standin_split_ranks);
}

/* The bytes are those of the larger buffer: an all-gather's output, a reduce-scatter's input. */

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return record("all_reduce", count, type, comm);
}
ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return record("all_gather", count * comm->ranks, type, comm);
}
ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return record("reduce_scatter", count * comm->ranks, type, comm);
}
ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    return record("all_to_all", count * comm->ranks, type, comm);
}
ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return record("reduce", count, type, comm);
}
ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return record("broadcast", count, type, comm);
}
ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return record("broadcast", count, type, comm);
}
ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return record("send", count, type, comm);
}
ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return record("recv", count, type, comm);
}
