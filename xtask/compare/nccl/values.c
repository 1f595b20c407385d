// Chooses inputs whose reduction is the same in any order, even if every hop rounds to the type.
#include "timer.h"

char tables[MAX_RANKS + 1][2 * PERIOD * sizeof(double)];

// Salts below these are ranks.
enum { SCALE_SALT = MAX_RANKS, TURN_SALT, FACTOR_SALT, SALTS };

uint32_t noise(uint32_t position, uint32_t salt) {
    uint32_t mixed = (position * SALTS + salt + 1) * 2654435761u;
    return (mixed ^ mixed >> 15) * 2654435761u >> 8;
}

static int is_float(void) { return TYPES[s.type].exponent_bits > 0; }

// A library may multiply by the rounded reciprocal of the rank count.
static int is_rounded(void) { return s.op == OP_AVG && is_float() && ranks & (ranks - 1); }

// The bits of a value that is not negative. A float must be zero or normal, and an integer is cut.
uint64_t encode(double value) {
    if (!is_float() || value == 0) return value;
    int fraction_bits = TYPES[s.type].precision - 1, bias = (1 << (TYPES[s.type].exponent_bits - 1)) - 1;
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits - ((uint64_t)(1023 - bias) << 52)) >> (52 - fraction_bits);
}

// Whole numbers whose sum the type holds, and so every partial sum. Where it is too narrow for a
// term from each rank, the ranks take turns to give zero. Where an average is rounded they are
// multiples of the rank count, so that it matters little when a library divides.
static void choose_terms(uint32_t position, double *values) {
    int is_added = reduces(&s) && s.op != OP_MAX && s.op != OP_MIN;
    int unit = is_rounded() ? ranks : 1, most = (1 << MIN(TYPES[s.type].precision, 8)) / unit;
    if (s.op == OP_PREMUL && !is_float()) most /= PREMUL_SCALAR;
    if (!most) FAIL("%s is too narrow to check an average of %d ranks", TYPES[s.type].name, ranks);
    int givers = is_added ? MIN(ranks, most) : ranks, choices = is_added ? most / givers : most;
    // A power of two costs no precision, and tells positions apart where there are few choices.
    if (is_float()) unit <<= noise(position, SCALE_SALT) % 4;
    for (int rank = 0; rank < ranks; rank++) {
        int gives = (int)((noise(position, TURN_SALT) + rank) % ranks) < givers;
        values[rank] = gives ? unit * (1 + noise(position, rank) % choices) : 0;
    }
}

// Ones, apart from a factor of three bits and a power of two. Every type holds their product.
static void choose_factors(uint32_t position, double *values) {
    int turn = noise(position, TURN_SALT) % ranks;
    for (int rank = 0; rank < ranks; rank++) values[rank] = 1;
    values[turn] = 2 + noise(position, FACTOR_SALT) % 6;
    values[(turn + 1) % ranks] = 2 << noise(position, SCALE_SALT) % 3;
}

static double reduce(const double *values) {
    double result = values[0];
    for (int rank = 1; rank < ranks; rank++) {
        if (s.op == OP_PROD) result *= values[rank];
        else if (s.op == OP_MAX) result = MAX(result, values[rank]);
        else if (s.op == OP_MIN) result = MIN(result, values[rank]);
        else result += values[rank];
    }
    return s.op == OP_AVG ? result / ranks : s.op == OP_PREMUL ? result * PREMUL_SCALAR : result;
}

void fill_tables(void) {
    size_t bytes = TYPES[s.type].bytes;
    for (uint32_t position = 0; position < PERIOD; position++) {
        double values[MAX_RANKS + 1];
        (s.op == OP_PROD ? choose_factors : choose_terms)(position, values);
        values[ranks] = reduce(values);
        for (int rank = 0; rank <= ranks; rank++) {
            uint64_t bits = encode(values[rank]);
            memcpy(tables[rank] + position * bytes, &bits, bytes);
            memcpy(tables[rank] + (PERIOD + position) * bytes, &bits, bytes);
        }
    }
}

// A rounded average may be off by one in the last place for every eight ranks. All else is exact.
int matches(const char *found, const char *wanted, size_t bytes) {
    if (!memcmp(found, wanted, bytes)) return 1;
    if (!is_rounded()) return 0;
    size_t element_bytes = TYPES[s.type].bytes;
    for (size_t at = 0; at < bytes; at += element_bytes) {
        uint64_t a = 0, b = 0;
        memcpy(&a, found + at, element_bytes);
        memcpy(&b, wanted + at, element_bytes);
        if (MAX(a, b) - MIN(a, b) > (uint64_t)(ranks + 7) / 8) return 0;
    }
    return 1;
}
