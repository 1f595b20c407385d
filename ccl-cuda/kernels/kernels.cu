// All kernels, as one module. src/kernels.rs lists the same names.

#include "flagged.cuh"
#include "interpreter.cuh"
#include "messages.cuh"
#include "staged.cuh"
