/* Shares a kernel's programs out among threads. Building it also shows that the compiler works. */

#include <stdlib.h>

#include "vectors.h"

/* The gap between two threads' arrays. A core prefetches within a page, and would take lines that its neighbour writes. */
#define PAGE 4096
/* Arrays of up to this size are not worth an allocation. */
#define STACK_BYTES 16384

typedef void RunProgram(const void *arguments, void *scratch, i32 program, i32 programs);
/* GOMP_parallel, from the OpenMP runtime that torch has loaded. A second pool would fight its threads for the cores. */
typedef void InParallel(void (*work)(void *), void *launch, unsigned threads, unsigned flags);

typedef struct {
  RunProgram *run_program;
  const void *arguments;
  char *scratch;
  i64 scratch_bytes;
  i32 programs, threads;
  i32 started_threads;
  i64 taken_programs;
} Launch;

static void work(void *shared) {
  Launch *launch = shared;
  char *scratch = launch->scratch + launch->scratch_bytes * __atomic_fetch_add(&launch->started_threads, 1, __ATOMIC_RELAXED);
  for (;;) {
    /* Long runs first, which stream through memory, and short ones last, so that the threads end together. */
    i64 left = launch->programs - __atomic_load_n(&launch->taken_programs, __ATOMIC_RELAXED);
    i64 share = (left + launch->threads - 1) / launch->threads;
    if (left <= 0) break;
    i64 first = __atomic_fetch_add(&launch->taken_programs, share, __ATOMIC_RELAXED);
    for (i64 program = first; program < least(first + share, launch->programs); program++)
      launch->run_program(launch->arguments, scratch, program, launch->programs);
  }
#ifdef __x86_64__
  __asm__ volatile("sfence" ::: "memory"); /* or other threads might not yet see this one's streaming stores */
#endif
}

/* All that Python passes. ctypes takes longer over each separate argument than a small kernel runs. */
typedef struct {
  RunProgram *run_program;
  InParallel *in_parallel;
  i64 scratch_bytes;
  i32 programs, threads;
  char arguments[];
} Request;

/* Returns 0, having run nothing, if there is no memory for the threads' arrays. */
i32 launch_programs(const Request *request) {
  char on_stack[STACK_BYTES] __attribute__((aligned(64)));
  i64 scratch_bytes = request->scratch_bytes + PAGE, total = request->threads * scratch_bytes + 64;
  char *scratch = total <= STACK_BYTES ? on_stack : aligned_alloc(64, total);
  if (!scratch) return 0;
  Launch launch = {request->run_program, request->arguments, scratch, scratch_bytes, request->programs, request->threads};
  if (request->threads > 1) request->in_parallel(work, &launch, request->threads, 0);
  else work(&launch);
  if (scratch != on_stack) free(scratch);
  return 1;
}
