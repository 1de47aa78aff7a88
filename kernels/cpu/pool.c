#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Longer than the host's work between two rounds, so that decoding never pays for a wake-up.
#define SPIN_SECONDS 0.002

// Each thread starts on its own run of tasks, which keeps its reads sequential, and then helps with the others'.
typedef struct {
  _Alignas(128) atomic_int next;
  int end, index;
  pthread_t thread;
  Pool* pool;
} Share;

struct Pool {
  _Alignas(128) atomic_uint job;  // odd while a job is open
  atomic_int inside, sleepers, stopping;
  Task task;
  void* context;
  int threads;
  pid_t owner;
  Share shares[];
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// True now and then, after letting a thread that shares this core run.
static int relax(unsigned spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
  return spins % 1024 == 0 && sched_yield() == 0;
}

static void take_tasks(Pool* pool, int thread) {
  for (int i = 0; i < pool->threads; ++i) {
    Share* share = &pool->shares[(thread + i) % pool->threads];
    for (int left; (left = share->end - atomic_load_explicit(&share->next, memory_order_relaxed)) > 0;) {
      // Each claim stalls the reads in flight, so claims start large. They shrink so that the threads end together.
      const int count = left / 4 + 1, first = atomic_fetch_add_explicit(&share->next, count, memory_order_relaxed);
      for (int index = first; index < first + count && index < share->end; ++index)
        pool->task(pool->context, index, thread);
    }
  }
}

static unsigned await_change(Pool* pool, unsigned seen) {
  double deadline = 0;
  for (unsigned spins = 1;; ++spins) {
    const unsigned job = atomic_load(&pool->job);
    if (job != seen) return job;
    if (!relax(spins)) continue;
    if (deadline == 0) deadline = now() + SPIN_SECONDS;
    if (now() < deadline) continue;
    atomic_fetch_add(&pool->sleepers, 1);
    syscall(SYS_futex, &pool->job, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    atomic_fetch_sub(&pool->sleepers, 1);
  }
}

static void* work(void* argument) {
  Share* share = argument;
  Pool* pool = share->pool;
  for (unsigned job = 0; !atomic_load(&pool->stopping);) {
    job = await_change(pool, job);
    if (job % 2 == 0) continue;
    // A job does not wait for a thread that has not entered it, so a descheduled one holds nobody up.
    atomic_fetch_add(&pool->inside, 1);
    if (atomic_load(&pool->job) == job) take_tasks(pool, share->index);
    atomic_fetch_sub(&pool->inside, 1);
  }
  return NULL;
}

static void announce(Pool* pool, unsigned change) {
  atomic_fetch_add(&pool->job, change);
  if (atomic_load(&pool->sleepers)) syscall(SYS_futex, &pool->job, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void pool_run(Pool* pool, int count, Task task, void* context) {
  if (count <= 1 || pool->threads == 1) {
    for (int index = 0; index < count; ++index) task(context, index, 0);
    return;
  }
  pool->task = task;
  pool->context = context;
  for (int i = 0; i < pool->threads; ++i) {
    atomic_store_explicit(&pool->shares[i].next, (int64_t)count * i / pool->threads, memory_order_relaxed);
    pool->shares[i].end = (int64_t)count * (i + 1) / pool->threads;
  }
  announce(pool, 1);
  take_tasks(pool, 0);
  atomic_fetch_add(&pool->job, 1);
  for (unsigned spins = 1; atomic_load(&pool->inside); ++spins)
    if (relax(spins) && pool->owner != getpid()) atomic_store(&pool->inside, 0);  // a thread was inside at a fork
}

Pool* pool_create(int threads) {
  const size_t bytes = sizeof(Pool) + threads * sizeof(Share);
  Pool* pool = aligned_alloc(_Alignof(Pool), bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->owner = getpid();
  sigset_t all, before;  // signals are for the host's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->threads = 1; pool->threads < threads; ++pool->threads) {
    Share* share = &pool->shares[pool->threads];
    share->pool = pool;
    share->index = pool->threads;
    if (pthread_create(&share->thread, NULL, work, share)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (pool->threads == threads) return pool;
  pool_destroy(pool);
  return NULL;
}

void pool_destroy(Pool* pool) {
  atomic_store(&pool->stopping, 1);
  announce(pool, 2);
  if (pool->owner == getpid())  // a forked child has no threads to wait for
    for (int i = 1; i < pool->threads; ++i) pthread_join(pool->shares[i].thread, NULL);
  free(pool);
}
