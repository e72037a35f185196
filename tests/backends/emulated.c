/* Runs one program's launches on a memory image, read from standard input and written back to standard output. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef int32_t Kernel(const int64_t *arguments, int64_t task, char *scratch, int64_t *report);

static int launch(Kernel *kernel, int64_t tasks, size_t scratch_bytes, const int64_t *arguments) {
  char *scratch = aligned_alloc(64, (scratch_bytes + 127) & ~63ul);
  int64_t report[2];
  *(int64_t *)scratch = 0;
  for (int64_t task = 0; task < tasks; ++task)
    if (kernel(arguments, task, scratch, report)) return 1;
  free(scratch);
  return 0;
}

#include "program.h"

int main(void) {
  char *image = aligned_alloc(64, IMAGE_BYTES);
  if (fread(image, 1, IMAGE_BYTES, stdin) != IMAGE_BYTES || run((int64_t)image)) return 1;
  return fwrite(image, 1, IMAGE_BYTES, stdout) != IMAGE_BYTES;
}
