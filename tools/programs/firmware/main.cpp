// A sensor gateway: takes its settings as XML, and packs readings as compressed JSON.
// It exits with 0 if they come back unchanged, and else with the number of the step that failed.
#include <cstdlib>
#include <cstring>

#include "cJSON.h"
#include "double-conversion/double-conversion.h"
#include "lz4.h"
#include "tinyxml2.h"

namespace dc = double_conversion;

const char *volatile settings =
    "<?xml version='1.0'?><gateway site='north &amp; east'><!-- calibrated -->"
    "<sensor name='heat' gain='0.125'/><sensor name='damp' gain='2.5e-3'/></gateway>";

static double number(const char *text) { return strtod(text, nullptr); }

static cJSON *readings(double gain) {
  cJSON *list = cJSON_CreateArray();
  for (int count = 1; count <= 8; ++count) {
    char text[40];
    dc::StringBuilder builder(text, sizeof text);
    dc::DoubleToStringConverter::EcmaScriptConverter().ToShortest(gain * count / 3, &builder);
    cJSON_AddItemToArray(list, cJSON_CreateString(builder.Finalize()));
  }
  return list;
}

int main() {
  tinyxml2::XMLDocument document;
  if (document.Parse(settings) != tinyxml2::XML_SUCCESS) return 1;
  tinyxml2::XMLElement *root = document.RootElement();
  cJSON *message = cJSON_CreateObject();
  cJSON_AddStringToObject(message, "site", root->Attribute("site"));
  for (auto *sensor = root->FirstChildElement(); sensor; sensor = sensor->NextSiblingElement()) {
    double gain = number(sensor->Attribute("gain"));
    cJSON_AddItemToObject(message, sensor->Attribute("name"), readings(gain));
    sensor->SetAttribute("state", "sent");
  }

  static char packed[1024], unpacked[1024];
  const char *text = cJSON_PrintUnformatted(message);
  int length = strlen(text) + 1;
  int size = LZ4_compress_default(text, packed, length, sizeof packed);
  if (LZ4_decompress_safe(packed, unpacked, size, sizeof unpacked) != length) return 2;

  cJSON *received = cJSON_Parse(unpacked);
  if (!cJSON_Compare(message, received, true)) return 3;
  if (strcmp(cJSON_GetStringValue(cJSON_GetObjectItem(received, "site")), "north & east")) return 4;
  cJSON *last = cJSON_GetArrayItem(cJSON_GetObjectItem(received, "damp"), 7);
  if (number(cJSON_GetStringValue(last)) != 2.5e-3 * 8 / 3) return 5;
  cJSON_Delete(received);

  tinyxml2::XMLPrinter printer;
  document.Print(&printer);
  return strstr(printer.CStr(), "gain=\"0.125\" state=\"sent\"") ? 0 : 6;
}
