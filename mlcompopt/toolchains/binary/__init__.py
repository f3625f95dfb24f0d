"""What the machine code of a linked ELF file does, whichever compiler made it."""
