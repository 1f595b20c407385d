/* A small harness for tests of the C interface. Each rank is a process of its own.
 *
 * With CCL_DEVICE=cpu the tests run on the host. Otherwise they run on GPU 0, with pinned buffers,
 * so that the same code can fill and check them. */

#ifndef HARNESS_H_
#define HARNESS_H_

#define _GNU_SOURCE
#include <ccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ANYWHERE, HOST_ONLY, GPU_ONLY };

/* Defines a test whose body runs in `ranks` processes. */
#define TEST(name, ranks) TEST_ON(ANYWHERE, name, ranks)
#define TEST_ON(where, name, ranks)                             \
    static void name(void);                                     \
    __attribute__((constructor)) static void add_##name(void) { \
        add_test(#name, name, ranks, where);                    \
    }                                                           \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
#define EQUAL(got, wanted) check_equal(__FILE__, __LINE__, #got, (double)(got), (double)(wanted))
#define OK(call) EQUAL(call, ncclSuccess)
/* The call gives `code`, and ncclGetLastError says `text`. */
#define FAILS(call, code, text) (EQUAL(call, code), CONTAINS(ncclGetLastError(NULL), text))
#define REFUSED(call, text) FAILS(call, ncclInvalidArgument, text)
#define CONTAINS(text, part) check_contains(__FILE__, __LINE__, text, part)

/* This process's number, and how many the test has. */
extern int rank, ranks;
extern bool on_gpu;
/* This process's stream. It is there after the first join() or buffer(). */
extern cudaStream_t stream;

void add_test(const char* name, void (*body)(void), int ranks, int where);
__attribute__((noreturn, format(printf, 3, 4))) void fail(const char* file, int line,
                                                          const char* format, ...);
void check_equal(const char* file, int line, const char* what, double got, double wanted);
void check_contains(const char* file, int line, const char* text, const char* part);

/* Waits for all living processes, without ccl. */
void process_barrier(void);
/* Gives all living processes the id that `maker` passes. */
ncclUniqueId share(ncclUniqueId id, int maker);
/* An id that rank 0 makes. */
ncclUniqueId new_id(void);
/* A communicator of all processes. */
ncclComm_t join(void);
/* Ends this process by SIGKILL, which does not fail the test. */
__attribute__((noreturn)) void die(void);

/* A function of the CUDA driver, with these parameter types. */
#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))driver_function(#name))
void* driver_function(const char* name);

/* Zeroed memory that communicators can reach. It lasts as long as the process. */
void* buffer(size_t bytes);
/* Zeroed memory from ncclMemAlloc, which only copy() reaches. */
void* shareable(size_t bytes);
void copy(void* target, const void* source, size_t bytes);
cudaStream_t new_stream(void);
bool is_done(cudaStream_t stream);
void begin_capture(cudaStream_t stream);
/* The graph, ready to launch. */
void* end_capture(cudaStream_t stream);
/* The outcome of a call on `stream`, found as NCCL's clients do: by polling. */
ncclResult_t finish(ncclResult_t started, ncclComm_t comm);
/* The state of `comm`, once it is not ncclInProgress. */
ncclResult_t settle(ncclComm_t comm);
/* The state of `comm`, once it is an error. */
ncclResult_t await_error(ncclComm_t comm);
/* Checks that an all-reduce works on `comm`, of which this is rank `own` of `size`. */
void check_works(ncclComm_t comm, int own, int size);

/* Sends standard output and error to temporary("output.RANK"), whose text captured() gives. */
void capture_output(void);
const char* captured(void);
/* A path in a folder that is removed after the test. */
const char* temporary(const char* name);
const char* read_file(const char* path);

#endif
