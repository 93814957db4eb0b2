"""Reads Ascend's intermediate code for faults that its compilers do not report."""

import re

from fused_ops_autotune.compilers import hivm, mlir
from fused_ops_autotune.compilers.ascend import lower
from fused_ops_autotune.compilers.jobs import Job, Outcome

from fused_ops.backends.ascend import ASCEND, is_950

_Definitions = dict[str, tuple[str, list[str], str]]  # value -> operation, operands, the rest of its line
_RESHAPES = ("tt.broadcast", "tt.expand_dims")


def _definitions(ttir: str) -> _Definitions:
    """Names are reused between regions, so each definition is renamed, and uses refer to the latest."""
    definitions: _Definitions = {}
    latest: dict[str, str] = {}
    for number, line in enumerate(ttir.splitlines()):
        if found := re.match(r'\s*(?:(%\w+)(?::\d+)? = )?"?([a-z]+\.[\w.]+)"?(.*)', line):
            result, operation, rest = found.groups()
            definitions[f"@{number}"] = operation, [latest.get(name, name) for name in re.findall(r"%\w+", rest)], rest
            latest[result] = f"@{number}"
    return definitions


def _is_uniform(value: str, definitions: _Definitions) -> bool:
    operation, operands, _ = definitions.get(value, ("", [], ""))
    return operation in ("tt.splat", "arith.constant") or (
        operation in _RESHAPES and _is_uniform(operands[0], definitions)
    )


def _is_index(value: str, definitions: _Definitions) -> bool:
    """Returns whether the value is an arange plus a scalar."""
    operation, operands, _ = definitions.get(value, ("", [], ""))
    if operation == "arith.addi":
        return any(_is_index(a, definitions) and _is_uniform(b, definitions) for a, b in (operands, operands[::-1]))
    return operation == "tt.make_range" or (
        operation in (*_RESHAPES, "arith.extsi") and _is_index(operands[0], definitions)
    )


def _is_range_mask(value: str, definitions: _Definitions) -> bool:
    operation, operands, rest = definitions.get(value, ("", [], ""))
    if operation in (*_RESHAPES, "arith.andi"):
        return all(_is_range_mask(operand, definitions) for operand in operands)
    if operation == "arith.cmpi" and rest.split()[0] == "slt,":
        return _is_index(operands[0], definitions) and _is_uniform(operands[1], definitions)
    return operation == "arith.constant"


def hazards(ttir: str) -> list[str]:
    """Finds code that compiles without complaint and then computes something else."""
    definitions, found = _definitions(ttir), set()
    for name, (operation, operands, rest) in definitions.items():
        if operation == "arith.extf" and definitions.get(operands[0], ("",))[0] == "arith.truncf":
            found.add("casts down and up again, which ascendnpu-ir 1.0.0 deletes")
        if operation == "arith.truncf" and re.search(r": f32 to bf16", rest):
            found.add("casts a scalar to bfloat16, whose ties ascendnpu-ir 1.0.0 rounds away from zero")
        if (
            operation == "arith.shrui"
            and "tensor" in rest
            and any(name in used and user != "arith.andi" for user, used, _ in definitions.values())
        ):
            found.add("has an unsigned shift with no mask after it, which becomes a signed one")
        if operation in ("arith.divsi", "arith.divui") and "tensor<" in rest:
            found.add("divides integer vectors, which goes through float32")
        masks = operands[1:2] if operation == "tt.load" else operands[2:3] if operation == "tt.store" else []
        if masks and not _is_range_mask(masks[0], definitions):
            found.add("has a mask that is not a simple range, which does not guard memory")
    return sorted(found)


def compile_job(job: Job) -> Outcome:
    lowered = lower(job)
    kernel = hivm.Kernel(mlir.parse_kernel(lowered.hivm))
    used, doubled = kernel.buffer_bytes(), kernel.is_double_buffered()
    outcome = Outcome(hazards(lowered.ttir), figures={"buffer_bytes": used, "double_buffered": doubled})
    if job.read_bytes and not is_950(job.target):  # whose vector code has other instructions
        outcome.main_loops = kernel.main_loops()
    if used > ASCEND.buffer_bytes(job.target):
        outcome.errors.append(f"needs {used} bytes of the unified buffer")
    if job.read_bytes and dict(job.options)["multibuffer"] and not doubled:
        outcome.slowdowns.append("lost its double buffering")
    # The adapter marks the loops that it makes itself, out of gathers.
    if kernel.has_scalar_loop() or "ExtractedLoadOrStore" in lowered.linalg:
        outcome.slowdowns.append("handles tensor data in a scalar loop")
    return outcome
