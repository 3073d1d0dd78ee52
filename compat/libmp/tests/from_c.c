/* In C, a macro gives mp_register its two forms. */
#include <mp.h>

int register_from_c(void* data, size_t bytes, mp_reg_t* range, mp_reg_t* everything) {
  return mp_register(data, bytes, range) ||
         mp_register(NULL, 0, everything, IBV_EXP_ACCESS_ON_DEMAND);
}
