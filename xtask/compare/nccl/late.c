// Times matrix products on rank 0, alone and beside calls: one that waits for late peers, or many that run.
#include "timer.h"

#define SIDE 8192
#define PRODUCTS 16
#define ROUNDS 9
// These bring the GPU to the clock that it keeps under load.
#define WARM_ROUNDS 2
// Long enough for the call's kernel to take its multiprocessors before the products start.
#define PAUSE_MICROSECONDS 1000
#define MAX_QUEUED_CALLS 4096
#define PATIENCE_SECONDS 10
#define CUBLAS(...) CALL(cublas, __VA_ARGS__)
enum { AS_IS = 0, TRANSPOSED = 1, REAL_BF16 = 14, COMPUTE_F32 = 68, ANY_ALGORITHM = -1, NOT_READY = 600 };

static void *cublas, *handle, *product_stream;
static char *matrices[3];

static double product_seconds(void) {
    float one = 1, zero = 0;
    usleep(PAUSE_MICROSECONDS);
    double start = now();
    for (int i = 0; i < PRODUCTS; i++) {
        CUBLAS(cublasGemmEx, handle, TRANSPOSED, AS_IS, SIDE, SIDE, SIDE, &one, matrices[0], REAL_BF16, SIDE, matrices[1],
               REAL_BF16, SIDE, &zero, matrices[2], REAL_BF16, SIDE, COMPUTE_F32, ANY_ALGORITHM);
    }
    CUDA(cuStreamSynchronize, product_stream);
    return (now() - start) / PRODUCTS;
}

// Loading waits for running kernels, so this comes before the communicator is made.
void prepare_products(void) {
    if (me != 0) return;
    cublas = dlopen("libcublas.so.13", RTLD_NOW);
    if (!cublas) cublas = dlopen("libcublas.so.12", RTLD_NOW);
    if (!cublas) FAIL("a late launch needs libcublas.so.13 or .12 in LD_LIBRARY_PATH: %s", dlerror());
    CUDA(cuStreamCreate, &product_stream, 1);
    CUBLAS(cublasCreate_v2, &handle);
    CUBLAS(cublasSetStream_v2, handle, product_stream);
    for (int i = 0; i < LENGTH(matrices); i++) {
        uint16_t pattern[PERIOD];
        size_t bytes = sizeof *pattern * SIDE * SIDE;
        // From a half to two, of either sign. Zeros would draw less power and run faster.
        for (int at = 0; at < PERIOD; at++) pattern[at] = 0x3f00 | (noise(at, i) & 0x80ff);
        CUDA(cuMemAlloc_v2, &matrices[i], bytes);
        fill(matrices[i], bytes, pattern, sizeof pattern);
    }
    product_seconds();
}

static void hold_back(long release) {
    for (double start = now(); shared->releases < release; usleep(100)) {
        if (now() - start > PATIENCE_SECONDS) FAIL("rank %d: the products did not end while %s waited", me, s.name);
    }
}

// Seconds for each product. Only rank 0 learns them.
void late_seconds(double *alone, double *beside) {
    static long release;
    int (*query)(void *) = symbol(driver, "cuStreamQuery");
    double times[2][WARM_ROUNDS + ROUNDS] = {0};
    // A first call may wait for its peers on the host, to open links.
    batch(2, NULL);
    for (int round = 0; round < WARM_ROUNDS + ROUNDS; round++) {
        clear(next_slot);
        CUDA(cuStreamSynchronize, stream);
        barrier();
        release++;
        if (me == 0) {
            times[0][round] = product_seconds();
            call();
            times[1][round] = product_seconds();
            if (query(stream) != NOT_READY) FAIL("%s did not wait for its peers", s.name);
            shared->releases = release;
        } else {
            hold_back(release);
            call();
        }
        CUDA(cuStreamSynchronize, stream);
        // The clock drifts under load, so the products are timed alone both before and after.
        if (me == 0) times[0][round] = (times[0][round] + product_seconds()) / 2;
        barrier();
    }
    check(next_slot - 1);
    *alone = median(times[0] + WARM_ROUNDS, ROUNDS), *beside = median(times[1] + WARM_ROUNDS, ROUNDS);
}

// The same beside calls that follow each other until the products have ended.
void busy_seconds(double *alone, double *beside) {
    int (*query)(void *) = symbol(driver, "cuStreamQuery");
    double times[2][WARM_ROUNDS + ROUNDS] = {0};
    batch(2, NULL);
    int calls = 1 + largest(me == 0 ? PRODUCTS * product_seconds() : 0) / batch(4, NULL);
    for (int round = 0; round < WARM_ROUNDS + ROUNDS;) {
        clear(next_slot + calls - 1);
        if (me == 0) times[0][round] = product_seconds();
        CUDA(cuStreamSynchronize, stream);
        barrier();
        for (int i = 0; i < calls; i++) call();
        if (me == 0) times[1][round] = product_seconds();
        int has_run_out = largest(me == 0 && query(stream) != NOT_READY);
        CUDA(cuStreamSynchronize, stream);
        barrier();
        if (me == 0) times[0][round] = (times[0][round] + product_seconds()) / 2;
        if (!has_run_out) round++;
        else if ((calls *= 2) > MAX_QUEUED_CALLS) FAIL("%s ends before the products do: raise -e", s.name);
    }
    check(next_slot - 1);
    *alone = median(times[0] + WARM_ROUNDS, ROUNDS), *beside = median(times[1] + WARM_ROUNDS, ROUNDS);
}
