/* The two passes over an array, as plain loops that a compiler can vectorize.
 *
 * Each pass widens a block of values to doubles in the L1 cache and works on that, so one body of
 * code serves four formats and agrees with the NumPy reference. _kernel.c compiles the passes once
 * for each instruction set. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define INLINE static inline
#define ALIGNED
#define PREFETCH(address)
#endif

enum { BUCKETS = 32, BODY_BUCKETS = BUCKETS - 2 };
enum { LANES = 32, BLOCK = 16 * LANES };

typedef enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, FORMATS } Format;
static const size_t WIDTHS[FORMATS] = {4, 8, 2, 2};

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

/* The sums are of finite values minus `shift`, which lies among them, so they do not cancel. */
typedef struct {
    double shift, least, most, total, squares, zeros, nan, inf;
} Survey;

INLINE size_t fewer(size_t a, size_t b) { return a < b ? a : b; }
INLINE double smaller(double a, double b) { return a < b ? a : b; }
INLINE double larger(double a, double b) { return a > b ? a : b; }

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_half(uint32_t half) {
    uint32_t magnitude = half & 0x7fff;
    uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    float normal = from_bits((magnitude << 13) + (rebias << 23));
    float value = magnitude < 0x400 ? (float)(int32_t)magnitude * 0x1p-24f : normal;
    return half & 0x8000 ? -value : value;
}

INLINE void widen(const Values *values, size_t start, size_t n, double *restrict block) {
    const void *from = values->data + start * WIDTHS[values->format];
    const float *singles = from;
    const uint16_t *halves = from;
    switch (values->format) {
    case FLOAT32:
        for (size_t i = 0; i < n; i++) block[i] = singles[i];
        break;
    case FLOAT16:
        for (size_t i = 0; i < n; i++) block[i] = from_half(halves[i]);
        break;
    case BFLOAT16:
        for (size_t i = 0; i < n; i++) block[i] = from_bits((uint32_t)halves[i] << 16);
        break;
    default:
        memcpy(block, from, n * sizeof *block);
    }
}

/* Widens the block at `start` and returns its length. The next but one loads during the work. */
INLINE size_t load_block(const Values *values, size_t start, double *block) {
    size_t n = fewer(BLOCK, values->size - start), width = WIDTHS[values->format];
    widen(values, start, n, block);
    size_t end = fewer(start + 3 * BLOCK, values->size) * width;
    for (size_t byte = (start + 2 * BLOCK) * width; byte < end; byte += 64)
        PREFETCH(values->data + byte);
    return n;
}

/* Moves the finite values to the front and returns how many they are. */
INLINE size_t keep_finite(double *block, size_t n, size_t *nan) {
    size_t kept = 0;
    for (size_t i = 0; i < n; i++) {
        double value = block[i];
        *nan += value != value;
        block[kept] = value;
        kept += fabs(value) < INFINITY;
    }
    return kept;
}

/* ---- First pass: extremes, moments and units ---- */

/* A survey in independent lanes, which are summed once at the end. */
typedef struct {
    double least[LANES], most[LANES], total[LANES], squares[LANES], zeros[LANES];
} Lanes;

INLINE void survey_value(Lanes *restrict lanes, size_t lane, double value, double shift) {
    double offset = value - shift;
    lanes->least[lane] = smaller(value, lanes->least[lane]);
    lanes->most[lane] = larger(value, lanes->most[lane]);
    lanes->total[lane] += offset;
    lanes->squares[lane] += offset * offset;
    lanes->zeros[lane] += value == 0 ? 1.0 : 0.0;
}

INLINE void survey_block(Lanes *restrict lanes, const double *block, size_t n, double shift) {
    size_t i = 0;
    for (; i + LANES <= n; i += LANES) {
#pragma omp simd
        for (size_t lane = 0; lane < LANES; lane++) survey_value(lanes, lane, block[i + lane], shift);
    }
    for (size_t lane = 0; i + lane < n; lane++) survey_value(lanes, lane, block[i + lane], shift);
}

INLINE void survey_units(const Units *units, const double *restrict block, size_t start, size_t n) {
    size_t unit = start / units->run % units->count, done = start % units->run;
    while (n) {
        size_t taken;
        if (units->run == 1) { /* one value each for a stretch of units */
            double *restrict peak = units->peak + unit, *restrict total = units->total + unit;
            taken = fewer(n, units->count - unit);
            for (size_t i = 0; i < taken; i++) {
                peak[i] = larger(block[i], peak[i]);
                total[i] += block[i];
            }
            unit += taken;
        } else { /* a stretch of values for one unit */
            double peak = -INFINITY, total = 0;
            taken = fewer(n, units->run - done);
#pragma omp simd reduction(max : peak) reduction(+ : total)
            for (size_t i = 0; i < taken; i++) {
                peak = larger(block[i], peak);
                total += block[i];
            }
            units->peak[unit] = larger(peak, units->peak[unit]);
            units->total[unit] += total;
            done = 0;
            unit++;
        }
        if (unit == units->count) unit = 0;
        block += taken;
        n -= taken;
    }
}

/* Unless `careful`, takes every value to be finite; if one is not, the total shows it. */
INLINE void survey_pass(const Values *values, const Units *units, int careful, Survey *survey) {
    ALIGNED double block[BLOCK];
    ALIGNED Lanes lanes;
    size_t nan = 0, finite = 0;
    for (size_t lane = 0; lane < LANES; lane++) {
        lanes.least[lane] = INFINITY, lanes.most[lane] = -INFINITY;
        lanes.total[lane] = lanes.squares[lane] = lanes.zeros[lane] = 0;
    }
    for (size_t start = 0; start < values->size; start += BLOCK) {
        size_t n = load_block(values, start, block);
        if (careful) n = keep_finite(block, n, &nan);
        else if (units->count) survey_units(units, block, start, n);
        survey_block(&lanes, block, n, survey->shift);
        finite += n;
    }
    Survey sum = {.shift = survey->shift, .least = INFINITY, .most = -INFINITY};
    for (size_t lane = 0; lane < LANES; lane++) {
        sum.least = smaller(lanes.least[lane], sum.least);
        sum.most = larger(lanes.most[lane], sum.most);
        sum.total += lanes.total[lane];
        sum.squares += lanes.squares[lane];
        sum.zeros += lanes.zeros[lane];
    }
    sum.nan = (double)nan, sum.inf = (double)(values->size - finite - nan);
    *survey = sum;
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

enum { BLOCKS_PER_DRAIN = 255 };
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

INLINE void count_block(Counters *restrict c, const uint32_t *restrict words) {
    ALIGNED uint32_t carries[LANES];
    for (size_t lane = 0; lane < LANES; lane++) {
        uint32_t *ones = c->ones + lane, *twos = c->twos + lane, *fours = c->fours + lane;
        uint32_t first = add_eight(ones, twos, fours, words + lane);
        uint32_t second = add_eight(ones, twos, fours, words + lane + 8 * LANES);
        carries[lane] = add_bits(c->eights + lane, first, second);
    }
    for (int j = 0; j < 8; j++)
        for (size_t lane = 0; lane < LANES; lane++)
            c->sixteens[j][lane] += carries[lane] >> j & BYTE_ONES;
}

INLINE void drain(Counters *restrict c, double *restrict counts) {
    for (int j = 0; j < 8; j++) {
        ALIGNED uint32_t rest[LANES];
        for (size_t lane = 0; lane < LANES; lane++)
            rest[lane] = (c->ones[lane] >> j & BYTE_ONES) + 2 * (c->twos[lane] >> j & BYTE_ONES) +
                         4 * (c->fours[lane] >> j & BYTE_ONES) +
                         8 * (c->eights[lane] >> j & BYTE_ONES);
        for (int k = 0; k < 4; k++) {
            uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
            for (size_t lane = 0; lane < LANES; lane++)
                sum += 16 * (c->sixteens[j][lane] >> 8 * k & 0xff) + (rest[lane] >> 8 * k & 0xff);
            counts[8 * k + j] += sum;
        }
    }
    memset(c, 0, sizeof *c);
}

INLINE void count_pass(const Values *values, double low, double high, int careful, double *counts) {
    ALIGNED double block[BLOCK];
    ALIGNED uint32_t words[BLOCK];
    ALIGNED Counters counters;
    double per_bucket = high > low ? BODY_BUCKETS / (high - low) : 1.0;
    size_t nan = 0, blocks = 0;
    memset(&counters, 0, sizeof counters);
    for (size_t start = 0; start < values->size; start += BLOCK) {
        size_t n = load_block(values, start, block);
        if (careful) n = keep_finite(block, n, &nan);
        for (size_t i = 0; i < n; i++) {
            double position = (block[i] - low) * per_bucket + 1.0;
            words[i] = 1u << (int32_t)smaller(larger(position, 0), BUCKETS - 1);
        }
        if (n < BLOCK) memset(words + n, 0, (BLOCK - n) * sizeof *words);
        count_block(&counters, words);
        if (++blocks % BLOCKS_PER_DRAIN == 0) drain(&counters, counts);
    }
    drain(&counters, counts);
}
