// Takes a request, rewrites the YAML in its body, and compresses that. Returns 0 if all is right.
#include <string.h>

#include "http_parser.h"
#include "lz4.h"
#include "yaml.h"
#include "zlib.h"

static const char request[] =
    "POST /set?unit=7 HTTP/1.1\r\nHost: node\r\nTransfer-Encoding: chunked\r\n\r\n"
    "11\r\na: &x [1, 'two']\n\r\n1d\r\nb:\n- *x\n- >\n  some\n  text\n\n\n\n\r\n0\r\n\r\n";
static const char expected[] = "a: &id001 [1, 'two']\nb:\n- *id001\n- >\n  some text\n";
static unsigned char body[256], text[4096], packed[4096], unpacked[4096];
static size_t body_size, text_size;

static int add_to_body(http_parser *parser, const char *part, size_t size) {
  memcpy(body + body_size, part, size);
  body_size += size;
  return 0;
}

static int receive(void) {
  http_parser parser;
  http_parser_settings settings = {.on_body = add_to_body};
  struct http_parser_url url = {0};
  http_parser_init(&parser, HTTP_REQUEST);
  return http_parser_execute(&parser, &settings, request, strlen(request)) == strlen(request) &&
         !http_parser_parse_url("http://node:81/set", 18, 0, &url) && url.port == 81;
}

static int rewrite(void) {
  yaml_parser_t parser;
  yaml_emitter_t emitter;
  yaml_document_t document;
  if (!yaml_parser_initialize(&parser) || !yaml_emitter_initialize(&emitter)) return 0;
  yaml_parser_set_input_string(&parser, body, body_size);
  yaml_emitter_set_output_string(&emitter, text, sizeof text, &text_size);
  return yaml_parser_load(&parser, &document) && yaml_emitter_dump(&emitter, &document) &&
         yaml_emitter_close(&emitter) && !strcmp((char *)text, expected);
}

static int deflates(void) {
  uLongf size = sizeof packed, again = sizeof unpacked;
  return compress(packed, &size, text, sizeof text) == Z_OK && size < sizeof text / 2 &&
         uncompress(unpacked, &again, packed, size) == Z_OK && !memcmp(text, unpacked, sizeof text);
}

static int packs(void) {
  memset(unpacked, 0, sizeof unpacked);
  int size = LZ4_compress_default((char *)text, (char *)packed, sizeof text, sizeof packed);
  return LZ4_decompress_safe((char *)packed, (char *)unpacked, size, sizeof text) == sizeof text &&
         !memcmp(text, unpacked, sizeof text);
}

int main(void) {
  if (!receive()) return 1;
  if (!rewrite()) return 2;
  for (size_t at = text_size; at < sizeof text; ++at) text[at] = text[at - text_size] + !(at % 97);
  return !deflates() ? 3 : !packs() ? 4 : 0;
}
