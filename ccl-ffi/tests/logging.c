/* NCCL's version, logging, files and profiling hooks. */

#include "harness.h"

#include <libgen.h>

TEST_ON(HOST_ONLY, the_library_and_the_header_have_one_version, 1) {
    int version;
    OK(pncclGetVersion(&version));
    EQUAL(version, NCCL_VERSION_CODE);
    EQUAL(version, NCCL_VERSION(2, 32, 3));
    EQUAL(NCCL_VERSION(2, 8, 4), 2804);
    CONTAINS(cclGetVersion(), ".");
    CONTAINS(ncclGetErrorString(ncclInvalidUsage), "invalid usage");
    CONTAINS(ncclGetErrorString(-1), "unknown");
}

TEST(a_healthy_job_prints_nothing, 2) {
    unsetenv("NCCL_DEBUG");
    capture_output();
    ncclComm_t comm = join();
    EQUAL(ncclCommCount(comm, NULL), ncclInvalidArgument);
    check_works(comm, rank, ranks);
    OK(ncclCommDestroy(comm));
    EQUAL(strlen(captured()), 0);
}

TEST_ON(HOST_ONLY, a_late_rank_is_named_even_when_only_the_version_is_asked_for, 2) {
    setenv("NCCL_DEBUG", "VERSION", true);
    setenv("CCL_LATE_WARNING", "0.1", true);
    capture_output();
    ncclComm_t comm = join();
    CONTAINS(captured(), "NCCL version 2.32.3+ccl");
    if (rank == 1) {
        while (!strstr(read_file(temporary("output.0")), "rank 1")) usleep(10000);
    }
    check_works(comm, rank, ranks);
}

TEST(info_shows_ccl_the_paths_and_ignored_variables, 3) {
    setenv("NCCL_DEBUG", " info ", true);
    setenv("NCCL_HOSTID", rank == 2 ? "far" : "near", true);
    setenv("NCCL_NVLS_ENABLE", "whatever", true);
    capture_output();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "trainer";
    ncclComm_t comm;
    OK(ncclCommInitRankConfig(&comm, ranks, new_id(), rank, &config));
    CONTAINS(captured(), "NCCL INFO this is ccl");
    CONTAINS(captured(), "\"trainer\"");
    CONTAINS(captured(), "NCCL_NVLS_ENABLE means nothing");
    if (rank == 0) CONTAINS(captured(), on_gpu ? "-> rank 1 via p2p" : "-> rank 1 via shm");
    CONTAINS(captured(), rank == 2 ? "-> ranks 0 to 1 via tcp" : "-> rank 2 via tcp");
}

TEST_ON(HOST_ONLY, a_config_file_can_send_the_log_to_a_file, 1) {
    FILE* file = fopen(temporary("nccl.conf"), "w");
    fprintf(file, "# comment\r\nNCCL_DEBUG=WARN\r\nNCCL_DEBUG_FILE=%s\r\n", temporary("log.%p"));
    fclose(file);
    setenv("NCCL_CONF_FILE", temporary("nccl.conf"), true);
    capture_output();
    EQUAL(ncclGetVersion(NULL), ncclInvalidArgument);
    unsetenv("NCCL_DEBUG");
    ncclResetDebugInit();
    EQUAL(ncclGroupEnd(), ncclInvalidUsage);

    char name[32];
    snprintf(name, sizeof name, "log.%d", getpid());
    const char* log = read_file(temporary(name));
    CONTAINS(log, "NCCL WARN ncclGroupEnd: no group is open");
    CHECK(!strstr(log, "ncclGetVersion"));
    EQUAL(strlen(captured()), 0);
}

TEST_ON(HOST_ONLY, each_call_is_an_nvtx_range, 1) {
    char* profiler;
    CHECK(asprintf(&profiler, "%s/profiler.so", dirname(realpath("/proc/self/exe", NULL))) > 0);
    setenv("NVTX_INJECTION64_PATH", profiler, true);
    capture_output();
    check_works(join(), 0, 1);
    CONTAINS(captured(), "(ncclGetUniqueId)(ncclCommInitRank)");
    CONTAINS(captured(), "(ncclAllReduce)");
}
