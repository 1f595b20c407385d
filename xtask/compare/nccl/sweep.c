// Times a series at each of its sizes, and prints the lines of CSV.
#include "timer.h"

#include <ctype.h>

#define WARMING_BYTES ((size_t)4 << 20)

// The value must not end the field or the line.
static void print_variable(const char *name) {
    const char *value = getenv(name);
    if (!value || !*value) return;
    printf(" %s=", name);
    for (; *value; value++) putchar(isalnum((unsigned char)*value) || strchr("^:", *value) ? *value : '+');
}

// The hosts are a count where they are equal, and otherwise their sizes, as in 3+1+2.
void report(const char *name, const char *ending, size_t bytes, double seconds) {
    if (me != 0) return;
    int are_equal = 1;
    for (int host = 0; host < hosts; host++) are_equal &= host_sizes[host] == host_sizes[0];
    printf("%s,%d,%d", label, ranks, are_equal ? hosts : host_sizes[0]);
    for (int host = 1; !are_equal && host < hosts; host++) printf("+%d", host_sizes[host]);
    printf(",%s%s", name, ending);
    if (chosen_blocks == DEFAULT_BLOCKS) printf(" blocks=default");
    if (chosen_blocks > 0) printf(" blocks=%d", chosen_blocks);
    print_variable("NCCL_ALGO");
    print_variable("NCCL_PROTO");
    print_variable("NCCL_CTA_POLICY");
    printf(",%zu,%.3f%s\n", bytes, seconds * 1e6, wire ? ",wire" : "");
    fflush(stdout);
}

// A size with a wrong result on any rank gets no line, and the run goes on.
static void time_size(size_t size) {
    size_t bytes = choose_size(size);
    if (!bytes) return;
    int wrong_before = shared->wrong_results;
    double seconds, beside = 0;
    if (s.launch == LATE) late_seconds(&seconds, &beside);
    else if (s.launch == BUSY) busy_seconds(&seconds, &beside);
    else seconds = s.launch <= GRAPH ? batched_seconds(bytes) : single_seconds();
    barrier();
    if (shared->wrong_results != wrong_before) return;
    report(s.name, s.launch >= LATE ? "/alone" : "", bytes, seconds);
    if (s.launch >= LATE) report(s.name, "/beside", bytes, beside);
}

void time_series(void) {
    static char is_warm[COLLECTIVE_COUNT][MEMORY_COUNT];
    begin_series();
    // A library may prepare buffers in the background when it first sees them.
    if (!is_warm[s.collective][s.memory] && choose_size(MIN(last_size_of(&s), WARMING_BYTES))) {
        is_warm[s.collective][s.memory] = 1;
        batch(2, NULL);
        usleep(30000);
    }
    for (size_t size = s.launch >= LATE ? last_size : first_size; size <= last_size_of(&s); size *= factor) {
        time_size(size);
        if (s.launch > GRAPH && choose_size(size)) break;
    }
    end_series();
}
