/* What an x86-64 processor can do. In a library that Zig links, __builtin_cpu_supports says no to everything. */
#ifndef FERRY_X86_H
#define FERRY_X86_H

#include <cpuid.h>
#include <immintrin.h>

#include "wire.h"

typedef struct {
    bool sse42, avx2, bmi2, vpclmulqdq;
} Instructions;

INLINE Instructions find_instructions(void) {
    unsigned a, b = 0, c = 0, d, basic = 0, saved = 0;
    __get_cpuid(1, &a, &d, &basic, &d);
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    bool avx2 = (saved & 6) == 6 && b & bit_AVX2; /* The system must save the wide registers too. */
    return (Instructions){basic & bit_SSE4_2, avx2, b & bit_BMI2, avx2 && basic & bit_PCLMUL && c & bit_VPCLMULQDQ};
}

#endif
