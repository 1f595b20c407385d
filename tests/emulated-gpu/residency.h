// Makes a launch wait until its GPU has a multiprocessor for each block.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <atomic>

#include "machine.h"

namespace emulated {

// Processes share a GPU through the file that EMULATED_RESIDENCY names, where each multiprocessor
// is the lock of one byte. Without it, there is room for anything.
class Resident {
  int file = open(text_of("EMULATED_RESIDENCY").c_str(), O_RDWR | O_CLOEXEC);
  unsigned blocks;

  bool lock(int command, short type, off_t start, off_t bytes) const {
    struct flock range = {type, SEEK_SET, start, bytes};
    return fcntl(file, command, &range) == 0;
  }

 public:
  static inline std::atomic<unsigned> blocks_of_process;

  Resident(Gpu gpu, unsigned blocks) : blocks(blocks) {
    const off_t count = multiprocessors(), turn = (gpu.host * MAX_DEVICES + gpu.number) * (count + 1);
    while (file >= 0) {
      // One launch looks at a time, so that two never fail by holding a part each.
      lock(F_OFD_SETLKW, F_WRLCK, turn, 1);
      unsigned held = 0;
      for (off_t at = 1; at <= count && held < blocks; at++) held += lock(F_OFD_SETLK, F_WRLCK, turn + at, 1);
      lock(F_OFD_SETLK, F_UNLCK, turn, held == blocks ? 1 : count + 1);
      if (held == blocks) break;
      usleep(2000);
    }
    blocks_of_process += blocks;
  }

  ~Resident() {
    blocks_of_process -= blocks;
    if (file >= 0) close(file);
  }
};

}  // namespace emulated
