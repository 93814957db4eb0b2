"""CPUs: translate to C, compile and assemble it, then read the assembly of the loops over lanes."""

import collections
import functools
import platform
import re
import shutil
from typing import NamedTuple

from fused_ops_autotune.compilers.jobs import Job, MissingCompiler, Outcome

from fused_ops.backends.base import Target
from fused_ops.backends.cpu import CPU, working_launcher
from fused_ops.backends.cpu.toolchain import Options, Toolchain


class _Dialect(NamedTuple):
    """Holds patterns for instructions."""

    vector: str  # at the full width
    single_lane: str
    call: str
    branch: str  # its last group is the label
    no_fall_through: str
    plain_copy: str  # all that a loop has which only moves memory, at least a vector of 8-bit lanes at a time


def _x86(register: str, moves: str) -> _Dialect:
    single_lane = r"^(call|(?!v?(broadcast|mov|p))\w+s[sdh]\s|v?cvt\w*s[sdh]2|v?(pinsr|pextr|insertps|extractps))"
    return _Dialect(
        vector=f"%{register}",
        single_lane=single_lane,
        call=r"^call",
        branch=r"^j\w+\s+(\.L\w+)",
        no_fall_through=r"^(jmp|ret)",
        plain_copy=rf"^(v?mov({moves})\s|(lea|add|sub|cmp)q\s|movq\s+%r\w+, %r|j)",
    )


_MOVES_OF_16_BYTES = r"[au]ps|dq\w+"
_DIALECTS = {
    "avx512-bf16": _x86("zmm", _MOVES_OF_16_BYTES),
    "avx512": _x86("zmm", _MOVES_OF_16_BYTES),
    "avx2": _x86("ymm", f"{_MOVES_OF_16_BYTES}|sd|q"),
    "x86_64": _x86("xmm", f"{_MOVES_OF_16_BYTES}|sd|q|ss|d|l"),
    "aarch64": _Dialect(
        vector=r"\bv\d+\.4s|\bq\d+",
        single_lane=r"^(bl\s|(f(?!mov)|[su]cvtf)\w*\s+[sh]\d|(ins|umov|smov)\s|mov\s.*\.[hs]\[)",
        call=r"^bl\s",
        branch=r"^(?:b|b\.?[a-z]{2}|[ct]bn?z)\s.*?(\.L\w+)$",
        no_fall_through=r"^(b|ret)\b(?!\.)",
        plain_copy=r"^((ldp|stp|ldu?r|stu?r)\s+[xws]|(mov|add|sub|lsl|cmp)\s+x|prfm\s|b\.?[a-z]{2}\s)",
    ),
}


@functools.cache
def _toolchain(instruction_set: str) -> Toolchain:
    architecture = "aarch64" if instruction_set == "aarch64" else "x86_64"
    command = working_launcher().toolchain.command
    if architecture == platform.machine():
        return Toolchain.of(command, instruction_set)
    triple = f"{architecture}-linux-gnu"
    if "clang" in working_launcher().toolchain.version:
        return Toolchain.of([*command, f"--target={triple}"], instruction_set)
    if shutil.which(f"{triple}-gcc"):
        return Toolchain.of([f"{triple}-gcc"], instruction_set)
    raise MissingCompiler(f"{instruction_set} needs a cross-compiler here: install {triple}-gcc, or set CC=clang")


def require(target: Target) -> str:
    """Returns the compiler's version, or raises MissingCompiler."""
    if obstacle := CPU.obstacle():
        raise MissingCompiler(f"the cpu target cannot be compiled for: {obstacle}")
    if target.arch not in _DIALECTS:
        raise MissingCompiler(f"the audit cannot read {target.arch} assembly; it knows {', '.join(_DIALECTS)}")
    return _toolchain(target.arch).version


def _loop_through(start: int, lines: list[str], dialect: _Dialect) -> list[str]:
    """Returns the shortest way from a line back to itself. Compilers do not keep a loop's blocks together."""
    labels = {line.partition(":")[0]: number for number, line in enumerate(lines) if re.match(r"\.\w+:", line)}
    came_from: dict[int, int] = {}
    waiting = collections.deque([start])
    while waiting and start not in came_from:
        number = waiting.popleft()
        following = [] if re.search(dialect.no_fall_through, lines[number]) else [number + 1]
        if branch := re.search(dialect.branch, lines[number]):
            following.append(labels[branch[1]])
        for successor in following:
            if successor < len(lines) and successor not in came_from:
                came_from[successor] = number
                waiting.append(successor)
    path, number = [], came_from.get(start, start)
    while number != start:
        path.append(lines[number])
        number = came_from[number]
    return [line for line in reversed(path) if re.match(r"[a-z]", line)]


def _matching(pattern: str, loop: list[str]) -> list[str]:
    return [line for line in loop if re.search(pattern, line)]


def _is_mostly_vectors(loop: list[str], dialect: _Dialect) -> bool:
    if _matching(dialect.call, loop):  # around which vectors are saved and loaded again
        return False
    return len(_matching(dialect.vector, loop)) > len(_matching(dialect.single_lane, loop))


def _is_narrow_copy(loop: list[str], dialect: _Dialect) -> bool:
    """A vector of 8-bit or 16-bit lanes fills only a part of a register."""
    only_moves = all(re.search(dialect.plain_copy, line) for line in loop)
    return bool(loop) and only_moves and not _matching(dialect.vector, loop)


def inspect(job: Job, assembly: str) -> Outcome:
    from fused_ops.backends.cpu.emit_loop import LOOP_MARK
    from fused_ops.backends.cpu.emit_strip import STRIP

    dialect = _DIALECTS[job.target.arch]
    lines = [
        line.strip() if LOOP_MARK in line else re.split(r"\s(?:# |//)", line)[0].strip()
        for line in assembly.split("\n")
    ]
    marks = {
        number: int(found[1]) for number, line in enumerate(lines) if (found := re.search(rf"{LOOP_MARK} (\d+)", line))
    }
    loops = [_loop_through(number, lines, dialect) for number, width in marks.items() if width >= 4 * STRIP]
    single_lanes = [line for loop in loops for line in _matching(dialect.single_lane, loop)]
    if not loops:
        # A short row, such as a head of 64, is unrolled. The loop around it is then that over the rows, where each
        # row's own statistics are scalars, so there it is enough that vectors do most of the work.
        around = [_loop_through(number, lines, dialect) for number, width in marks.items() if width >= STRIP]
        loops = [loop for loop in around if _is_mostly_vectors(loop, dialect)]
        single_lanes = [line for loop in around if loop not in loops for line in _matching(dialect.single_lane, loop)]
    computing = [loop for loop in loops if not _is_narrow_copy(loop, dialect)]
    vectors = [len(_matching(dialect.vector, loop)) for loop in computing]
    outcome = Outcome(figures={"vector_loops": sum(map(bool, vectors)), "vector_instructions": sum(vectors)})
    if single_lanes:
        outcome.slowdowns.append(f"is not vectorised: a main loop has {single_lanes[0].split()[0]}")
    elif job.read_bytes and not (loops and all(vectors)):
        outcome.slowdowns.append("is not vectorised: it has no main loop of full-width vectors")
    return outcome


def compile_job(job: Job) -> Outcome:
    from fused_ops.backends.cpu.compiled import translate
    from fused_ops.backends.cpu.trace import variant_of

    variant = variant_of(job.function.load(), [pointer and pointer.dtype for pointer in job.pointers], job.keywords())
    return inspect(job, _toolchain(job.target.arch).assembly(translate(variant), Options(**dict(job.options))))
