#include "crc32c.h"

#define POLYNOMIAL 0x82f63b78u

uint32_t (*extend_crc32c)(uint32_t state, const uint8_t *data, size_t size);

static uint32_t times_x(uint32_t crc) { return crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0); }

/* byte_tables[n][b] is the CRC of byte b followed by n zero bytes. */
static uint32_t byte_tables[8][256];

static void fill_byte_tables(void) {
    for (int zeros = 0; zeros < 8; zeros++) {
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t crc = zeros ? byte_tables[zeros - 1][byte] : byte;
            for (int bit = 0; bit < 8; bit++) crc = times_x(crc);
            byte_tables[zeros][byte] = crc;
        }
    }
}

static uint32_t crc32c_portable(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= byte_tables[7 - i][word >> (8 * i) & 0xff];
    }
    for (; size; data++, size--) crc = crc >> 8 ^ byte_tables[0][(crc ^ *data) & 0xff];
    return crc;
}

#if defined(__x86_64__)
#include "x86.h"
#define HARDWARE_NAME "sse4.2"
#define HARDWARE __attribute__((target("sse4.2,crc32")))
#define HAS_HARDWARE() find_instructions().sse42
#define ADD_WORD(crc, word) _mm_crc32_u64(crc, word)
#define ADD_BYTE(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__) || defined(_WIN32))
#define HARDWARE_NAME "armv8"
#ifdef __clang__ /* Older versions hide the names of arm_acle.h, unless the whole build may use the instruction. */
#define HARDWARE __attribute__((target("crc")))
#define ADD_WORD(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#include <arm_acle.h>
#define HARDWARE __attribute__((target("+crc")))
#define ADD_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __crc32cb((uint32_t)(crc), byte)
#endif
#ifdef __linux__
#include <sys/auxv.h>
#define HAS_HARDWARE() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#else
#define HAS_HARDWARE() true /* macOS and Windows run on no processor without it. */
#endif
#endif

#ifdef HARDWARE_NAME
/* The instruction takes three cycles, but a new one can start in each. So three lanes of the input are summed side
   by side, and joined with a table that moves a CRC past one lane of zeros. */
#define LANE_SIZE_COUNT 3
#define PREFETCH_DISTANCE 4096 /* The processor's own prefetcher does not follow lanes this short. */
static const size_t lane_sizes[LANE_SIZE_COUNT] = {672, 224, 56};
static uint32_t lane_tables[LANE_SIZE_COUNT][4][256];

HARDWARE static void fill_lane_tables(void) {
    for (int level = 0; level < LANE_SIZE_COUNT; level++) {
        for (uint32_t entry = 0; entry < 4 * 256; entry++) {
            uint32_t position = entry / 256, byte = entry % 256;
            uint64_t crc = byte << (8 * position);
            for (size_t i = 0; i < lane_sizes[level]; i += 8) crc = ADD_WORD(crc, 0);
            lane_tables[level][position][byte] = (uint32_t)crc;
        }
    }
}

INLINE uint64_t pass_lane(int level, uint64_t crc) {
    return lane_tables[level][0][crc & 0xff] ^ lane_tables[level][1][crc >> 8 & 0xff] ^
           lane_tables[level][2][crc >> 16 & 0xff] ^ lane_tables[level][3][crc >> 24];
}

typedef struct {
    uint64_t first, second, third;
} LaneSums;

HARDWARE INLINE LaneSums sum_lanes(uint64_t crc, const uint8_t *data, size_t lane) {
    LaneSums sums = {crc, 0, 0};
    /* Beyond a short record of a shuffle lies nothing that is needed soon. */
    for (size_t i = 0; lane == lane_sizes[0] && i < 3 * lane; i += 64) prefetch(data, PREFETCH_DISTANCE + i);
#pragma GCC unroll 7
    for (size_t i = 0; i < lane; i += 8) {
        sums.first = ADD_WORD(sums.first, load64(data + i));
        sums.second = ADD_WORD(sums.second, load64(data + lane + i));
        sums.third = ADD_WORD(sums.third, load64(data + 2 * lane + i));
    }
    return sums;
}

HARDWARE INLINE uint32_t finish_in_lanes(uint64_t crc, const uint8_t *data, size_t size) {
    for (int level = 0; level < LANE_SIZE_COUNT; level++) {
        size_t lane = lane_sizes[level];
        for (; size >= 3 * lane; data += 3 * lane, size -= 3 * lane) {
            LaneSums sums = sum_lanes(crc, data, lane);
            crc = pass_lane(level, pass_lane(level, sums.first) ^ sums.second) ^ sums.third;
        }
    }
    for (; size >= 8; data += 8, size -= 8) crc = ADD_WORD(crc, load64(data));
    for (; size; data++, size--) crc = ADD_BYTE(crc, *data);
    return (uint32_t)crc;
}

HARDWARE static uint32_t crc32c_hardware(uint32_t state, const uint8_t *data, size_t size) {
    return finish_in_lanes(state, data, size);
}
#endif

#ifdef __x86_64__
/* Carry-less multiplication has its own part of the processor, so it can take half of the input at no cost. It folds
   96 bytes onto the next 96 in a way that keeps their CRC, until only 96 are left. */
#define FOLDING __attribute__((target("sse4.2,crc32,avx2,pclmul,vpclmulqdq")))
#define FOLD_SIZE 96
#define CACHE_LINE 64

#define MOST_WORDS 84 /* in a lane that is cut to fit */

static uint64_t fold_factors[2], line_factors[2];
static uint32_t word_factors[2 * MOST_WORDS + 1]; /* Each moves a CRC past that many words of zeros. */

static uint32_t power_of_x(int exponent) {
    uint32_t power = 0x80000000u;
    while (exponent--) power = times_x(power);
    return power;
}

static void fill_factors(uint64_t factors[2], int distance) {
    factors[0] = power_of_x(8 * distance + 31);
    factors[1] = power_of_x(8 * distance - 33);
}

static void fill_word_factors(void) {
    uint32_t factor = power_of_x(31);
    for (int words = 1; words <= 2 * MOST_WORDS; words++) {
        word_factors[words] = factor;
        for (int bit = 0; bit < 64; bit++) factor = times_x(factor);
    }
}

FOLDING INLINE uint64_t pass_words(uint64_t crc, size_t words) {
    __m128i product = _mm_clmulepi64_si128(_mm_cvtsi32_si128((int)crc), _mm_cvtsi32_si128((int)word_factors[words]), 0);
    return ADD_WORD(0, (uint64_t)_mm_cvtsi128_si64(product));
}

/* With a multiplication, lanes of any length can be joined. A short record then takes one round, and not several. */
FOLDING INLINE uint32_t finish_in_fitted_lanes(uint64_t crc, const uint8_t *data, size_t size) {
    while (size >= 3 * 32) {
        size_t words = size / 24 < MOST_WORDS ? size / 24 : MOST_WORDS, lane = 8 * words;
        LaneSums sums = sum_lanes(crc, data, lane);
        crc = pass_words(sums.first, 2 * words) ^ pass_words(sums.second, words) ^ sums.third;
        data += 3 * lane, size -= 3 * lane;
    }
    return finish_in_lanes(crc, data, size);
}

FOLDING INLINE __m256i fold(__m256i sum, __m256i factors, const uint8_t *next) {
    __m256i low = _mm256_clmulepi64_epi128(sum, factors, 0x00), high = _mm256_clmulepi64_epi128(sum, factors, 0x11);
    return _mm256_xor_si256(_mm256_xor_si256(low, _mm256_loadu_si256((const __m256i *)next)), high);
}

FOLDING static uint32_t crc32c_folding(uint32_t state, const uint8_t *data, size_t size) {
    const size_t lane = lane_sizes[0];
    uint64_t crc = state;
    for (; size >= 6 * lane; data += 6 * lane, size -= 6 * lane) {
        __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)fold_factors));
        __m256i sums[3] = {_mm256_setzero_si256(), _mm256_setzero_si256(), _mm256_setzero_si256()};
        uint64_t second = 0, third = 0, folded = 0, words[FOLD_SIZE / 8];
        for (size_t i = 0; i < lane; i += 32) {
            for (size_t j = 0; j < 3; j++) {
                prefetch(data, PREFETCH_DISTANCE + 6 * i + 64 * j);
                sums[j] = fold(sums[j], factors, data + 3 * (lane + i) + 32 * j);
            }
            for (size_t j = i; j < i + 32; j += 8) {
                crc = ADD_WORD(crc, load64(data + j));
                second = ADD_WORD(second, load64(data + lane + j));
                third = ADD_WORD(third, load64(data + 2 * lane + j));
            }
        }
        memcpy(words, sums, FOLD_SIZE);
        for (size_t i = 0; i < FOLD_SIZE / 8; i++) folded = ADD_WORD(folded, words[i]);
        crc = pass_lane(0, pass_lane(0, crc) ^ second) ^ third;
        crc = pass_lane(0, pass_lane(0, pass_lane(0, crc))) ^ folded;
    }
    return finish_in_fitted_lanes(crc, data, size);
}

/* The stores bypass the cache, where they would first load each line and then push the input out. They drain to
   memory while the multiplications run. `out` is aligned, and `size` is a positive number of lines. */
FOLDING static uint32_t copy_lines(uint32_t state, uint8_t *out, const uint8_t *data, size_t size) {
    __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)line_factors));
    __m256i sums[2] = {_mm256_setzero_si256(), _mm256_setzero_si256()};
    for (size_t line = 0; line < size; line += CACHE_LINE) {
        prefetch(data, PREFETCH_DISTANCE + line);
        for (size_t j = 0; j < 2; j++) {
            const uint8_t *next = data + line + 32 * j;
            _mm256_stream_si256((__m256i *)(out + line) + j, _mm256_loadu_si256((const __m256i *)next));
            sums[j] = fold(sums[j], factors, next);
        }
        if (!line) sums[0] = _mm256_xor_si256(sums[0], _mm256_set_epi64x(0, 0, 0, state));
    }
    return finish_in_lanes(0, (const uint8_t *)sums, CACHE_LINE);
}
#endif

void copy_long_run(Checksum *sum, uint8_t *out, Span run) {
#ifdef __x86_64__
    /* A default value lies outside the record. */
    bool lies_ahead = (uintptr_t)sum->rest.at <= (uintptr_t)run.at && (uintptr_t)run.end <= (uintptr_t)sum->rest.end;
    if (extend_crc32c == crc32c_folding && lies_ahead) {
        size_t head = -(uintptr_t)out % CACHE_LINE, lines = (span_size(run) - head) / CACHE_LINE * CACHE_LINE;
        memcpy(out, run.at, head);
        out += head, run.at += head;
        sum->state = crc32c_folding(sum->state, sum->rest.at, (size_t)(run.at - sum->rest.at));
        sum->state = copy_lines(sum->state, out, run.at, lines);
        out += lines, run.at += lines;
        sum->rest.at = run.at;
    }
#endif
    (void)sum;
    copy_past_cache(out, run);
}

void copy_past_cache(uint8_t *out, Span run) {
#ifdef __x86_64__
    if (span_size(run) >= LONG_RUN) {
        size_t head = -(uintptr_t)out % CACHE_LINE;
        memcpy(out, run.at, head);
        for (out += head, run.at += head; span_size(run) >= CACHE_LINE; out += CACHE_LINE, run.at += CACHE_LINE) {
            prefetch(run.at, PREFETCH_DISTANCE);
            for (int j = 0; j < 4; j++) _mm_stream_si128((__m128i *)out + j, _mm_loadu_si128((const __m128i *)run.at + j));
        }
    }
#endif
    memcpy(out, run.at, span_size(run));
}

void finish_long_runs(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

const char *choose_crc32c(bool portable) {
#ifdef HARDWARE_NAME
    if (!portable && HAS_HARDWARE()) {
        fill_lane_tables();
#ifdef __x86_64__
        if (find_instructions().vpclmulqdq) {
            fill_factors(fold_factors, FOLD_SIZE);
            fill_factors(line_factors, CACHE_LINE);
            fill_word_factors();
            extend_crc32c = crc32c_folding;
            return "vpclmulqdq";
        }
#endif
        extend_crc32c = crc32c_hardware;
        return HARDWARE_NAME;
    }
#endif
    (void)portable;
    fill_byte_tables();
    extend_crc32c = crc32c_portable;
    return "portable";
}
