# cmake -Dinput=FILE -Doutput=FILE.c -Dsymbol=NAME -P embed.cmake: writes C that has a file's bytes
# as an array. The assembler reads them, since a compiler takes seconds for each megabyte.
file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        ".globl @symbol@\n"
        ".hidden @symbol@\n"
        "@symbol@: .incbin \"@input@\"\n"
        ".popsection");
]])
file(TOUCH ${output})
