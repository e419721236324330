#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* for preadv2 */
#endif
#include "frames.h"

#include <errno.h>
#include <fcntl.h>
#ifdef __linux__
#include <sys/uio.h>
#endif

#include "disk.h"

/* A system call costs about as much as copying this many bytes out of the page cache. */
#define WIDEST_GAP 6144
#define AHEAD 2048
#define LARGE_FRAME (16 << 10)

size_t walk_headers(int descriptor, int64_t file_size, int64_t *offset, int64_t *ends, size_t room, uint8_t *scratch) {
    int64_t at = *offset, held_from = 0, held_to = 0, frame_size = LARGE_FRAME;
    size_t count = 0;
#ifdef POSIX_FADV_RANDOM
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM); /* or the kernel would read ahead through the payloads */
#endif
    while (count < room && file_size - at >= FRAME_OVERHEAD) {
        if (held_to - at < HEADER_SIZE) {
            int64_t got = read_at(descriptor, scratch, frame_size < LARGE_FRAME ? SCRATCH_SIZE : HEADER_SIZE, at);
            if (got < HEADER_SIZE) break;
            held_from = at, held_to = at + got;
        }
        const uint8_t *header = scratch + (at - held_from);
        if (!header_is_intact(header) || load64(header) > (uint64_t)(file_size - at - FRAME_OVERHEAD)) break;
        frame_size = (int64_t)load64(header) + FRAME_OVERHEAD;
        ends[count++] = at += frame_size;
    }
    *offset = at;
    return count;
}

/* Frames that one read serves. Without gaps it goes straight to its place. */
typedef struct {
    size_t first, stop;
    int64_t file, from, to;
    bool has_gaps;
} Run;

static Run run_from(const Gather *gather, size_t first) {
    const Wanted *head = &gather->frames[first];
    Run run = {first, first + 1, head->file, head->offset, head->offset + head->size, false};
    for (; run.stop < gather->count; run.stop++) {
        const Wanted *next = &gather->frames[run.stop];
        int64_t to = next->offset + next->size;
        uintptr_t distance = (uintptr_t)next->target - (uintptr_t)head->target;
        bool has_gaps = run.has_gaps || next->offset != run.to || distance != (uintptr_t)(next->offset - run.from);
        if (next->file != run.file || next->offset < run.from || to < run.to) break;
        if (next->offset - run.to > WIDEST_GAP || (has_gaps && to - run.from > SCRATCH_SIZE)) break;
        run.to = to, run.has_gaps = has_gaps;
    }
    return run;
}

/* One read at a time would leave a disk idle, so the kernel is told of all that are to come. */
static void announce_runs(const Gather *gather, size_t first) {
#ifdef POSIX_FADV_WILLNEED
    while (first < gather->count) {
        int64_t file = gather->frames[first].file;
        int descriptor = open_to_read(gather->paths[file]);
        if (descriptor < 0) return;
        while (first < gather->count && gather->frames[first].file == file) {
            Run run = run_from(gather, first);
            posix_fadvise(descriptor, run.from, run.to - run.from, POSIX_FADV_WILLNEED);
            first = run.stop;
        }
        close_file(descriptor);
    }
#endif
    (void)gather, (void)first;
}

/* As much as the page cache holds. */
static size_t read_cached(int descriptor, uint8_t *out, size_t size, int64_t offset) {
#ifdef RWF_NOWAIT
    ssize_t got = preadv2(descriptor, &(struct iovec){out, size}, 1, offset, RWF_NOWAIT);
    if (got > 0) return (size_t)got;
#endif
    (void)descriptor, (void)out, (void)size, (void)offset;
    return 0;
}

static int read_run(const Gather *gather, int descriptor, Run run, bool *announced) {
    /* On AMD processors the kernel copies three times as slowly to an address just past its source's. */
    uint8_t *out = gather->scratch + (PAGE - (uintptr_t)gather->scratch % PAGE) + run.from % PAGE;
    if (!run.has_gaps) out = gather->frames[run.first].target;
    size_t size = (size_t)(run.to - run.from), done = *announced ? 0 : read_cached(descriptor, out, size, run.from);
    if (done < size && !*announced) announce_runs(gather, run.first), *announced = true;
    while (done < size) {
        int64_t got = read_at(descriptor, out + done, size - done, run.from + (int64_t)done);
        if (got <= 0) return got ? errno : ENDS_EARLY;
        done += (size_t)got;
    }
    for (size_t i = run.first; i < run.stop; i++) {
        const Wanted *wanted = &gather->frames[i];
        const uint8_t *frame = out + (wanted->offset - run.from);
        size_t payload_size = (size_t)wanted->size - FRAME_OVERHEAD;
        if (run.has_gaps) {
            /* The processor does not foresee short copies to several shelves in turn. */
            for (int64_t at = 0; at < wanted->size && at < AHEAD; at += 64) prefetch(wanted->target, AHEAD + at);
            memcpy(wanted->target, frame, (size_t)wanted->size);
        }
        if (UNLIKELY(load64(frame) != payload_size || !header_is_intact(frame))) {
            uint8_t *payload = wanted->target + HEADER_SIZE;
            uint32_t failing = ~masked_crc32c(payload, payload_size);
            memcpy(payload + payload_size, &failing, sizeof failing);
        }
    }
    return 0;
}

int gather_frames(const Gather *gather, int64_t *failed_file) {
    bool announced = false;
    int failure = 0;
    for (size_t first = 0; first < gather->count && !failure;) {
        int64_t file = *failed_file = gather->frames[first].file;
        int descriptor = open_to_read(gather->paths[file]);
        if (descriptor < 0) return errno;
        while (!failure && first < gather->count && gather->frames[first].file == file) {
            Run run = run_from(gather, first);
            failure = read_run(gather, descriptor, run, &announced);
            first = run.stop;
        }
        close_file(descriptor);
    }
    return failure;
}
