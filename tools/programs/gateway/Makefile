# Builds one of the firmwares for BOARD=cortex-m4 or rv32. LTO=-flto turns LTO on.
# board.mk sets those two, the libraries' folders, and which firmware it is.
include board.mk

ifeq ($(BOARD),rv32)
CROSS = riscv64-unknown-elf-
TARGET = -march=rv32imac -mabi=ilp32 --specs=picolibc.specs
else
CROSS = arm-none-eabi-
TARGET = -mcpu=cortex-m4 -mthumb --specs=nano.specs
LIBRARIES = --specs=nosys.specs
endif
CC = $(CROSS)gcc
CFLAGS = $(TARGET) -Os $(LTO) -ffunction-sections -fdata-sections -DNDEBUG -w

ifeq ($(FIRMWARE),camera)
CPPFLAGS = -I$(STB)
OBJECTS = $(BOARD).o camera.o
else ifeq ($(FIRMWARE),panel)
CPPFLAGS = -I. -I$(EXPAT)/expat/lib
VPATH = $(EXPAT)/expat/lib
OBJECTS = $(BOARD).o panel.o xmlparse.o xmlrole.o xmltok.o
else ifeq ($(FIRMWARE),logger)
CPPFLAGS = -I$(CJSON) -I$(HTTP) -I$(CSV)
VPATH = $(CJSON) $(HTTP) $(CSV)
OBJECTS = $(BOARD).o logger.o cJSON.o cJSON_Utils.o http_parser.o libcsv.o
LIBRARIES += -u _printf_float -u _scanf_float -L. $(LIBC)
else
CPPFLAGS = -I$(ZLIB) -I$(YAML)/include -I$(HTTP) -I$(LZ4)/lib -DDYNAMIC_CRC_TABLE -DNO_GZIP \
    -DYAML_VERSION_STRING='"0"' -DYAML_VERSION_MAJOR=0 -DYAML_VERSION_MINOR=0 -DYAML_VERSION_PATCH=0
VPATH = $(ZLIB) $(YAML)/src $(HTTP) $(LZ4)/lib
OBJECTS = $(BOARD).o main.o http_parser.o lz4.o api.o reader.o scanner.o parser.o loader.o \
    emitter.o writer.o dumper.o adler32.o compress.o uncompr.o deflate.o trees.o inflate.o \
    inffast.o inftrees.o zutil.o
endif

app.bin: app.elf
	$(CROSS)objcopy -O binary $< $@

app.elf: $(OBJECTS) $(BOARD).ld
	$(CC) $(CFLAGS) -nostartfiles -T $(BOARD).ld -Wl,--gc-sections $(OBJECTS) $(LIBRARIES) -o $@

clean:
	rm -f *.o app.elf app.bin
