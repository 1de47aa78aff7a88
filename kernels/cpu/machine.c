#include "machine.h"

#include <stdlib.h>

#include "isa/compilers.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

extern const Kernels avx512_kernels, avxvnni_kernels, avx2_kernels, i8mm_kernels, neon_kernels, plain_kernels;

typedef struct { const char* name; const Kernels* kernels; } InstructionSet;

#if BUILDS_AVX_VNNI
static int has_avx_vnni(void) {
#ifdef AVX_VNNI_EMULATED
  return 1;
#else
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#endif
}
#endif

static InstructionSet usable_set(int index) {
#if defined(__x86_64__)
  unsigned a, b, features = 0, d;
  __get_cpuid(1, &a, &b, &features, &d);
  const int avx2 = __builtin_cpu_supports("avx2") && (features & bit_FMA) && (features & bit_F16C);
#ifdef AVX512_EMULATED
  const int avx512 = avx2;
#else
  const int avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                     __builtin_cpu_supports("avx512vnni");
#endif
  if (avx512 && index-- == 0) return (InstructionSet){"avx512", &avx512_kernels};
#if BUILDS_AVX_VNNI
  if (avx2 && has_avx_vnni() && index-- == 0) return (InstructionSet){"avxvnni", &avxvnni_kernels};
#endif
  if (avx2 && index-- == 0) return (InstructionSet){"avx2", &avx2_kernels};
#elif defined(__aarch64__)
  const int neon = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#if BUILDS_I8MM
  if (neon && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) && index-- == 0) return (InstructionSet){"i8mm", &i8mm_kernels};
#endif
  if (neon && index-- == 0) return (InstructionSet){"neon", &neon_kernels};
#endif
  return index == 0 ? (InstructionSet){"plain", &plain_kernels} : (InstructionSet){NULL, NULL};
}

// The instruction sets that this processor runs, fastest first, and then null.
EXPORT const char* edgekit_instruction_set(int index) { return usable_set(index).name; }

EXPORT void edgekit_close(Machine* machine) {
  if (machine->pool) pool_destroy(machine->pool);
  free(machine->scratch);
  free(machine);
}

EXPORT Machine* edgekit_open(int instruction_set, int threads, int context) {
  Machine* machine = calloc(1, sizeof(Machine));
  if (!machine) return NULL;
  const size_t slots = ((size_t)context / TILE + 1) * TILE;
  machine->kernels = usable_set(instruction_set).kernels;
  machine->threads = threads;
  machine->scratch_floats = MAX_QUERIES * (MAX_HEAD_SIZE + slots) + slots;  // vectors, scores and one path
  machine->scratch_floats += (MAX_ROWS + TILE) * 2 * MAX_STATE_SIZE;          // a scan's tile, queries and keys
  _Static_assert(GATHERED_FLOATS <= MAX_QUERIES * MAX_HEAD_SIZE, "an expert's rows must fit too");
  machine->scratch = aligned_alloc(64, sizeof(float) * machine->scratch_floats * threads);
  machine->pool = pool_create(threads);
  if (machine->kernels && machine->scratch && machine->pool) return machine;
  edgekit_close(machine);
  return NULL;
}

enum { READ_PIECE = (1 << 20) / PLANES };
typedef struct { const Kernels* kernels; const char* start; size_t spacing; int prefetch; } Reading;

static void read_piece(void* context, int index, int thread) {
  const Reading* reading = context;
  (void)thread;
  reading->kernels->read_memory(reading->start + (size_t)index * READ_PIECE, READ_PIECE, reading->spacing,
                                reading->prefetch);
}

// Reads whole mebibytes on all threads, for the caller to time.
EXPORT void edgekit_read(Machine* machine, const char* start, int mebibytes, int prefetch) {
  const size_t spacing = (size_t)mebibytes * READ_PIECE - 17 * LINE;
  pool_run(machine->pool, mebibytes, read_piece, &(Reading){machine->kernels, start, spacing, prefetch});
}
