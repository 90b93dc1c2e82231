"""The rules of `stats.reference` and `stats.body`, in Triton.

Three kernels run in turn, on the same programs. `survey` reads the tensors and leaves each
program's notes. `settle` makes statistics, units and a body of those; it reads a tensor only to
find the bulk among many zeros. `count` reads the tensors again, into buckets.

No program reads what another of the same kernel writes, and the one atomic operation adds whole
numbers, so there is no race and each run gives the same bits. Offsets are int64s throughout.
"""

import triton
import triton.language as tl

from layerboard.backends.torch.fused import jobs
from layerboard.stats import body, reading

WARPS = 8
IS_INTERPRETED = not isinstance(tl.zeros, triton.JITFunction)


def _numbered(count: int, first: int = 0) -> list[tl.constexpr]:
    return [tl.constexpr(first + each) for each in range(count)]


# A kernel can use a global only as a `constexpr`.
TILE_ROWS, TILE_COLUMNS = tl.constexpr(jobs.TILE_ROWS), tl.constexpr(jobs.TILE_COLUMNS)
MOST_PROGRAMS, MOST_JOBS = tl.constexpr(jobs.MOST_PROGRAMS), tl.constexpr(jobs.MOST_JOBS)
VECTOR, ROW_WIDTH, WIDTH = map(tl.constexpr, (jobs.VECTOR, jobs.ROW_WIDTH, jobs.WIDTH))
BUCKETS, RARE = tl.constexpr(reading.BUCKETS), tl.constexpr(reading.RARE)
PROBE_SIZE, FEWEST_PROBED = tl.constexpr(body.PROBE_SIZE), tl.constexpr(body.FEWEST_PROBED)
DEVIATIONS, FENCE_MARGIN = tl.constexpr(body.DEVIATIONS), tl.constexpr(body.FENCE_MARGIN)
TOO_WIDE, TOO_WIDE_FOR_BULK = tl.constexpr(body.TOO_WIDE), tl.constexpr(body.TOO_WIDE_FOR_BULK)
SPARSE, OUTLYING, MOST_OUTLIERS = map(
    tl.constexpr, (body.SPARSE, body.OUTLYING, body.MOST_OUTLIERS)
)
INFINITY = tl.constexpr(float("inf"))
# Tiles that are on their way from memory at once.
STAGES = tl.constexpr(4)

# The columns of a job.
ADDRESS, FIRST_PROGRAM, RESULT, UNIT_NOTES = _numbered(len(jobs.Place._fields))
GIVEN, PROBE = tl.constexpr(jobs.GIVEN), tl.constexpr(jobs.PROBE)
LENGTHS, STRIDES = tl.constexpr(jobs.LENGTHS), tl.constexpr(jobs.STRIDES)
_TILING = _numbered(len(jobs.Tiling._fields), jobs.TILING)
SIZE, ROWS, COLUMNS, ROW_STRIDE, COLUMN_STRIDE, SHORT, PLANES, AXES = _TILING[:8]
UNITS, KEEPS_ROWS, ACROSS, SEGMENT, SPLITS, SHARE, PROGRAMS, PROBED = _TILING[8:]

# A program's notes: from `survey`, from `settle`, and from `settle` in a job's first program.
_NOTES = _numbered(jobs.NOTES)
FINITE, ZEROS, INFINITE, LEAST, MOST, MEAN, STD, LOGS = _NOTES[:8]
BULK_LOW, BULK_HIGH, OUTLIERS = _NOTES[8:11]
NEEDS_BULK, NONZERO, BODY_LOW, BODY_HIGH, UNFENCED_WIDTH = _NOTES[11:]

# The columns of a result, which is a `ROW` and then the units.
_ROW = _numbered(len(reading.ROW.names or ()))
R_COUNT, R_MIN, R_MAX, R_MEAN, R_STD, R_NORM, R_ZEROS, R_NAN, R_INF, R_LOW, R_HIGH, R_BUCKETS = _ROW

# Left to itself, Triton compiles anew for an integer that is 1, or a multiple of 16.
_kernel = triton.jit(do_not_specialize=["address", "job_count"])


@_kernel
def survey(
    address: tl.int64,
    table: tl.tensor,
    job_count: tl.int32,
    codes: tl.tensor,
    notes: tl.tensor,
    results: tl.tensor,
    STORED: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    job, program, data = _begin(address, table, job_count, STORED, VECTORS)
    wide: tl.constexpr = codes.dtype.element_ty
    probe = _probe(job, data, codes)
    is_probed = tl.abs(probe) < INFINITY
    low = tl.min(tl.where(is_probed, probe, INFINITY))
    high = tl.max(tl.where(is_probed, probe, -INFINITY))
    # The logarithms are costly, and serve only a tensor that is mostly zeros.
    needs_logs = 4 * tl.sum((is_probed & (probe != 0)).to(tl.int32)) <= 3 * tl.load(job + PROBED)
    # The sums are of `value * scale - shift`. The probe suggests both, and if the values show
    # that a sum has cancelled or left the range of floats, this program reads them again.
    scale = _scale_for(low, high)
    shift = _nearest_zero(low, high) * scale
    tries = tl.full([], 0, tl.int32)
    while tries < 3:
        totals = tl.zeros([TILE_ROWS, TILE_COLUMNS], wide)
        highs = totals - INFINITY
        # What the units do not need is kept for four values at a time, which spares registers.
        blank = tl.zeros([TILE_ROWS, TILE_COLUMNS // 4], wide)
        lows, offsets, squares, logs = blank + INFINITY, blank, blank, blank
        finite = tl.zeros([TILE_ROWS, TILE_COLUMNS // 4], tl.int32)
        zeros, infinite = finite, finite
        tile, end = _share(job, program)
        while tile < end:
            walk, length = _walk(job, tile, end)
            for step in tl.range(length, num_stages=STAGES):
                values = _read(data, codes, walk, step, VECTORS)
                is_finite = tl.abs(values) < INFINITY
                highs = tl.maximum(highs, tl.where(is_finite, values, -INFINITY))
                totals += tl.where(is_finite, values, 0.0) * scale
                fours = tl.reshape(values, [TILE_ROWS, TILE_COLUMNS // 4, 4])
                is_counted = tl.abs(fours) < INFINITY
                finite += tl.sum(is_counted.to(tl.int32), 2)
                zeros += tl.sum((fours == 0).to(tl.int32), 2)
                infinite += tl.sum((tl.abs(fours) == INFINITY).to(tl.int32), 2)
                lows = tl.minimum(lows, tl.min(tl.where(is_counted, fours, INFINITY), 2))
                shifted = tl.where(is_counted, fours * scale - shift, 0.0)
                offsets += tl.sum(shifted, 2)
                squares += tl.sum(shifted * shifted, 2)
                if needs_logs:
                    logs += tl.sum(
                        tl.where(is_counted & (fours != 0), _log2(tl.abs(fours)), 0.0), 2
                    )
            tile += length

        counted, least, most = tl.sum(finite), tl.min(lows), tl.max(highs)
        offset = tl.sum(offsets) / counted
        variance = tl.maximum(tl.sum(squares) / counted - offset * offset, 0.0)
        unscale = 1.0 / scale.to(tl.float64)
        mean = (shift.to(tl.float64) + offset.to(tl.float64)) * unscale
        _note(notes, FINITE, counted)
        _note(notes, ZEROS, tl.sum(zeros))
        _note(notes, INFINITE, tl.sum(infinite))
        _note(notes, LEAST, least)
        _note(notes, MOST, most)
        _note(notes, MEAN, tl.where(least < most, mean, tl.where(counted > 0, least, 0.0)))
        _note(notes, STD, tl.where(least < most, tl.sqrt(variance.to(tl.float64)) * unscale, 0.0))
        _note(notes, LOGS, tl.where(needs_logs, tl.sum(logs), INFINITY))
        _note_units(job, program, notes, highs, totals, unscale)

        peak = tl.maximum(-least, most)
        is_scaled = (peak <= 0) | ((peak * scale > 2.0**-36) & (peak * scale < 2.0**36))
        is_centred = (least >= most) | (offset * offset <= 100 * variance)
        scale = tl.where(is_scaled, scale, _scale_for(least, most))
        shift = tl.where(is_scaled, shift + offset, _nearest_zero(least, most) * scale)
        tries += tl.where(is_scaled & is_centred, 3, 1)


@_kernel
def settle(
    address: tl.int64,
    table: tl.tensor,
    job_count: tl.int32,
    codes: tl.tensor,
    notes: tl.tensor,
    results: tl.tensor,
    STORED: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    job, program, data = _begin(address, table, job_count, STORED, VECTORS)
    result = results + tl.load(job + RESULT)
    _settle_units(job, program, notes, result + ROW_WIDTH)
    has_logs = _noted(notes, LOGS, tl.program_id(0)) < INFINITY
    if has_logs | (program == 0):
        counts = _all_noted(job, notes, FINITE, 0.0)
        finite, zeros = tl.sum(counts), tl.sum(_all_noted(job, notes, ZEROS, 0.0))
        least = tl.min(_all_noted(job, notes, LEAST, INFINITY))
        most = tl.max(_all_noted(job, notes, MOST, -INFINITY))
        scale = _scale_for(least, most)
        centre = _nearest_zero(least, most) * scale
        offsets = _all_noted(job, notes, MEAN, 0.0) * scale - centre
        offset = tl.sum(counts * offsets) / finite
        stds = _all_noted(job, notes, STD, 0.0) * scale
        variance = tl.sum(counts * (stds * stds + (offsets - offset) * (offsets - offset))) / finite
        mean = centre + offset
        squares, nonzero = finite * (mean * mean + variance), finite - zeros
        peak = tl.maximum(-least, most) * scale
        needs_bulk = has_logs & (nonzero >= FEWEST_PROBED) & (nonzero < finite * SPARSE)
        needs_bulk &= squares < peak * peak * MOST_OUTLIERS
        if needs_bulk:
            limit = tl.exp2(tl.sum(_all_noted(job, notes, LOGS, 0.0)) / nonzero) * OUTLYING
            _note_bulk(job, program, data, codes, notes, limit, VECTORS)
        if program == 0:
            mean = tl.minimum(tl.maximum(mean / scale, least), most)
            std = tl.sqrt(variance) / scale
            size = tl.load(job + SIZE).to(tl.float64)
            infinite = tl.sum(_all_noted(job, notes, INFINITE, 0.0))
            tl.store(result + R_COUNT, size)
            tl.store(result + R_MIN, least)
            tl.store(result + R_MAX, most)
            tl.store(result + R_MEAN, mean)
            tl.store(result + R_STD, std)
            tl.store(result + R_NORM, tl.sqrt(squares) / scale)
            tl.store(result + R_ZEROS, zeros)
            tl.store(result + R_NAN, size - finite - infinite)
            tl.store(result + R_INF, infinite)
            tl.store(result + R_BUCKETS + tl.arange(0, BUCKETS), tl.zeros([BUCKETS], tl.float64))
            _note(notes, NEEDS_BULK, needs_bulk.to(tl.int32))
            _note(notes, NONZERO, nonzero)
            _note_body(notes, _probe(job, data, codes), least, most, mean, std, nonzero / finite)


@_kernel
def count(
    address: tl.int64,
    table: tl.tensor,
    job_count: tl.int32,
    codes: tl.tensor,
    notes: tl.tensor,
    results: tl.tensor,
    STORED: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    job, program, data = _begin(address, table, job_count, STORED, VECTORS)
    result = results + tl.load(job + RESULT)
    low, high = _final_body(job, notes, result, codes.dtype.element_ty)
    if program == 0:
        tl.store(result + R_LOW, low.to(tl.float64))
        tl.store(result + R_HIGH, high.to(tl.float64))
    scale = _scale_for(low, high)
    start = low * scale
    per_unit = tl.where(high > low, 1 / (high * scale - start) * (BUCKETS - 2), 1.0)
    counts = tl.zeros([BUCKETS], tl.int32)
    tile, end = _share(job, program)
    # All that is not finite, padding too, goes to the first bucket and is taken out again.
    finite = _noted(notes, FINITE, tl.program_id(0)).to(tl.int64)
    surplus = (end - tile) * (TILE_ROWS * TILE_COLUMNS) - finite
    while tile < end:
        walk, length = _walk(job, tile, end)
        for step in tl.range(length, num_stages=STAGES):
            values = _read(data, codes, walk, step, VECTORS)
            position = (values * scale - start) * per_unit + 1
            position = tl.minimum(tl.maximum(position, 0.0), BUCKETS - 1.0)
            buckets = tl.where(tl.abs(values) < INFINITY, position, 0.0).to(tl.int32)
            flat = tl.reshape(buckets, [TILE_ROWS * TILE_COLUMNS], can_reorder=True)
            counts += tl.histogram(flat, BUCKETS)
        tile += length
    each = tl.arange(0, BUCKETS)
    added = counts - tl.where(each == 0, surplus, 0)
    tl.atomic_add(result + R_BUCKETS + each, added.to(tl.float64), sem="relaxed")


# ---- Reading a tensor ----


@triton.jit
def _begin(
    address: tl.tensor,
    table: tl.tensor,
    job_count: tl.tensor,
    STORED: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's job, its number among that job's programs, and the job's first value."""
    each = tl.arange(0, MOST_JOBS)
    firsts = tl.load(table + each * WIDTH + FIRST_PROGRAM, each < job_count, 2**31 - 1)
    job = table + (tl.sum((firsts <= tl.program_id(0)).to(tl.int32)) - 1) * WIDTH
    data = (address.to(tl.int64) + tl.load(job + ADDRESS)).to(tl.pointer_type(STORED))
    if VECTORS:
        data = tl.multiple_of(data, 16)
    return job, tl.program_id(0) - tl.load(job + FIRST_PROGRAM), data


@triton.jit
def _share(job: tl.tensor, program: tl.tensor) -> tuple[tl.tensor, ...]:
    """A program's first tile, and the one after its last."""
    segment, splits, share = tl.load(job + SEGMENT), tl.load(job + SPLITS), tl.load(job + SHARE)
    start = program // splits * segment
    first = start + program % splits * share
    return first, tl.minimum(first + share, start + segment)


@triton.jit
def _walk(job: tl.tensor, tile: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `_read` needs for the tiles from this one to the edge of its plane, and their number."""
    across, planes = tl.load(job + ACROSS), tl.load(job + PLANES)
    row_stride, column_stride = tl.load(job + ROW_STRIDE), tl.load(job + COLUMN_STRIDE)
    walked, plane, block = tile % across, tile // across % planes, tile // across // planes
    keeps_rows = tl.load(job + KEEPS_ROWS) != 0
    row = tl.where(keeps_rows, block, walked) * TILE_ROWS
    column = tl.where(keeps_rows, walked, block) * TILE_COLUMNS
    offset = row * row_stride + column * column_stride
    for axis in range(tl.load(job + AXES)):
        length = tl.load(job + LENGTHS + axis)
        offset += plane % length * tl.load(job + STRIDES + axis)
        plane = plane // length
    rows, columns = tl.load(job + ROWS) - row, tl.load(job + COLUMNS) - column
    down, right = tl.where(keeps_rows, 0, TILE_ROWS), tl.where(keeps_rows, TILE_COLUMNS, 0)
    short = tl.load(job + SHORT).to(tl.int32)
    walk = offset, rows, columns, short, down.to(tl.int64), right.to(tl.int64)
    return (walk, (row_stride, column_stride)), tl.minimum(end - tile, across - walked)


@triton.jit
def _read(
    data: tl.tensor, codes: tl.tensor, walk: tl.tensor, step: tl.tensor, VECTORS: tl.constexpr
) -> tl.tensor:
    """One tile of a walk, padded with NaN."""
    offset, rows, columns, short, down, right = walk[0]
    row_stride, column_stride = walk[1]
    last_row = tl.minimum(rows - down * step - 1, TILE_ROWS).to(tl.int32)
    width = tl.minimum(columns - right * step, TILE_COLUMNS).to(tl.int32)
    row, column = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_COLUMNS)[None, :]
    widths = tl.where(row < last_row, width, tl.where(row == last_row, width - short, 0))
    starts = offset + (down * row_stride + right * column_stride) * step + row * row_stride
    if VECTORS:
        # This changes no value, but shows the compiler that whole vectors can be loaded.
        widths = widths // VECTOR * VECTOR
        places = data + (starts // VECTOR * VECTOR + column)
    else:
        places = data + (starts + column * column_stride)
    return _load(places, column < widths, codes)


@triton.jit
def _probe(job: tl.tensor, data: tl.tensor, codes: tl.tensor) -> tl.tensor:
    each = tl.arange(0, PROBE_SIZE)
    return _load(data + tl.load(job + PROBE + each), each < tl.load(job + PROBED), codes)


@triton.jit
def _load(places: tl.tensor, inside: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """`codes` has the dtype of the arithmetic, and the value of each byte of a one-byte format."""
    stored = tl.load(places, inside)
    if stored.dtype == tl.uint8:  # an A100 cannot convert the newer float8s
        values = tl.load(codes + stored.to(tl.int32), inside)
    elif stored.dtype == tl.bfloat16:
        values = (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(codes.dtype.element_ty)
    return tl.where(inside, values, float("nan"))


# ---- Notes ----


@triton.jit
def _note(notes: tl.tensor, NAME: tl.constexpr, value: tl.tensor) -> None:
    tl.store(notes + tl.num_programs(0) * NAME + tl.program_id(0), value.to(tl.float64))


@triton.jit
def _noted(notes: tl.tensor, NAME: tl.constexpr, by: tl.tensor) -> tl.tensor:
    return tl.load(notes + tl.num_programs(0) * NAME + by)


@triton.jit
def _all_noted(
    job: tl.tensor, notes: tl.tensor, NAME: tl.constexpr, PADDING: tl.constexpr
) -> tl.tensor:
    """By each program of a job."""
    each = tl.arange(0, MOST_PROGRAMS)
    first = notes + tl.num_programs(0) * NAME + tl.load(job + FIRST_PROGRAM)
    return tl.load(first + each, each < tl.load(job + PROGRAMS), PADDING)


# ---- Units ----


@triton.jit
def _note_units(
    job: tl.tensor,
    program: tl.tensor,
    notes: tl.tensor,
    highs: tl.tensor,
    totals: tl.tensor,
    unscale: tl.tensor,
) -> None:
    """Each split of a job has a line of the units' peaks, and one of its part of their means."""
    units, splits = tl.load(job + UNITS), tl.load(job + SPLITS)
    if units > 0:
        line = notes + tl.load(job + UNIT_NOTES) + program % splits * 2 * units
        weight = units.to(tl.float64) / tl.load(job + SIZE).to(tl.float64)
        if tl.load(job + KEEPS_ROWS) != 0:
            _note_block(line, units, program // splits, highs, totals, weight, unscale, 1)
        else:
            _note_block(line, units, program // splits, highs, totals, weight, unscale, 0)


@triton.jit
def _note_block(
    line: tl.tensor,
    units: tl.tensor,
    block: tl.tensor,
    highs: tl.tensor,
    totals: tl.tensor,
    weight: tl.tensor,
    unscale: tl.tensor,
    WALKED: tl.constexpr,
) -> None:
    unit = block * highs.shape[1 - WALKED] + tl.arange(0, highs.shape[1 - WALKED])
    means = tl.sum(totals, WALKED).to(tl.float64) * weight * unscale
    tl.store(line + unit, tl.max(highs, WALKED).to(tl.float64), unit < units)
    tl.store(line + units + unit, means, unit < units)


@triton.jit
def _settle_units(job: tl.tensor, program: tl.tensor, notes: tl.tensor, result: tl.tensor) -> None:
    units, splits = tl.load(job + UNITS), tl.load(job + SPLITS)
    lines = notes + tl.load(job + UNIT_NOTES)
    for first_unit in range(program * 32, units, tl.load(job + PROGRAMS) * 32):
        unit = first_unit + tl.arange(0, 32)
        means = tl.zeros([32, 32], tl.float64)
        peaks = means - INFINITY
        for first_split in range(0, splits, 32):
            split = first_split + tl.arange(0, 32)[:, None]
            places = lines + split * 2 * units + unit[None, :]
            inside = (split < splits) & (unit[None, :] < units)
            peaks = tl.maximum(peaks, tl.load(places, inside, -INFINITY))
            means += tl.load(places + units, inside, 0.0)
        tl.store(result + unit, tl.max(peaks, 0), unit < units)
        tl.store(result + units + unit, tl.sum(means, 0), unit < units)


# ---- The body ----


@triton.jit
def _note_bulk(
    job: tl.tensor,
    program: tl.tensor,
    data: tl.tensor,
    codes: tl.tensor,
    notes: tl.tensor,
    limit: tl.tensor,
    VECTORS: tl.constexpr,
) -> None:
    limit = limit.to(codes.dtype.element_ty)
    lows = tl.zeros([TILE_ROWS, TILE_COLUMNS], codes.dtype.element_ty)
    highs, inside = lows, tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.int32)
    tile, end = _share(job, program)
    while tile < end:
        walk, length = _walk(job, tile, end)
        for step in tl.range(length, num_stages=STAGES):
            values = _read(data, codes, walk, step, VECTORS)
            is_inside = tl.abs(values) < limit
            lows = tl.where(is_inside, tl.minimum(lows, values), lows)
            highs = tl.where(is_inside, tl.maximum(highs, values), highs)
            inside += is_inside.to(tl.int32)
        tile += length
    _note(notes, BULK_LOW, tl.min(lows))
    _note(notes, BULK_HIGH, tl.max(highs))
    _note(notes, OUTLIERS, _noted(notes, FINITE, tl.program_id(0)) - tl.sum(inside))


@triton.jit
def _note_body(
    notes: tl.tensor,
    probe: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    nonzero_share: tl.tensor,
) -> None:
    """`core_of`, and `body_of` as far as the fence."""
    is_telling = (tl.abs(probe) < INFINITY) & (probe != 0)
    telling = tl.sum(is_telling.to(tl.int32))
    trimmed = (telling + RARE - 1) // RARE
    below = tl.sum((is_telling[None, :] & (probe[None, :] < probe[:, None])).to(tl.int32), 1)
    candidates = tl.where(is_telling, probe, -INFINITY)
    first = tl.max(tl.where(below <= trimmed, candidates, -INFINITY)).to(tl.float64)
    last = tl.max(tl.where(below < telling - trimmed, candidates, -INFINITY)).to(tl.float64)
    has_core = (telling >= FEWEST_PROBED) & (last > first)

    margin = std * DEVIATIONS / tl.sqrt(nonzero_share)
    low, high = tl.maximum(least, mean - margin), tl.minimum(most, mean + margin)
    many_zeros = nonzero_share < 1 - 1 / RARE
    first = tl.where(many_zeros & (first > 0), 0.0, first)
    last = tl.where(many_zeros & (last < 0), 0.0, last)
    fence_low = tl.maximum(least, first - (last - first) * FENCE_MARGIN)
    fence_high = tl.minimum(most, last + (last - first) * FENCE_MARGIN)
    is_fenced = has_core & (high - low > (fence_high - fence_low) * TOO_WIDE)
    _note(notes, UNFENCED_WIDTH, high - low)
    _note(notes, BODY_LOW, tl.where(is_fenced, fence_low, low))
    _note(notes, BODY_HIGH, tl.where(is_fenced, fence_high, high))


@triton.jit
def _final_body(
    job: tl.tensor, notes: tl.tensor, result: tl.tensor, WIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The rest of `body_of`, and then what was given."""
    first = tl.load(job + FIRST_PROGRAM)
    low, high = _noted(notes, BODY_LOW, first), _noted(notes, BODY_HIGH, first)
    if _noted(notes, NEEDS_BULK, first) != 0:
        bulk_low = tl.min(_all_noted(job, notes, BULK_LOW, 0.0))
        bulk_high = tl.max(_all_noted(job, notes, BULK_HIGH, 0.0))
        outliers = tl.sum(_all_noted(job, notes, OUTLIERS, 0.0))
        to_bulk = (outliers < 2.5 + _noted(notes, NONZERO, first) / 8) & (bulk_high > bulk_low)
        to_bulk &= _noted(notes, UNFENCED_WIDTH, first) > (bulk_high - bulk_low) * TOO_WIDE_FOR_BULK
        low, high = tl.where(to_bulk, bulk_low, low), tl.where(to_bulk, bulk_high, high)
    has_width = high.to(WIDE) > low.to(WIDE)
    low = tl.where(has_width, low, tl.load(result + R_MIN))
    high = tl.where(has_width, high, tl.load(result + R_MAX))
    given_low = tl.load(job + GIVEN).to(tl.float64, bitcast=True)
    given_high = tl.load(job + GIVEN + 1).to(tl.float64, bitcast=True)
    is_fixed = tl.load(job + GIVEN + 2) != 0
    low = tl.where(is_fixed, given_low, tl.minimum(low, given_low))
    high = tl.where(is_fixed, given_high, tl.maximum(high, given_high))
    return low.to(WIDE), high.to(WIDE)


# ---- Arithmetic ----


@triton.jit
def _scale_for(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A power of two that brings this range near -1..1. It and its inverse are normal floats."""
    peak = tl.maximum(-low, high)
    peak = tl.where((peak > 0) & (peak < INFINITY), peak, 1.0)
    if peak.dtype == tl.float64:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int64, bitcast=True) >> 52, 1), 2045)
        scale = ((2046 - exponent) << 52).to(tl.float64, bitcast=True)
    else:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 1), 253)
        scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _nearest_zero(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Within a range, which may be empty."""
    return tl.where(low <= high, tl.minimum(tl.maximum(low, 0.0), high), 0.0)


@triton.jit
def _log2(magnitudes: tl.tensor) -> tl.tensor:
    """Within 2e-4 for a float32, from its bits, in a third of the time and for subnormals too."""
    if magnitudes.dtype == tl.float64:
        logs = tl.log2(magnitudes)
    else:
        is_small = magnitudes < 2.0**-100
        bits = tl.where(is_small, magnitudes * 2.0**32, magnitudes).to(tl.int32, bitcast=True)
        part = ((bits & 0x7FFFFF) | 0x3F800000).to(tl.float32, bitcast=True) - 1
        curve = part * (1 - part) * (0.43807325 - part * (0.23669342 - part * 0.0803073))
        logs = bits.to(tl.float32) * 2.0**-23 - tl.where(is_small, 159.0, 127.0) + curve
    return logs
