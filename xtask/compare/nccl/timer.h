// What the parts of the timer share.
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_RANKS 64
#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(value, unit) (((value) + (unit) - 1) / (unit) * (unit))
#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))

// The libraries take only pointers and integers, apart from the id.
#define CALL(from, name, ...)                                                 \
    do {                                                                      \
        static int (*function)();                                             \
        if (!function) function = symbol(from, #name);                        \
        int status = function(__VA_ARGS__);                                   \
        if (status) FAIL("rank %d: %s gave error %d", me, #name, status);     \
    } while (0)
#define CUDA(...) CALL(driver, __VA_ARGS__)
#define NCCL(...) CALL(library, __VA_ARGS__)

// main.c
enum { SHARE_OF_BLOCKS = 0, DEFAULT_BLOCKS = -1 };
extern const char USAGE[], *label;
extern int me, ranks, hosts, host_sizes[MAX_RANKS];
// A count, or one of the two above.
extern int chosen_blocks;
// The path of the wire's plugin, if the ranks are on it.
extern const char *wire;
extern size_t first_size, last_size, factor;
extern void *driver, *library, *comm, *stream;
void *symbol(void *from, const char *name);
size_t number(const char *text, size_t least, size_t most);

// ranks.c
typedef struct { char bytes[128]; } unique_id;
extern struct shared {
    unique_id id;
    atomic_long arrived;
    // How often rank 0 has let its late peers go on.
    atomic_long releases;
    atomic_int wrong_results;
    double values[MAX_RANKS];
    // How many delay kernels of each rank have waited their time out.
    _Alignas(128) uint32_t delays[MAX_RANKS];
} *shared;
void barrier(void);
double largest(double value);

// settings.c
void set_default(const char *name, int value);
void set_environment(int devices);

// series.c
enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALLTOALL, SENDRECV, PUT, COLLECTIVE_COUNT };
enum { PLAIN, SHAREABLE, WINDOW, MEMORY_COUNT };
enum { EAGER, GRAPH, SINGLE, DELAYED, LATE, BUSY };
// All but the last have NCCL's numbers.
enum { OP_SUM, OP_PROD, OP_MAX, OP_MIN, OP_AVG, OP_PREMUL };
enum { ALIGNED, OFFSET, SKEWED };
// A mixed group cycles through this many collectives, from the first.
#define MIXED_COLLECTIVES 4
#define MAX_GROUP_SIZE ((size_t)4 << 20)
typedef struct {
    const char *name;
    int bytes;
    // Zero for integers.
    int exponent_bits;
    // It holds every whole number up to two to this power.
    int precision;
} element_type;
// In the order of NCCL's numbers.
extern const element_type TYPES[];
typedef struct {
    int collective, type, memory, launch, op, alignment;
    // The calls in a group, or 1 without groups.
    int members, is_mixed;
    char name[96];
} series;
// The series being timed.
extern series s;
series parse_series(const char *argument);
int reduces(const series *of);
size_t last_size_of(const series *of);

// values.c
// Inputs repeat after this many elements. It is prime, so misplaced data differs.
#define PERIOD 8191
#define PREMUL_SCALAR 2
// Two periods of each rank's input, and after those, of their reduction.
extern char tables[MAX_RANKS + 1][2 * PERIOD * sizeof(double)];
uint32_t noise(uint32_t position, uint32_t salt);
uint64_t encode(double value);
void fill_tables(void);
int matches(const char *found, const char *wanted, size_t bytes);

// calls.c
extern size_t next_slot;
void reserve_pools(const series *of);
void fill(char *buffer, size_t bytes, const void *pattern, size_t pattern_bytes);
void begin_series(void);
void end_series(void);
size_t choose_size(size_t size);
size_t slot_at(size_t slot);
void call(void);
void clear(size_t slot);
void check(size_t slot);

// batches.c
#define BATCHES 5
double now(void);
double median(double *times, int count);
double batch(int calls, void *graph);
double batched_seconds(size_t bytes);

// single.c
void prepare_delays(void);
double single_seconds(void);

// late.c
void prepare_products(void);
void late_seconds(double *alone, double *beside);
void busy_seconds(double *alone, double *beside);

// sweep.c
void report(const char *name, const char *ending, size_t bytes, double seconds);
void time_series(void);
