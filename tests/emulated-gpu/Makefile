# A stand-in libcuda.so.1 that runs ccl's kernels on the CPU. See docs/development.md.

NVCC ?= nvcc
OUT ?= ../../target/emulated-gpu
# The dependency files name their targets, so one folder must have one spelling.
override OUT := $(abspath $(OUT))
KERNELS := ../../ccl-cuda/kernels

TOOLKIT := $(dir $(realpath $(shell command -v $(NVCC))))..
HEADERS := $(dir $(firstword $(wildcard $(TOOLKIT)/include/cuda.h $(TOOLKIT)/targets/*/include/cuda.h)))
# Fortified longjmp refuses to change stacks, and the driver's threads outlive any dlclose.
FLAGS := -std=c++17 -O1 -g1 -fPIC -pthread -MMD -MP -Wall -U_FORTIFY_SOURCE -isystem $(HEADERS)
LINK := -shared -pthread -Wl,-soname,libcuda.so.1,-z,defs,-z,nodelete,-Bsymbolic -ldl

SOURCES := $(notdir $(wildcard $(KERNELS)/*.cu *.cpp))

all: $(OUT)/libcuda.so.1 $(OUT)/libnvidia-ml.so.1 $(OUT)/libemulated-sysfs.so

$(OUT)/libnvidia-ml.so.1: system/nvml.cpp machine.h | $(OUT)
	$(CXX) -std=c++17 -Wall -fPIC -shared $< -o $@

$(OUT)/libemulated-sysfs.so: system/sysfs.cpp machine.h | $(OUT)
	$(CXX) -std=c++17 -Wall -fPIC -shared -U_FORTIFY_SOURCE $< -ldl -o $@

$(OUT)/libcuda.so.1: $(SOURCES:%=$(OUT)/%.o)
	$(CXX) $^ $(LINK) -o $@

$(OUT)/%.cpp.o: %.cpp | $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@

$(OUT)/%.cu.o: $(KERNELS)/%.cu | $(OUT)
	$(CXX) $(FLAGS) -w -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off -include device.h -x c++ -c $< -o $@

$(OUT):
	mkdir -p $@

-include $(wildcard $(OUT)/*.d)
