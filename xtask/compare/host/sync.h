// Synchronises the ranks through a shared mapping, so that the timed library is not involved.
// Every rank makes the same calls.
#define MAX_RANKS 200

// `path` is an empty file.
void sync_open(const char *path, int rank, int ranks);
// A barrier that returns the largest of the ranks' values.
double sync_max(double value);
// Nanoseconds for a cache line to go from one of two cores to the other.
double sync_core_latency(const int cores[2]);
double seconds_now(void);
void require(int holds, const char *complaint);
