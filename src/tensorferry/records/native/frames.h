/* Frames, and reading them from plain files. A frame is a uint64 length, its checksum, the payload, and its checksum. */
#ifndef FERRY_FRAMES_H
#define FERRY_FRAMES_H

#include "crc32c.h"

enum { HEADER_SIZE = 12, FRAME_OVERHEAD = 16, PAGE = 4096, SCRATCH_SIZE = 256 << 10 };

typedef struct {
    int64_t start; /* of the payload, in the block's data */
    int64_t size;
    int64_t file;
    int64_t number;
    int64_t offset; /* of the frame, in the file's inflated content */
    int64_t step;   /* in its episode, if the record was cut out of one */
} Row;

INLINE bool header_is_intact(const uint8_t *frame) { return masked_crc32c(frame, 8) == load32(frame + 8); }

/* Note where up to `room` frames end, from the one at `*offset` on, reading little but their headers. Stops before
   any that is damaged or does not end within `file_size`. Returns their number, and moves `*offset` past them. */
size_t walk_headers(int descriptor, int64_t file_size, int64_t *offset, int64_t *ends, size_t room, uint8_t *scratch);

/* A frame in a file, and where it goes. */
typedef struct {
    int64_t file, offset, size;
    uint8_t *target;
} Wanted;

typedef struct {
    const Wanted *frames; /* by file and offset */
    size_t count;
    const char *const *paths;
    uint8_t *scratch; /* SCRATCH_SIZE + 2 * PAGE bytes */
} Gather;

enum { ENDS_EARLY = -1 };

/* Read each frame to its target. One whose header is not the one expected gets a checksum that fails.
   Returns 0, or else an errno or ENDS_EARLY, with the file in `*failed_file`. */
int gather_frames(const Gather *gather, int64_t *failed_file);

#endif
