#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The constants are laid out for a little-endian processor."
#endif

#if defined(__GNUC__) && defined(__ELF__) && defined(__thumb2__) && defined(__ARM_FEATURE_SIMD32)
#define HAS_DSP 1
#else
#define HAS_DSP 0
#endif

#if defined(__GNUC__)
#define MAY_ALIAS __attribute__((may_alias))
#define MAYBE_UNUSED __attribute__((unused))
#else
#define MAY_ALIAS
#define MAYBE_UNUSED
#endif

/* Kernels stay apart, so that their stack frames do not add up. Their loops are unrolled already. */
#if defined(__clang__)
#define APART __attribute__((noinline))
#define AS_WRITTEN _Pragma("clang loop unroll(disable)")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define APART __attribute__((noipa))
#define AS_WRITTEN _Pragma("GCC unroll 1")
#else
#define APART
#define AS_WRITTEN
#endif

typedef uint8_t *address;
