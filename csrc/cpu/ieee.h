#pragma once

#include "cpu.h"

#if FASTNOISE_X86
#include <xmmintrin.h>
#elif FASTNOISE_ARM && defined(_MSC_VER)
#include <intrin.h>
#elif !FASTNOISE_ARM
#include <fenv.h>
#endif

namespace fastnoise {

// While an IeeeMode exists, its thread rounds to nearest and keeps subnormals, whatever the program
// chose (torch.set_flush_denormal, say). The setting is per thread, so every worker needs its own.
class IeeeMode {
 public:
  IeeeMode(const IeeeMode&) = delete;
#if FASTNOISE_X86 || FASTNOISE_ARM
  IeeeMode() : saved_(get()) {
    if (saved_ & kModes) set(saved_ & ~kModes);
  }
  ~IeeeMode() {
    if (saved_ & kModes) set(saved_);
  }

 private:
#if FASTNOISE_X86
  static constexpr u64 kModes = 0xE040;  // MXCSR: flush to zero, rounding, denormals are zero.
  static u64 get() { return _mm_getcsr(); }
  static void set(u64 mode) { _mm_setcsr(u32(mode)); }
#else
  static constexpr u64 kModes = 0x5C80003;  // FPCR: AHP, FZ, RMode, FZ16, AH, FIZ.
#if defined(_MSC_VER)
  static u64 get() { return u64(_ReadStatusReg(ARM64_FPCR)); }
  static void set(u64 mode) { _WriteStatusReg(ARM64_FPCR, i64(mode)); }
#else
  static u64 get() {
    u64 mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode) : : "memory");
    return mode;
  }
  static void set(u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
#endif
  u64 saved_;
#else
  IeeeMode() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~IeeeMode() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
#endif
};

}  // namespace fastnoise
