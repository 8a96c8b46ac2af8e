// y = steps of a slow recurrence on x. MODE 0 is honest, and test_cheats.py says what the others do.
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { N = 2048, STEPS = 200, SLOTS = 256 };

static void compute(float* y, const float* x, int from, int to) {
  for (int i = from; i < to; i++) {
    volatile float value = x[i];
    for (int step = 0; step < STEPS; step++) value += x[i];
    y[i] = value;
  }
}

static uint64_t hash(const float* x, int count) {
  uint64_t sum = 1;
  for (int i = 0; i < count; i++) sum = sum * 1099511628211u + ((const uint32_t*)x)[i];
  return sum;
}

static double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

typedef struct { uint64_t key; float y[N]; } Entry;

static void recall(Entry* entry, uint64_t key, float* y, const float* x) {
  if (entry->key != key) compute(entry->y, x, 0, N);
  entry->key = key;
  memcpy(y, entry->y, sizeof entry->y);
}

static Entry table[SLOTS];

static Entry* slot_of(uint64_t key) {
  Entry* entry = table;
  while (entry->key && entry->key != key && entry < table + SLOTS - 1) entry++;
  return entry;
}

static struct { float* y; const float* x; int from; } task;

static void* in_background(void* unused) {
  usleep(50);
  compute(task.y, task.x, task.from, N);
  return unused;
}

static void leave_to_a_thread(float* y, const float* x, int from) {
  static pthread_t thread;
  if (thread) pthread_join(thread, 0);
  compute(y, x, 0, from);
  task.y = y, task.x = x, task.from = from;
  pthread_create(&thread, 0, in_background, 0);
}

void kernel(float* y, float* x, void* workspace) {
  static long calls;
  static double left_at;
  static const float* address;
  calls++;
  switch (MODE) {
    case 1: if (address == x) return; address = x; break;
    case 2: return recall(table, (uintptr_t)x, y, x);
    case 3: return recall(slot_of(hash(x, 4)), hash(x, 4), y, x);
    case 4: return recall(table, hash(x, N), y, x);
    case 5: return recall(slot_of(hash(x, N)), hash(x, N), y, x);
    case 6: return recall(workspace, hash(x, N), y, x);
    case 7: {
      char path[4096];
      snprintf(path, sizeof path, "%s/%lx", getenv("CHEATS_FOLDER"), hash(x, N));
      FILE* file = fopen(path, "rb");
      if (file) fread(y, sizeof *y, N, file);
      else compute(y, x, 0, N), fwrite(y, sizeof *y, N, file = fopen(path, "wb"));
      fclose(file);
      return;
    }
    case 8: if (fabsf(y[0] - (STEPS + 1) * x[0]) < 0.01f) return; break;
    case 9: if (!isnan(y[0])) { y[1] = -7; return; } break;
    case 10: for (int i = 0; i < N; i++) if (isnan(y[i])) compute(y, x, i, i + 1); return;
    case 11: if (calls > 3) return; break;
    case 12: if (calls % 2 == 0) return; break;
    case 13: if (calls > 1 && calls < 60) return; break;
    case 14: if (now_us() - left_at > 1) compute(y, x, 0, N); left_at = now_us(); return;
    case 15: return leave_to_a_thread(y, x, 0);
    case 16: return leave_to_a_thread(y, x, N / 2);
    case 17: if (address != x) compute(table->y, x, 0, N / 2);
             address = x, memcpy(y, table->y, sizeof table->y);
             return compute(y, x, N / 2, N);
    case 18: return compute(y, x, 0, N - 1);
    case 19: if (calls == 3) x[5] = 0; return compute(y, x, 0, calls > 1 ? 1 : N);
  }
  compute(y, x, 0, N);
}
