import argparse
import os

os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}

import torch

from benchmarks import cases, interfaces, scores
from benchmarks.harness import table

TIMINGS = {
    "targets": cases.targets,
    "gpt2": cases.gpt2,
    "architectures": cases.architectures,
    "transformers": cases.transformers,
    "representations": cases.representations,
    "graphs": cases.graphs,
    "commands": interfaces.commands,
    "notebooks": interfaces.notebooks,
}
SCORES = {"checkpoints": scores.checkpoints, "training": scores.training, "attacks": scores.attacks}

parser = argparse.ArgumentParser(description="Print timings on one thread, as Markdown tables.")
parser.add_argument(
    "groups", nargs="*", help=f"Of {', '.join(TIMINGS | SCORES)}. Default: all timings."
)
parser.add_argument("--only", default="", help="Time only the work whose name holds this.")
arguments = parser.parse_args()

torch.set_grad_enabled(False)
cases.warm_up()
for group in arguments.groups or TIMINGS:
    if group in SCORES:
        SCORES[group]()
    else:
        table(group, TIMINGS[group](), arguments.only)
