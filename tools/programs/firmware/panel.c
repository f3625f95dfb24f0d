// A control panel: reads its layout from XML, and adds up the widths of its buttons.
// It exits with 0 if the sum is right, and else with the number of the step that failed.
#include <stdlib.h>
#include <string.h>

#include "expat.h"

const char *volatile layout =
    "<?xml version='1.0'?><!DOCTYPE panel [<!ENTITY wide '40'>]>"
    "<panel><button width='&wide;'/><!-- spare --><row><button width='2'/></row></panel>";

static void opened(void *total, const char *name, const char **attributes) {
  if (!strcmp(name, "button")) *(int *)total += atoi(attributes[1]);
}

int main(void) {
  int total = 0;
  XML_Parser parser = XML_ParserCreate(NULL);
  if (!parser) return 1;
  XML_SetUserData(parser, &total);
  XML_SetStartElementHandler(parser, opened);
  if (XML_Parse(parser, layout, strlen(layout), 1) != XML_STATUS_OK) return 2;
  XML_ParserFree(parser);
  return total == 42 ? 0 : 3;
}
