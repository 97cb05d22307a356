# A task of a filtered resize: a band of a strip of one slice, by either order of the two passes.

from fastnorm._native.common.rows cimport real_type
from fastnorm._native.resize.filter_taps cimport AxisFilter, Taps
from fastnorm._native.resize.horizontal cimport (
    RowFilter, clip_row, filter_few_channels, filter_many_channels, read_run)
from fastnorm._native.resize.horizontal_bytes cimport ByteFilter, filter_byte_rows
from fastnorm._native.resize.horizontal_permuted cimport PERMUTED_ROWS, Permutation, filter_permuted_rows
from fastnorm._native.resize.samples cimport is_half, is_integer
from fastnorm._native.resize.vertical cimport VerticalSum, write_runs
from fastnorm._native.resize.vertical_bytes cimport write_byte_row
from fastnorm._native.runtime.job cimport ElementType, outlined
from fastnorm._native.simd.vector cimport IS_DOUBLE, idx, real

cdef enum:
    # In bytes: no vector is longer.
    MARGIN = 64
    LARGEST_GROUP = 16

cdef struct ResizeBand:
    RowFilter horizontal
    ByteFilter bytes
    const AxisFilter* vertical
    bint many_channels, permutes, in_bytes, stream
    ElementType source_type, out_type
    real unit_weight
    idx permuted_taps, permuted_pitch
    idx group, ring_rows  # rows are filtered `group` at a time
    idx row_bytes, out_row_bytes, out_pixel_step
    idx row_advance  # about so many source rows lie between the starts of two windows
    idx middle_bytes  # from one of the middle rows to the next
    # The rest is a task's own.
    const char* source
    char* out
    const Taps* taps
    idx rows, lowest, source_bytes
    const Permutation* permutations
    const real* permuted_table
    real* ring  # rows that have been filtered
    char* middle  # rows that have been summed vertically, and are yet to be filtered
    const char** window
    real* weights


cdef inline (idx, idx) bytes_under_strip(const RowFilter* horizontal) noexcept nogil:
    """Returns the offset of the lowest byte in a row, and a count of at least MARGIN if the row allows."""
    cdef const Taps* last = horizontal.columns + horizontal.pixels - 1
    cdef idx least = min(MARGIN // horizontal.size, horizontal.samples)
    cdef idx stop = max(least, min((last.first + last.count) * horizontal.pixel_step, horizontal.samples))
    cdef idx first = min(horizontal.columns.first * horizontal.pixel_step, stop - least)
    return (1 - stop if horizontal.mirrored else first) * horizontal.size, (stop - first) * horizontal.size


cdef inline void stage_permuted_rows(const ResizeBand* band, real* to, const char** rows) noexcept nogil:
    """Middle rows of reals serve as they are."""
    cdef const real* staged[PERMUTED_ROWS]
    cdef real* place
    cdef int shift = 1 + (band.horizontal.size > 2) + (band.horizontal.size > 4), i
    for i in range(PERMUTED_ROWS):
        staged[i] = <const real*>rows[i]
        if is_integer(band.horizontal.type) or not band.middle_bytes:
            place = band.horizontal.ring + 16 * band.permuted_taps + i * band.permuted_pitch
            read_run(&band.horizontal, place, rows[i] + band.lowest, band.source_bytes >> shift)
            staged[i] = place - (band.lowest >> shift)
    filter_permuted_rows(&band.horizontal, to, staged, band.permutations, band.permuted_table,
                         band.permuted_taps)


cdef inline outlined filter_rows(const ResizeBand* band, real* to, const char** rows) noexcept nogil:
    cdef idx i
    if band.many_channels:
        filter_many_channels(&band.horizontal, to, rows[0])
    elif band.permutes:
        stage_permuted_rows(band, to, rows)
    elif IS_DOUBLE or not band.in_bytes:
        filter_few_channels(&band.horizontal, to, rows)
    else:
        filter_byte_rows(&band.bytes, &band.horizontal, to, rows)
    for i in range(band.group if band.horizontal.clips and (band.many_channels or band.permutes) else 0):
        clip_row(&band.horizontal, to + i * band.horizontal.pitch)


cdef inline void write_row(const ResizeBand* band, idx y, Taps taps) noexcept nogil:
    cdef char* out = band.out + y * band.out_row_bytes
    cdef idx channels = band.horizontal.channels, count = band.horizontal.pixels * channels
    cdef idx run = count if band.out_pixel_step == channels else channels
    cdef VerticalSum sum = VerticalSum(out, band.window, taps, count, run, band.out_pixel_step, 0, 0,
                                       band.stream)
    if not IS_DOUBLE and band.in_bytes:
        write_byte_row(out, band.window, taps, count, band.vertical)
    else:
        write_runs(&sum, band.out_type, real_type())


cdef inline outlined horizontal_then_vertical(const ResizeBand* band) noexcept nogil:
    """The ring takes only the rows that some window has. `held` counts them from this window's first."""
    cdef const char* group[LARGEST_GROUP]
    cdef const Taps* taps = band.taps
    cdef const Taps* wanting = taps
    cdef const Taps* end = taps + band.rows
    cdef idx pitch = band.horizontal.pitch, room = band.ring_rows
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


cdef inline outlined sum_source_rows(const ResizeBand* band, char* to, Taps slices, Taps taps) noexcept nogil:
    """Samples are summed as they lie, whatever their order, and with any that lie between the pixels."""
    cdef Taps both = Taps(0, 0, band.weights)
    cdef idx size = band.horizontal.size, count = band.source_bytes >> ((size > 1) + (size > 2) + (size > 4))
    # Halves become reals in the middle rows, which is what `lowest` counts.
    cdef const char* source = band.source + (band.lowest >> is_half(band.source_type))
    cdef idx z, y
    for z in range(slices.count):
        for y in range(taps.count):
            band.window[both.count] = (source + z * band.horizontal.slice_bytes
                                       + (taps.first + y) * band.row_bytes)
            both.weights[both.count] = slices.weights[z] * taps.weights[y]
            both.count += 1
    cdef VerticalSum sum = VerticalSum(to, band.window, both, count, count, 0, band.row_advance,
                                       band.row_advance * band.row_bytes, False)
    if not IS_DOUBLE and band.in_bytes:
        write_byte_row(to, band.window, both, count, band.vertical)
    else:
        write_runs(&sum, band.horizontal.type, band.source_type)


cdef inline outlined vertical_then_horizontal(ResizeBand* band) noexcept nogil:
    cdef const char* group[LARGEST_GROUP]
    cdef Taps slices = band.horizontal.slices, alone = Taps(0, 1, &band.unit_weight)
    cdef idx top, rows, i
    band.horizontal.slices = alone
    for top from 0 <= top < band.rows by band.group:
        rows = min(band.group, band.rows - top)
        for i in range(rows):
            sum_source_rows(band, band.middle + i * band.middle_bytes, slices, band.taps[top + i])
        for i in range(band.group):
            group[i] = band.middle + min(i, rows - 1) * band.middle_bytes - band.lowest
        filter_rows(band, band.ring, group)
        for i in range(rows):
            band.window[0] = <char*>(band.ring + i * band.horizontal.pitch)
            write_row(band, top + i, alone)
