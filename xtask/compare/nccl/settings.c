// Sets the variables that both libraries read.
#include "timer.h"

#define MAX_WIRE_PORTS 16

void set_default(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 0);
}

// Ranks that share a GPU need these, and get equal shares of it whatever the library.
static void share_gpu(int device, int sharers) {
    // Over TCP, more blocks make NCCL slower, and ccl uses no more.
    int multiprocessors, blocks = wire ? (ranks <= 4 ? 16 : 8) : hosts > 1 ? 4 : 64;
    int wire_blocks = !wire ? 0 : hosts == ranks ? 4 : 8;
    CUDA(cuDeviceGetAttribute, &multiprocessors, 16, device);
    while (blocks > 1 && (blocks + wire_blocks) * sharers > multiprocessors) {
        if (wire_blocks >= blocks) wire_blocks /= 2;
        else blocks /= 2;
    }
    set_default("NCCL_MULTI_RANK_GPU_ENABLE", 1);
    set_default("NCCL_NVLS_ENABLE", 0);
    set_default("NCCL_CGA_CLUSTER_SIZE", 0);
    if (chosen_blocks == DEFAULT_BLOCKS) return;
    set_default("NCCL_MIN_CTAS", hosts > 1 && !wire ? 1 : blocks);
    set_default("NCCL_MAX_CTAS", blocks);
    if (!wire) return;
    set_default("WIRE_BLOCKS", wire_blocks);
    int total = (atoi(getenv("NCCL_MAX_CTAS")) + atoi(getenv("WIRE_BLOCKS"))) * sharers;
    if (me == 0 && total > multiprocessors) {
        fprintf(stderr, "%d blocks on %d multiprocessors may hang: lower NCCL_MAX_CTAS or WIRE_BLOCKS\n", total, multiprocessors);
    }
}

static void join_host(void) {
    int host = 0;
    for (int before = host_sizes[0]; before <= me; before += host_sizes[host]) host++;
    char text[16];
    snprintf(text, sizeof text, "host%d", host);
    if (hosts > 1) setenv("NCCL_HOSTID", text, 1);
    if (!wire) return;
    if (host_sizes[host] > MAX_WIRE_PORTS) FAIL("a host on the wire has at most %d ranks", MAX_WIRE_PORTS);
    snprintf(text, sizeof text, "%d", host_sizes[host]);
    setenv("WIRE_NICS", text, 1);
    setenv("NCCL_NET_PLUGIN", wire, 1);
    setenv("NCCL_NET", "wire", 1);
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    setenv("NCCL_NET_GDR_READ", "1", 1);
}

void set_environment(int devices) {
    if (chosen_blocks != SHARE_OF_BLOCKS) {
        unsetenv("NCCL_MIN_CTAS");
        unsetenv("NCCL_MAX_CTAS");
    }
    if (chosen_blocks > 0) {
        set_default("NCCL_MIN_CTAS", chosen_blocks);
        set_default("NCCL_MAX_CTAS", chosen_blocks);
    }
    if (ranks > devices) share_gpu(me % devices, (ranks + devices - 1) / devices);
    join_host();
    set_default("NCCL_IB_DISABLE", 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
}
