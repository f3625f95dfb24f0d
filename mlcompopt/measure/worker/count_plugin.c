/* A plugin for qemu that counts the guest's instructions, and writes them to a file by address.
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
word qemu_plugin_tb_vaddr(void *block);
void *calloc(word count, word size);
char *strdup(const char *text);
void *fopen(const char *path, const char *mode);
int fprintf(void *file, const char *format, ...);
int fclose(void *file);

int qemu_plugin_version = API_VERSION;

struct block {
  word address, length, runs;
  struct block *earlier;
};
static struct block *latest;

static void on_execution(unsigned cpu, void *block) {
  __atomic_fetch_add(&((struct block *)block)->runs, 1, __ATOMIC_RELAXED);
}

static void on_translation(word id, void *code) {
  struct block *block = calloc(1, sizeof *block);
  block->address = qemu_plugin_tb_vaddr(code);
  block->length = qemu_plugin_tb_n_insns(code);
  block->earlier = __atomic_exchange_n(&latest, block, __ATOMIC_ACQ_REL);
  qemu_plugin_register_vcpu_tb_exec_cb(code, on_execution, 0, block);
}

static void on_end(word id, void *path) {
  void *file = fopen(path, "a");
  if (file) {
    for (struct block *block = latest; block; block = block->earlier)
      fprintf(file, "%lu %lu\n", block->address, block->length * block->runs);
    fclose(file);
  }
}

int qemu_plugin_install(word id, void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_atexit_cb(id, on_end, strdup(argv[0] + sizeof "out=" - 1));
  return 0;
}
