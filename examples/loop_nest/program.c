/* Builds the tuned matmul for a size as tuned.h says, loads it and calls it. It needs no Python. */

#include <dlfcn.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "tuned.h"

extern char** environ;
typedef void (*Matmul)(float* c, const float* a, const float* b, int n);

static Matmul build(const wt_matmul_recipe* recipe, const char* library) {
  const char* command[256] = {getenv("CC") ? getenv("CC") : "cc", "-o", library};
  for (int i = 0; recipe->arguments[i] && i < 252; i++) command[3 + i] = recipe->arguments[i];
  pid_t child;
  int status;
  if (posix_spawnp(&child, command[0], NULL, NULL, (char* const*)command, environ)) return NULL;
  if (waitpid(child, &status, 0) < 0 || status) return NULL;
  void* loaded = dlopen(library, RTLD_NOW);
  return loaded ? (Matmul)dlsym(loaded, recipe->entries[0]) : NULL;
}

int main(int count, char** words) {
  const int n = count > 1 ? atoi(words[1]) : 256;
  if (n < 1 || n > 4096) return fputs("Give a size from 1 to 4096.\n", stderr), 2;
  const wt_matmul_geometry g = {n};
  const wt_matmul_config* config = wt_matmul_select(NULL, &g, NULL, NULL).config;
  const Matmul matmul = config->recipe ? build(config->recipe, "./matmul.so") : NULL;
  if (!matmul) return fprintf(stderr, "Cannot build %s.\n", config->json), 1;

  float *a = malloc(3 * sizeof(float) * n * n), *b = a + n * n, *c = b + n * n;
  for (int i = 0; i < n * n; i++) a[i] = 1, b[i] = i % n;
  matmul(c, a, b, n);
  int wrong = 0;
  for (int i = 0; i < n * n; i++) wrong += c[i] != (float)n * (i % n);
  printf("%s: %d wrong elements\n", config->json, wrong);
  free(a);
  return wrong != 0;
}
