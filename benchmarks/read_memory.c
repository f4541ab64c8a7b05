// Reads a buffer as fast as it can, for read_memory.py. Several threads call it at once.
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64)));

// Lines that a thread takes at a time. Not a power of two, or its streams would share cache sets.
enum { PIECE = 8 * 8191 };
const size_t piece_bytes = PIECE * sizeof(Line);

static inline __attribute__((always_inline)) uint64_t sum_piece(const Line* piece, int streams,
                                                                size_t ahead) {
  const size_t length = PIECE / streams;
  Line sum = {0};
  for (size_t i = 0; i < length; i++) {
#pragma GCC unroll 8
    for (int stream = 0; stream < streams; stream++) {
      const Line* line = piece + stream * length + i;
      if (ahead) __builtin_prefetch((const void*)((uintptr_t)line + ahead));
      sum += *line;
    }
  }
  return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}

// Sums the pieces that this thread gets from the shared counter `next`, so that a thread which is
// held up delays no other. `streams` is 1, 2, 4 or 8, and `ahead` the bytes to prefetch by, or 0.
uint64_t sum_pieces(const Line* buffer, size_t pieces, size_t* next, int streams, size_t ahead) {
  uint64_t sum = 0;
  for (size_t index; (index = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < pieces;) {
    const Line* piece = buffer + index * PIECE;
    switch (streams) {
      case 1: sum += sum_piece(piece, 1, ahead); break;
      case 2: sum += sum_piece(piece, 2, ahead); break;
      case 4: sum += sum_piece(piece, 4, ahead); break;
      case 8: sum += sum_piece(piece, 8, ahead); break;
    }
  }
  return sum;
}
