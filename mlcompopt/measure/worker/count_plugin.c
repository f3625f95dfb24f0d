/* A plugin for qemu that counts the guest's instructions, and writes the total to a file.
 *
 * It declares the few functions that it needs, so that it compiles without qemu's headers.
 * The command line defines API_VERSION. The plugin's one argument is `out=FILE`.
 */
typedef unsigned long word;

void qemu_plugin_register_vcpu_tb_trans_cb(word id, void (*callback)(word, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*callback)(unsigned, void *),
                                          int flags, void *data);
void qemu_plugin_register_atexit_cb(word id, void (*callback)(word, void *), void *data);
word qemu_plugin_tb_n_insns(void *block);
char *strdup(const char *text);
void *fopen(const char *path, const char *mode);
int fprintf(void *file, const char *format, ...);
int fclose(void *file);

int qemu_plugin_version = API_VERSION;
static word total;

static void on_execution(unsigned cpu, void *length) {
  __atomic_fetch_add(&total, (word)length, __ATOMIC_RELAXED);
}

static void on_translation(word id, void *block) {
  void *length = (void *)qemu_plugin_tb_n_insns(block);
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_execution, 0, length);
}

static void on_end(word id, void *path) {
  void *file = fopen(path, "a");
  if (file) {
    fprintf(file, "totals: %lu\n", total);
    fclose(file);
  }
}

int qemu_plugin_install(word id, void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_atexit_cb(id, on_end, strdup(argv[0] + sizeof "out=" - 1));
  return 0;
}
