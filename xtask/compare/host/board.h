// What ranks tell each other without the library that is timed, through a file that all map.
// Every rank makes the same calls.
#define MOST_RANKS 200

// `path` is an empty file.
void board_open(const char *path, int rank, int ranks);
// The largest of the ranks' values.
double board_most(double value);
// Nanoseconds for a cache line to go from one of two cores to the other.
double board_distance(const int cores[2]);
double seconds_now(void);
void require(int holds, const char *complaint);
