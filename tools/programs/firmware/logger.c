// A data logger: reads a request and some samples, and reports them as JSON.
// It exits with 0 if the report is right, and else with the number of the step that failed.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cJSON_Utils.h"
#include "csv.h"
#include "http_parser.h"

const char *volatile request = "GET /boiler HTTP/1.1\r\nScale: 0.25\r\n\r\n";
const char *volatile samples = "10,20.5\n\"1e2\",-3\n";
const char *volatile patch = "[{\"op\":\"add\",\"path\":\"/unit\",\"value\":\"C\"}]";
static double scale;

static int setting(http_parser *parser, const char *text, size_t length) {
  char value[32];
  snprintf(value, sizeof value, "%.*s", (int)length, text);
  scale = strtod(value, NULL);
  return !cJSON_AddStringToObject(parser->data, "scale", value);
}

static void sample(void *text, size_t length, void *list) {
  cJSON_AddItemToArray(list, cJSON_CreateNumber(scale * strtod(text, NULL)));
}

int main(void) {
  cJSON *report = cJSON_CreateObject();
  http_parser reader = {.data = report};
  http_parser_init(&reader, HTTP_REQUEST);
  const http_parser_settings handlers = {.on_header_value = setting};
  if (http_parser_execute(&reader, &handlers, request, strlen(request)) != strlen(request)) return 1;
  cJSON *list = cJSON_AddArrayToObject(report, "samples");
  struct csv_parser parser;
  if (csv_init(&parser, CSV_APPEND_NULL)) return 2;
  csv_parse(&parser, samples, strlen(samples), sample, NULL, list);
  csv_fini(&parser, sample, NULL, list);
  csv_free(&parser);
  cJSON *before = cJSON_Duplicate(report, 1), *changes = cJSON_Parse(patch);
  if (cJSONUtils_ApplyPatches(report, changes)) return 3;
  if (!cJSON_Compare(cJSONUtils_GeneratePatches(before, report), changes, 1)) return 4;
  char *text = cJSON_PrintUnformatted(report);
  int status = strstr(text, "\"samples\":[2.5,5.125,25,-0.75]") ? 0 : 5;
  free(text);
  return status;
}
