// Threads that share out numbered tasks. They spin between the stages of a step, and sleep when the model is idle.
#pragma once

typedef struct Pool Pool;
typedef void (*Task)(void* context, int index, int thread);

Pool* pool_create(int threads);  // counts the caller; null if the threads cannot be started
void pool_run(Pool* pool, int count, Task task, void* context);
void pool_destroy(Pool* pool);
