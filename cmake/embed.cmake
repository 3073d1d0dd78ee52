# cmake -Dinput=FILE -Doutput=FILE.c -Dsymbol=NAME -P embed.cmake: writes a file's bytes as a C array.
file(READ ${input} hex HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
file(WRITE ${output} "_Alignas(16) const unsigned char ${symbol}[] = {${bytes}};\n")
