// All kernels, as one module. src/kernel/module.rs lists the same names.

#include "group.cuh"
#include "interpreter.cuh"
#include "ll.cuh"
#include "ll_schedule.cuh"
#include "messages.cuh"
#include "one_sided.cuh"
#include "relay.cuh"
#include "simple.cuh"
