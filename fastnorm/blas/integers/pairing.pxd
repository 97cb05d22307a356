# Where the product of int16 pairs its words, as blas/paired.pxd does with floats, and its loop for AVX2.
#
# Zen adds integers in twice as many units as multiply them. Without VNNI a pair takes four instructions, as
# two plain steps do, but only one of them needs a multiplier. The sums may wrap on the way, and still end as
# plain sums do.

from fastnorm._native.platform.vendor cimport cpu_is_amd
from fastnorm._native.simd.integer cimport vdot_pairs  # no-cython-lint: it brings in the header
from fastnorm._native.simd.vector cimport idx, real, vec

cdef extern from * nogil:
    r"""
    #if defined(FN_VNNI) && defined(FN_AVX512)
    #define HAS_WIDE_VNNI 1
    #else
    #define HAS_WIDE_VNNI 0
    #endif
    #define vadd_halves(a, b) ((vec)((fn_shorts)(a) + (fn_shorts)(b)))

    #if defined(FN_AVX2) && !defined(FN_VNNI)
    #define IS_PLAIN_AVX2 1
    /* It is in assembly because it needs every register, and this order: a row's products are added in the
       middle of the next row's work. On Zen 3 the obvious order is a fifth slower. */
    #define FN_Y(n) "%%ymm" #n
    #define FN_DO(code, a, to) code " " FN_Y(a) "," to "," to ";"
    #define FN_WEIGHTS(n, from, a, b) \
        "vmovdqu " #n "*64" from "," FN_Y(a) "; vmovdqu " #n "*64+32" from "," FN_Y(b) ";"
    #define FN_FACTORS(n, row, at, w, x, a, b) \
        "vpbroadcastd " #n "*4(%[" #row "],%[" #at "],4)," FN_Y(b) ";" \
        "vpaddw " FN_Y(w) "," FN_Y(b) "," FN_Y(a) ";" FN_DO("vpaddw", x, FN_Y(b))
    #define FN_ROW(n, row, a, b, c, d, between) \
        FN_FACTORS(n, row, k, 10, 11, a, b) between FN_FACTORS(n, row, far_k, 8, 9, c, d) \
        FN_DO("vpmaddwd", c, FN_Y(a)) FN_DO("vpmaddwd", d, FN_Y(b))
    #define FN_SUM(s, t, a, b) FN_DO("vpaddd", a, "%" #s) FN_DO("vpaddd", b, "%" #t)
    #define FN_PAIR(n) \
        FN_WEIGHTS(n, "(%[right])", 8, 9) FN_WEIGHTS(n, "(%[right],%[far])", 10, 11) \
        "prefetcht1 (%[ahead]); add %[ahead_step], %[ahead]; prefetcht0 (%[r" #n "],%[next]);" \
        FN_ROW(n, r0, 12, 13, 14, 15, "") \
        FN_ROW(n, r1, 14, 15, 12, 13, FN_SUM(0, 1, 12, 13)) \
        FN_ROW(n, r2, 12, 13, 14, 15, FN_SUM(2, 3, 14, 15)) \
        FN_ROW(n, r3, 14, 15, 12, 13, FN_SUM(4, 5, 12, 13)) FN_SUM(6, 7, 14, 15)

    FN_INLINE void add_all_pairs(vec *sums, const real **left, const real *right, idx pairs,
                                 const char *ahead, idx ahead_step, idx next_rows) {
        /* `k` rises to zero. `next` runs through the next rows a little faster, to reach their scales. */
        idx k, far_k, next = next_rows - 4 * pairs;
        __asm__("mov %[far], %[k]; shr $6, %[k]; neg %[k]; xor %k[far_k], %k[far_k]; .p2align 5; 1:"
                FN_PAIR(0) FN_PAIR(1) FN_PAIR(2) FN_PAIR(3)
                "add $256, %[right]; add $36, %[next]; add $4, %[far_k]; add $4, %[k]; jnz 1b"
                : "+x"(sums[0]), "+x"(sums[1]), "+x"(sums[2]), "+x"(sums[3]), "+x"(sums[4]), "+x"(sums[5]),
                  "+x"(sums[6]), "+x"(sums[7]), [k] "=&r"(k), [far_k] "=&r"(far_k), [right] "+&r"(right),
                  [ahead] "+&r"(ahead), [next] "+&r"(next)
                : [r0] "r"(left[0] + pairs), [r1] "r"(left[1] + pairs), [r2] "r"(left[2] + pairs),
                  [r3] "r"(left[3] + pairs), [far] "r"(64 * pairs), [ahead_step] "rm"(ahead_step)
                : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
    }
    #else
    #define IS_PLAIN_AVX2 0
    #define add_all_pairs(sums, left, right, pairs, ahead, ahead_step, next_rows) ((void)0)
    #endif
    """
    const bint HAS_WIDE_VNNI, IS_PLAIN_AVX2
    vec vadd_halves(vec, vec)
    # It takes four rows and a whole panel, over a multiple of four pairs. `next_rows` is in bytes.
    void add_all_pairs(vec* sums, const real** left, const real* right, idx pairs, const char* ahead,
                       idx ahead_step, idx next_rows)


cdef inline bint pairs_words() noexcept nogil:
    return (HAS_WIDE_VNNI or IS_PLAIN_AVX2) and cpu_is_amd()


cdef inline idx pairs_among(idx words) noexcept nogil:
    """So many of a block's first words are paired with the next so many. VNNI leaves a third plain."""
    return words // 3 if HAS_WIDE_VNNI else words >> 1
