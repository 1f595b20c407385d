// Times MPI's collectives on floats in heap memory, by the method of `ccl bench`.
// Usage: mpi_timer COLLECTIVE BYTES...     Prints a line "time BYTES MICROSECONDS" for each size.
// BYTES is the size of the longer buffer, and must divide into whole blocks.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BATCH_SECONDS 0.008
#define SLOW_CALL_SECONDS 0.05
#define BATCHES 7
#define BATCHES_OF_SLOW_CALLS 3
#define PAGE_BYTES 4096
#define PERIOD 509
#define WORLD MPI_COMM_WORLD

static int me, world_size;
static float *input, *output;

static int previous(void) { return (me + world_size - 1) % world_size; }

// Whole numbers, whose sum over 200 ranks a float still holds exactly.
static float value(int rank, size_t index) { return (float)(1 + index % PERIOD + PERIOD * rank); }

static float total(size_t index) {
    float sum = 0;
    for (int rank = 0; rank < world_size; rank++) sum += value(rank, index);
    return sum;
}

// Each collective is a call on blocks of n elements, and what element i of the output must be.
static void all_reduce(int n) { MPI_Allreduce(input, output, n, MPI_FLOAT, MPI_SUM, WORLD); }
static float all_reduced(size_t i, size_t n) { return (void)n, total(i); }

static void all_gather(int n) { MPI_Allgather(input, n, MPI_FLOAT, output, n, MPI_FLOAT, WORLD); }
static float gathered(size_t i, size_t n) { return value(i / n, i % n); }

static void reduce_scatter(int n) {
    MPI_Reduce_scatter_block(input, output, n, MPI_FLOAT, MPI_SUM, WORLD);
}
static float scattered(size_t i, size_t n) { return total(me * n + i); }

static void broadcast(int n) { MPI_Bcast(me == 0 ? input : output, n, MPI_FLOAT, 0, WORLD); }
static float from_root(size_t i, size_t n) { return (void)n, me == 0 ? -1 : value(0, i); }

static void alltoall(int n) { MPI_Alltoall(input, n, MPI_FLOAT, output, n, MPI_FLOAT, WORLD); }
static float transposed(size_t i, size_t n) { return value(i / n, me * n + i % n); }

static void sendrecv(int n) {
    MPI_Sendrecv(input, n, MPI_FLOAT, (me + 1) % world_size, 0, output, n, MPI_FLOAT, previous(), 0,
                 WORLD, MPI_STATUS_IGNORE);
}
static float shifted(size_t i, size_t n) { return (void)n, value(previous(), i); }

static const struct collective {
    const char *name;
    void (*call)(int n);
    float (*expected)(size_t i, size_t n);
    int input_per_rank, output_per_rank;
} collectives[] = {
    {"all_reduce", all_reduce, all_reduced, 0, 0},
    {"all_gather", all_gather, gathered, 0, 1},
    {"reduce_scatter", reduce_scatter, scattered, 1, 0},
    {"broadcast", broadcast, from_root, 0, 0},
    {"alltoall", alltoall, transposed, 1, 1},
    {"sendrecv", sendrecv, shifted, 0, 0},
};

static void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "mpi_timer: rank %d: %s\n", me, complaint);
    MPI_Abort(WORLD, 1);
}

// Seconds for each call, on the slowest rank.
static double time_batch(const struct collective *collective, int n, long calls) {
    MPI_Barrier(WORLD);
    double seconds = -MPI_Wtime();
    for (long left = calls; left > 0; left--) collective->call(n);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds / calls;
}

static double median_time(const struct collective *collective, int n) {
    collective->call(n);
    long calls = 1;
    double times[BATCHES];
    while ((times[0] = time_batch(collective, n, calls)) * calls < BATCH_SECONDS) calls *= 2;
    int batches = times[0] < SLOW_CALL_SECONDS ? BATCHES : BATCHES_OF_SLOW_CALLS;
    for (int done = 1; done < batches; done++) {
        double time = time_batch(collective, n, calls);
        int place = done;
        for (; place > 0 && times[place - 1] > time; place--) times[place] = times[place - 1];
        times[place] = time;
    }
    return times[batches / 2];
}

static void report(const struct collective *collective, size_t bytes) {
    int has_blocks = collective->input_per_rank || collective->output_per_rank;
    size_t n = bytes / sizeof(float) / (has_blocks ? world_size : 1);
    require(n > 0 && n == (size_t)(int)n, "a block must have 1 to INT_MAX elements");
    size_t outputs = collective->output_per_rank ? n * world_size : n;
    for (size_t i = 0; i < outputs; i++) output[i] = -1;
    double seconds = median_time(collective, (int)n);
    for (size_t i = 0; i < outputs; i++)
        require(output[i] == collective->expected(i, n), "a result is wrong");
    if (me == 0) printf("time %zu %.4f\n", bytes, seconds * 1e6);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &me);
    MPI_Comm_size(WORLD, &world_size);
    const struct collective *chosen = NULL;
    for (size_t i = 0; argc > 2 && i < sizeof collectives / sizeof *collectives; i++)
        if (strcmp(argv[1], collectives[i].name) == 0) chosen = &collectives[i];
    require(chosen != NULL, "usage: mpi_timer COLLECTIVE BYTES...");

    size_t capacity = 0;
    for (int i = 2; i < argc; i++)
        while (capacity < strtoull(argv[i], NULL, 10)) capacity += PAGE_BYTES;
    input = aligned_alloc(PAGE_BYTES, capacity);
    output = aligned_alloc(PAGE_BYTES, capacity);
    require(input && output, "out of memory");
    for (size_t i = 0; i < capacity / sizeof(float); i++) input[i] = value(me, i);

    for (int i = 2; i < argc; i++) report(chosen, strtoull(argv[i], NULL, 10));
    return MPI_Finalize();
}
