"""The C source of the compiled kernels. It is text here, so that it travels in a converted folder's ops.py."""

# Convolutions, pools and the arithmetic between them, on channels-last memory, for any size. A linear layer is a 1x1
# convolution. Each result is summed in one order, whichever thread makes it, and however the batch is sliced.
KERNEL_SOURCE = r"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* LANES numbers make a vector, and VECTORS of them a panel of outputs. A tile of ROWS pixels fills the registers. */
enum { ROWS = 6, PANEL = VECTORS * LANES, BLOCK = 32 * ROWS, SHORT_SUM = 256, STRETCH = 1 << 13, MOST_THREADS = 128 };
enum { DENSE, DEPTHWISE, MAXIMUM, MEAN, SUM, GATE };
enum { NONE, RELU, RELU6, HARDSWISH, HARDSIGMOID };
typedef NUMBER Number; /* float, or int32_t for the sums of quantized layers */
typedef Number Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef int64_t Size;

typedef struct {
    Size kind, activation, batch, height, width, channels, rows, columns, outputs;
    Size kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, top, bottom, left, right;
    const Number *weight, *bias;
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
} Layer;

typedef struct Job {
    Layer l;
    const Number *x, *residual;
    Number *y;
    void (*task)(const struct Job *, Size);
    Size tasks, pixels_a_task, panels_a_task;
} Job;

#define IS_WHOLE ((Number)0.5 == 0)
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#define EACH_SUM EACH(r, rows) EACH(v, vectors)
/* Without this, compilers for x86 load a whole column first, and keep some of the sums in memory. */
#ifdef __AVX2__
#define IN_REGISTER(vector) __asm__ volatile("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif
#define AT(pointer) (*(Vector *)(pointer))
INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size parts(Size count, Size size) { return (count + size - 1) / size; }
INLINE Vector all(Number number) { return (Vector){0} + number; }
INLINE Vector where(Mask mask, Vector a, Vector b) { return (Vector)(((Mask)a & mask) | ((Mask)b & ~mask)); }

/* Both give x where it is NaN. */
#ifdef __AVX2__
INLINE Vector at_least(Vector x, Vector end) { __asm__("vmaxps %0, %1, %0" : "+v"(x) : "v"(end)); return x; }
INLINE Vector at_most(Vector x, Vector end) { __asm__("vminps %0, %1, %0" : "+v"(x) : "v"(end)); return x; }
#else
INLINE Vector at_least(Vector x, Vector end) { return where(x < end, end, x); }
INLINE Vector at_most(Vector x, Vector end) { return where(x > end, end, x); }
#endif

INLINE Vector relu6(Vector x) { return at_most(at_least(x, all(0)), all(6)); }
INLINE Vector activate(Size activation, Vector x) {
    if (activation == NONE || IS_WHOLE) return x;
    if (activation == RELU) return at_least(x, all(0));
    if (activation == RELU6) return relu6(x);
    if (activation == HARDSWISH) return x * relu6(x + 3) * (Number)(1.0 / 6);
    return relu6(x + 3) / 6;
}

/* Add the residual to some rows of sums, and store them activated. */
INLINE void finish(const Job *job, Size at, Vector sums[][4], int rows, int vectors) {
    Size activation = job->l.activation, outputs = job->l.outputs;
    Number *y = job->y + at;
#define STORE(name) EACH_SUM AT(y + r * outputs + v * LANES) = activate(name, sums[r][v])
    if (job->residual) EACH_SUM sums[r][v] += AT(job->residual + at + r * outputs + v * LANES);
    if (activation == NONE || IS_WHOLE) STORE(NONE);
    else if (activation == RELU) STORE(RELU);
    else if (activation == RELU6) STORE(RELU6);
    else if (activation == HARDSWISH) STORE(HARDSWISH);
    else STORE(HARDSIGMOID);
}

/* The same for a tile that reaches past the last pixel or output. */
APART void finish_part(const Job *job, Size at, Vector sums[][4], Size rows, Size count) {
    for (Size r = 0; r < rows; r++, at += job->l.outputs)
        for (Size done = 0; done < count; done += LANES) {
            Vector part[1][4] = {{sums[r][done / LANES]}}, residual = {0};
            if (done + LANES <= count) {
                finish(job, at + done, part, 1, 1);
                continue;
            }
            if (job->residual) memcpy(&residual, job->residual + at + done, 4 * (count - done));
            residual = activate(job->l.activation, part[0][0] + residual);
            memcpy(job->y + at + done, &residual, 4 * (count - done));
        }
}

INLINE void tile(const Job *job, const Number **x, Size pixel, Size pixels, Size output, int rows, int vectors) {
    const Layer *l = &job->l;
    /* Without dilation, a row of the window is one run of memory. */
    Size runs = l->dilation_x == 1 ? 1 : l->kernel_x, run = l->kernel_x / runs * l->channels, pending = 0;
    const Number *w = l->weight + output * l->kernel_y * l->kernel_x * l->channels;
    /* Long sums are made of short ones, which rounds far less. */
    Vector sums[ROWS][4], totals[ROWS][4];
    int is_long = l->kernel_y * runs * run > SHORT_SUM;
    if (is_long) EACH_SUM totals[r][v] = all(0);
    EACH_SUM sums[r][v] = AT(l->bias + output + v * LANES);
    const Number *row[ROWS];
    EACH(r, rows) row[r] = x[r];
    for (Size ky = 0; ky < l->kernel_y; ky++)
        for (Size kx = 0; kx < runs; kx++)
            for (Size k = (ky * l->dilation_y * l->width + kx * l->dilation_x) * l->channels, end = k + run; k < end;) {
                Size stop = least(k + SHORT_SUM, end);
                pending += stop - k;
                _Pragma("GCC unroll 2") for (; k < stop; k++, w += PANEL) {
                    __builtin_prefetch(w + 1024);
                    Vector weights[VECTORS];
                    EACH(v, vectors) weights[v] = AT(w + v * LANES);
                    EACH(r, rows) {
                        Number number = row[r][k];
                        EACH(v, vectors) {
                            sums[r][v] += number * weights[v];
                            IN_REGISTER(sums[r][v]);
                        }
                    }
                }
                if (pending < SHORT_SUM || !is_long) continue;
                pending = 0;
                EACH_SUM totals[r][v] += sums[r][v], sums[r][v] = all(0);
                __asm__("" : "+m"(totals)); /* The registers are for the sums. */
            }
    if (is_long) EACH_SUM sums[r][v] += totals[r][v];
    Size at = pixel * l->outputs + output, count = least(l->outputs - output, vectors * LANES);
    if (pixels == rows && count == vectors * LANES) return finish(job, at, sums, rows, vectors);
    EACH_SUM totals[r][v] = sums[r][v];
    finish_part(job, at, totals, pixels, count);
}

#define TILE(name, rows, vectors) \
    APART void name(const Job *job, const Number **x, Size pixel, Size count, Size output) { \
        tile(job, x, pixel, count, output, rows, vectors); \
    }
TILE(whole_tile, ROWS, VECTORS) TILE(narrow_tile, ROWS, VECTORS / 2)
TILE(low_tile, 4, VECTORS) TILE(one_row, 1, VECTORS)

static void dense(const Job *job, Size task) {
    const Layer *l = &job->l;
    Size pixels = l->batch * l->rows * l->columns, blocks = parts(pixels, job->pixels_a_task);
    Size first = task % blocks * job->pixels_a_task, count = least(job->pixels_a_task, pixels - first);
    Size start = task / blocks * job->panels_a_task * PANEL;
    Size stop = least(start + job->panels_a_task * PANEL, l->outputs);
    Size column = first % l->columns, row = first / l->columns % l->rows, image = first / l->columns / l->rows;
    const Number *x[BLOCK + ROWS];
    for (Size i = 0; i < count; i++) {
        x[i] = job->x + ((image * l->height + row * l->stride_y) * l->width + column * l->stride_x) * l->channels;
        if (++column == l->columns && (column = 0, ++row == l->rows)) row = 0, image++;
    }
    EACH(r, ROWS) x[count + r] = x[0];
    /* Few weights stay in the cache, so results are written in order. Of many, each panel is read only once. */
    Size step = (stop - start) * l->kernel_y * l->kernel_x * l->channels <= 1 << 15 ? ROWS : count;
    for (Size from = 0; from < count; from += step)
        for (Size output = start; output < stop; output += PANEL)
            for (Size i = from; i < least(from + step, count); i += ROWS) {
                Size n = least(ROWS, count - i);
                (n == 1 ? one_row : stop - output <= PANEL / 2 ? narrow_tile : n <= 4 ? low_tile : whole_tile)(
                    job, x + i, first + i, n, output);
            }
}

typedef struct { Size input, weight; } Tap;

INLINE void channels(const Job *job, const Tap *taps, Size count, Size from, Size to, Size c, int vectors, int kind) {
    Vector row[1][4], *sums = row[0];
    Vector lowest = all(IS_WHOLE ? INT32_MIN : -__builtin_inff());
    EACH(v, vectors) sums[v] = kind == MAXIMUM ? lowest : AT(job->l.bias + c + v * LANES);
    for (Size t = 0; t < count; t++) {
        const Number *x = job->x + (from + taps[t].input + c);
        EACH(v, vectors) {
            Vector number = AT(x + v * LANES);
            if (kind == MAXIMUM) sums[v] = where((number > sums[v]) | (number != number), number, sums[v]);
            else sums[v] += number * AT(job->l.weight + taps[t].weight + c + v * LANES);
        }
    }
    finish(job, to + c, row, 1, vectors);
}

/* One row of a result whose channels each come from their own. Padding is left out. */
INLINE void row_by_channel(const Job *job, Size task, int kind) {
    const Layer l = job->l;
    Size top = task % l.rows * l.stride_y - l.top, count = 0, was_inside = 0;
    Tap taps[l.kernel_y * l.kernel_x];
    for (Size column = 0; column < l.columns; column++) {
        Size left = column * l.stride_x - l.left;
        Size is_inside = left >= 0 && left + (l.kernel_x - 1) * l.dilation_x < l.width;
        if (!is_inside || !was_inside) {
            count = 0;
            for (Size ky = 0, y = 0; ky < l.kernel_y; ky++, y += l.dilation_y)
                for (Size kx = 0, x = 0; kx < l.kernel_x; kx++, x += l.dilation_x)
                    if (top + y >= 0 && top + y < l.height && left + x >= 0 && left + x < l.width)
                        taps[count++] = (Tap){(y * l.width + x) * l.channels, (ky * l.kernel_x + kx) * l.channels};
        }
        was_inside = is_inside;
        Size from = ((task / l.rows * l.height + top) * l.width + left) * l.channels, c = 0;
        Size to = (task * l.columns + column) * l.channels;
        for (; c + 4 * LANES <= l.channels; c += 4 * LANES) channels(job, taps, count, from, to, c, 4, kind);
        for (; c + 2 * LANES <= l.channels; c += 2 * LANES) channels(job, taps, count, from, to, c, 2, kind);
        for (; c < l.channels; c += LANES) channels(job, taps, count, from, to, least(c, l.channels - LANES), 1, kind);
    }
}

static void depthwise(const Job *job, Size task) { row_by_channel(job, task, DEPTHWISE); }
static void maximum(const Job *job, Size task) { row_by_channel(job, task, MAXIMUM); }

/* Four vectors of one image's channels. Those that would pass the last channel repeat earlier ones. */
static void mean(const Job *job, Size task) {
    const Layer *l = &job->l;
    Size groups = parts(l->channels, 4 * LANES), image = task / groups, pixels = l->height * l->width, c[4];
    const Number *x = job->x + image * pixels * l->channels;
    Vector totals[4] = {0};
    EACH(v, 4) c[v] = least((task % groups * 4 + v) * LANES, l->channels - LANES);
    for (Size first = 0; first < pixels; first += SHORT_SUM) {
        Vector sums[4] = {0};
        for (Size i = first; i < least(first + SHORT_SUM, pixels); i++)
            EACH(v, 4) sums[v] += AT(x + i * l->channels + c[v]);
        EACH(v, 4) totals[v] += sums[v];
    }
    EACH(v, 4) AT(job->y + image * l->channels + c[v]) = totals[v] / (Number)pixels;
}

/* The input, with the residual and the activation. The result may be the input's own memory. */
static void sum(const Job *job, Size task) {
    const Job own = *job;
    Size at = task * STRETCH, end = least(at + STRETCH, own.l.batch * own.l.rows * own.l.columns * own.l.outputs);
    for (; at + LANES <= end; at += LANES) finish(&own, at, (Vector[1][4]){{AT(own.x + at)}}, 1, 1);
    Vector rest[1][4] = {0};
    memcpy(rest, own.x + at, 4 * (end - at));
    finish_part(job, at, rest, 1, end - at);
}

/* One row of an image, times a factor for each channel. The factors come in place of a residual. */
static void gate(const Job *job, Size task) {
    Size count = job->l.channels, columns = job->l.columns;
    const Number *factors = job->residual + task / job->l.rows * count, *x = job->x + task * columns * count;
    Number *y = job->y + task * columns * count;
    for (Size column = 0, c; column < columns; column++, x += count, y += count) {
        for (c = 0; c + LANES <= count; c += LANES) AT(y + c) = AT(x + c) * AT(factors + c);
        for (; c < count; c++) y[c] = x[c] * factors[c];
    }
}

static void pad_row(const Job *job, Size task) {
    const Layer *l = &job->l;
    Size height = l->top + l->height + l->bottom, row = task % height - l->top, pixel = 4 * l->channels;
    Size width = l->left + l->width + l->right;
    char *y = (char *)job->y + task * width * pixel;
    memset(y, 0, width * pixel);
    if (row >= 0 && row < l->height)
        memcpy(y + l->left * pixel, job->x + (task / height * l->height + row) * l->width * l->channels,
               l->width * pixel);
}

typedef struct {
    const Job *job;
    Size threads, arrived;
    struct { Size count; } __attribute__((aligned(128))) taken[MOST_THREADS];
} Team;

/* A thread starts on a stretch of its own, whose input it has probably made itself, and then helps the others. */
static void work(void *shared) {
    Team *team = shared;
    const Job job = *team->job;
    Size threads = team->threads, own = __atomic_fetch_add(&team->arrived, 1, __ATOMIC_RELAXED);
    for (Size turn = 0; turn < threads; turn++) {
        Size part = (own + turn) % threads, *taken = &team->taken[part].count;
        Size first = job.tasks * part / threads, end = job.tasks * (part + 1) / threads;
        for (Size task; (task = first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end;) job.task(&job, task);
    }
}

static void share(const Job *job, Size threads, Size cost) {
    Team team;
    team.job = job, team.arrived = 0, team.threads = least(least(threads, MOST_THREADS), least(job->tasks, cost >> 16));
    for (Size part = 0; part < team.threads; part++) team.taken[part].count = 0;
    if (team.threads > 1) job->l.parallel(work, &team, team.threads, 0);
    else for (Size task = 0; task < job->tasks; task++) job->task(job, task);
}

/* glibc maps blocks this large anew each time, and faulting them in by small pages takes longer than filling them. */
static void prefer_huge_pages(void *memory, Size bytes) {
    uintptr_t page = 1 << 21, start = ((uintptr_t)memory + page - 1) & -page;
    if (bytes >= 32 << 20) madvise((void *)start, ((uintptr_t)memory + bytes - start) & -page, MADV_HUGEPAGE);
}

/* Gives 1 if memory ran out. */
int run(const Layer *layer, const Number *x, const Number *residual, Number *y, Size threads) {
    Job job = {*layer, x, residual, y};
    Layer *l = &job.l;
    Size pixels = l->batch * l->rows * l->columns, cost = pixels * l->kernel_y * l->kernel_x * l->channels;
    if (!l->parallel) threads = 1;
    prefer_huge_pages(y, 4 * pixels * l->outputs);
    if (l->kind != DENSE) {
        job.task = l->kind == MAXIMUM ? maximum : l->kind == GATE ? gate : depthwise, job.tasks = l->batch * l->rows;
        if (l->kind == SUM) job.task = sum, job.tasks = parts(cost, STRETCH);
        if (l->kind == MEAN)
            job.task = mean, job.tasks = l->batch * parts(l->channels, 4 * LANES), cost *= l->height * l->width;
        share(&job, threads, 4 * cost);
        return 0;
    }
    Number *padded = NULL;
    if (l->top || l->bottom || l->left || l->right) {
        Size height = l->top + l->height + l->bottom, width = l->left + l->width + l->right;
        Size count = l->batch * height * width * l->channels;
        if (!(padded = malloc(4 * count))) return 1;
        prefer_huge_pages(padded, 4 * count);
        share(&(Job){*l, x, NULL, padded, pad_row, l->batch * height}, threads, 4 * count);
        job.x = padded, l->height = height, l->width = width;
    }
    /* Threads that divide the pixels each read all weights. Those that divide the outputs each read all pixels. */
    Size panels = parts(l->outputs, PANEL), wanted = 4 * threads, blocks = parts(pixels, BLOCK), depth = cost / pixels;
    int by_pixels = depth * l->outputs < pixels * (l->channels + l->outputs) && pixels >= ROWS * wanted;
    if (by_pixels) blocks = parts(blocks, wanted) * wanted;
    job.pixels_a_task = parts(pixels, blocks * ROWS) * ROWS, blocks = parts(pixels, job.pixels_a_task);
    job.panels_a_task = by_pixels ? panels : parts(panels, 2 * wanted);
    job.task = dense, job.tasks = blocks * parts(panels, job.panels_a_task);
    share(&job, threads, (cost + 4 * cost / pixels) * l->outputs);
    free(padded);
    return 0;
}

/* `place` says which tensor, whose samples have `size` numbers. In the workspace, `offset` is for one sample. */
enum { IN_WORKSPACE = -1, ABSENT = -2 };
typedef struct { Size place, offset, size; } Operand;
typedef struct { const Layer *layer; Operand x, residual, y; } Link;
typedef struct {
    const Link *links;
    Number **tensors, *workspace;
    Size count, batch, room, samples, threads, arrived, taken, failed;
} Chain;

INLINE Number *address(const Chain *chain, Operand operand, Number *workspace, Size first) {
    if (operand.place == IN_WORKSPACE) return workspace + operand.offset * chain->samples;
    return operand.place == ABSENT ? NULL : chain->tensors[operand.place] + first * operand.size;
}

static void run_slices(void *shared) {
    Chain *chain = shared;
    Size samples = chain->samples, lane = __atomic_fetch_add(&chain->arrived, 1, __ATOMIC_RELAXED);
    Number *own = chain->workspace + lane * samples * chain->room;
    for (Size first; (first = __atomic_fetch_add(&chain->taken, samples, __ATOMIC_RELAXED)) < chain->batch;)
        for (const Link *link = chain->links; link < chain->links + chain->count; link++) {
            Layer layer = *link->layer;
            layer.batch = least(samples, chain->batch - first);
            if (run(&layer, address(chain, link->x, own, first), address(chain, link->residual, own, first),
                    address(chain, link->y, own, first), chain->threads))
                return __atomic_store_n(&chain->failed, 1, __ATOMIC_RELAXED);
        }
}

/* Takes each slice of the batch through all layers. `lanes` slices run side by side, on `threads` threads each. */
int run_chain(const Link *links, Number **tensors, Number *workspace, Size count, Size batch, Size room, Size samples,
              Size lanes, Size threads) {
    Chain chain = {links, tensors, workspace, count, batch, room, samples, threads};
    if (lanes > 1 && links->layer->parallel) links->layer->parallel(run_slices, &chain, lanes, 0);
    else run_slices(&chain);
    return chain.failed;
}

/* e^x - 1, for x from -87 to 88. Adding so large a number leaves the nearest whole one in the lowest bits. */
INLINE Vector exp_less_one(Vector x) {
    Vector shifted = x * all(1.44269504) + all(12582912), twos = shifted - all(12582912);
    Vector rest = x - twos * all(0.693359375) + twos * all(2.12194440e-4), series = all(1);
    EACH(k, 6) series = 1 + series * rest * all(1.0 / (7 - k));
    Vector power = (Vector)(((Mask)shifted + 127) << 23);
    return series * rest * power + (power - 1);
}

INLINE Vector sigmoid(Vector x) {
    return where(x < all(-88), all(0), 1 / (2 + exp_less_one(at_most(at_least(-x, all(-30)), all(88)))));
}

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector grown = exp_less_one(at_most(at_least(2 * x, all(-40)), all(40)));
    return grown / (grown + 2);
}

/* One sequence's next state. `x` and `residual` are the input's and the state's shares of the gates. */
static void gru_gates(const Job *job, Size row) {
    Size width = job->l.channels;
    const Number *own = job->x + 3 * row * width, *recalled = job->residual + 3 * row * width;
    const Number *state = job->l.weight + row * width;
    for (Size next = 0; next < width; next += LANES) {
        Size c = least(next, width - LANES);
        Vector reset = sigmoid(AT(own + c) + AT(recalled + c));
        Vector update = sigmoid(AT(own + width + c) + AT(recalled + width + c));
        Vector candidate = hyperbolic_tangent(AT(own + 2 * width + c) + reset * AT(recalled + 2 * width + c));
        AT(job->y + row * width + c) = (AT(state + c) - candidate) * update + candidate;
    }
}

/* `layer` multiplies a state, into `recalled`. `projected` and `states` have time as their first axis. */
void run_gru(const Layer *layer, const Number *projected, const Number *state, Number *recalled, Number *states,
             Size steps, Size threads) {
    Size numbers = layer->batch * layer->channels;
    for (Size step = 0; step < steps; state = states + step++ * numbers) {
        run(layer, state, NULL, recalled, threads);
        Job job = {*layer, projected + 3 * step * numbers, recalled, states + step * numbers, gru_gates, layer->batch};
        job.l.weight = state;
        share(&job, layer->parallel ? threads : 1, 32 * numbers);
    }
}

typedef struct { int64_t bias, left, multiplier, right, zero_point, low, high; } Scaling;

static void rescale_pixels(const Job *job, Size task) {
    const Scaling *scalings = (const Scaling *)job->l.weight;
    Size outputs = job->l.outputs, end = least(64 * (task + 1), job->l.columns);
    const int32_t *restrict sums = (const int32_t *)job->x;
    uint8_t *restrict y = (uint8_t *)job->y;
    for (Size pixel = 64 * task; pixel < end; pixel++)
        for (Size c = 0; c < outputs; c++) {
            const Scaling *s = scalings + c;
            uint64_t sum = (uint64_t)(sums[pixel * outputs + c] + s->bias) << s->left;
            int64_t level = (int64_t)(sum * s->multiplier + (1 << 30)) >> 31, half = (int64_t)1 << s->right >> 1;
            level = ((level + half - ((level < 0) & (half > 0))) >> s->right) + s->zero_point;
            y[pixel * outputs + c] = least(level < s->low ? s->low : level, s->high);
        }
}

/* From sums of 32 bits to results of 8, rounded as by TFLite's reference kernels. */
void rescale(const Layer *layer, const Scaling *scalings, const Number *sums, Number *y, Size threads) {
    Size pixels = layer->batch * layer->rows * layer->columns;
    Job job = {*layer, sums, NULL, y, rescale_pixels, parts(pixels, 64)};
    job.l.weight = (const Number *)scalings, job.l.columns = pixels;
    share(&job, layer->parallel ? threads : 1, 32 * pixels * layer->outputs);
}
"""
