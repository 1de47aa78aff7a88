// The newer instruction sets are left out of a build whose compiler does not know them.
#pragma once

#ifdef __clang__
#define COMPILER_SINCE(GCC, CLANG) (__clang_major__ >= CLANG)
#else
#define COMPILER_SINCE(GCC, CLANG) (__GNUC__ >= GCC)
#endif

#if defined(__x86_64__)
#define BUILDS_AVX_VNNI COMPILER_SINCE(11, 12)
#define BUILDS_I8MM 0
#elif defined(__aarch64__)
#define BUILDS_AVX_VNNI 0
#define BUILDS_I8MM COMPILER_SINCE(10, 16)
#else
#define BUILDS_AVX_VNNI 0
#define BUILDS_I8MM 0
#endif
