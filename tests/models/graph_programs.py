"""Random programs of norms, modulation, gates and rotations, mixed with all that could change their meaning.

A program is source text, so that a failure shows it.
"""

import copy
import random
from typing import NamedTuple

import rotary_spellings
import torch
import torch.nn.functional as F
from support import randn
from torch.utils.checkpoint import checkpoint

SIZE = 8  # of every dimension, so that an operand on the wrong one gives wrong values rather than an error
STREAMS = ("x", "y")
SMALL = {"sample": (SIZE, 1, SIZE), "token": (SIZE,) * 3, "matrix": (SIZE, SIZE), "row": (SIZE,), "column": (SIZE, 1)}
_PACKED = {"pair": (SIZE, 2, SIZE)}  # two operands in one tensor, as a block's modulation comes
_VIEWS = ("{x}.flatten(0, 1).unflatten(0, (SIZE, SIZE))", "{x}[None][0]", "{x}.unsqueeze(1).flatten(1, 2).float()")
_CODES = ("torch.float8_e4m3fn", "torch.float8_e5m2", "torch.int8")
# The last of each is a near miss.
_DECODINGS = (
    "{w}.float() * 0.125",
    "{w}.float() * column.detach().float()",
    "({w}.float().view(SIZE, 2, 4) * matrix.detach().float()[:, :2, None]).view(SIZE, SIZE)",
    "{w}.float() * column.float()",
)
_FACTORS = ("{} * 0.5", "2 * {}", "{} / 4", "{} * row[0].float()", "{} * row.float()")
_NORMS = (
    "F.layer_norm({x}, (SIZE,), eps=0.5)",
    "F.layer_norm({x}.float(), (SIZE,), row.float(), row.float(), 0.5)",
    "F.layer_norm({x}.float(), (SIZE,), eps=0.5).type_as({x})",
    "F.rms_norm({x}, (SIZE,), eps=0.5)",
    "{x} * torch.rsqrt({x}.float().pow(2).mean(-1, keepdim=True) + 0.5)",
    "({x} - {x}.mean(-1, True)) / ({x}.var(-1, unbiased=False, keepdim=True) + 0.5).sqrt()",
    "({x} - {x}.mean(-1, True)) / ({x}.var(-1, keepdim=True) + 0.5).sqrt()",
    "{x} * ({x}.square().mean(1, True) + 0.5).rsqrt()",
)
_AFTER_A_NORM = ("{x} * row", "{x} + row", "{x}.float()", "{x}[:, :]", "{x}.transpose(0, 1)", "{x}.mT", "{x}[None][0]")
_ROTATIONS = (
    "rotary.unbound({x}, {cos}, {sin})",
    "rotary.rotated_half({x}, {cos}, {sin})",
    "rotary.assigned({x}, {cos}, {sin})",
    "rotary.flipped({x}, {cos}, {sin})",
    "rotary.chunked({x}, {cos}[..., :2], {sin}[..., 1::2])",
    "rotary.partly({x}, {cos}[..., :2], {sin}[..., 2:])",
    "rotary.as_complex({x}.contiguous(), torch.complex({cos}[..., :2].float(), {sin}[..., :2].float()))",
    "rotary.by_matrices({x}, torch.stack([{cos}, {sin}], -1).unflatten(-2, (2, 2)))",
    "{x} * {cos} + {x}.flip(-1) * {sin}",
)
_ACTIVATIONS = ("F.silu({x})", "F.gelu({x})", "F.gelu({x}, approximate='tanh')", "F.silu({x}.float())", "F.relu({x})")
_SPELLINGS = {
    "add": ("{0} + {1}", "{0}.add({1})", "torch.add({0}, {1})"),
    "mul": ("{0} * {1}", "{0}.mul({1})", "torch.mul({0}, other={1})"),
}


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.streams = list(STREAMS)
        self.values = []  # every one, so that any may be used a second time
        self.outputs = []
        self.packed = list(_PACKED)
        self.hidden = set()  # the values inside checkpointed regions

    def chance(self, probability):
        return self.random.random() < probability

    def let(self, expression):
        name = f"v{len(self.values)}"
        self.values.append(name)
        if self.chance(0.03):
            self.lines += ["with torch.no_grad():", f"    {name} = {expression}"]
        else:
            self.lines.append(f"{name} = {expression}")
        if self.chance(0.03):
            self.outputs.append(name)
        return name

    def fresh(self, expression):
        """Returns a value that nothing has saved for backward yet, so that eager allows a write to it."""
        name = self.let(expression)
        if self.chance(0.06) and "no_grad" not in "".join(self.lines[-2:]):
            self.lines.append(self.random.choice(("{}[..., 0] = 0.5", "{}.mul_(0.5)", "{} -= 0.25")).format(name))
        return name

    def binary(self, name, *operands):
        return self.fresh(self.random.choice(_SPELLINGS[name]).format(*self.random.sample(operands, 2)))

    def stream(self):
        name = self.streams[-1] if self.chance(0.7) else self.random.choice(self.streams)
        return self.let(self.random.choice(_VIEWS).format(x=name)) if self.chance(0.15) else name

    def small(self):
        if self.chance(0.1):
            self.packed.append(self.let("pair.tanh()"))
        if self.chance(0.3):
            return self.let(f"{self.packed[-1]}.chunk(2, 1)[{self.random.randrange(2)}]")
        name = self.random.choices(list(SMALL), weights=(6, 2, 2, 2, 1))[0]
        return self.let(f"{name}.float()") if self.chance(0.1) else name

    def multiply_and_add(self, stream, factor, addend):
        if self.chance(0.2):
            return self.fresh("torch.addcmul({}, {}, {})".format(addend, *self.random.sample((stream, factor), 2)))
        return self.binary("add", self.binary("mul", stream, factor), addend)

    def modulation(self, x):
        one = self.random.choices(("1 + {}", "{} + 1.0", "1 - {}", "{}.add(1, alpha=0.5)"), weights=(6, 3, 1, 1))[0]
        factor = self.fresh(one.format(self.small()))
        return self.multiply_and_add(x, factor, self.small()) if self.chance(0.8) else self.binary("mul", x, factor)

    def norm(self, x):
        x = self.let(self.random.choice(_NORMS).format(x=x))
        while self.chance(0.25):
            x = self.let(self.random.choice(_AFTER_A_NORM).format(x=x))
        if self.chance(0.1):
            self.streams.append(x)
        return self.modulation(x) if self.chance(0.85) else x

    def gate(self, x):
        branch = self.random.choice(self.streams)
        return self.multiply_and_add(branch, self.small(), x) if self.chance(0.8) else self.binary("add", x, branch)

    def other(self, x):
        choices = ("F.linear({x}, matrix.type_as({x}))", "{x}.transpose(0, 1)", "{x}.to(x.dtype)", "{x}.detach()")
        return self.let(self.random.choice(choices).format(x=x))

    def heads(self, x):
        """Returns [B, S, 2, 4]."""
        if self.chance(0.25):
            return self.let(f"{self.let(f'F.rms_norm({x}.float(), (SIZE,), row.float(), 0.5)')}.unflatten(-1, (2, 4))")
        x = self.let(f"{x}.unflatten(-1, (2, 4))")
        if self.chance(0.8):
            x = self.let(self.random.choice(_NORMS[2:6]).replace("SIZE", "4").format(x=x))
            x = self.fresh(f"{x} * row[:4]") if self.chance(0.7) else x
        return x

    def turned(self, x, tokens=":"):
        table = self.random.choices(("matrix.detach()", "token.detach()", "matrix"), weights=(6, 3, 1))[0]
        cos, sin = (self.let(f"{table}[..., {tokens}, None, {lanes}]") for lanes in (":4", "4:"))
        return self.fresh(self.random.choice(_ROTATIONS).format(x=x, cos=cos, sin=sin))

    def prologue(self, x):
        if self.chance(0.3):
            first, last = self.heads(f"{x}[:, :3]"), self.heads(f"{self.stream()}[:, 3:]")
            if self.chance(0.5):
                out = self.turned(self.fresh(f"torch.cat([{first}, {last}], 1)"))
            else:
                out = self.fresh(f"torch.cat([{self.turned(first, ':3')}, {last}], 1)")
        elif self.chance(0.3):
            whole = self.heads(x)
            out = self.fresh(f"torch.cat([{whole}[:, :3], {self.turned(self.let(f'{whole}[:, 3:]'), '3:')}], 1)")
        else:
            out = self.turned(self.heads(x))
        return self.let(f"{out}.flatten(2)")

    def activation(self, x):
        gate, up = x, self.stream()
        if self.chance(0.4):
            packed = self.fresh(f"torch.cat([{gate}, {up}], -1)")
            gate, up = self.random.sample([self.let(f"{packed}[..., :SIZE]"), self.let(f"{packed}[..., SIZE:]")], 2)
        active = self.let(self.random.choice(_ACTIVATIONS).format(x=gate))
        return self.binary("mul", active, self.let(f"{up}.tanh()") if self.chance(0.3) else up)

    def weight(self):
        if self.chance(0.6):
            return self.let("matrix.float()")
        codes = self.let(f"(8 * matrix.detach()).to({self.random.choice(_CODES)})")
        return self.let(self.random.choice(_DECODINGS).format(w=codes))

    def adapter(self, x):
        """Its matrices are cuts of the inputs, so that all adapters' gradients are compared."""
        down, up = self.let("token[0, :2].float()"), self.let("token[1, :, :2].float()")
        low = self.fresh(f"F.linear({self.let(f'F.dropout({x}, 0.5)') if self.chance(0.2) else x}, {down})")
        if self.chance(0.2):
            low = self.fresh(self.random.choice(("{} * 0.5", "{} * row[:2].float()", "{}.tanh()")).format(low))
        term = self.fresh(f"F.linear({low}, {up}{', row.float()' if self.chance(0.1) else ''})")
        while self.chance(0.5):
            term = self.fresh(self.random.choice(_FACTORS).format(term))
        return term

    def layers(self, x):
        x, results = self.let(f"{x}.float()"), []
        for _ in range(self.random.choice((1, 1, 2))):
            bias = ", row.float()" if self.chance(0.5) else ""
            result = self.fresh(f"F.linear({x}, {self.weight()}{bias})" if self.chance(0.85) else f"{x}.tanh() * 2")
            for _ in range(self.random.choice((0, 1, 1, 2))):
                result = self.binary("add", result, self.adapter(x))
            results.append(result)
        return self.let(f"({' - '.join(results)}).tanh()")

    def step(self):
        if self.has_layers and self.chance(0.6):
            self.streams.append(self.layers(self.stream()))
            return
        steps = self.norm, self.gate, self.modulation, self.other, self.prologue, self.activation
        (step,) = self.random.choices(steps, (4, 4, 1, 2, 3, 1))
        self.streams.append(step(self.stream()))

    def checkpointed_steps(self):
        outer = copy.copy(self)
        self.lines, self.outputs, self.streams, self.packed = [], [], self.streams[-2:], self.packed[-1:]
        arguments = ", ".join(dict.fromkeys([*self.streams, *self.packed, *SMALL, "x", "pair"]))
        known_values = len(self.values)
        self.step()
        self.step()
        result, region = self.streams[-1], f"region{known_values}"
        body = [f"    {line}" for line in (*self.lines, f"return {result}")]
        call = f"{result} = checkpoint({region}, {arguments}, use_reentrant=False)"
        self.lines = [*outer.lines, f"def {region}({arguments}):", *body, call]
        self.outputs, self.streams, self.packed = outer.outputs, [*outer.streams, result], outer.packed
        self.hidden.update(self.values[known_values:])

    def leave_the_graph(self):
        """Code that the compiler does not see gets hold of a value."""
        if self.chance(0.5):
            recent = [name for name in self.values if name not in self.hidden][-8:]
            self.lines.append(f"watch({self.random.choice([*recent, *self.streams[-2:] * 4])})")
        else:
            written = self.random.choice([self.packed[-1], *self.streams[-3:]])
            self.lines += ["torch._dynamo.graph_break()", "if WRITES:", f"    {written} += 1"]

    def source(self, steps, breaks_the_graph):
        for _ in range(steps):
            if self.chance(0.1):
                self.checkpointed_steps()
            else:
                self.step()
            if breaks_the_graph and self.chance(0.25):
                self.leave_the_graph()
        outputs = dict.fromkeys([*self.outputs, self.streams[-1], self.stream(), *self.packed[1:][-1:]])
        body = [*self.lines, f"return {', '.join(outputs)},"]
        return "\n    ".join([f"def program({', '.join((*STREAMS, *SMALL, *_PACKED))}):", *body])


class Program(NamedTuple):
    source: str
    inputs: dict

    def function(self, watch=None, writes=False):
        """`watch` is called, uncompiled, with some values. `writes` turns on the writes that follow a graph break."""
        variables = {"torch": torch, "F": F, "checkpoint": checkpoint, "SIZE": SIZE, "WRITES": writes}
        variables["rotary"] = rotary_spellings
        variables["watch"] = watch and torch.compiler.disable(watch)
        exec(self.source, variables)
        return variables["program"]


def make_program(seed, coarsest, steps=6, breaks_the_graph=False, has_layers=False):
    """Each input is float32 or `coarsest`."""
    writer = _Writer(seed)
    writer.has_layers = has_layers
    source, inputs = writer.source(steps, breaks_the_graph), {}
    for name, shape in (dict.fromkeys(STREAMS, (SIZE,) * 3) | SMALL | _PACKED).items():
        value = randn(*shape, dtype=coarsest if writer.chance(0.7) else torch.float32) * (1 if name in STREAMS else 0.4)
        if name in STREAMS and writer.chance(0.15):
            value = value.mT
        inputs[name] = value.requires_grad_(writer.chance(0.8))
    return Program(source, inputs)
