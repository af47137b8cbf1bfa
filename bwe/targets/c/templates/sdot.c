/* The 8-bit kernels again, for the Arm processors that have SDOT. Each call asks Linux which kind this one is. */
#if defined(__aarch64__) && defined(__linux__) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>

#define HAS_SDOT (1ul << 20) /* HWCAP_ASIMDDP, which older C libraries do not name */
#define CHOSEN(kernel) (getauxval(AT_HWCAP) & HAS_SDOT ? kernel##_sdot : kernel)

/* An assembler refuses the mnemonic unless it builds for Armv8.2, so the instruction is encoded here. */
INLINE int32x4 sdot(int32x4 sum, f4 a, f4 b) {
  __asm__(".ifndef .Lv0\n"
          ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
          ".set .Lv\\n, \\n\n"
          ".endr\n"
          ".endif\n"
          ".inst 0x4e809400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)"
          : "+w"(sum)
          : "w"(a), "w"(b));
  return sum;
}

@kernels@
#else
#define CHOSEN(kernel) kernel
#endif
