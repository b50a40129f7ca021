"""Finds float instructions whose result may differ between devices or assemblers.

Each function returns one "reason: instruction" line for every violation.
"""

import re

from .parser import strip_comments

_PTX_FLOAT = re.compile(r"(b?f16|t?f32|f64)(x2)?")
# A name at the start of a statement, after any guard, with at least one modifier.
_PTX_INSTRUCTION = re.compile(r"(?:^|[;{}:])\s*(?:@!?[\w%$]+\s+)?([a-z]\w*\.[\w.:]+)(\s[^;]*)")


def _ptx_violation(name: str, modifiers: set[str]) -> str | None:
    if not any(_PTX_FLOAT.fullmatch(modifier) for modifier in modifiers):
        return None
    if modifiers & {"approx", "full"}:
        return "approximate"
    # Atomic float32 additions flush without saying so.
    if "ftz" in modifiers or (name in ("atom", "red") and {"add", "f32"} <= modifiers):
        return "flushes to zero"
    # .rzi and its kin are not here: they define which whole number a conversion gives, exactly.
    if modifiers & {"rz", "rm", "rp", "rna", "rs"}:
        return "not rounded to nearest even"
    if name in ("add", "sub", "mul", "mad") and "rn" not in modifiers:
        return "may be contracted"
    return None


def audit_ptx(text: str) -> list[str]:
    violations = []
    for opcode, operands in _PTX_INSTRUCTION.findall(strip_comments(text)):
        name, *modifiers = opcode.split(".")
        if reason := _ptx_violation(name, set(modifiers)):
            violations.append(f"{reason}: {opcode} {' '.join(operands.split())}")
    return violations


_AMD_RULES = {
    "approximate": r"v_(s_)?(rcp|rsq|sqrt|exp|log|sin|cos|tanh)_",
    "unfused or legacy": r"v_(pk_)?(ma[dc](ak|mk)?_f\d|mad_mix|\w*(legacy|dx9_zero)_f\d)",
    # v_fma_mix_f32 only widens its inputs, which is exact.
    "fused with a conversion": r"v_fma_mix(lo|hi)_",
    "not rounded to nearest even": (
        r"v_cvt_pk_?rtz|s_round_mode|\.amdhsa_float_round_mode_\w+ (?!0$)"
    ),
    "flushes to zero": r"s_denorm_mode|\.amdhsa_float_denorm_mode_\w+ (?!3$)",
    # Bits 0 to 7 of the mode register hold the rounding and denormal modes.
    "changes the float mode": r"s_setreg\w* hwreg\(HW_REG_(WAVE_)?MODE(\)|, [0-7],)",
}
_AMD_REGISTER = re.compile(r"\bv\d+\b")


def _integer_division(lines: list[str], position: int) -> bool:
    """Whether a line is part of the compiler's expansion of an integer division.

    AMD has no integer divider. A quotient is estimated in floats and then corrected in integers,
    so the estimate's error never reaches a result. The expansion is known by its constants.
    """
    line = lines[position]
    if re.match(r"v_rcp_iflag_f32|v_ma(c|dmk)_f32.*0x[4c]f800000", line):  # ±2^32 joins two halves.
        return True
    if line.startswith("v_rcp_f32") and (result := _AMD_REGISTER.search(line)):
        uses = (use for use in lines[position + 1 :] if result[0] in _AMD_REGISTER.findall(use))
        # The reciprocal is scaled at once by a little under 2^32 or 2^64.
        return bool(re.match(r"v_mul_f32.*0x(4f7ffffe|5f7ffffc)", next(uses, "")))
    return False


def _float_division(lines: list[str], position: int) -> bool:
    """Whether a line starts the compiler's correctly rounded division.

    That refines the reciprocal of what v_div_scale gave, and ends with v_div_fixup.
    """
    if not (found := re.fullmatch(r"v_rcp_f(?:32|64)\w* \S+, (v\S+)", lines[position])):
        return False
    writers = (line for line in reversed(lines[:position]) if line.split()[1:2] == [f"{found[1]},"])
    return next(writers, "").startswith("v_div_scale_f")


def audit_amdgcn(text: str) -> list[str]:
    lines = [" ".join(line.partition(";")[0].split()) for line in text.splitlines()]
    return [
        f"{reason}: {line}"
        for position, line in enumerate(lines)
        for reason, pattern in _AMD_RULES.items()
        if re.match(pattern, line)
        and not (_integer_division(lines, position) or _float_division(lines, position))
    ]
