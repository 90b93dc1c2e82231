/* The two passes over an array, as plain loops that a compiler can vectorize.
 *
 * The arithmetic is the NumPy reference's, in doubles. A vector holds twice as many floats, so they
 * stand in wherever the result is the same. Everything is inlined, so BY_FORMAT makes `format` a
 * constant in a loop. _kernel.c compiles the passes once for each instruction set. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define PREFETCH(address) __builtin_prefetch(address)
#define UNROLLED _Pragma("GCC unroll 16")
#define FOUR_AT_ONCE _Pragma("GCC unroll 4")
#else
#define INLINE static inline
#define ALIGNED
#define PREFETCH(address)
#define UNROLLED
#define FOUR_AT_ONCE
#endif

enum { BUCKETS = 32, BODY_BUCKETS = BUCKETS - 2 };
/* A block is the unit of work: rows of independent lanes, small enough to stay in the L1 cache. */
enum { LANES = 32, ROWS = 16, BLOCK = ROWS * LANES, BLOCKS_AHEAD = 4, CACHE_LINE = 64 };

typedef enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16 } Format;

typedef struct {
    const char *data;
    size_t size;
    Format format;
} Values;

/* Value i belongs to unit (i / run) % count. */
typedef struct {
    size_t count, run;
    double *peak, *total;
} Units;

typedef struct {
    double low, high;
} Range;

/* The sums are of finite values minus `shift`, which lies among them, so they do not cancel. */
typedef struct {
    double shift, least, most, total, squares, zeros, nan, inf;
} Survey;

INLINE size_t fewer(size_t a, size_t b) { return a < b ? a : b; }
INLINE double smaller(double a, double b) { return a < b ? a : b; }
INLINE double larger(double a, double b) { return a > b ? a : b; }

/* ---- Reading values ---- */

INLINE size_t width_of(Format format) { return format == FLOAT64 ? 8 : format == FLOAT32 ? 4 : 2; }

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE int32_t to_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Masks in place of branches, and no subnormal float on the way, which a processor may flush. */
INLINE float from_half(uint32_t half) {
    uint32_t exponent = half & 0x7c00, rebias = (127 - 15) << 23, sign = (half & 0x8000) << 16;
    uint32_t subnormal = 0u - (exponent == 0), special = 0u - (exponent == 0x7c00);
    uint32_t bits = ((half & 0x7fff) << 13) + rebias + (special & rebias) + (subnormal & 1 << 23);
    /* A subnormal half has been given a leading one, 2^-14, which is taken off again. */
    return from_bits(sign | bits) - from_bits(subnormal & (sign | (127 - 14) << 23));
}

/* Of any format but FLOAT64. */
INLINE float narrow_at(Values values, size_t i) {
    const void *data = values.data;
    switch (values.format) {
    case FLOAT32: return ((const float *)data)[i];
    case FLOAT16: return from_half(((const uint16_t *)data)[i]);
    default: return from_bits((uint32_t)((const uint16_t *)data)[i] << 16);
    }
}

INLINE double value_at(Values values, size_t i) {
    const void *data = values.data;
    return values.format == FLOAT64 ? ((const double *)data)[i] : narrow_at(values, i);
}

/* Calls `loop` with the format spelled out, so that the compiler makes a copy for each. */
#define BY_FORMAT(loop, values, ...)                                                             \
    (values.format == FLOAT32   ? loop((Values){values.data, values.size, FLOAT32}, __VA_ARGS__) \
     : values.format == FLOAT64 ? loop((Values){values.data, values.size, FLOAT64}, __VA_ARGS__) \
     : values.format == FLOAT16 ? loop((Values){values.data, values.size, FLOAT16}, __VA_ARGS__) \
                                : loop((Values){values.data, values.size, BFLOAT16}, __VA_ARGS__))

INLINE Values slice(Values values, size_t start, size_t most) {
    const char *data = values.data + start * width_of(values.format);
    return (Values){data, fewer(most, values.size - start), values.format};
}

/* The block at `start`. A later one is fetched from memory while this one is worked on. */
INLINE Values block_at(Values values, size_t start) {
    size_t later = start + BLOCKS_AHEAD * BLOCK, width = width_of(values.format);
    if (later + BLOCK <= values.size)
        FOUR_AT_ONCE for (size_t byte = 0; byte < BLOCK * width; byte += CACHE_LINE)
            PREFETCH(values.data + later * width + byte);
    return slice(values, start, BLOCK);
}

/* A copy in `room` of the finite values of a block. */
INLINE Values finite_of(Values block, double *room, size_t *nan) {
    size_t kept = 0;
    for (size_t i = 0; i < block.size; i++) {
        double value = value_at(block, i);
        *nan += value != value;
        room[kept] = value;
        kept += fabs(value) < INFINITY;
    }
    return (Values){(const char *)room, kept, FLOAT64};
}

/* ---- First pass: extremes, moments and units ---- */

typedef struct {
    double least[LANES], most[LANES], total[LANES], squares[LANES], zeros[LANES];
} Lanes;

/* Adds `rows` rows of `width` values to the first `width` lanes, comparing them as `real`s. */
#define DEFINE_SURVEY(name, real, read)                                                         \
    INLINE void name(Lanes *restrict lanes, Values values, size_t rows, size_t width,           \
                     double shift) {                                                            \
        _Pragma("omp simd") for (size_t lane = 0; lane < width; lane++) {                       \
            real least = read(values, lane), most = least;                                      \
            double total = lanes->total[lane], squares = lanes->squares[lane];                  \
            int zeros = 0;                                                                      \
            UNROLLED for (size_t row = 0; row < rows; row++) {                                  \
                real value = read(values, row * LANES + lane);                                  \
                double offset = value - shift;                                                  \
                least = least < value ? least : value;                                          \
                most = most > value ? most : value;                                             \
                zeros += value == 0;                                                            \
                total += offset;                                                                \
                squares += offset * offset;                                                     \
            }                                                                                   \
            lanes->least[lane] = smaller(lanes->least[lane], least);                            \
            lanes->most[lane] = larger(lanes->most[lane], most);                                \
            lanes->zeros[lane] += zeros;                                                        \
            lanes->total[lane] = total;                                                         \
            lanes->squares[lane] = squares;                                                     \
        }                                                                                       \
    }
DEFINE_SURVEY(survey_floats, float, narrow_at)
DEFINE_SURVEY(survey_doubles, double, value_at)

INLINE void survey_block(Values block, Lanes *restrict lanes, double shift) {
    if (block.size < BLOCK)
        for (size_t start = 0; start < block.size; start += LANES) {
            Values row = slice(block, start, LANES);
            survey_doubles(lanes, row, 1, row.size, shift);
        }
    else if (block.format == FLOAT64) survey_doubles(lanes, block, ROWS, LANES, shift);
    else if (shift == 0) survey_floats(lanes, block, ROWS, LANES, 0); /* with no subtraction */
    else survey_floats(lanes, block, ROWS, LANES, shift);
}

/* Adds one value each to a stretch of units. */
INLINE void add_across(Values values, double *restrict peak, double *restrict total) {
    for (size_t i = 0; i < values.size; i++) {
        double value = value_at(values, i);
        peak[i] = larger(peak[i], value);
        total[i] += value;
    }
}

/* Adds a stretch of values to one unit. */
INLINE void add_along(Values values, double *restrict peak, double *restrict total) {
    double most = *peak, sum = 0;
    if (values.size < LANES) { /* too few to pay for gathering the lanes */
        for (size_t i = 0; i < values.size; i++)
            most = larger(most, value_at(values, i)), sum += value_at(values, i);
    } else {
#pragma omp simd reduction(max : most) reduction(+ : sum)
        for (size_t i = 0; i < values.size; i++)
            most = larger(most, value_at(values, i)), sum += value_at(values, i);
    }
    *peak = most, *total += sum;
}

INLINE void survey_units(Values block, const Units *units, size_t start) {
    size_t unit = start / units->run % units->count, done = start % units->run;
    for (size_t at = 0; at < block.size; done = 0) {
        int across = units->run == 1;
        Values stretch = slice(block, at, across ? units->count - unit : units->run - done);
        if (across) add_across(stretch, units->peak + unit, units->total + unit);
        else add_along(stretch, units->peak + unit, units->total + unit);
        unit = across || unit + 1 == units->count ? 0 : unit + 1;
        at += stretch.size;
    }
}

/* Unless `careful`, takes every value to be finite; if one is not, the total shows it. */
INLINE void survey_pass(Values values, const Units *units, int careful, Survey *survey) {
    ALIGNED double room[BLOCK];
    ALIGNED Lanes lanes;
    size_t nan = 0, finite = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        lanes.least[lane] = INFINITY, lanes.most[lane] = -INFINITY;
        lanes.total[lane] = lanes.squares[lane] = lanes.zeros[lane] = 0;
    }
    for (size_t start = 0; start < values.size; start += BLOCK) {
        Values block = block_at(values, start);
        if (careful) block = BY_FORMAT(finite_of, block, room, &nan);
        else if (units) BY_FORMAT(survey_units, block, units, start);
        BY_FORMAT(survey_block, block, &lanes, survey->shift);
        finite += block.size;
    }
    UNROLLED for (int halvings = 1; halvings <= 5; halvings++) {
        for (size_t half = LANES >> halvings, lane = 0; lane < half; lane++) {
            lanes.least[lane] = smaller(lanes.least[lane], lanes.least[lane + half]);
            lanes.most[lane] = larger(lanes.most[lane], lanes.most[lane + half]);
            lanes.total[lane] += lanes.total[lane + half];
            lanes.squares[lane] += lanes.squares[lane + half];
            lanes.zeros[lane] += lanes.zeros[lane + half];
        }
    }
    *survey = (Survey){survey->shift,    lanes.least[0], lanes.most[0], lanes.total[0],
                       lanes.squares[0], lanes.zeros[0], (double)nan,
                       (double)(values.size - finite - nan)};
}

/* ---- Second pass: buckets ----
 *
 * Incrementing counts[bucket] cannot be vectorized. Instead each value becomes a word with the bit
 * of its bucket set, and the words are added bit by bit, the way a circuit adds: 32 counters side
 * by side, whose binary digits are spread over the words `ones`, `twos`, `fours` and `eights`. */

typedef struct {
    uint32_t ones[LANES], twos[LANES], fours[LANES], eights[LANES];
    /* Byte k of sixteens[j] counts the overflows of bucket 8k + j. */
    uint32_t sixteens[8][LANES];
} Counters;

/* A byte of `sixteens` gains at most one per block. A few values are quicker counted one by one. */
enum { BLOCKS_PER_DRAIN = 255, FEW_VALUES = 128 };
#define BYTE_ONES 0x01010101u

/* Adds a and b into a digit, and returns the carry. */
INLINE uint32_t add_bits(uint32_t *digit, uint32_t a, uint32_t b) {
    uint32_t either = a ^ b, carry = (a & b) | (either & *digit);
    *digit ^= either;
    return carry;
}

INLINE uint32_t add_four(uint32_t *ones, uint32_t *twos, const uint32_t *words) {
    uint32_t first = add_bits(ones, words[0], words[LANES]);
    return add_bits(twos, first, add_bits(ones, words[2 * LANES], words[3 * LANES]));
}

INLINE uint32_t add_eight(uint32_t *ones, uint32_t *twos, uint32_t *fours, const uint32_t *words) {
    uint32_t first = add_four(ones, twos, words);
    return add_bits(fours, first, add_four(ones, twos, words + 4 * LANES));
}

INLINE void add_block(Counters *restrict c, const uint32_t *restrict words) {
#pragma omp simd
    for (size_t lane = 0; lane < LANES; lane++) {
        uint32_t *ones = c->ones + lane, *twos = c->twos + lane, *fours = c->fours + lane;
        uint32_t first = add_eight(ones, twos, fours, words + lane);
        uint32_t second = add_eight(ones, twos, fours, words + lane + 8 * LANES);
        uint32_t carry = add_bits(c->eights + lane, first, second);
        UNROLLED for (int j = 0; j < 8; j++) c->sixteens[j][lane] += carry >> j & BYTE_ONES;
    }
}

INLINE void drain(Counters *restrict c, double *restrict counts) {
    for (int j = 0; j < 8; j++) {
        /* Two bytes at a time, each with 16 bits to be summed in. */
        for (int k = 0; k < 2; k++) {
            uint32_t rest = 0, sixteens = 0, pair = 0x00010001u;
            int bit = 8 * k + j;
            for (size_t lane = 0; lane < LANES; lane++) {
                rest += (c->ones[lane] >> bit & pair) + 2 * (c->twos[lane] >> bit & pair) +
                        4 * (c->fours[lane] >> bit & pair) + 8 * (c->eights[lane] >> bit & pair);
                sixteens += c->sixteens[j][lane] >> 8 * k & 0xff * pair;
            }
            counts[bit] += 16 * (sixteens & 0xffff) + (rest & 0xffff);
            counts[bit + 16] += 16 * (sixteens >> 16) + (rest >> 16);
        }
    }
}

INLINE double per_bucket_of(Range body) {
    return body.high > body.low ? BODY_BUCKETS / (body.high - body.low) : 1.0;
}

/* The arithmetic of reading.bucket_of. */
INLINE void find_buckets(Values block, Range body, uint32_t *restrict buckets) {
    double per_bucket = per_bucket_of(body);
    /* Clamping the position instead, between constants, leads GCC to slow comparisons. */
    double lowest = -0.5 / per_bucket, highest = (BODY_BUCKETS + 0.5) / per_bucket;
    for (size_t i = 0; i < block.size; i++) {
        double offset = smaller(larger(value_at(block, i) - body.low, lowest), highest);
        buckets[i] = (uint32_t)(int32_t)(offset * per_bucket + 1.0);
    }
}

/* The same in floats, as `(value - origin) * per_bucket + start`. The result is 32 too high, which
 * makes its bits a fixed-point number: the bucket, then FRACTION bits. Five roundings put it off by
 * under DOUBT in the last place, and `start` has DOUBT added. So the bucket is certain unless the
 * fraction is below twice that. A tail is clamped to the middle of `first` or `last`. */
typedef struct {
    int usable;
    float origin, per_bucket, start;
    int32_t first, last;
} Shortcut;

enum { FRACTION = 18, DOUBT = 4, PATIENCE = 8 };

INLINE int32_t middle_of(int bucket) { return to_bits(BUCKETS + 0.5f + (float)bucket); }

INLINE Shortcut shortcut_for(double least, Range body) {
    double per_bucket = per_bucket_of(body);
    int fits = per_bucket < 1e30 && larger(fabs(body.low), fabs(body.high)) < 1e30;
    if (!fits) return (Shortcut){0};
    float origin = (float)body.low;
    double lag = (origin - body.low) * per_bucket;
    double start = BUCKETS + 1 + lag + (double)DOUBT / (1 << FRACTION);
    /* With no value below the body, those on its first edge, as a ReLU's zeros are, are certain. */
    int32_t first = middle_of(least < body.low ? 0 : 1), last = middle_of(BUCKETS - 1);
    return (Shortcut){fabs(lag) < 1, origin, (float)per_bucket, (float)start, first, last};
}

/* Returns whether every bucket is certain. */
INLINE int guess_buckets(Values block, Shortcut by, uint32_t *restrict buckets) {
    if (block.format == FLOAT64) return 0;
    uint32_t least_fraction = UINT32_MAX;
    FOUR_AT_ONCE for (size_t i = 0; i < block.size; i++) {
        int32_t place = to_bits((narrow_at(block, i) - by.origin) * by.per_bucket + by.start);
        place = place > by.first ? place : by.first;
        place = place < by.last ? place : by.last;
        uint32_t fraction = (uint32_t)place & ((1 << FRACTION) - 1);
        least_fraction = least_fraction < fraction ? least_fraction : fraction;
        buckets[i] = (uint32_t)place >> FRACTION & (BUCKETS - 1);
    }
    return least_fraction >= 2 * DOUBT;
}

INLINE void count_pass(Values values, double least, Range body, int careful, double *counts) {
    ALIGNED double room[BLOCK];
    ALIGNED uint32_t words[BLOCK];
    ALIGNED Counters counters;
    if (values.size <= FEW_VALUES && !careful) {
        uint32_t tally[BUCKETS] = {0};
        BY_FORMAT(find_buckets, values, body, words);
        for (size_t i = 0; i < values.size; i++) tally[words[i]]++;
        for (size_t bucket = 0; bucket < BUCKETS; bucket++) counts[bucket] = tally[bucket];
        return;
    }
    Shortcut shortcut = shortcut_for(least, body);
    for (size_t start = 0, nan = 0; start < values.size;) {
        /* Values that crowd on an edge, as saturated ones do, spoil guess after guess. */
        int patience = shortcut.usable ? PATIENCE : 0;
        memset(&counters, 0, sizeof counters);
        for (int n = 0; n < BLOCKS_PER_DRAIN && start < values.size; n++, start += BLOCK) {
            Values block = block_at(values, start);
            if (careful) block = BY_FORMAT(finite_of, block, room, &nan);
            if (patience > 0 && BY_FORMAT(guess_buckets, block, shortcut, words)) patience++;
            else BY_FORMAT(find_buckets, block, body, words), patience -= 2;
            FOUR_AT_ONCE for (size_t i = 0; i < block.size; i++) words[i] = 1u << words[i];
            if (block.size < BLOCK)
                memset(words + block.size, 0, (BLOCK - block.size) * sizeof *words);
            add_block(&counters, words);
        }
        drain(&counters, counts);
    }
}

/* ---- Updates: every `stride`-th value of a weight, before a step and after it ---- */

INLINE void copy_sample(Values weight, size_t stride, char *restrict kept) {
    size_t width = width_of(weight.format);
    for (size_t i = 0; i < weight.size; i += stride, kept += width)
        memcpy(kept, weight.data + i * width, width);
}

INLINE void subtract_sample(Values weight, size_t stride, const char *kept, double *moved) {
    Values before = {kept, (weight.size + stride - 1) / stride, weight.format};
    if (stride == 1) /* apart, to be vectorized */
        for (size_t i = 0; i < before.size; i++)
            moved[i] = value_at(weight, i) - value_at(before, i);
    else
        for (size_t i = 0; i < before.size; i++)
            moved[i] = value_at(weight, i * stride) - value_at(before, i);
}
