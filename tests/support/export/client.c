/* Selects an instance in C99, with no GPU. */
#include <gemmery.h>
#include <stdio.h>

int main(void) {
  gemmery_tensor tensors[] = {GEMMERY_TENSOR("a", NULL), GEMMERY_SCALAR("alpha", 0.5)};
  gemmery_problem problem = GEMMERY_PROBLEM("bf16_crc_bilinear", 4000, 4096, 1024, tensors, 2);
  gemmery_device device = GEMMERY_DEVICE("sm_90", 0);
  gemmery_options options = GEMMERY_OPTIONS;
  gemmery_choice choice = GEMMERY_CHOICE;
  if (gemmery_select(&problem, 1, &options, &device, &choice)) return puts(gemmery_last_error()), 1;
  puts(choice.instance->name);
  return 0;
}
