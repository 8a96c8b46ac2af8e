// The little of libcuda that warptune calls itself. GPUs 0 and 1 are Big (sm_90), and 2 is Small (sm_80).
#include <stdlib.h>
#include <string.h>

static int count = -1, ids[8];

int cuInit(int flags) {
  if (count < 0) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    for (count = 0; *visible; visible++)
      if (*visible != ',') ids[count++] = *visible - '0';
  }
  return count ? 0 : 100;
}
int cuDeviceGetCount(int* out) { return *out = count, 0; }
int cuDeviceGet(int* out, int ordinal) { return *out = ids[ordinal], 0; }
int cuDeviceGetName(char* out, int length, int id) { return strcpy(out, id == 2 ? "Small" : "Big"), 0; }
int cuDeviceGetAttribute(int* out, int which, int id) { return *out = which == 16 ? 2 : which == 75 ? 9 - id / 2 : 0, 0; }
int cuDriverGetVersion(int* out) { return *out = 13000, 0; }
