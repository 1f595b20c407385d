// Reads and names a series.
#include "timer.h"

#define MAX_MEMBERS 1024

static const char *COLLECTIVES[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "alltoall", "sendrecv", "put"};
static const char *MEMORIES[] = {"plain", "shareable", "window"};
static const char *LAUNCHES[] = {"eager", "graph", "single", "delayed", "late", "busy"};
static const char *OPS[] = {"sum", "prod", "max", "min", "avg", "premul"};
static const char *ALIGNMENTS[] = {"aligned", "offset", "skewed"};
static const char *GROUPS[] = {"group", "mixed"};
const element_type TYPES[] = {
    {"i8", 1, 0, 6},   {"u8", 1, 0, 7},   {"i32", 4, 0, 30},  {"u32", 4, 0, 31}, {"i64", 8, 0, 62}, {"u64", 8, 0, 63},
    {"f16", 2, 5, 11}, {"f32", 4, 8, 24}, {"f64", 8, 11, 53}, {"bf16", 2, 8, 8}, {"e4m3", 1, 4, 4}, {"e5m2", 1, 5, 3},
};

series s;

int reduces(const series *of) { return of->is_mixed || of->collective == ALL_REDUCE || of->collective == REDUCE_SCATTER; }

size_t last_size_of(const series *of) { return of->members > 1 ? MIN(last_size, MAX_GROUP_SIZE) : last_size; }

static int find(const char *word, const char **names, int count) {
    for (int i = 0; word && i < count; i++) {
        if (!strcasecmp(word, names[i])) return i;
    }
    return -1;
}

static int choice(char **text, const char **names, int count) {
    int found = find(strsep(text, "/"), names, count);
    if (found < 0) FAIL("%s", USAGE);
    return found;
}

static int parse_group(const char *word, series *parsed) {
    for (int i = 0; i < LENGTH(GROUPS); i++) {
        if (strncasecmp(word, GROUPS[i], strlen(GROUPS[i]))) continue;
        parsed->members = number(word + strlen(GROUPS[i]), 2, MAX_MEMBERS), parsed->is_mixed = i;
        return 1;
    }
    return 0;
}

static void parse_options(char *text, series *parsed) {
    int ops = 0, alignments = 0, groups = 0;
    for (const char *word; (word = strsep(&text, "/"));) {
        int op = find(word, OPS, LENGTH(OPS)), alignment = find(word, ALIGNMENTS, LENGTH(ALIGNMENTS));
        if (op >= 0) parsed->op = op, ops++;
        else if (alignment >= 0) parsed->alignment = alignment, alignments++;
        else if (parse_group(word, parsed)) groups++;
        else FAIL("%s", USAGE);
    }
    if (ops > 1 || alignments > 1 || groups > 1) FAIL("a series has at most one operator, one alignment and one group");
}

// The optional words have one order here, so that equal series have equal names.
static void name(series *of) {
    char *end = of->name;
    end += sprintf(end, "%s/%s/%s/%s", COLLECTIVES[of->collective], TYPES[of->type].name, MEMORIES[of->memory], LAUNCHES[of->launch]);
    if (of->op != OP_SUM) end += sprintf(end, "/%s", OPS[of->op]);
    if (of->alignment != ALIGNED) end += sprintf(end, "/%s", ALIGNMENTS[of->alignment]);
    if (of->members > 1) sprintf(end, "/%s%d", GROUPS[of->is_mixed], of->members);
}

series parse_series(const char *argument) {
    char *text = strdupa(argument);
    const char *types[LENGTH(TYPES)];
    for (int i = 0; i < LENGTH(TYPES); i++) types[i] = TYPES[i].name;
    series parsed = {.op = OP_SUM, .alignment = ALIGNED, .members = 1};
    parsed.collective = choice(&text, COLLECTIVES, LENGTH(COLLECTIVES));
    parsed.type = choice(&text, types, LENGTH(types));
    parsed.memory = choice(&text, MEMORIES, LENGTH(MEMORIES));
    parsed.launch = choice(&text, LAUNCHES, LENGTH(LAUNCHES));
    parse_options(text, &parsed);
    name(&parsed);
    const char *collective = COLLECTIVES[parsed.collective];
    if (parsed.op != OP_SUM && !reduces(&parsed)) FAIL("%s has no operator", collective);
    if (parsed.is_mixed && parsed.collective >= MIXED_COLLECTIVES) FAIL("a mixed group has no %s", collective);
    if (parsed.collective == PUT && (parsed.memory != WINDOW || parsed.members > 1)) FAIL("a put needs a window, and no group");
    if (parsed.members > 1 && parsed.launch > GRAPH) FAIL("the launch of a group is eager or graph");
    if (parsed.members > 1 && first_size > MAX_GROUP_SIZE) FAIL("a group's sizes stop at %zu bytes: lower -b", MAX_GROUP_SIZE);
    return parsed;
}
