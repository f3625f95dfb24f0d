// A web endpoint: takes an HTTP request with a table of valves in XML, and answers a query on it.
// It exits with 0 if the answer is right, and else with the number of the step that failed.
#include <cstring>

#include "http_parser.h"
#include "pugixml.hpp"

const char *volatile request =
    "POST /valves HTTP/1.1\r\nHost: plant\r\nTransfer-Encoding: chunked\r\n\r\n"
    "25\r\n<plant><valve id='a' flow='3' on='1'/\r\n"
    "21\r\n><valve id='b' flow='9'/></plant>\r\n0\r\n\r\n";

struct Text : pugi::xml_writer {
  char bytes[256] = {};
  void write(const void *data, size_t size) override {
    strncat(bytes, static_cast<const char *>(data), size);
  }
};

int main() {
  Text body, reply;
  http_parser parser;
  http_parser_settings settings = {};
  settings.on_body = [](http_parser *self, const char *at, size_t length) {
    static_cast<Text *>(self->data)->write(at, length);
    return 0;
  };
  http_parser_init(&parser, HTTP_REQUEST);
  parser.data = &body;
  size_t length = strlen(request);
  if (http_parser_execute(&parser, &settings, request, length) != length) return 1;

  pugi::xml_document document;
  if (!document.load_string(body.bytes)) return 2;
  pugi::xml_node closed = document.select_node("//valve[not(@on) and @flow > 5]").node();
  if (strcmp(closed.attribute("id").value(), "b")) return 3;
  closed.append_attribute("on") = 1;
  closed.print(reply, "", pugi::format_raw);
  return strcmp(reply.bytes, "<valve id=\"b\" flow=\"9\" on=\"1\"/>") ? 4 : 0;
}
