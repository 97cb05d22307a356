# A task of a filtered resize: a band of a strip of one slice, by either order of the two passes.

from fastnorm._native.resize.horizontal cimport (
    Across, clip_row, filter_deep_row, filter_thin_rows, is_integer, read_run)
from fastnorm._native.resize.horizontal_bytes cimport Bytes, filter_byte_rows
from fastnorm._native.resize.vertical_bytes cimport write_byte_row
from fastnorm._native.resize.vertical cimport Advance, write_runs
from fastnorm._native.resize.horizontal_permuted cimport NEAR_ROWS, Gathering, filter_near_rows
from fastnorm._native.resize.filter_taps cimport Filter, Taps
from fastnorm._native.simd.vector cimport IS_DOUBLE, idx, real
from fastnorm._native.runtime.job cimport outlined

cdef enum:
    # In bytes: no vector is longer.
    MARGIN = 64
    LARGEST_GROUP = 16

cdef struct Band:
    Across across
    Bytes bytes
    const Filter* down
    bint deep, near, in_bytes, stream
    real one
    idx near_taps, near_pitch
    idx group, ring_rows  # rows are filtered `group` at a time
    idx row_bytes, out_row_bytes, out_pixel_step
    idx row_advance  # about so many source rows lie between the starts of two windows
    idx middle_bytes  # from one of the middle rows to the next
    # The rest is a task's own.
    const char* source
    char* out
    const Taps* taps
    idx rows, lowest, source_bytes
    const Gathering* gatherings
    const real* near_table
    real* ring  # rows that have been filtered
    char* middle  # rows that have been summed down, and are yet to be filtered
    const char** window
    real* weights


cdef inline (idx, idx) bytes_under_strip(const Across* across) noexcept nogil:
    """The offset of the lowest in a row, and their number. That is at least MARGIN, if the row allows."""
    cdef const Taps* last = across.columns + across.pixels - 1
    cdef idx least = min(MARGIN // across.size, across.samples)
    cdef idx stop = max(least, min((last.first + last.count) * across.pixel_step, across.samples))
    cdef idx first = min(across.columns.first * across.pixel_step, stop - least)
    return (1 - stop if across.mirrored else first) * across.size, (stop - first) * across.size


cdef inline void stage_near_rows(const Band* band, real* to, const char** rows) noexcept nogil:
    """Middle rows of reals serve as they are."""
    cdef const real* staged[NEAR_ROWS]
    cdef real* place
    cdef int shift = 1 + (band.across.size > 2) + (band.across.size > 4), i
    for i in range(NEAR_ROWS):
        staged[i] = <const real*>rows[i]
        if is_integer(&band.across) or not band.middle_bytes:
            place = band.across.ring + 16 * band.near_taps + i * band.near_pitch
            read_run(&band.across, place, rows[i] + band.lowest, band.source_bytes >> shift)
            staged[i] = place - (band.lowest >> shift)
    filter_near_rows(&band.across, to, staged, band.gatherings, band.near_table, band.near_taps)


cdef inline outlined filter_rows(const Band* band, real* to, const char** rows) noexcept nogil:
    cdef idx i
    if band.deep:
        filter_deep_row(&band.across, to, rows[0])
    elif band.near:
        stage_near_rows(band, to, rows)
    elif IS_DOUBLE or not band.in_bytes:
        filter_thin_rows(&band.across, to, rows)
    else:
        filter_byte_rows(&band.bytes, &band.across, to, rows)
    for i in range(band.group if band.across.clips and (band.deep or band.near) else 0):
        clip_row(&band.across, to + i * band.across.pitch)


cdef inline void write_row(const Band* band, idx y, Taps taps) noexcept nogil:
    cdef char* out = band.out + y * band.out_row_bytes
    cdef idx channels = band.across.channels, count = band.across.pixels * channels
    if not IS_DOUBLE and band.in_bytes:
        write_byte_row(out, band.window, taps, count, band.down)
    else:
        write_runs(out, band.across.size, band.window, sizeof(real), taps, count,
                   count if band.out_pixel_step == channels else channels, band.out_pixel_step,
                   Advance(0, 0), band.stream)


cdef inline outlined across_then_down(const Band* band) noexcept nogil:
    """The ring takes only the rows that some window has. `held` counts them from this window's first."""
    cdef const char* group[LARGEST_GROUP]
    cdef const Taps* taps = band.taps
    cdef const Taps* wanting = taps
    cdef const Taps* end = taps + band.rows
    cdef idx pitch = band.across.pitch, room = band.ring_rows
    cdef idx row = 0, held = 0, oldest = 0, free = 0, passed, y, i
    for y in range(band.rows):
        while held < taps[y].count:
            for i in range(band.group):
                while wanting < end and max(row, wanting.first) >= wanting.first + wanting.count:
                    wanting += 1
                if wanting < end:
                    row = max(row, wanting.first) + 1
                group[i] = band.source + (row - 1) * band.row_bytes
            filter_rows(band, band.ring + free * pitch, group)
            held += band.group
            free = 0 if free + band.group == room else free + band.group
        for i in range(taps[y].count):
            band.window[i] = <char*>(band.ring + (oldest + i - (room if oldest + i >= room else 0)) * pitch)
        write_row(band, y, taps[y])
        passed = min(taps[y + 1].first - taps[y].first, taps[y].count) if y + 1 < band.rows else 0
        held, oldest = held - passed, oldest + passed
        oldest -= room if oldest >= room else 0


cdef inline outlined sum_source_rows(const Band* band, char* to, Taps slices, Taps taps) noexcept nogil:
    """Samples are summed as they lie, whatever their order, and with any that lie between the pixels."""
    cdef Taps both = Taps(0, 0, band.weights)
    cdef idx size = band.across.size, count = band.source_bytes, z, y
    cdef Advance advance = Advance(band.row_advance, band.row_advance * band.row_bytes)
    for z in range(slices.count):
        for y in range(taps.count):
            band.window[both.count] = (band.source + z * band.across.slice_bytes
                                       + (taps.first + y) * band.row_bytes + band.lowest)
            both.weights[both.count] = slices.weights[z] * taps.weights[y]
            both.count += 1
    if not IS_DOUBLE and band.in_bytes:
        write_byte_row(to, band.window, both, count, band.down)
    else:
        count >>= (size > 1) + (size > 2) + (size > 4)
        write_runs(to, size, band.window, size, both, count, count, 0, advance, False)


cdef inline outlined down_then_across(Band* band) noexcept nogil:
    cdef const char* group[LARGEST_GROUP]
    cdef Taps slices = band.across.slices, alone = Taps(0, 1, &band.one)
    cdef idx top, rows, i
    band.across.slices = alone
    for top from 0 <= top < band.rows by band.group:
        rows = min(band.group, band.rows - top)
        for i in range(rows):
            sum_source_rows(band, band.middle + i * band.middle_bytes, slices, band.taps[top + i])
        for i in range(band.group):
            group[i] = band.middle + min(i, rows - 1) * band.middle_bytes - band.lowest
        filter_rows(band, band.ring, group)
        for i in range(rows):
            band.window[0] = <char*>(band.ring + i * band.across.pitch)
            write_row(band, top + i, alone)
