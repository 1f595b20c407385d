/* NCCL's logger is variadic, and stable Rust cannot define such a function. */
#include <stdarg.h>
#include <stdio.h>

static void (*sink)(int level, const char *line);

void ccl_net_nccl_set_sink(void (*new_sink)(int level, const char *line)) { sink = new_sink; }

void ccl_net_nccl_log(int level, unsigned long subsystems, const char *file, int line,
                      const char *format, ...) {
    (void)subsystems, (void)file, (void)line;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    sink(level, text);
}
