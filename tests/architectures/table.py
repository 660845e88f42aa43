"""The manual's tables of what works on which model. Run this module to print them."""

import torch

from tests.architectures.configs import BUILDABLE, configured
from tests.architectures.families import FAMILIES, random_bridge
from tests.architectures.hook_loops import TOOLS, Case, works
from tests.helpers import takes_fast_pass

LENGTHS = (6, 4, 6)


def prompts(seed, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 23, (length,), generator=generator).tolist() for length in lengths]


def build(name):
    return random_bridge(name) if name in FAMILIES else configured(BUILDABLE[name])


def row(name):
    model = build(name)
    case = Case(model, model, prompts(0), prompts(1))
    marks = ["✓" if works(case, column) else "–" for column in TOOLS]
    return f"| {name} | {' | '.join(marks)} | {'✓' if takes_fast_pass(model) else '–'} |"


if __name__ == "__main__":
    for heading, names in (("Config", BUILDABLE), ("Bridge", FAMILIES)):
        print(
            f"\n| {heading} | {' | '.join(TOOLS)} | Fast pass |\n|---|{':-:|' * (len(TOOLS) + 1)}"
        )
        for name in names:
            print(row(name), flush=True)
