// One round of the copy engines. Its copies run side by side, each a part at a time.
#include <cstring>

#include "machine.h"

struct Copy { char* target; const char* source; sim::u64 bytes; };
constexpr int kCopies = 32, kParts = 4;

extern "C" sim::u64 argument_bytes() { return kCopies * sizeof(Copy); }

extern "C" void entry(const void* args) {
  const Copy copy = static_cast<const Copy*>(args)[sim::thread_index()];
  for (int part = 0; part < kParts; ++part) {
    const sim::u64 begin = copy.bytes * part / kParts, end = copy.bytes * (part + 1) / kParts;
    if (begin < end) std::memmove(copy.target + begin, copy.source + begin, end - begin);
    sim::poll();
  }
}
