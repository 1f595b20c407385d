/* Starts each test's processes, and counts the results. Arguments choose tests by part of a name. */

#include "harness.h"

#include <ftw.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

/* Long enough for a loaded machine: only a hang should reach it. */
enum { DEADLINE_SECONDS = 120, MAX_TESTS = 128, MAX_RANKS = 8 };

static struct test {
    const char* name;
    void (*body)(void);
    int ranks, where;
} tests[MAX_TESTS];
static int test_count;

static struct {
    atomic_int barriers[MAX_RANKS];
    atomic_bool is_dead[MAX_RANKS];
    ncclUniqueId id;
}* shared;

static char folder[256];
static int original_stderr = STDERR_FILENO;
int rank, ranks;
bool on_gpu;

void add_test(const char* name, void (*body)(void), int size, int where) {
    CHECK(test_count < MAX_TESTS && size <= MAX_RANKS);
    tests[test_count++] = (struct test){name, body, size, where};
}

void fail(const char* file, int line, const char* format, ...) {
    char text[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(original_stderr, "%s:%d: rank %d: %s\n  last error: %s\n", file, line, rank, text,
            ncclGetLastError(NULL));
    _exit(1);
}

void check_equal(const char* file, int line, const char* what, double got, double wanted) {
    if (got != wanted) fail(file, line, "%s is %g, not %g", what, got, wanted);
}

void check_contains(const char* file, int line, const char* text, const char* part) {
    if (!strstr(text, part)) fail(file, line, "\"%s\" is not in: %s", part, text);
}

void process_barrier(void) {
    int barrier = ++shared->barriers[rank];
    for (int peer = 0; peer < ranks; peer++) {
        while (shared->barriers[peer] < barrier && !shared->is_dead[peer]) usleep(200);
    }
}

ncclUniqueId share(ncclUniqueId id, int maker) {
    if (rank == maker) shared->id = id;
    process_barrier();
    id = shared->id;
    process_barrier();
    return id;
}

void die(void) {
    shared->is_dead[rank] = true;
    raise(SIGKILL);
    abort();
}

const char* temporary(const char* name) {
    char* path;
    CHECK(asprintf(&path, "%s/%s", folder, name) > 0);
    return path;
}

const char* read_file(const char* path) {
    FILE* file = fopen(path, "r");
    CHECK(file);
    char* text = NULL;
    size_t room = 0;
    bool is_empty = getdelim(&text, &room, '\0', file) < 0;
    fclose(file);
    return is_empty ? "" : text;
}

static const char* capture_path(void) {
    char name[32];
    snprintf(name, sizeof name, "output.%d", rank);
    return temporary(name);
}

void capture_output(void) {
    original_stderr = dup(STDERR_FILENO);
    CHECK(freopen(capture_path(), "w", stdout) && dup2(STDOUT_FILENO, STDERR_FILENO) >= 0);
}

const char* captured(void) { return read_file(capture_path()); }

static int remove_entry(const char* path, const struct stat*, int, struct FTW*) {
    return remove(path);
}

static pid_t start_rank(const struct test* test, int number) {
    pid_t process = fork();
    CHECK(process >= 0);
    if (process > 0) return process;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(DEADLINE_SECONDS);
    rank = number;
    test->body();
    process_barrier();
    exit(0);
}

static bool passes(const struct test* test) {
    const char* base = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/ccl-test-XXXXXX", base ? base : "/tmp");
    CHECK(mkdtemp(folder));
    memset(shared, 0, sizeof *shared);
    ranks = test->ranks;
    pid_t processes[MAX_RANKS];
    for (int number = 0; number < ranks; number++) processes[number] = start_rank(test, number);

    bool passed = true;
    for (int left = ranks; left > 0; left--) {
        int status, number = 0;
        pid_t ended = wait(&status);
        while (processes[number] != ended) number++;
        processes[number] = 0;
        if (status == 0 || shared->is_dead[number] || !passed) continue;
        if (WIFSIGNALED(status)) printf("rank %d: %s\n", number, strsignal(WTERMSIG(status)));
        passed = false;
        for (int other = 0; other < ranks; other++) {
            if (processes[other]) kill(processes[other], SIGKILL);
        }
    }
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return passed;
}

int main(int count, char** words) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char* device = getenv("CCL_DEVICE");
    on_gpu = !device || strcmp(device, "cpu") != 0;
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    /* Many tests fail a communicator on purpose. */
    setenv("NCCL_DEBUG", "NONE", false);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);

    int passed = 0, failed = 0;
    for (const struct test* test = tests; test < tests + test_count; test++) {
        bool is_chosen = count == 1;
        for (int word = 1; word < count; word++) is_chosen |= !!strstr(test->name, words[word]);
        if (!is_chosen || test->where == (on_gpu ? HOST_ONLY : GPU_ONLY)) continue;
        bool ok = passes(test);
        printf("test %s ... %s\n", test->name, ok ? "ok" : "FAILED");
        ++*(ok ? &passed : &failed);
    }
    printf("test result: %s. %d passed; %d failed\n", failed ? "FAILED" : "ok", passed, failed);
    return failed > 0;
}
