"""The C source of a batch norm in training. It is text here, so that it travels in a converted folder's ops.py."""

# Memory is channels-last, so each row is a pixel. Floats hold only the sums of a few rows, and doubles the rest. The
# order of the sums follows from the sizes alone, whatever the number of threads.
NORM_SOURCE = r"""
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

enum { GROUP = 8, MOST_PARTS = 64, LEAST_PART = 1 << 15 };
typedef int64_t Size;
typedef void (*Parallel)(void (*)(void *), void *, unsigned, unsigned);

typedef struct Pass {
    Size rows, channels, threads;
    Parallel parallel;
    const float *x, *gradient, *mean;
    float *y, *factor, *slope, *offset;
    double *sums; /* two for each part and channel */
    void (*task)(const struct Pass *, Size first, Size end, double *sums);
    Size parts, is_backwards, arrived;
} Pass;

#define INLINE static inline __attribute__((always_inline))
#define EACH_CHANNEL _Pragma("GCC ivdep") for (Size c = 0; c < channels; c++)
#define EACH_ROW _Pragma("GCC unroll 8") for (int r = 0; r < rows; r++)
#define IN_GROUPS(name, add) \
    static void name(const Pass *p, Size first, Size end, double *sums) { \
        for (; first + GROUP <= end; first += GROUP) add(p, first * p->channels, GROUP, p->channels, sums); \
        for (; first < end; first++) add(p, first * p->channels, 1, p->channels, sums); \
    }

/* The distances from the first row of all, and their squares. Measuring from a group's own first row cancels little. */
INLINE void add_distances(const Pass *p, Size at, int rows, Size channels, double *restrict sums) {
    const float *x = p->x + at, *origin = p->x;
    EACH_CHANNEL {
        float sum = 0, squares = 0;
        EACH_ROW {
            float distance = x[r * channels + c] - x[c];
            sum += distance, squares += distance * distance;
        }
        double shift = (double)x[c] - origin[c];
        sums[c] += rows * shift + sum;
        sums[channels + c] += squares + shift * (rows * shift + 2.0 * sum);
    }
}

/* The gradient, and its product with the distance from the mean. */
INLINE void add_gradients(const Pass *p, Size at, int rows, Size channels, double *restrict sums) {
    const float *x = p->x + at, *gradient = p->gradient + at, *mean = p->mean;
    EACH_CHANNEL {
        float sum = 0, products = 0;
        EACH_ROW {
            float each = gradient[r * channels + c];
            sum += each, products += each * (x[r * channels + c] - mean[c]);
        }
        sums[c] += sum, sums[channels + c] += products;
    }
}

IN_GROUPS(sum_distances, add_distances)
IN_GROUPS(sum_gradients, add_gradients)

static void write_results(const Pass *p, Size first, Size end, double *sums) {
    const float *mean = p->mean, *factor = p->factor, *slope = p->slope, *offset = p->offset;
    for (Size channels = p->channels, at = first * channels; at < end * channels; at += channels) {
        const float *x = p->x + at, *gradient = p->gradient ? p->gradient + at : NULL;
        float *restrict y = p->y + at;
        if (gradient) EACH_CHANNEL y[c] = (gradient[c] - offset[c] - (x[c] - mean[c]) * slope[c]) * factor[c];
        else EACH_CHANNEL y[c] = (x[c] - mean[c]) * factor[c] + offset[c];
    }
}

static void take_parts(void *shared) {
    Pass *p = shared;
    for (Size own; (own = __atomic_fetch_add(&p->arrived, 1, __ATOMIC_RELAXED)) < p->threads;) {
        Size first = p->parts * own / p->threads, count = p->parts * (own + 1) / p->threads - first;
        for (Size turn = 0; turn < count; turn++) {
            Size part = first + (p->is_backwards ? count - 1 - turn : turn);
            p->task(p, p->rows * part / p->parts, p->rows * (part + 1) / p->parts, p->sums + 2 * part * p->channels);
        }
    }
}

static void run_pass(Pass *p, void (*task)(const Pass *, Size, Size, double *), Size is_backwards) {
    p->task = task, p->is_backwards = is_backwards, p->arrived = 0;
    if (p->threads > 1) p->parallel(take_parts, p, p->threads, 0);
    else take_parts(p);
}

/* Gives 0 if memory ran out or a sum is not finite. It starts at the end, which the cache is likeliest to hold. */
static int sum_up(Pass *p, void (*task)(const Pass *, Size, Size, double *)) {
    Size channels = p->channels, is_finite = 1;
    for (p->parts = 1; p->parts < MOST_PARTS && 2 * p->parts * LEAST_PART <= p->rows * channels;) p->parts *= 2;
    p->threads = !p->parallel ? 1 : p->threads < p->parts ? p->threads : p->parts;
    if (!(p->sums = calloc(channels, 2 * p->parts * sizeof(double) + 3 * sizeof(float)))) return 0;
    p->factor = (float *)(p->sums + 2 * p->parts * channels);
    p->slope = p->factor + channels, p->offset = p->slope + channels;
    run_pass(p, task, 1);
    for (Size part = 1; part < p->parts; part++)
        for (Size c = 0; c < 2 * channels; c++) p->sums[c] += p->sums[2 * part * channels + c];
    for (Size c = 0; c < 2 * channels; c++) is_finite &= fabs(p->sums[c]) < 1e37;
    if (!is_finite) free(p->sums);
    return is_finite;
}

/* `found` gets the mean, the inverse deviation and the biased variance. If this gives 0, it has changed nothing. */
int normalize(Size rows, Size channels, Size threads, Parallel parallel, const float *x, float *y, float *found,
              const float *weight, const float *bias, float *running_mean, float *running_var, double momentum,
              double eps) {
    Pass p = {rows, channels, threads, parallel, x, NULL, found, y};
    if (!sum_up(&p, sum_distances)) return 0;
    for (Size c = 0; c < channels; c++) {
        double shift = p.sums[c] / rows, mean = x[c] + shift;
        double variance = fmax(p.sums[channels + c] / rows - shift * shift, 0), scale = 1 / sqrt(variance + eps);
        found[c] = mean, found[channels + c] = scale, found[2 * channels + c] = variance;
        p.factor[c] = weight ? scale * weight[c] : scale, p.offset[c] = bias ? bias[c] : 0;
        if (running_mean) running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean;
        if (running_var) running_var[c] = (1 - momentum) * running_var[c] + momentum * variance * rows / (rows - 1);
    }
    run_pass(&p, write_results, 0);
    free(p.sums);
    return 1;
}

/* Without `y`, only the gradients of the weight and the bias are found. */
int find_gradients(Size rows, Size channels, Size threads, Parallel parallel, const float *x, const float *gradient,
                   float *y, const float *found, const float *weight, float *of_weight, float *of_bias) {
    Pass p = {rows, channels, threads, parallel, x, gradient, found, y};
    if (!sum_up(&p, sum_gradients)) return 0;
    for (Size c = 0; c < channels; c++) {
        double scale = found[channels + c], products = p.sums[channels + c] * scale;
        of_weight[c] = products, of_bias[c] = p.sums[c];
        p.factor[c] = weight ? scale * weight[c] : scale;
        p.slope[c] = products * scale / rows, p.offset[c] = p.sums[c] / rows;
    }
    if (y) run_pass(&p, write_results, 0);
    free(p.sums);
    return 1;
}
"""
