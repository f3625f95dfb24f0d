// A camera: draws a test card, stores it as JPEG and PNG, and reads both back.
// It exits with 0 if the pictures are right, and else with the number of the step that failed.
#include <stdlib.h>
#include <string.h>

#define STB_IMAGE_IMPLEMENTATION
#define STBI_NO_STDIO
#define STBI_NO_THREAD_LOCALS
#define STBI_NO_LINEAR
#define STBI_NO_HDR
#include "stb_image.h"
#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STBI_WRITE_NO_STDIO
#include "stb_image_write.h"

volatile int side = 32;
static unsigned char card[32 * 32 * 3], file[8192];
static int length;

static void store(void *context, void *data, int size) {
  memcpy(file + length, data, size);
  length += size;
}

static int worst_error(void) {
  int width, height, channels, worst = 0;
  unsigned char *read = stbi_load_from_memory(file, length, &width, &height, &channels, 3);
  if (!read || width != side || height != side) return 255;
  for (unsigned at = 0; at < sizeof card; ++at)
    if (abs(read[at] - card[at]) > worst) worst = abs(read[at] - card[at]);
  stbi_image_free(read);
  length = 0;
  return worst;
}

int main(void) {
  for (unsigned at = 0; at < sizeof card; ++at) card[at] = at / 3 % 32 * 4 + at / 96 * (at % 3);
  if (!stbi_write_jpg_to_func(store, NULL, side, side, 3, card, 95)) return 1;
  if (worst_error() > 12) return 2;
  if (!stbi_write_png_to_func(store, NULL, side, side, 3, card, 0)) return 3;
  return worst_error() ? 4 : 0;
}
