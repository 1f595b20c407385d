/* An NVTX tool that prints each range as "(name)". */

#include <stdio.h>
#include <unistd.h>

enum { CALLBACK_TABLE = 1, CORE_MODULE = 1, RANGE_PUSH = 9, RANGE_POP = 11 };

struct callbacks {
    size_t size;
    int (*get_slots)(int module, void**** slots, unsigned* count);
};

static int push(const char* name) { return dprintf(STDOUT_FILENO, "(%s", name); }

static int pop(void) { return dprintf(STDOUT_FILENO, ")"); }

int InitializeInjectionNvtx2(const struct callbacks* (*get_table)(unsigned)) {
    void*** slots;
    unsigned count;
    if (!get_table(CALLBACK_TABLE)->get_slots(CORE_MODULE, &slots, &count)) return 0;
    *slots[RANGE_PUSH] = push;
    *slots[RANGE_POP] = pop;
    return 1;
}
