// Times one call on the GPU's clock, at once or after another kernel has run for a while.
#include "timer.h"

#define DELAY_NS 50000000
// Long enough to enqueue a few calls.
#define ENQUEUE_NS 1000000

// Spins for some nanoseconds, writes `number` to `delays[me]`, and waits until every rank has done
// so. Thread i watches rank i. So the kernels of all ranks end within a read of host memory.
static const char DELAY_PTX[] =
    ".version 6.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry delay(.param .u64 nanoseconds, .param .u64 delays, .param .u32 me, .param .u32 number) {\n"
    "  .reg .u64 %end, %time, %at;\n"
    "  .reg .u32 %me, %number, %rank, %seen;\n"
    "  .reg .pred %p;\n"
    "  ld.param.u64 %end, [nanoseconds];\n"
    "  ld.param.u64 %at, [delays];\n"
    "  ld.param.u32 %me, [me];\n"
    "  ld.param.u32 %number, [number];\n"
    "  mov.u32 %rank, %tid.x;\n"
    "  mad.wide.u32 %at, %rank, 4, %at;\n"
    "  mov.u64 %time, %globaltimer;\n"
    "  add.u64 %end, %end, %time;\n"
    "SPIN:\n"
    "  mov.u64 %time, %globaltimer;\n"
    "  setp.lt.u64 %p, %time, %end;\n"
    "  @%p bra SPIN;\n"
    "  setp.eq.u32 %p, %rank, %me;\n"
    "  @%p st.volatile.global.u32 [%at], %number;\n"
    "  bar.sync 0;\n"
    "WATCH:\n"
    "  ld.volatile.global.u32 %seen, [%at];\n"
    "  setp.lt.u32 %p, %seen, %number;\n"
    "  @%p bra WATCH;\n"
    "  ret;\n"
    "}\n";
static void *delay_kernel, *delays_on_device, *started, *ended;

// Loading waits for running kernels, so this comes before the communicator is made.
void prepare_delays(void) {
    void *module;
    CUDA(cuModuleLoadData, &module, DELAY_PTX);
    CUDA(cuModuleGetFunction, &delay_kernel, module, "delay");
    CUDA(cuMemHostRegister_v2, shared, ROUND_UP(sizeof *shared, getpagesize()), 3);
    CUDA(cuMemHostGetDevicePointer_v2, &delays_on_device, shared->delays, 0);
    CUDA(cuEventCreate, &started, 0);
    CUDA(cuEventCreate, &ended, 0);
}

static void delay(uint64_t nanoseconds) {
    static uint32_t launches;
    launches++;
    void *parameters[] = {&nanoseconds, &delays_on_device, &me, &launches};
    CUDA(cuLaunchKernel, delay_kernel, 1, 1, 1, ranks, 1, 1, 0, stream, parameters, NULL);
}

// The GPU's time for one call, on the slowest rank. All is enqueued before the GPU comes to it:
// two calls that leave the library warm, the delay, and the call that counts.
double single_seconds(void) {
    double times[BATCHES];
    batch(2, NULL);
    for (int i = 0; i < BATCHES; i++) {
        float milliseconds;
        clear(next_slot + 2);
        barrier();
        delay(ENQUEUE_NS);
        call();
        call();
        delay(s.launch == DELAYED ? DELAY_NS : 0);
        CUDA(cuEventRecord, started, stream);
        call();
        CUDA(cuEventRecord, ended, stream);
        CUDA(cuStreamSynchronize, stream);
        CUDA(cuEventElapsedTime, &milliseconds, started, ended);
        times[i] = largest(milliseconds * 1e-3);
    }
    check(next_slot - 1);
    return median(times, BATCHES);
}
